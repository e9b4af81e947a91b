"""What a stream gives its backend around `run_sync`, on a CPU device that has a default stream."""

import threading
import weakref

import numpy as np
import pytest
import trio
from support.common import HANG, ONE, bump, until, until_waiting, warm_counter
from support.timelines import spans_of, trace

from trio_gpu import BrokenGpuError, Timeline, open_gpu_executor
from trio_gpu._arrays import imports
from trio_gpu._arrays.exports import DEFAULT_STREAM
from trio_gpu._backends import records
from trio_gpu._backends.cpu.stream import CpuStream, CpuStreamPool
from trio_gpu._backends.interface import Refusal
from trio_gpu._runtime.queueing import add_records
from trio_gpu.testing import hold

WAIT, EVENT = records.WAIT_STREAM, records.RECORD_EVENT


class Device:
    """As on CUDA, a wait for the default stream is queued only if that has work."""

    def __init__(self):
        #: The kinds of the records that the backend has got.
        self.log = []
        self.default_stream_is_idle = threading.Event()
        self.default_stream_is_idle.set()
        self.refuses = False

    def new_stream(self, pool):
        device = self

        class Stream(CpuStream):
            handle = 1000

            def submit(self, work, background):
                if device.refuses:
                    raise Refusal("NOT_TODAY", out_of_memory=False)
                pool.check()
                for record in records.decode(work):
                    device.log.append(record.kind)
                    if record.kind != WAIT:
                        self._put(self._action(record))
                    elif not device.default_stream_is_idle.is_set():
                        self._put(lambda: device.default_stream_is_idle.wait(HANG))
                return 0

        return Stream(pool)


@pytest.fixture
def device(monkeypatch):
    device = Device()
    monkeypatch.setattr(CpuStreamPool, "take", lambda pool, _: device.new_stream(pool))
    monkeypatch.setattr(CpuStreamPool, "give_back", lambda pool, stream: None)
    monkeypatch.setattr(imports, "streams_of_caller", lambda *_: [(DEFAULT_STREAM, None)])
    monkeypatch.setattr("trio_gpu._ops.thread_settings.call_on_stream", lambda _, f, a: f(*a))
    yield device
    device.default_stream_is_idle.set()


async def test_a_lone_call_on_an_idle_stream_is_ordered_with_no_event(device, tmp_path):
    timeline = Timeline()
    async with open_gpu_executor("cpu", timeline=timeline) as gpu:
        for _ in range(3):
            device.log.clear()
            await gpu.run_sync(device.log.append, "called")
            assert device.log == ["called", WAIT]
        assert gpu.statistics().checkpoints == gpu.statistics().syncs == 3
        assert not gpu._stream.state.has_work() and not gpu._stream.resources.scheduler.busy
    assert len(spans_of(trace(timeline, tmp_path), "sync")) >= 3


async def test_a_stream_that_the_libraries_get_follows_the_default_stream_first(device):
    async with open_gpu_executor("cpu") as gpu, gpu.fork(library_stream=True) as fork:
        await fork.run_sync(device.log.append, "called")
        assert device.log == [WAIT, "called", WAIT]


async def test_work_on_the_default_stream_is_waited_for_and_keeps_its_arguments(device):
    async with open_gpu_executor("cpu") as gpu:
        arguments = [np.zeros(1)]
        alive = weakref.ref(arguments[0])
        async with trio.open_nursery() as nursery:
            queue_work = device.default_stream_is_idle.clear
            nursery.start_soon(lambda: gpu.run_sync(lambda _: queue_work(), arguments.pop()))
            await until_waiting(gpu, 1)
            nursery.cancel_scope.cancel()
        assert alive() is not None
        device.default_stream_is_idle.set()
        await gpu.synchronize()
        assert alive() is None


async def test_work_that_is_queued_during_the_call_is_waited_for(device):
    async with open_gpu_executor("cpu") as gpu, trio.open_nursery() as nursery:
        started, finish = threading.Event(), threading.Event()
        nursery.start_soon(gpu.run_sync, lambda: (started.set(), finish.wait(HANG)))
        await until(started.is_set)
        with hold(gpu):
            finish.set()
            await until_waiting(gpu, 1)


async def test_a_crowd_of_calls_cannot_fill_the_stream_with_waits(device):
    async with open_gpu_executor("cpu") as gpu, trio.open_nursery() as nursery:
        device.default_stream_is_idle.clear()
        try:
            for _ in range(1100):  # a full CPU stream breaks the executor
                nursery.start_soon(gpu.run_sync, int)
            await until_waiting(gpu, 1100)
        finally:
            device.default_stream_is_idle.set()


async def test_nothing_reaches_a_driver_that_was_locked_during_the_call(device):
    async with open_gpu_executor("cpu") as gpu, trio.open_nursery() as nursery:
        unlock, workers = threading.Event(), gpu._stream.resources.workers

        def lock():
            workers.start(lambda: unlock.wait(HANG), exclusive=True)

        nursery.start_soon(gpu.run_sync, trio.from_thread.run_sync, lock)
        await until_waiting(gpu, 1)
        meanwhile = device.log.copy()
        unlock.set()
    assert meanwhile == [] and device.log[:2] == [WAIT, EVENT]


async def test_a_call_that_was_cancelled_meanwhile_says_so_though_the_stream_is_idle(device):
    async with open_gpu_executor("cpu") as gpu:
        with trio.CancelScope() as scope:
            await gpu.run_sync(trio.from_thread.run_sync, scope.cancel)
        assert scope.cancelled_caught and EVENT not in device.log


@pytest.mark.parametrize("when", ["before", "during"])
@pytest.mark.parametrize("what", ["a fault", "a refusal"])
async def test_an_idle_stream_hides_no_failure(device, what, when):
    def fail():
        if what == "a fault":
            gpu._stream.resources.stream_pool.inject_fault()
        else:
            device.refuses = True

    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu") as gpu:
            if when == "before":
                fail()
            await gpu.run_sync(fail)
            pytest.fail("it was reported as a success")


async def test_a_lone_wait_soon_leaves_the_gil_to_a_function_that_is_running(gpu):
    async def rounds_of_a_wait():
        await gpu.synchronize()
        async with trio.open_nursery() as nursery:
            with hold(gpu):
                nursery.start_soon(gpu.synchronize)
                await until(lambda: gpu._stream.waits.alone)
                rounds = 0
                while gpu._stream.waits.alone:
                    rounds += 1
                    await trio.lowlevel.checkpoint()
        return rounds

    started, finish = threading.Event(), threading.Event()
    async with gpu.fork() as fork, trio.open_nursery() as nursery:
        alone = await rounds_of_a_wait()
        nursery.start_soon(fork.run_sync, lambda: (started.set(), finish.wait(HANG)))
        await until(started.is_set)
        beside = await rounds_of_a_wait()
        finish.set()
    assert beside < alone / 3


async def test_no_op_waits_for_company_while_a_function_could_overtake_it(device):
    def queue_as_run_does():
        device.log.clear()
        gpu._stream.enqueue_nowait(add_records, ([records.command(WAIT, 1)], ()), True)
        return device.log.copy()

    async with open_gpu_executor("cpu") as parent, parent.fork(library_stream=True) as gpu:
        assert await gpu.run_sync(trio.from_thread.run_sync, queue_as_run_does) == [WAIT]
        assert queue_as_run_does() == []
        assert (await gpu.run_sync(device.log.copy))[:1] == [WAIT]
        assert not gpu._stream.state.buffer.records


async def test_a_batch_keeps_out_of_a_locked_driver_after_a_call_has_ended(device):
    async with open_gpu_executor("cpu") as parent, parent.fork(library_stream=True) as gpu:
        counter, lock = await warm_counter(gpu), gpu._stream.lock
        await gpu.run_sync(int)
        for _ in range(12):  # enough to begin a batch
            gpu.launch_nowait(bump, counter, 0, **ONE)
        lock.acquire()
        device.log.clear()
        for _ in range(40):
            gpu.launch_nowait(bump, counter, 0, **ONE)
        submitted = device.log.copy()
        lock.release()
        await gpu.synchronize()
        assert not submitted and device.log.count(records.LAUNCH) >= 40
