"""How long the loop and other tasks are held up, and what waiting costs."""

import itertools
import statistics
import time
from functools import partial

import numpy as np
import trio
from numba import cuda

from trio_gpu._ops.binding import Call

from .harness import MIB, check, label, seconds
from .kernels import increment, spin, spin_everywhere, square, steps_per_second

_offsets = itertools.count(1)


def cold_kernel():
    offset = next(_offsets)

    @cuda.jit
    def kernel(a):
        a[0] = offset

    return kernel, offset


async def longest_gap(async_fn):
    """In ms, between the beats of a task that asks to run every millisecond."""
    beats = []

    async def heartbeat():
        while True:
            beats.append(time.perf_counter())
            await trio.sleep(1e-3)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(heartbeat)
        await trio.sleep(5e-3)
        result = await async_fn()  # dropped later: freeing a large array is the caller's own cost
        await trio.sleep(5e-3)
        nursery.cancel_scope.cancel()
    del result
    return max(np.diff(beats)) * 1e3


def blocking_cases(gpu, context, size):
    """Each gets ready, and returns what is to be done while a long kernel runs."""
    small, large = np.ones(1024, np.float32), np.ones(size // 64, np.uint8)
    huge = np.ones(size, np.uint8)

    async def drop(make):
        arrays = [await make(1024, np.float32) for _ in range(25)]

        async def case():
            arrays.clear()

        return case

    async def copy_down(source):
        x = await gpu.to_device(source)

        async def case():
            result = await context.to_host(x)
            check((result[::4099] == 1).all(), "to_host")
            return result

        return case

    async def copy_up(source):
        return lambda: context.to_device(source)

    async def first_launch(compiled):
        (kernel, offset), x = cold_kernel(), await gpu.zeros(1, np.int64)
        if compiled:  # no public call compiles without loading
            call = Call(gpu._stream, kernel, (x,), True)
            call.configure(1, 1, 0)
            work = partial(call.kernel.compile, call.signature)
            await gpu._stream.resources.workers.start(work).result()

        async def case():
            await context.launch(kernel, x, grid=1, block=1)
            check((await context.to_host(x))[0] == offset, "a cold kernel")

        return case

    async def launches():
        x = await gpu.zeros(32, np.int64)
        await gpu.prepare(increment, x)

        async def case():
            for _ in range(1500):
                await context.launch(increment, x, grid=1, block=32)
            check((await context.to_host(x) == 1500).all(), "1,500 launches")

        return case

    async def pin():
        return lambda: context.pinned_empty(size // 4, np.uint8)

    return {
        "drop 25 device arrays": lambda: drop(gpu.empty),
        "drop 25 pinned arrays": lambda: drop(gpu.pinned_empty),
        "copy 4 KiB to ordinary memory": lambda: copy_down(small),
        "copy 16 MiB from ordinary memory": lambda: copy_up(large),
        "load a module": lambda: first_launch(True),
        "compile and load": lambda: first_launch(False),
        "queue 1,500 launches": launches,
        "pin 256 MiB": pin,
        "copy 1 GiB up": lambda: copy_up(huge),
        "copy 1 GiB down": lambda: copy_down(huge),
    }


def numba_cases(stream, size):
    small, huge = np.ones(1024, np.float32), np.ones(size, np.uint8)
    x, big = cuda.to_device(small), cuda.to_device(huge)
    cell = cuda.device_array(1, np.int64)
    square[4, 256, stream](x)

    def drop(make):
        return [make(1024, np.float32) for _ in range(25)].clear

    def first_launch(compiled):
        kernel, _ = cold_kernel()
        if compiled:
            kernel = cuda.dispatcher._Kernel(kernel.py_func, (cell._numba_type_,))
            kernel.library.get_cubin()
            core = cuda.cudadrv.driver._to_core_stream(stream)
            return lambda: kernel.launch((cell,), (1, 1, 1), (1, 1, 1), core)
        return lambda: kernel[1, 1, stream](cell)

    return {
        "drop 25 device arrays": lambda: drop(cuda.device_array),
        "drop 25 pinned arrays": lambda: drop(cuda.pinned_array),
        "copy 4 KiB to ordinary memory": lambda: lambda: x.copy_to_host(stream=stream),
        "copy 16 MiB from ordinary memory": lambda: (
            lambda: big[: size // 64].copy_to_device(huge[: size // 64], stream=stream)
        ),
        "load a module": lambda: first_launch(True),
        "compile and load": lambda: first_launch(False),
        "queue 1,500 launches": lambda: lambda: [square[4, 256, stream](x) for _ in range(1500)],
        "pin 256 MiB": lambda: lambda: cuda.pinned_array(size // 4, np.uint8),
        "copy 1 GiB up": lambda: lambda: big.copy_to_device(huge, stream=stream),
        "copy 1 GiB down": lambda: lambda: big.copy_to_host(stream=stream),
    }


async def heartbeats(gpu, report, quick, steps):
    """Meanwhile a task runs small jobs, so that a call which blocks in the driver would show."""
    size, cell = 1 << (20 if quick else 30), await gpu.zeros(1, np.float64)

    async def small_jobs():
        async with gpu.fork() as fork:
            while True:
                await fork.run(square, np.ones(1024, np.float32), grid=4, block=256)
                await trio.sleep(1e-3)

    await gpu.prepare(square, np.ones(1024, np.float32))
    async with gpu.fork() as context, trio.open_nursery() as nursery:
        nursery.start_soon(small_jobs)
        for name, get_ready in blocking_cases(gpu, context, size).items():
            case = await get_ready()
            await gpu.synchronize()
            await context.launch(spin, cell, steps, grid=1, block=1)
            bound = 100 if name == "compile and load" else 10
            report.add(f"heartbeat gap: {name}", await longest_gap(case), "ms", at_most=bound)
            await context.synchronize()
        nursery.cancel_scope.cancel()
    if gpu.device.kind != "cuda":
        report.skip("numba", "needs a GPU")
        return
    stream, cell = cuda.stream(), cuda.to_device(np.zeros(1))
    spin[1, 1, stream](cell, 1)
    for name, get_ready in numba_cases(stream, size).items():
        blocking_case = get_ready()

        async def case(blocking_case=blocking_case):
            return blocking_case()

        spin[1, 1, stream](cell, steps)
        report.add(f"heartbeat gap, plain numba: {name}", await longest_gap(case), "ms")
        stream.synchronize()


async def share_of_a_core(async_fn):
    """In percent. The process's clock counts every thread, native ones and the driver's too."""
    start, cpu = time.perf_counter(), time.process_time()
    await async_fn()
    return 100 * (time.process_time() - cpu) / (time.perf_counter() - start)


async def waiting(gpu, report, quick, second):
    cell, duration = await gpu.zeros(1, np.float64), 0.05 if quick else 0.5
    steps, name = int(duration * second), "CPU used while waiting for a 500 ms kernel"
    share = await share_of_a_core(lambda: gpu.run(spin, cell, steps, grid=1, block=1))
    report.add(name, share, "%", at_most=5)

    # One download fits in its staging, and the other goes through that as through a ring.
    for size in (MIB,) if quick else (16 * MIB, 256 * MIB):
        x, out = await gpu.zeros(size, np.uint8), np.empty(size, np.uint8)
        await gpu.to_host(x, out=out)  # pinning the staging is work, not waiting
        await gpu.to_device(7, out=x)
        await gpu.launch(spin, cell, steps, grid=1, block=1)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(gpu.to_host, x, out=out))
            # So is the copy itself. The count therefore ends before the kernel does.
            share = await share_of_a_core(lambda: trio.sleep(0.8 * duration))
        check((out == 7).all(), "a download behind a kernel")
        report.add(f"{name}, with a download of {label(size)} behind it", share, "%", at_most=5)


async def overlap(gpu, report, quick, second):
    cells = [await gpu.zeros(1, np.float64) for _ in range(2)]

    def spinning(cell, duration):
        return lambda context: context.run(spin, cell, int(duration * second), grid=1, block=1)

    scale = 0.1 if quick else 1
    jobs = [spinning(cell, 0.1 * scale) for cell in cells]
    report.add("one 100 ms kernel", await seconds(lambda: jobs[0](gpu), 3) * 1e3, "ms")
    took = await seconds(lambda: gpu.gather(*jobs, overlap=True), 3)
    report.add("two 100 ms kernels, overlap=True", took * 1e3, "ms", at_most=110)

    times, ended = [], trio.Event()

    async def long_job(context):
        await spinning(cells[0], 0.5 * scale)(context)
        ended.set()

    async def small_jobs(context):
        while not ended.is_set():
            values, start = np.full(1024, 3, np.float32), time.perf_counter()
            await context.run(square, values, grid=4, block=256)
            times.append(time.perf_counter() - start)
            check((values == 9).all(), "a small job beside a long one")

    await gpu.gather(long_job, small_jobs, overlap=True)
    name = "small job on a fork beside a 500 ms kernel, p99"
    report.add(name, np.percentile(times, 99) * 1e3, "ms", at_most=1)

    async def waits(forked):
        for _ in range(500):
            if forked:
                async with gpu.fork() as fork:
                    await fork.synchronize()
            else:
                await gpu.synchronize()

    extra = [
        await seconds(lambda: waits(True), 1) - await seconds(lambda: waits(False), 1)
        for _ in range(3)
    ]
    name = "entering and leaving a fork, beyond its wait"
    report.add(name, statistics.median(extra) / 500 * 1e6, "us", at_most=50)


async def priorities(gpu, report, quick):
    """A small job beside 100 ms kernels, whose short blocks leave no room on the GPU."""
    cell, shape = await gpu.zeros(1, np.float64), {"block": 32 if quick else 1024}
    blocks = 100 if quick else 20_000
    took = await seconds(lambda: gpu.run(spin_everywhere, cell, 500, grid=blocks, **shape), 1)
    blocks = max(int(blocks * (0.01 if quick else 0.1) / took), 1)

    async def p99(priority):
        times = []
        async with gpu.fork() as busy, gpu.fork(priority=priority) as fork:
            for _ in range(5):
                await busy.launch(spin_everywhere, cell, 500, grid=blocks, **shape)
                ended = busy.record()
                await trio.sleep(1e-3)
                while True:
                    values, start = np.full(1024, 3, np.float32), time.perf_counter()
                    await fork.run(square, values, grid=4, block=256)
                    times.append(time.perf_counter() - start)
                    check((values == 9).all(), "a small job beside a full GPU")
                    if ended.is_set():
                        break
        return np.percentile(times, 99) * 1e3

    name = "small job beside a 100 ms kernel that fills the GPU, p99"
    report.add(name, await p99(None), "ms")
    report.add(f"{name}, priority -5", await p99(-5), "ms", at_most=1)


async def large_copies(gpu, report, quick):
    data = np.arange(1 << (18 if quick else 27))
    x, back = await gpu.empty(data.shape, data.dtype), np.empty_like(data)

    async def up():
        await gpu.to_device(data, out=x)
        await gpu.synchronize()

    rate = report.add(
        "1 GiB of ordinary memory, up", data.nbytes / await seconds(up, 5) / 1e9, "GB/s"
    )
    took = await seconds(lambda: gpu.to_host(x, out=back), 5)
    check(np.array_equal(data, back), "a large copy")
    report.add("1 GiB of ordinary memory, down", data.nbytes / took / 1e9, "GB/s")
    if gpu.device.kind == "cuda":
        theirs = cuda.device_array_like(data)

        async def with_numba():
            cuda.to_device(data, to=theirs)
            cuda.synchronize()

        other = data.nbytes / await seconds(with_numba, 3) / 1e9
        report.add("1 GiB of ordinary memory, up, numba", other, "GB/s")
        report.add("1 GiB up / numba", rate / other, "x", 1.5)


async def measure(gpu, report, quick):
    second = await steps_per_second(gpu)
    await heartbeats(gpu, report, quick, int(second * (0.01 if quick else 0.1)))
    await waiting(gpu, report, quick, second)
    await overlap(gpu, report, quick, second)
    await priorities(gpu, report, quick)
    await large_copies(gpu, report, quick)
