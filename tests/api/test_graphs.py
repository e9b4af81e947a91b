"""`capture` and `replay`."""

import numpy as np
import pytest
import trio
from support.kernels import add, add_to

import trio_gpu
from trio_gpu import crypto


async def test_a_graph_runs_when_replayed_and_not_before(gpu):
    x, calls = await gpu.zeros(300, np.int64), []
    pinned = await gpu.pinned_empty(2, np.int64)

    async def body(recorder, amount):
        calls.append(amount)
        scratch = await recorder.zeros(300, np.int64)
        await recorder.to_device(x, out=scratch)
        await recorder.to_device(2**40, out=scratch[:3])
        await recorder.to_device(pinned, out=scratch[3:5])
        await recorder.gather(*[lambda recorder: add_to(recorder, scratch, amount)] * 2)
        await recorder.to_device(scratch, out=x)

    graph = await gpu.capture(body, 5)
    assert not (await gpu.to_host(x)).any()
    pinned[:] = 100
    await gpu.replay(graph)
    async with gpu.fork() as fork:
        await fork.replay(graph)
    assert (await gpu.to_host(x)).tolist() == [2**40 + 10] * 3 + [110] * 2 + [20] * 295
    assert (calls, gpu.statistics().launches) == ([5], 2)


async def test_a_graph_keeps_its_arrays_and_outlives_its_executor(gpu, gpu_device):
    async with trio_gpu.open_gpu_executor(gpu_device) as first:
        x, y = await first.to_device(np.arange(4)), await first.empty(4, np.int64)
        graph = await first.capture(lambda recorder, x: recorder.to_device(x, out=y), x)
    del x
    assert first.statistics().device_bytes == 64
    await gpu.zeros(4, np.int64)
    await gpu.replay(graph)
    del graph
    assert (await gpu.to_host(y)).tolist() == [0, 1, 2, 3]
    assert first.statistics().device_bytes == 32


async def test_other_tasks_use_the_gpu_during_a_capture(gpu):
    x, halfway, done = await gpu.zeros(1, np.int64), trio.Event(), trio.Event()

    async def body(recorder):
        await add_to(recorder, x, 10)
        halfway.set()
        await done.wait()

    async def other(gpu):
        await halfway.wait()
        await add_to(gpu, x)
        assert await gpu.to_host(x) == 1
        done.set()

    graph, _ = await gpu.gather(lambda gpu: gpu.capture(body), other)
    await gpu.replay(graph)
    assert await gpu.to_host(x) == 11


@pytest.mark.cuda
async def test_a_graph_outlives_the_stream_that_made_its_array(gpu):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        theirs = cupy.ones(4, np.int64)
        graph = await gpu.capture(add_to, theirs)
    await gpu.replay(graph)
    assert (await gpu.to_host(theirs) == 2).all()


async def test_a_capture_that_records_nothing_is_refused(gpu):
    x = await gpu.zeros(4, np.int64)
    for body in (lambda _: add_to(gpu, x), lambda recorder: recorder.empty(4, np.int64)):
        with pytest.raises(ValueError, match=r"recorded no work.*recorder"):
            await gpu.capture(body)


async def test_what_cannot_be_captured(gpu):
    x, recorders = await gpu.zeros(4, np.int64), []

    async def stream(recorder):
        return recorder.stream

    for body in (
        stream,
        lambda recorder: recorder.synchronize(),
        lambda recorder: recorder.to_host(x),
        lambda recorder: recorder.to_device(np.zeros(4)),
        lambda recorder: recorder.to_device(np.zeros(5_000_000)),
        lambda recorder: recorder.run(add, x, 1, grid=1, block=1),
        lambda recorder: recorder.run_sync(int),
        lambda recorder: recorder.trim(),
        lambda recorder: recorder.fork().__aenter__(),
        lambda recorder: recorder.gather(lambda _: trio.sleep(0), overlap=True),
    ):
        with pytest.raises(RuntimeError, match="cannot be captured"):
            await gpu.capture(body)

    async def keep(recorder):
        recorders.append(recorder)
        await add_to(recorder, x)

    await gpu.replay(await gpu.capture(keep))
    with pytest.raises(trio.ClosedResourceError):
        await add_to(recorders[0], x)
    with pytest.raises(TypeError, match="capture"):
        await gpu.replay(keep)


async def test_a_graphs_arrays_show_no_plaintext_before_its_first_replay(gpu):
    cipher, arrays = crypto.Cobblestone(bytes(16)), []
    sealed = await gpu.to_device(await cipher.encrypt(gpu, b"private" * 1000))
    await cipher.decrypt(gpu, sealed)
    await gpu.synchronize()

    async def allocate(recorder):
        arrays.extend([await recorder.zeros(7000, np.uint8) for _ in range(4)])

    await gpu.capture(allocate)
    for array in arrays:
        assert b"private" not in (await gpu.to_host(array)).tobytes()
