"""Every call of `crypto` gets as far as launches that the card accepts.

The stand-in driver runs no kernel, so there are no results to check, and a tag may seem wrong.
TRIO_GPU_LONG_TESTS=1 makes every call on every card.
"""

import contextlib
import os

import numpy as np
import pytest
from support.cards import B200, RTX_3090, SMALL, T4, on_cards

from trio_gpu import crypto

pytestmark = pytest.mark.slow

KEY, NONCE = bytes(range(32)), bytes(12)
#: One size whose calls share their launches, and one whose calls do not.
SHORT, LONG = 160, 1 << 20
ROWS = 16


def rows_of(data):
    return data.reshape(ROWS, -1)


async def gcm(gpu, data):
    cipher = crypto.AESGCM(KEY)
    sealed = await cipher.encrypt(gpu, NONCE, data, b"header")
    with contextlib.suppress(crypto.InvalidTag):
        await cipher.decrypt(gpu, NONCE, sealed, b"header")


async def gcm_many(gpu, data):
    cipher, nonces = crypto.AESGCM(KEY), np.arange(ROWS * 12, dtype=np.uint8).reshape(ROWS, 12)
    sealed = await cipher.encrypt_many(gpu, nonces, rows_of(data))
    with contextlib.suppress(crypto.InvalidTag):
        await cipher.decrypt_many(gpu, nonces, sealed)


async def cobblestone(gpu, data):
    cipher = crypto.Cobblestone(KEY)
    sealed = await cipher.encrypt(gpu, data)
    with contextlib.suppress(crypto.InvalidTag):
        await cipher.decrypt(gpu, sealed)


CALLS = {
    "aes_ctr": lambda gpu, data: crypto.aes_ctr(gpu, KEY, bytes(16), data),
    "AESGCM": gcm,
    "AESGCM, many": gcm_many,
    "Cobblestone": cobblestone,
    "blake3": crypto.blake3,
    "blake3_many": lambda gpu, data: crypto.blake3_many(gpu, rows_of(data)),
    "hmac_sha256_many": lambda gpu, data: crypto.hmac_sha256_many(gpu, KEY, rows_of(data)),
    "merkle_root": crypto.merkle_root,
    "sha256": crypto.sha256,
    "sha256_chunks": lambda gpu, data: crypto.sha256_chunks(gpu, data, 64),
    "sha256_many": lambda gpu, data: crypto.sha256_many(gpu, rows_of(data)),
}
#: Compiling all the kernels takes most of a minute for each architecture. So they all go only to
#: the two cards with the least shared memory, which have the same one.
ON_LARGER_CARDS = CALLS if os.environ.get("TRIO_GPU_LONG_TESTS") == "1" else ["sha256_many"]


def cases(card, names):
    return [pytest.param(card, n, marks=on_cards(card), id=f"{card.name}-{n}") for n in names]


def test_no_call_is_left_out():
    assert set(crypto.__all__) - set(CALLS) == {"InvalidTag"}


@pytest.mark.parametrize(
    ("card", "name"),
    [
        *cases(SMALL, CALLS),
        *cases(T4, CALLS),
        *cases(RTX_3090, ON_LARGER_CARDS),
        *cases(B200, ON_LARGER_CARDS),
    ],
)
async def test_the_card_accepts_its_launches(gpu, driver, card, name):
    for data in (np.zeros(SHORT, np.uint8), await gpu.zeros(LONG, np.uint8)):
        driver.clear()
        await CALLS[name](gpu, data)
        await gpu.synchronize()
        assert {launch.architecture for launch in driver.launches} == {card.architecture}
        assert not driver.refusals
