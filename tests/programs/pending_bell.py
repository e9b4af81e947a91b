"""pending_bell.py DEVICE: all that waits for the whole GPU, while a host function is queued."""

import sys
from functools import partial

import numpy as np
import trio
from kernels import slow_fill
from numba import cuda
from programs.common import ONE, begin, bump, counter, finish, until, warm_counter

from trio_gpu import open_gpu_executor

STEPS = 50_000_000


async def wait_with_a_bell(gpu, nursery, array, value):
    """A hold would not do: those calls would wait for it for ever."""
    await gpu.launch(slow_fill, array, value, STEPS, **ONE)
    nursery.start_soon(gpu.synchronize)
    fences = gpu._lane.fences
    await until(lambda: fences)
    await until(lambda: not fences or fences[0].has_bell)
    return bool(fences)


async def main(device):
    with trio.CancelScope() as scope:
        async with open_gpu_executor(device, abandon_on_cancel=True) as gpu:
            array, scheduler = await warm_counter(gpu), gpu._lane.scheduler
            await gpu.prepare(slow_fill, array, 0, STEPS)

            async def free():
                for pool in (scheduler.host.memory, scheduler.host.pinned):
                    await scheduler.jobs.start(pool.shrink, exclusive=True).result()

            cold = cuda.jit(bump.py_func)
            key = cold, array._layout.kind, int
            await scheduler.jobs.start(partial(scheduler.host.compile, key)).result()
            calls = (
                partial(gpu.prepare, cold, counter(), 0),
                partial(gpu.pinned_empty, 100 << 20, np.uint8),
                free,
            )
            rung = []
            for value, call in enumerate(calls, 1):
                async with trio.open_nursery() as nursery:
                    rung.append(await wait_with_a_bell(gpu, nursery, array, value))
                    await call()
                assert (await gpu.to_host(array))[0] == value
            assert any(rung), "the kernel is too short for this test"

            async with trio.open_nursery() as nursery:
                await wait_with_a_bell(gpu, nursery, array, 0)
                scope.cancel()  # the interpreter then ends before the bell rings


if __name__ == "__main__":
    begin()
    trio.run(main, sys.argv[1])
    finish()
