"""Plaintext that went through `crypto` never turns up in memory that a later call hands out."""

import gc
import os
from types import SimpleNamespace

import numpy as np
import pytest
import trio
from support.kernels import add

from trio_gpu import crypto
from trio_gpu._api import library
from trio_gpu.crypto import _blake3, _sha256

from .blocks import note_blocks
from .calls import CALLS, ROW, check
from .ciphers import flip
from .hashing import housed
from .test_cipher_safety import cancelled_at, steps


class Watch:
    """Has a plaintext of its own, and looks for it in every block that has been used since."""

    def __init__(self, gpu):
        self._gpu, self._word, self.blocks = gpu, os.urandom(10), []
        self.plain = self._word * (8 * ROW // 10)

    async def finds_plaintext(self):
        gpu, pool = self._gpu, self._gpu._stream.device.memory
        await gpu.synchronize()
        gc.collect(0)
        used, self.blocks = self.blocks, []
        sizes = [span.size for span in used if span.segment.address in pool._segments]
        # The pool hands out first what it got back last.
        arrays = [await gpu.empty(size, np.uint8) for size in sizes]
        found = [self._word in (await gpu.to_host(array)).tobytes() for array in arrays]
        pinned = [await gpu.pinned_empty(span.size, np.uint8) for span in used]
        self.blocks = []
        return any(found) or any(self._word in array.tobytes() for array in pinned)


@pytest.fixture
def watch(gpu, monkeypatch):
    watch = Watch(gpu)
    note_blocks(monkeypatch, lambda span: watch.blocks.append(span))
    return watch


@pytest.fixture
def every_way(pieces, monkeypatch):
    if pieces == "in pieces":
        monkeypatch.setattr(_sha256, "MAX_PIECE_BYTES", 1024)
        monkeypatch.setattr(_sha256, "SLICE_BYTES", 1024)
        monkeypatch.setattr(_blake3, "HOST_PIECE_BYTES", 1024)


async def test_plaintext_that_did_not_go_through_crypto_is_found(gpu, watch):
    await gpu.to_device(watch.plain)
    assert await watch.finds_plaintext()


@pytest.mark.parametrize("home", ["ordinary", "pinned", "device"])
@pytest.mark.parametrize("name", CALLS)
async def test_a_call_leaves_nothing_to_be_found(gpu, watch, every_way, name, home):
    call = CALLS[name]
    result = await call.run(gpu, await housed(gpu, home, call.given(watch.plain)))
    await check(gpu, call, result, watch.plain)
    del result
    assert not await watch.finds_plaintext()


@pytest.mark.parametrize("name", [name for name in CALLS if CALLS[name].decrypts])
async def test_nor_does_its_out_even_if_it_fails(gpu, watch, every_way, name):
    call = CALLS[name]
    sealed = call.given(watch.plain)
    await call.run(gpu, sealed, out=await gpu.empty(len(sealed), np.uint8))
    assert not await watch.finds_plaintext()
    for out in True, False:
        options = {"out": await gpu.empty(len(sealed), np.uint8)} if out else {}
        with pytest.raises(crypto.InvalidTag):
            await call.run(gpu, await gpu.to_device(flip(sealed, 8 * len(sealed) - 1)), **options)
        del options
        assert not await watch.finds_plaintext()


@pytest.mark.parametrize("pieces", ["shared", "in pieces"], indirect=True)
@pytest.mark.parametrize("name", CALLS)
async def test_nor_does_a_cancelled_call(gpu, watch, every_way, name):
    call = CALLS[name]
    data = call.given(watch.plain)
    await call.run(gpu, data)
    for step in steps():
        if step > 8 and step % 5:
            continue
        cancelled = await cancelled_at(step, lambda: call.run(gpu, data))
        assert not await watch.finds_plaintext()
        if not cancelled:
            break


async def test_nor_does_an_arena_that_a_run_call_began(gpu, watch):
    for _ in range(3):  # The first times, kernels are compiled and arenas are too small to share.
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(lambda: gpu.run(add, np.zeros(500), 1, threads=500))
            await trio.lowlevel.checkpoint()
            nursery.start_soon(crypto.sha256, gpu, watch.plain)
    assert not await watch.finds_plaintext()


@pytest.mark.parametrize("strided", [False, True])
async def test_nor_does_our_array_that_came_as_a_tensor(gpu, watch, strided):
    torch = pytest.importorskip("torch")
    array = await gpu.to_device(watch.plain)
    await gpu.synchronize()
    tensor = torch.from_dlpack(array)
    await crypto.sha256(gpu, tensor.view(-1, 40)[:, :20] if strided else tensor)
    del array, tensor
    assert not await watch.finds_plaintext()


@pytest.mark.parametrize("strided", [False, True])
async def test_nor_does_our_copy_of_a_result_that_became_a_tensor(gpu, watch, strided):
    torch = pytest.importorskip("torch")
    cipher, nonce = crypto.AESGCM(bytes(16)), bytes(12)
    sealed = await gpu.to_device(await cipher.encrypt(gpu, nonce, watch.plain))
    tensor = torch.from_dlpack(await cipher.decrypt(gpu, nonce, sealed))
    # The CPU device would take a plain tensor as data on the host.
    theirs = SimpleNamespace(
        __dlpack__=tensor.__dlpack__, __dlpack_device__=tensor.__dlpack_device__
    )
    await gpu.trim()  # so that the copy gets no span that is marked already
    watch.blocks.clear()
    await gpu.to_host(tensor.view(-1, 40)[:, :20] if strided else await gpu.to_device(theirs))
    assert not await watch.finds_plaintext()


@pytest.mark.parametrize("home", ["ordinary", "device"])
@pytest.mark.parametrize("name", CALLS)
async def test_a_result_has_no_byte_that_its_memory_held_before(
    gpu, every_way, monkeypatch, name, home
):
    """The calls' own arrays are not zeroed, and so may hold another call's plaintext."""

    async def dirty(gpu, *args):
        array = await empty(gpu, *args)
        await gpu.to_device(0xA5, out=array.view(np.uint8))
        await gpu.synchronize()
        return array

    empty, call, plain = library.empty, CALLS[name], os.urandom(5 * ROW)
    monkeypatch.setattr(library, "empty", dirty)
    await check(gpu, call, await call.run(gpu, await housed(gpu, home, call.given(plain))), plain)
