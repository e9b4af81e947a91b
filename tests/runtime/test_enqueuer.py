"""The order in which work gets in, what counts against its bounds, and what it costs."""

import contextlib
import hashlib
import threading

import numpy as np
import pytest
import trio
import trio.testing
from numba import cuda
from support.cards import H100, on_cards
from support.common import HANG, ONE, bump, limit_staging, until, until_waiting, warm_counter
from support.kernels import cold_add, copy

from trio_gpu import BrokenGpuError, crypto, open_gpu_executor
from trio_gpu._backends import records
from trio_gpu._core import limits
from trio_gpu._ops import staged
from trio_gpu.testing import hold


@cuda.jit
def note(log, value):
    """The first item counts the others."""
    log[0] += 1
    log[log[0]] = value


@pytest.fixture
async def log(gpu, monkeypatch):
    """For `note`, on a stream that has room for only a few operations."""
    array = await gpu.zeros(1000, np.int64)
    await gpu.run(note, array, 0, **ONE)
    await gpu.to_device(0, out=array)
    await gpu.to_host(array)
    monkeypatch.setattr(limits, "DEEP", 8)
    return array


async def notes(gpu, log):
    found = await gpu.to_host(log)
    return found[1 : 1 + found[0]].tolist()


def chain(gpu, log, count, value=0):
    for _ in range(count):
        gpu.launch_nowait(note, log, value, **ONE)


async def test_calls_that_wait_for_room_get_it_in_the_order_of_their_arrival(gpu, log):
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            chain(gpu, log, 8)
            for value in range(1, 61):
                call = gpu.run if value % 3 else gpu.launch
                nursery.start_soon(lambda call=call, value=value: call(note, log, value, **ONE))
                await until_waiting(gpu, value)
    assert await notes(gpu, log) == [0] * 8 + list(range(1, 61))


async def test_one_that_leaves_the_line_disturbs_no_other(gpu, log):
    scopes = [trio.CancelScope() for _ in range(6)]

    async def launch(value):
        with scopes[value - 1]:
            await gpu.launch(note, log, value, **ONE)

    async with trio.open_nursery() as nursery:
        with hold(gpu):
            chain(gpu, log, 8)
            for value in range(1, 7):
                nursery.start_soon(launch, value)
                await until_waiting(gpu, value)
            scopes[0].cancel()
            scopes[3].cancel()
    assert (await notes(gpu, log))[8:] == [2, 3, 5, 6]


@pytest.mark.parametrize("way", ["launch", "run", "to_host", "to_device", "zeros", "replay"])
async def test_a_call_in_the_line_goes_before_a_later_launch_nowait(gpu, log, way):
    """So chains that keep the stream full for ever starve nobody."""
    graph = await gpu.capture(lambda recorder: recorder.launch(note, log, 1, **ONE))
    call = {
        "launch": lambda: gpu.launch(note, log, 1, **ONE),
        "run": lambda: gpu.run(note, log, 1, **ONE),
        "to_host": lambda: gpu.to_host(log),
        "to_device": lambda: gpu.to_device(np.ones(4)),
        "zeros": lambda: gpu.zeros(4, np.int64),
        "replay": lambda: gpu.replay(graph),
    }[way]
    enqueuer = gpu._stream.enqueuer
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            chain(gpu, log, 20)
            nursery.start_soon(call)
            await until(lambda: enqueuer.line or not nursery.child_tasks)
            chain(gpu, log, 20, 2)
            assert not enqueuer.line
    found = await notes(gpu, log)
    assert found == sorted(found) and len(found) == 40 + (way in ("launch", "run", "replay"))


async def test_only_launches_that_will_run_count_against_the_backlog(gpu, log, monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG", 10)
    cold = cuda.jit(note.py_func)
    with hold(gpu):
        chain(gpu, log, 7)  # the hold is the eighth
        for _ in range(30):
            gpu.launch_nowait(note, log, 1, grid=0, block=1)
            with pytest.raises(trio.WouldBlock, match="prepare"):
                gpu.launch_nowait(cold, log, 1, **ONE)
            with pytest.raises(ValueError, match="block"):
                gpu.launch_nowait(note, log, 1, grid=1, block=4096)
            gpu.wait_event(gpu.record())
        assert gpu._stream.state.backlog == 0
        chain(gpu, log, 10, 2)
        with pytest.raises(trio.WouldBlock, match="10 operations"):
            chain(gpu, log, 1, 3)
    assert await notes(gpu, log) == [0] * 7 + [2] * 10
    assert gpu._stream.state.backlog == 0


@on_cards(H100)
async def test_all_that_launch_nowait_accepts_is_in_the_stream_that_a_user_has(gpu, driver):
    """Anything that stayed in our buffers could be overtaken by a launch by hand."""
    counter, accepted = await warm_counter(gpu), 0
    await gpu.run(bump, counter, 0, **ONE)
    handle = int(gpu.stream.handle)
    driver.clear()
    with driver.stall(handle), pytest.raises(trio.WouldBlock, match="by hand"):
        while accepted < 2 * limits.DEEP:
            gpu.launch_nowait(bump, counter, 0, **ONE)
            accepted += 1
            assert accepted % 37 or len(driver.launches) == accepted
    assert len(driver.launches) == accepted > limits.DEEP // 2


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
@pytest.mark.parametrize("size", [2, staged.INLINE // 4])
@pytest.mark.parametrize("way", ["run", "to_device", "to_device on a fork"])
async def test_a_pinned_array_is_read_after_an_earlier_copy_to_it(gpu, way, size, step):
    pinned, found = await gpu.pinned_empty(size * step, np.int64), np.zeros(2, np.int64)
    sevens = await gpu.to_device(np.full(size * step, 7))

    async def read():
        if way == "run":
            await gpu.run(copy, found, pinned[::step], grid=1, block=2)
            return
        async with gpu.fork() if "fork" in way else contextlib.nullcontext(gpu) as reader:
            found[:] = (await reader.to_host(await reader.to_device(pinned[::step])))[:2]

    await read()
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            nursery.start_soon(lambda: gpu.to_host(sevens, out=pinned))
            await until_waiting(gpu, 1)
            nursery.start_soon(read)
            await until_waiting(gpu, 2)
    assert found.tolist() == [7, 7]


async def test_each_of_many_events_is_looked_at_only_a_few_times(gpu):
    """A profiler cannot see into compiled code, so this counts the calls of each one's check."""
    looks, count = [], 600
    async with gpu.fork() as leader, gpu.fork() as follower:
        with hold(leader):
            for _ in range(count):
                for context in (leader, follower):
                    context._stream.state.buffer.checks.append(lambda: looks.append(None))
                follower.wait_event(leader.record())
                last = follower.record()
        await last.wait()
    assert 2 * count <= len(looks) <= 4 * count


async def test_a_cold_kernel_is_compiled_by_one_job_for_all_grids(gpu):
    go, compiles, workers = threading.Event(), [], gpu._stream.resources.workers
    cold = cold_add(lambda: compiles.append(go.wait(HANG)))
    targets = [np.zeros(size) for size in range(1, 51)]
    async with trio.open_nursery() as nursery:
        try:
            for target in targets:
                nursery.start_soon(lambda t=target: gpu.run(cold, t, 1, grid=t.size, block=1))
            await until(lambda: workers.preparing == len(targets))
            assert len(workers.running) == 1
        finally:
            go.set()
    assert len(compiles) == 1 and all(target.all() for target in targets)


@pytest.mark.parametrize("shield", [False, True])
async def test_a_fault_that_is_met_on_behalf_of_a_task_in_the_line_reaches_them_all(shield):
    """The fault cancels the block, and with it the very task whose op is being run."""
    raised = []

    def meet_a_fault(stream, buffer, operand):
        stream.resources.stream_pool.inject_fault()
        buffer.add(records.fill(counter._address, b"\0", 1))

    async def wait_in_line():
        with trio.CancelScope(shield=shield), trio.fail_after(HANG):
            try:
                await gpu._stream.enqueuer.join_line(meet_a_fault, None, False)
            except BaseException as error:
                raised.append(type(error))
                raise

    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu", abandon_on_cancel=True) as gpu:
            counter = await warm_counter(gpu)
            async with trio.open_nursery() as nursery:
                for _ in range(3):
                    nursery.start_soon(wait_in_line)
    assert len(raised) == 3 and set(raised) <= {BrokenGpuError, trio.Cancelled}


@pytest.mark.parametrize("spare", [64, 256, 512])
async def test_an_op_that_takes_staging_twice_is_not_stopped_by_its_own(gpu, monkeypatch, spare):
    """It would give the first piece back, be woken by that, and so spin until the stream moved."""

    async def digest():
        assert await crypto.sha256(gpu, b"abc") == hashlib.sha256(b"abc").digest()

    await digest()
    limit_staging(monkeypatch, 4096 + spare)
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            await gpu.to_device(np.zeros(4096, np.uint8))
            nursery.start_soon(digest)
            await trio.testing.wait_all_tasks_blocked()
            assert gpu.statistics().tasks_waiting == 1
