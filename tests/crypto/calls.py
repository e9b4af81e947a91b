"""Every public call, with what it should give, for the tests that are about all of them."""

import hashlib
import hmac
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from trio_gpu import crypto

from . import cobblestone
from .ciphers import COUNTER, KEY, NONCE, ctr, seal
from .hashing import digests, split, tree_hash

GCM, COBBLESTONE = crypto.AESGCM(KEY), crypto.Cobblestone(KEY, cobblestone.CONTEXT)
#: The batch calls take their plaintext as messages of so many bytes.
ROW = 500


def _nonces(count):
    return [number.to_bytes(12) for number in range(count)]


def _rows(data, width=ROW):
    flat = np.frombuffer(data, np.uint8) if isinstance(data, bytes | bytearray) else data
    return flat.reshape((len(flat) // width, width))


def _sealed_rows(plain):
    rows = split(plain, ROW)
    return b"".join(map(seal, rows, [None] * len(rows), _nonces(len(rows))))


def _itself(plain):
    return plain


def _blake3(message):
    return blake3(message).digest()


class Call(NamedTuple):
    #: Takes a context, flat data, and perhaps `out`.
    run: Callable
    #: From a plaintext to the result's bytes. None if they are random.
    expected: Callable | None
    #: From a plaintext to the data.
    given: Callable = _itself
    takes_out: bool = True

    @property
    def decrypts(self):
        return self.given is not _itself


CALLS = {
    "aes_ctr": Call(lambda gpu, data, **out: crypto.aes_ctr(gpu, KEY, COUNTER, data, **out), ctr),
    "encrypt": Call(lambda gpu, data, **out: GCM.encrypt(gpu, NONCE, data, **out), seal),
    "decrypt": Call(lambda gpu, data, **out: GCM.decrypt(gpu, NONCE, data, **out), _itself, seal),
    "encrypt_many": Call(
        lambda gpu, data, **out: GCM.encrypt_many(
            gpu, _nonces(len(data) // ROW), _rows(data), **out
        ),
        _sealed_rows,
    ),
    "decrypt_many": Call(
        lambda gpu, data, **out: GCM.decrypt_many(
            gpu, _nonces(len(data) // (ROW + 16)), _rows(data, ROW + 16), **out
        ),
        _itself,
        _sealed_rows,
    ),
    "Cobblestone.encrypt": Call(COBBLESTONE.encrypt, None),
    "Cobblestone.decrypt": Call(COBBLESTONE.decrypt, _itself, cobblestone.seal),
    "sha256": Call(crypto.sha256, lambda plain: hashlib.sha256(plain).digest(), takes_out=False),
    "sha256_many": Call(
        lambda gpu, data, **out: crypto.sha256_many(gpu, split(data, ROW), **out),
        lambda plain: digests(split(plain, ROW)),
    ),
    "sha256_chunks": Call(
        lambda gpu, data, **out: crypto.sha256_chunks(gpu, data, ROW, **out),
        lambda plain: digests(split(plain, ROW)),
    ),
    "hmac_sha256_many": Call(
        lambda gpu, data, **out: crypto.hmac_sha256_many(
            gpu, KEY, data, offsets=range(0, len(data) + 1, ROW), **out
        ),
        lambda plain: b"".join(hmac.digest(KEY, row, "sha256") for row in split(plain, ROW)),
    ),
    "merkle_root": Call(
        lambda gpu, data: crypto.merkle_root(gpu, data, ROW),
        lambda plain: tree_hash(split(plain, ROW)),
        takes_out=False,
    ),
    "blake3": Call(crypto.blake3, _blake3, takes_out=False),
    "blake3_many": Call(
        lambda gpu, data, **out: crypto.blake3_many(gpu, split(data, ROW), **out),
        lambda plain: b"".join(map(_blake3, split(plain, ROW))),
    ),
}


async def check(gpu, call, result, plain):
    """Assert that `result` is all that the call should have made of `plain`, and no more."""
    if not isinstance(result, bytes | bytearray | np.ndarray):
        result = await gpu.to_host(result)
    if call.expected is None:
        assert cobblestone.unseal(bytes(result)) == plain
    else:
        assert bytes(result) == call.expected(plain)
