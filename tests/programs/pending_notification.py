"""pending_notification.py DEVICE: what waits for the whole GPU, behind a host function."""

import sys
from functools import partial

import numpy as np
import trio
from numba import cuda
from support.common import (
    ONE,
    begin,
    bump,
    counter,
    finish,
    notification_is_queued,
    until,
    warm_counter,
)
from support.kernels import slow_fill

from trio_gpu import open_gpu_executor
from trio_gpu._compilers import kernel_for

STEPS = 50_000_000


async def wait_with_a_notification(gpu, nursery, array, value):
    """A hold would not do: those calls would wait for it for ever."""
    await gpu.launch(slow_fill, array, value, STEPS, **ONE)
    nursery.start_soon(gpu.synchronize)
    pending = gpu._stream.state.submissions
    await until(lambda: pending)
    await until(lambda: not pending or notification_is_queued(gpu))
    return bool(pending)


async def main(device):
    with trio.CancelScope() as scope:
        async with open_gpu_executor(device, abandon_on_cancel=True) as gpu:
            array, resources = await warm_counter(gpu), gpu._stream.resources
            await gpu.prepare(slow_fill, array, 0, STEPS)

            async def free():
                for pool in (resources.device.memory, resources.device.pinned):
                    await resources.workers.start(pool.shrink, exclusive=True).result()

            cold = cuda.jit(bump.py_func)
            kernel = kernel_for(resources.device, cold)
            signature = kernel.signature([array._layout.array_type(), int])
            await resources.workers.start(partial(kernel.compile, signature)).result()
            calls = (
                partial(gpu.prepare, cold, counter(), 0),
                partial(gpu.pinned_empty, 100 << 20, np.uint8),
                free,
            )
            notified = []
            for value, call in enumerate(calls, 1):
                async with trio.open_nursery() as nursery:
                    notified.append(await wait_with_a_notification(gpu, nursery, array, value))
                    await call()
                assert (await gpu.to_host(array))[0] == value
            assert any(notified), "the kernel is too short for this test"

            async with trio.open_nursery() as nursery:
                await wait_with_a_notification(gpu, nursery, array, 0)
                scope.cancel()  # the interpreter then ends before the notification comes


if __name__ == "__main__":
    begin()
    trio.run(main, sys.argv[1])
    finish()
