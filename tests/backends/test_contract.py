"""What `_backends.interface` promises, of whichever device is under test."""

import contextlib
import ctypes
import os
import select
import struct
import time

import numpy as np
import pytest
import trio
from numba import cuda
from support.common import HANG
from support.records import launch_record

import trio_gpu
from trio_gpu._backends import records
from trio_gpu._backends.records import command
from trio_gpu._compilers.parameters import Part

SIZE = 4096


@cuda.jit
def fold(out, digit):
    """Each launch appends a digit, so the result spells the order of the launches."""
    if cuda.grid(3) == (0, 0, 0):
        out[0] = out[0] * 10 + digit
        out[1], out[2], out[3] = cuda.gridDim.x, cuda.gridDim.y, cuda.gridDim.z
        out[4], out[5], out[6] = cuda.blockDim.x, cuda.blockDim.y, cuda.blockDim.z


def until(condition):
    deadline = time.monotonic() + HANG
    while not condition():
        assert time.monotonic() < deadline
        os.sched_yield()


@pytest.fixture(scope="module")
def device(gpu_device):
    async def main():
        async with trio_gpu.open_gpu_executor(gpu_device) as gpu:
            await gpu.prepare(fold, np.zeros(7, np.int64), 0)
            return gpu._stream.device

    return trio.run(main)


class Bench:
    """Two streams, and some zeroed memory of each kind."""

    def __init__(self, device, background, stack):
        self.backend = backend = device.backend
        self.background, self.pool = background, backend.stream_pool()
        (self._plan,) = device.kernels[fold].plans.values()
        self.memory, self.pinned = backend.memory.allocate(SIZE), backend.pinned.allocate(SIZE)
        stack.callback(backend.memory.free, self.memory)
        stack.callback(backend.pinned.free, self.pinned)
        self.host = np.ctypeslib.as_array((ctypes.c_uint8 * SIZE).from_address(self.pinned))
        self.host[:] = 0
        self.stream, self.other = self.pool.take(0), self.pool.take(0)
        for stream in (self.stream, self.other):
            stack.callback(self.pool.give_back, stream)
            stack.callback(until, stream.idle)
        self.submit(records.fill(self.memory, b"\0", SIZE))
        until(self.stream.idle)

    def submit(self, *work, on=None):
        return (on or self.stream).submit(b"".join(work), self.background)

    def record(self, event=None, on=None):
        """Returns a function that asks about the event."""
        event = event or self.backend.new_event(False)
        receipt = self.submit(command(records.RECORD_EVENT, event), on=on)
        return lambda: (on or self.stream).query(event, receipt)

    def launch(self, digit, grid=(1, 1, 1), block=(1, 1, 1)):
        """The record is packed here, from the layout that `records` describes."""
        plan = self._plan
        parameters = bytearray(max(each.offset + each.size for each in plan.parameters))
        for each in plan.parameters:
            if each.source is not None:
                parts = {Part.SIZE: 7, Part.LENGTH: 7, Part.ITEMSIZE: 8, Part.STRIDE: 8}
                value = parts.get(each.part, (self.memory, digit)[each.source])
                struct.pack_into(f"<{each.format}", parameters, each.offset, value)
        config = records.LaunchConfig(grid, block, 0)
        return launch_record(records.LAUNCH, plan.function.handle, config, bytes(parameters))

    def read(self, dtype=np.int64, on=None):
        self.submit(command(records.DOWNLOAD, self.pinned, self.memory, SIZE), on=on)
        until(self.record(on=on))
        return self.host.view(dtype).copy()

    @contextlib.contextmanager
    def hold(self):
        record, release = self.pool.new_hold()
        try:
            self.submit(record)
            yield
        finally:
            release()


@pytest.fixture(params=[False, True], ids=["at once", "in the background"])
def bench(device, request):
    with contextlib.ExitStack() as stack:
        yield Bench(device, request.param, stack)


def test_copies_move_just_their_bytes(bench):
    bench.host[:5] = 1, 2, 3, 4, 5
    bench.submit(
        command(records.UPLOAD, bench.memory + 1, bench.pinned + 1, 3),
        command(records.COPY, bench.memory + 7, bench.memory + 2, 2),
        command(records.DOWNLOAD, bench.pinned + 5, bench.memory + 7, 1),
    )
    until(bench.record())
    assert bench.host[:7].tolist() == [1, 2, 3, 4, 5, 3, 0]
    assert bench.read(np.uint8)[:10].tolist() == [0, 2, 3, 4, 0, 0, 0, 3, 4, 0]


@pytest.mark.parametrize("pattern", [b"\xf1", b"\x01\xf2", b"\x01\x02\x03\xf4"])
def test_a_fill_repeats_its_pattern(bench, pattern):
    bench.submit(records.fill(bench.memory + 4, pattern, 3))
    assert bench.read().tobytes() == (bytes(4) + pattern * 3).ljust(SIZE, b"\0")


@pytest.mark.parametrize("kind", [records.LAUNCH, records.COOPERATIVE_LAUNCH])
def test_a_launch_gets_its_shape_and_its_parameters(bench, kind):
    bench.submit(bytes([kind]) + bench.launch(9, (2, 3, 4), (7, 6, 5))[1:])
    assert bench.read()[:8].tolist() == [9, 2, 3, 4, 7, 6, 5, 0]


def test_work_runs_in_order_however_it_is_submitted(bench):
    for digit in range(1, 10):
        bench.stream.submit(bench.launch(digit), bench.background == bool(digit % 3))
    assert bench.read()[0] == 123456789


def test_a_graph_runs_its_records_at_each_replay(bench):
    graph = bench.backend.build_graph(
        command(records.UPLOAD, bench.memory + 64, bench.pinned + 64, 8)
        + bench.launch(1)
        + bench.launch(2)
        + command(records.COPY, bench.memory + 72, bench.memory, 8)
        + records.fill(bench.memory + 80, b"\x07\0", 1)
    )
    assert not bench.read().any()
    bench.host[64] = 5
    bench.submit(command(records.GRAPH, graph.handle) * 2)
    assert bench.read()[[0, 8, 9, 10]].tolist() == [1212, 5, 1212, 7]


def test_an_event_covers_earlier_work_and_no_later(bench):
    earlier = bench.record()
    with bench.hold():
        later, receipt = bench.record(), bench.submit(bench.launch(1))
        bench.stream.flush()
        until(earlier)
        assert not (later() or bench.stream.idle() or bench.stream.query(0, receipt))
    until(lambda: bench.stream.query(0, receipt))
    assert later() and bench.stream.idle()


def test_an_event_that_is_used_again_does_not_answer_for_its_last_use(bench):
    event = bench.backend.new_event(False)
    for _ in range(20):
        with bench.hold():
            reached = bench.record(event)
            assert not reached()
        until(reached)


@pytest.mark.parametrize("kind", [records.WAIT_EVENT, records.WAIT_STREAM])
def test_one_stream_waits_for_another(bench, kind):
    if kind == records.WAIT_STREAM and bench.stream.handle is None:
        pytest.skip("other libraries have no streams on this device")
    event = bench.backend.new_event(False)
    with bench.hold():
        bench.submit(bench.launch(1), command(records.RECORD_EVENT, event))
        bench.stream.flush()
        leader = event if kind == records.WAIT_EVENT else bench.stream.handle
        bench.submit(command(kind, leader), bench.launch(2), on=bench.other)
        reached = bench.record(on=bench.other)
        bench.other.flush()
        for _ in range(200):
            assert not reached()
            os.sched_yield()
    assert bench.read(on=bench.other)[0] == 12


def test_a_notification_follows_the_work(bench):
    eventfd = os.eventfd(0)
    listener = select.poll()
    listener.register(eventfd, select.POLLIN)
    with bench.hold():
        bench.submit(
            bench.launch(4),
            command(records.DOWNLOAD, bench.pinned, bench.memory, 1),
            command(records.NOTIFY, eventfd),
        )
        bench.stream.flush()
        assert not listener.poll(0)
    assert listener.poll(1000 * HANG)
    assert (bench.host[0], os.eventfd_read(eventfd)) == (4, 1)
    os.close(eventfd)


def test_the_time_between_events_lies_within_what_the_host_saw(bench):
    first, second = bench.backend.new_event(True), bench.backend.new_event(True)
    start = time.perf_counter()
    until(bench.record(first))
    bench.submit(bench.launch(1))
    until(bench.record(second))
    assert 0 < bench.backend.seconds_between(first, second) <= time.perf_counter() - start


@pytest.mark.parametrize("kind", ["memory", "pinned"])
def test_memory_is_aligned_and_apart(device, kind):
    memory = getattr(device.backend, kind)
    first, second = sorted([memory.allocate(768), memory.allocate(768)])
    assert first % 256 == second % 256 == 0 and first + 768 <= second
    memory.free(first)
    memory.free(second)


def test_more_memory_than_there_is_comes_back_as_none(device):
    memory = device.backend.memory
    assert 0 < memory.available() <= memory.capacity
    assert memory.allocate(2 * memory.capacity) is None
    device.backend.stream_pool().check()


def test_there_are_streams_of_every_priority(device):
    pool = device.backend.stream_pool()
    assert 0 in device.backend.priorities
    for priority in device.backend.priorities:
        stream = pool.take(priority)
        assert stream.idle()
        pool.give_back(stream)
