"""Graphs, `run_sync`, a batcher in front of a PyTorch model, and other libraries' arrays."""

import itertools
import time
from functools import partial

import numpy as np
import trio
from numba import cuda

import trio_gpu

from .harness import check, peer, seconds, take_turns, together
from .kernels import increment
from .sizes import CROWDS
from .small_jobs import blocking, in_tasks


async def graphs(gpu, report):
    x, repeats, turns = await gpu.zeros(1024, np.float32), 10, 5

    async def hundred(context):
        for _ in range(100):
            await context.launch(increment, x, grid=4, block=256)

    graph = await gpu.capture(hundred)

    async def with_replay():
        await gpu.replay(graph)
        await gpu.synchronize()

    async def with_launch():
        await hundred(gpu)
        await gpu.synchronize()

    ways = {"replay": with_replay, "launch": with_launch}
    if numba := peer(gpu, report, "numba"):
        stream, y = cuda.stream(), cuda.to_device(np.zeros(1024, np.float32))

        async def with_numba():
            for _ in range(100):
                increment[4, 256, stream](y)
            stream.synchronize()

        ways["numba"] = with_numba
    timed = {name: partial(seconds, way, repeats) for name, way in ways.items()}
    times, each = await take_turns(timed, turns, warm_up=False), 100 * turns * (repeats + 1)
    check((await gpu.to_host(x) == 2 * each).all(), "replays and launches")
    for name, took in times.items():
        report.add(f"100 small kernels, {name}", took * 1e6, "us")
    if numba:
        check((y.copy_to_host() == each).all(), "numba")
        report.add("100 small kernels, numba / replay", times["numba"] / times["replay"], "x", 12)


async def trivial_calls(gpu, report, quick, torch):
    """`run_sync` beside a thread that calls the same function, and then waits for a stream."""
    count, turns = (20, 2) if quick else (500, 5)
    counter = itertools.count()
    stream = None
    if gpu.device.kind == "cuda":
        stream = torch.cuda.Stream() if torch else cuda.stream()

    def then_wait():
        result = next(counter)
        if stream is not None:
            stream.synchronize()
        return result

    def on_a_stream():
        with torch.cuda.stream(stream):
            return then_wait()

    async def calls(call, fn, *args):
        first = next(counter) + 1
        results = [await call(fn, *args) for _ in range(count)]
        check(results == [*range(first, first + count)], "a trivial call")

    def timed(*args):
        return seconds(partial(calls, *args), 1)

    async def on_a_library_stream():
        async with gpu.fork(library_stream=True) as fork:
            return await timed(fork.run_sync, next, counter)

    ways = {
        "run_sync": partial(timed, gpu.run_sync, next, counter),
        "run_sync with library_stream": on_a_library_stream,
        "to_thread with a sync": partial(timed, trio.to_thread.run_sync, then_wait),
    }
    if torch:
        ways["to_thread with a stream and a sync"] = partial(
            timed, trio.to_thread.run_sync, on_a_stream
        )
    rates = {
        name: report.add(f"a trivial call, {name}", count / took, "calls/s")
        for name, took in (await take_turns(ways, turns, warm_up=False)).items()
    }
    for ours, theirs, target in (
        ("run_sync", "to_thread with a sync", 1),
        ("run_sync with library_stream", "to_thread with a stream and a sync", None),
    ):
        if theirs in rates:
            ratio = rates[ours] / rates[theirs]
            report.add(f"a trivial call, {ours} / {theirs}", ratio, "x", target)


async def small_torch_jobs(gpu, report, torch):
    rows, weights = np.ones((8, 128), np.float32), torch.ones(128, 128, device="cuda")
    is_right, count = (128 * rows).tobytes().__eq__, 1024

    def job():
        return (torch.from_numpy(rows).cuda() @ weights).relu().cpu().numpy()

    ways = {"a blocking loop": partial(blocking, job, count, is_right)}
    for name, call in (("run_sync", gpu.run_sync), ("to_thread", trio.to_thread.run_sync)):
        for crowd, tasks in CROWDS.items():
            ways[f"{name}, {crowd}"] = partial(
                in_tasks, partial(call, job), tasks, count // tasks, is_right
            )
    rates = await take_turns(ways, 5)
    for name, rate in rates.items():
        report.add(f"a small PyTorch job, {name}", rate, "jobs/s")
    for crowd, tasks in CROWDS.items():
        ratio = rates[f"run_sync, {crowd}"] / rates["a blocking loop"]
        name = f"a small PyTorch job, run_sync, {crowd} / a blocking loop"
        report.add(name, ratio, "x", 0.7 if tasks == 256 else None)


async def serve(ask, inputs, expected, each):
    """Requests a second and p99 in ms, with a task for each input."""
    times, answers = [], []

    async def client(index):
        for _ in range(each):
            start = time.perf_counter()
            answers.append((index, await ask(inputs[index])))
            times.append(time.perf_counter() - start)

    start = time.perf_counter()
    await together(client, len(inputs))
    rate = len(times) / (time.perf_counter() - start)
    indices, values = zip(*answers, strict=True)
    check(np.allclose(values, expected[list(indices)], atol=1e-4), "the model's answers")
    return rate, np.percentile(times, 99) * 1e3


async def batching(gpu, report, torch):
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    )
    inputs = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    expected = model(torch.from_numpy(inputs)).detach().numpy()
    model.cuda()
    torch.cuda.synchronize()

    def infer(rows):
        with torch.inference_mode():
            return model(torch.from_numpy(rows).cuda()).cpu().numpy()

    async def infer_batch(items):
        return await gpu.run_sync(infer, np.stack(items))

    async def median_of(ask, each):
        runs = [await serve(ask, inputs, expected, each) for _ in range(4)]
        return np.median(runs[1:], axis=0)

    async with trio_gpu.open_batcher(infer_batch, max_size=256) as batcher:
        rate, p99 = await median_of(batcher.submit, 40)
    other_rate, other_p99 = await median_of(lambda row: trio.to_thread.run_sync(infer, row), 4)
    report.add("PyTorch model, 256 tasks, batcher", rate, "req/s")
    report.add("PyTorch model, 256 tasks, to_thread", other_rate, "req/s")
    report.add("PyTorch model, batcher / to_thread", rate / other_rate, "x", 10)
    report.add("PyTorch model, p99, to_thread", other_p99, "ms")
    report.add("PyTorch model, p99, batcher", p99, "ms", at_most=other_p99)


async def foreign_launch(gpu, report, name, array):
    stream, count, repeats, turns = cuda.stream(), 200, 3, 7

    async def ours():
        for _ in range(count):
            await gpu.launch(increment, array, grid=4, block=256)
        await gpu.synchronize()

    async def with_numba():
        for _ in range(count):
            increment[4, 256, stream](array)
        stream.synchronize()

    samples = [[await seconds(way, repeats) for way in (ours, with_numba)] for _ in range(turns)]
    times = np.median(samples, axis=0) / count * 1e6
    check((await gpu.to_host(array) == 2 * count * turns * (repeats + 1)).all(), name)
    report.add(f"launch with a {name} argument", times[0], "us")
    report.add(f"launch with a {name} argument, numba", times[1], "us")
    report.add(f"launch with a {name} argument, numba / ours", times[1] / times[0], "x", 2)


async def measure(gpu, report, quick):
    await graphs(gpu, report)
    torch = peer(gpu, report, "torch")
    await trivial_calls(gpu, report, quick, torch)
    if torch:
        await small_torch_jobs(gpu, report, torch)
        await batching(gpu, report, torch)
        await foreign_launch(gpu, report, "PyTorch", torch.zeros(1024, device="cuda"))
    if cupy := peer(gpu, report, "cupy"):
        await foreign_launch(gpu, report, "CuPy", cupy.zeros(1024, np.float32))
