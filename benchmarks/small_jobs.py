"""The small job: 4 KiB up, one kernel, 4 KiB down, wait."""

import itertools
import time
from functools import partial

import numpy as np
import trio
from numba import cuda

from .harness import check, peer, seconds, take_turns, together
from .kernels import add, increment, square

VALUES = np.linspace(0, 2, 1024, dtype=np.float32)
SQUARES = (VALUES * VALUES).tobytes()
BLOCKING = "PyTorch, blocking"
ONE_SYNC, A_GRAPH = "PyTorch, pinned, one sync for 256 jobs", "PyTorch, a graph for the job"
PARKING = "Trio alone, 256 tasks that park and wake"
ONE_SHAPE, NEW_SHAPES = "run, one shape", "run, a new length and grid at each call"
#: The launches in a chain.
CHAIN = 200


@cuda.jit
def reread(a, out):
    total = 0.0
    for i in range(64 * a.size):
        total += a[(i * 33 + cuda.threadIdx.x) % 1024]
    out[cuda.threadIdx.x] = total


@cuda.jit
def tally(a, out):
    for i in range(a.size):
        cuda.atomic.add(out, (i + cuda.threadIdx.x) % 32, a[i])


def ours(gpu):
    async def with_run():
        values = VALUES.copy()
        await gpu.run(square, values, grid=4, block=256)
        return values

    async def with_three_calls():
        x = await gpu.to_device(VALUES)
        await gpu.launch(square, x, grid=4, block=256)
        return await gpu.to_host(x)

    return with_run, with_three_calls


def shaped_ways(gpu, many, lone):
    """One job, with shapes that never repeat, and with the one shape that is their average."""
    longest = np.linspace(2, 4, 1999, dtype=np.float32)
    is_right = (longest * longest).tobytes().startswith

    async def job(numbers):
        number = next(numbers)
        values = longest[: 1 + number % 1999].copy()
        await gpu.run(square, values, grid=8 + number % 83, block=256)
        return values

    average = next(n for n in itertools.count(999, 1999) if n % 83 == 41)
    jobs = {
        ONE_SHAPE: partial(job, itertools.repeat(average)),
        NEW_SHAPES: partial(job, itertools.count()),
    }
    return {
        f"{name}, {crowd}": partial(in_tasks, job, tasks, each, is_right)
        for crowd, tasks, each in (("256 tasks", 256, many), ("1 task", 1, lone))
        for name, job in jobs.items()
    }


async def in_tasks(job, tasks, each, is_right=SQUARES.__eq__):
    """Jobs a second."""

    async def task(number):
        for _ in range(each):
            check(is_right((await job()).tobytes()), "a small job")

    start = time.perf_counter()
    await together(task, tasks)
    return tasks * each / (time.perf_counter() - start)


async def only_parking(tasks, each):
    """The same tasks with no GPU: each parks, and a background task wakes them all at once."""
    parked, idle, squares = [], trio.lowlevel.ParkingLot(), VALUES * VALUES

    async def wake():
        while True:
            if not parked:
                await idle.park()
            for _ in range(2):
                await trio.lowlevel.checkpoint()
            for task in parked:
                trio.lowlevel.reschedule(task)
            parked.clear()

    def refuse_to_abort(_):
        return trio.lowlevel.Abort.FAILED

    def park():
        if not parked:
            idle.unpark()
        parked.append(trio.lowlevel.current_task())
        return trio.lowlevel.wait_task_rescheduled(refuse_to_abort)

    async def job():
        values = squares.copy()
        await trio.lowlevel.checkpoint_if_cancelled()
        await park()
        return values

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wake)
        rate = await in_tasks(job, tasks, each)
        nursery.cancel_scope.cancel()
    return rate


async def blocking(job, count, is_right=SQUARES.__eq__):
    start = time.perf_counter()
    for _ in range(count):
        check(is_right(job().tobytes()), "a small job")
    return count / (time.perf_counter() - start)


def torch_job(torch):
    x = torch.from_numpy(VALUES).cuda()
    x *= x
    return x.cpu().numpy()


async def torch_ways(torch):
    """PyTorch as most write it, and as its experts do, with every buffer made beforehand."""
    pinned = [torch.empty(1024, pin_memory=True) for _ in range(256)]
    buffers = [(each, each.numpy(), torch.empty(1024, device="cuda")) for each in pinned]

    def queue(host, device):
        device.copy_(host, non_blocking=True)
        device.mul_(device)
        host.copy_(device, non_blocking=True)

    async def with_one_sync(rounds=8):
        start = time.perf_counter()
        for _ in range(rounds):
            for host, view, device in buffers:
                view[:] = VALUES
                queue(host, device)
            torch.cuda.synchronize()
            for _, view, _ in buffers:
                check(view.copy().tobytes() == SQUARES, "a small job")
        return rounds * len(buffers) / (time.perf_counter() - start)

    await with_one_sync(1)
    graph, (host, view, device) = torch.cuda.CUDAGraph(), buffers[0]
    with torch.cuda.graph(graph):
        queue(host, device)

    def with_a_graph():
        view[:] = VALUES
        graph.replay()
        torch.cuda.synchronize()
        return view.copy()

    return {
        ONE_SYNC: with_one_sync,
        A_GRAPH: partial(blocking, with_a_graph, 2000),
        BLOCKING: partial(blocking, partial(torch_job, torch), 2000),
    }


async def peers(gpu, report, torch):
    ways = await torch_ways(torch) if torch else {}
    if cupy := peer(gpu, report, "cupy"):

        def with_cupy():
            x = cupy.asarray(VALUES)
            x *= x
            return x.get()

        ways["CuPy, blocking"] = lambda: blocking(with_cupy, 2000)
    if peer(gpu, report, "numba"):
        stream = cuda.stream()

        def with_numba():
            x = cuda.to_device(VALUES, stream=stream)
            square[4, 256, stream](x)
            result = x.copy_to_host(stream=stream)
            stream.synchronize()
            return result

        ways["numba, blocking"] = lambda: blocking(with_numba, 400)
    return ways


def numba_in_threads():
    """Generous to numba: each task has its stream and its buffers ready."""
    ready = [
        (cuda.pinned_array_like(VALUES), cuda.device_array_like(VALUES), cuda.stream())
        for _ in range(256)
    ]

    async def with_to_thread():
        pinned, x, stream = buffers = ready.pop()
        pinned[:] = VALUES
        x.copy_to_device(pinned, stream=stream)
        square[4, 256, stream](x)
        x.copy_to_host(pinned, stream=stream)
        await trio.to_thread.run_sync(stream.synchronize)
        result = np.array(pinned)
        ready.append(buffers)
        return result

    return with_to_thread


async def cliff(gpu, kernel):
    """How much longer `run` takes than the three calls."""
    ones = np.ones(1024, np.float32)
    expected = 64 * 1024 if kernel is reread else 1024

    async def with_run():
        out = np.zeros(32, np.float32)
        await gpu.run(kernel, ones, out, grid=1, block=32)
        check((out == expected).all(), kernel.__name__)

    async def with_calls():
        x, out = await gpu.to_device(ones), await gpu.to_device(np.zeros(32, np.float32))
        await gpu.launch(kernel, x, out, grid=1, block=32)
        check((await gpu.to_host(out) == expected).all(), kernel.__name__)

    return await seconds(with_run, 15) / await seconds(with_calls, 15)


async def compare_chains(report, quick, what, chains, target):
    """Each chain makes its calls and waits. Returns how many calls each has made in all."""
    repeats, turns = (3, 2) if quick else (15, 5)
    ways = {name: partial(seconds, chain, repeats) for name, chain in chains.items()}
    rates = {
        name: report.add(f"{what}, {name}", CHAIN / took, "calls/s")
        for name, took in (await take_turns(ways, turns, warm_up=False)).items()
    }
    if "PyTorch" in rates:
        ratio = rates["launch_nowait"] / rates["PyTorch"]
        report.add(f"{what}, launch_nowait / PyTorch", ratio, "x", target)
    return CHAIN * turns * (repeats + 1)


async def chains(gpu, report, quick, torch):
    """Launches from one task, and then a wait."""
    x = await gpu.zeros(1024, np.float32)
    await gpu.prepare(increment, x)

    async def with_launch_nowait():
        for _ in range(CHAIN):
            gpu.launch_nowait(increment, x, grid=4, block=256)
        await gpu.synchronize()

    async def with_launch():
        for _ in range(CHAIN):
            await gpu.launch(increment, x, grid=4, block=256)
        await gpu.synchronize()

    ways = {"launch_nowait": with_launch_nowait, "launch": with_launch}
    if torch:
        tensor = torch.zeros(1024, device="cuda")
        one = torch.ones_like(tensor)

        async def with_torch():
            for _ in range(CHAIN):
                tensor.add_(one)
            torch.cuda.synchronize()

        ways["PyTorch"] = with_torch
    each = await compare_chains(report, quick, f"a chain of {CHAIN}", ways, 1.5)
    check((await gpu.to_host(x) == 2 * each).all(), "a chain of launches")
    if torch:
        check((tensor == each).all(), "a chain of PyTorch calls")


async def chains_of_tensors(gpu, report, quick, torch):
    """Each sum is a term of the next, so the last shows that every one was made, in order."""
    a, b, c = (torch.full((1024,), value, device="cuda") for value in (0.0, 1.0, 0.0))
    torch.cuda.synchronize()
    await gpu.prepare(add, a, b, c)

    async def with_launch_nowait():
        for _ in range(CHAIN // 2):
            gpu.launch_nowait(add, a, b, c, grid=4, block=256)
            gpu.launch_nowait(add, c, b, a, grid=4, block=256)
        await gpu.synchronize()

    async def with_torch():
        for _ in range(CHAIN // 2):
            torch.add(a, b, out=c)
            torch.add(c, b, out=a)
        torch.cuda.synchronize()

    ways = {"launch_nowait": with_launch_nowait, "PyTorch": with_torch}
    each = await compare_chains(report, quick, f"a chain of {CHAIN} on three tensors", ways, 1)
    check((a == 2 * each).all(), "a chain on three tensors")


async def measure(gpu, report, quick):
    with_run, with_three_calls = ours(gpu)
    many, lone = (2, 50) if quick else (50, 2000)
    torch = peer(gpu, report, "torch")
    ways = {
        "run, 256 tasks": lambda: in_tasks(with_run, 256, many),
        "three calls, 256 tasks": lambda: in_tasks(with_three_calls, 256, many),
        "run, 1 task": lambda: in_tasks(with_run, 1, lone),
        "three calls, 1 task": lambda: in_tasks(with_three_calls, 1, lone),
        PARKING: lambda: only_parking(256, many),
    }
    ways |= shaped_ways(gpu, many, lone)
    if gpu.device.kind == "cuda":
        threaded = numba_in_threads()
        ways["numba, to_thread per sync, 256 tasks"] = lambda: in_tasks(threaded, 256, 2)
    ways |= await peers(gpu, report, torch)
    rates = await take_turns(ways, 1 if quick else 5)
    for name, rate in rates.items():
        report.add(name, rate, "jobs/s")
    for name, other, target in (
        ("run, 256 tasks", BLOCKING, 4.5),
        ("run, 256 tasks", ONE_SYNC, 2.3),
        ("run, 256 tasks", PARKING, 0.55),
        ("run, 256 tasks", "numba, to_thread per sync, 256 tasks", 25),
        ("three calls, 256 tasks", BLOCKING, 2),
        ("three calls, 256 tasks", "numba, blocking", 6),
        ("run, 1 task", BLOCKING, 1.5),
        ("run, 1 task", A_GRAPH, 1),
    ):
        if other in rates:
            report.add(f"{name} / {other}", rates[name] / rates[other], "x", target)
    for crowd in "256 tasks", "1 task":
        ratio = rates[f"{NEW_SHAPES}, {crowd}"] / rates[f"{ONE_SHAPE}, {crowd}"]
        report.add(f"{NEW_SHAPES} / one shape, {crowd}", ratio, "x", 0.85)
    await chains(gpu, report, quick, torch)
    for kernel, what in ((reread, "rereads its input"), (tally, "uses atomics")):
        name = f"time of run / three calls, kernel that {what}"
        report.add(name, await cliff(gpu, kernel), "x", at_most=1.5)
    if torch:
        await chains_of_tensors(gpu, report, quick, torch)

    if gpu.device.kind == "cpu":
        x = await gpu.zeros(1 << 22, np.float32)
        took = await seconds(lambda: gpu.run(square, x, grid=x.size // 256, block=256), 3)
        report.add(
            "a simple kernel on the CPU device", took / x.size * 1e9, "ns/thread", at_most=100
        )
