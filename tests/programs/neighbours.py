"""What other code in the process may do to CUDA, where it cannot disturb other tests."""

import gc
import sys
import threading
import warnings

import numpy as np
import trio
from cuda.bindings import driver as cu
from numba import cuda
from support.common import HANG, ONE, begin, bump, counter, finish, small_job, until, use_once

import trio_gpu
from trio_gpu import crypto


async def a_bit_of_everything(gpu):
    """Yields after each of our calls. The sizes are new, so that memory has to be made."""
    await small_job(gpu)
    yield
    x = await gpu.to_device(np.ones(5 << 20))
    yield
    await gpu.run(cuda.jit(bump.py_func), x, 0, **ONE)
    yield
    async with gpu.fork(priority=-1) as fork:
        event = fork.record(timing=True)
        yield
        await event.wait()
    yield
    assert (await gpu.to_host(x)).sum() == x.size + 1
    assert x.__cuda_array_interface__["shape"] == x.shape and gpu.stream.handle
    yield
    await gpu.run_sync(int)
    assert len(await crypto.sha256(gpu, b"abc")) == 32
    yield


async def another_context():
    """A second context on one card stands in for a second GPU."""

    def current():
        return int(cu.cuCtxGetCurrent()[1])

    cu.cuInit(0)
    for expected in "none", "theirs":
        if expected == "theirs":
            arguments = (None, 0, 0) if cu.CUDA_VERSION >= 13000 else (0, 0)
            assert not cu.cuCtxCreate(*arguments)[0]
        before = current()
        assert bool(before) == (expected == "theirs")
        async with trio_gpu.open_gpu_executor("cuda", timeline=trio_gpu.Timeline()) as gpu:
            assert current() == before
            async for _ in a_bit_of_everything(gpu):
                assert current() == before
        assert current() == before


async def numba_reset():
    warnings.simplefilter("ignore")  # of the small grid
    by_hand = cuda.jit(bump.py_func)
    by_hand[1, 1](cuda.to_device(counter()), 0)
    for _ in range(3):
        await use_once("cuda")
        cuda.current_context().reset()
        gc.collect()
        async with trio_gpu.open_gpu_executor("cuda") as gpu:
            await gpu.run(by_hand, host := counter(), 0, **ONE)
            assert host[0] == 1


async def capture():
    import torch

    capturing, served = threading.Event(), threading.Event()
    theirs = torch.zeros(1, dtype=torch.int64, device="cuda")

    def record():
        tensor, graph = torch.zeros(4, device="cuda") + 1, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tensor.add_(1)
            capturing.set()
            assert served.wait(HANG)
        graph.replay()
        return tensor.tolist()

    async def serve(gpu):
        await trio.to_thread.run_sync(capturing.wait, HANG)
        async with gpu.fork() as fork:
            async for _ in a_bit_of_everything(fork):
                await fork.run(bump, theirs, 0, **ONE)
        await gpu.empty(1 << 30, np.uint8)
        await until(lambda: gpu.statistics().pooled_bytes < 1 << 30)  # it goes back meanwhile
        served.set()

    async with trio_gpu.open_gpu_executor("cuda") as gpu, trio.open_nursery() as nursery:
        nursery.start_soon(serve, gpu)
        assert await trio.to_thread.run_sync(record) == [2] * 4


begin()
trio.run(globals()[sys.argv[1]])
finish()
