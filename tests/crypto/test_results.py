"""A call returns its result and nothing else, however long `out` is."""

import asyncio

import numpy as np
import pytest

from trio_gpu import DeviceArray, open_gpu_executor

from .calls import CALLS, GCM, ROW, check
from .ciphers import HOMES, NONCE, seal
from .hashing import contents, housed, noise

PLAIN = noise(4 * ROW)


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name].takes_out])
async def test_a_longer_out_gives_a_flat_view_and_an_exact_one_itself(gpu, name, home):
    call = CALLS[name]
    out = await housed(gpu, home, b"\xff" * 4096)
    wide = (np.frombuffer(out, np.uint8) if home == "ordinary" else out).view(np.int64)
    for given in out, wide:
        result = await call.run(gpu, call.given(PLAIN), out=given)
        assert type(result) is (DeviceArray if home == "device" else np.ndarray)
        assert (result.dtype, result.ndim) == (np.uint8, 1)
        await check(gpu, call, result, PLAIN)
        assert await contents(gpu, out) == (await contents(gpu, result)).ljust(4096, b"\xff")

    if home == "device":
        await gpu.to_device(0, out=result)
    else:
        result.fill(0)
    assert await contents(gpu, out) == bytes(result.size).ljust(4096, b"\xff")

    exact = await housed(gpu, home, bytes(result.size))
    assert await call.run(gpu, call.given(PLAIN), out=exact) is exact


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("name", ["decrypt", "Cobblestone.decrypt"])
async def test_decrypting_in_place_returns_no_old_tail(gpu, either_launch, name, home):
    call = CALLS[name]
    sealed = await housed(gpu, home, call.given(PLAIN))
    assert await contents(gpu, await call.run(gpu, sealed, out=sealed)) == PLAIN


def test_every_call_gives_its_result_to_an_asyncio_task(gpu_device):
    async def main():
        async with open_gpu_executor(gpu_device) as gpu:
            for call in CALLS.values():
                await check(gpu, call, await call.run(gpu, call.given(PLAIN)), PLAIN)

    asyncio.run(main())


async def test_another_librarys_longer_out_gives_a_view_that_keeps_it_alive(gpu):
    torch = pytest.importorskip("torch")
    out = torch.zeros(1000, device=str(gpu.device))
    result = await GCM.decrypt(gpu, NONCE, seal(PLAIN), out=out)
    del out
    other = torch.ones(1000, device=str(gpu.device))
    assert await contents(gpu, result) == PLAIN
    assert other.all()


async def test_a_row_for_each_message_must_be_as_wide_as_each_result(gpu):
    """Else the second result would begin in the first row."""
    nonces, out = [NONCE, NONCE[::-1]], np.zeros((2, 20), np.uint8)
    for messages in [b"ab", b"cd"], [b"abcd", b"e"]:
        with pytest.raises(ValueError, match="rows of 20 bytes"):
            await GCM.encrypt_many(gpu, nonces, messages, out=out)
    assert await GCM.encrypt_many(gpu, nonces, [b"abcd", b"efgh"], out=out) is out
    assert out[1].tobytes() == seal(b"efgh", nonce=nonces[1])
