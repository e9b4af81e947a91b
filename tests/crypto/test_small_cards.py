"""Every call works where a block has less shared memory than on an H100."""

import pytest
from support.cards import RTX_3090, SMALL, T4, on_each

from trio_gpu import crypto
from trio_gpu._api import context, library
from trio_gpu._ops import binding, launch
from trio_gpu._ops.binding import bind
from trio_gpu.crypto import _gcm_pieces

from .calls import CALLS, ROW, check
from .ciphers import COUNTER, ctr, flip, seal
from .hashing import contents, misaligned, noise


@pytest.fixture
def launched(monkeypatch):
    """The device seems to have 48 KiB. This gives the shared memory of each launch."""
    sizes = []

    def noting(queue, kernel, args, grid, block, threads, shared_bytes, awaited):
        sizes.append(shared_bytes)
        return bind(queue, kernel, args, grid, block, threads, shared_bytes, awaited)

    monkeypatch.setattr(library, "max_shared_bytes", lambda gpu: 48 << 10)
    for module in context, launch, binding:
        monkeypatch.setattr(module, "bind", noting)
    yield sizes
    assert sizes
    assert max(sizes) <= 48 << 10


@pytest.mark.parametrize("name", CALLS)
async def test_every_call_is_right_with_48_kib(gpu, launched, either_launch, name):
    call, plain = CALLS[name], noise(40 * ROW)
    await check(gpu, call, await call.run(gpu, call.given(plain)), plain)


@pytest.mark.parametrize("key_size", [16, 24, 32])
async def test_compact_tables_with_any_key_and_alignment(gpu, launched, either_launch, key_size):
    key, plain, nonce = noise(key_size), noise(30_001), noise(17)
    data, cipher = await misaligned(gpu, plain, 3), crypto.AESGCM(key)
    hidden = await crypto.aes_ctr(gpu, key, COUNTER, data)
    assert await contents(gpu, hidden) == ctr(plain, key=key)
    sealed = await contents(gpu, await cipher.encrypt(gpu, nonce, data, plain[:99]))
    assert sealed == seal(plain, plain[:99], nonce, key)
    with pytest.raises(crypto.InvalidTag):
        await cipher.decrypt(gpu, nonce, flip(sealed, 77), plain[:99])


async def test_compact_tables_with_a_thread_for_each_message(gpu, launched, monkeypatch):
    monkeypatch.setattr(_gcm_pieces, "MANY_STRINGS", 2)
    call, plain = CALLS["encrypt_many"], noise(40 * ROW)
    await check(gpu, call, await call.run(gpu, plain), plain)


# They all have one architecture, so that they share their code.
@on_each(SMALL, T4, RTX_3090._replace(capability=T4.capability))
async def test_the_card_gets_the_largest_tables_that_it_has_room_for(gpu, driver, card):
    """The stand-in runs no kernel, so there are no results to look at."""
    await crypto.sha256(gpu, b"short")
    await crypto.aes_ctr(gpu, bytes(16), COUNTER, bytes(100_000))
    assert not driver.refusals
    sizes = [each.shared_bytes for each in driver.launches]
    assert sizes == [32 << 10, 32 << 10 if card is SMALL else 64 << 10]
