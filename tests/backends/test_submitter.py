"""The native code that gives records to CUDA, with Python functions in place of the driver.

The core looks up the driver's functions once in a process, so these tests run in a child.
"""

import ctypes
import os
import struct
import threading
from ctypes import c_int32, c_uint32, c_uint64

import pytest
from support.cards import H100, on_cards
from support.common import HANG
from support.records import launch_record

from trio_gpu._backends import records
from trio_gpu._backends.records import command
from trio_gpu._native.drivers import cuda_driver
from trio_gpu._native.queues import Queue, Submitter

cu = pytest.importorskip("cuda.bindings.driver")
pytestmark = on_cards(H100)

#: All have bits above the lowest 32, which a wrong type would lose.
CONTEXT, FOREIGN, STREAM, SPARE_EVENT, A, B, C = (number << 40 | number for number in range(1, 8))
NOT_READY = int(cu.CUresult.CUDA_ERROR_NOT_READY)
GLOBAL = int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
THREAD_LOCAL = int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
RELAXED = int(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
CONFIG = records.LaunchConfig((2, 3, 4), (5, 6, 7), 4096)

#: The arguments of each call, as `struct` spells them.
CALLS = {
    "cuCtxSetCurrent": "Q",
    "cuLaunchKernelEx": "QQQQ",
    "cuMemcpyHtoDAsync_v2": "QQQQ",
    "cuMemcpyDtoHAsync_v2": "QQQQ",
    "cuMemcpyAsync": "QQQQ",
    "cuMemsetD8Async": "QIQQ",
    "cuMemsetD16Async": "QIQQ",
    "cuMemsetD32Async": "QIQQ",
    "cuGraphLaunch": "QQ",
    "cuEventCreate": "QI",
    "cuEventRecord": "QQ",
    "cuEventQuery": "Q",
    "cuStreamQuery": "Q",
    "cuStreamWaitEvent": "QQI",
    "cuStreamWaitValue32_v2": "QQII",
    "cuLaunchHostFunc": "QQQ",
}


class ThreadState:
    def __init__(self, contexts=(), mode=GLOBAL):
        self.contexts, self.mode = list(contexts), mode


def read_launch(config, function, table, extra):
    """NVIDIA's own bindings read the structures, so that the test does not share our layout."""
    config = cu.CUlaunchConfig(_ptr=config)
    attributes = [(each.id, each.value.cooperative) for each in attributes_of(config)]
    parameters = None
    if extra:
        pointer_key, pointer, size_key, size, end = (c_uint64 * 5).from_address(extra)
        if (pointer_key, size_key, end) == (1, 2, 0):
            parameters = ctypes.string_at(pointer, c_uint64.from_address(size).value)
    grid = config.gridDimX, config.gridDimY, config.gridDimZ
    block = config.blockDimX, config.blockDimY, config.blockDimZ
    shape = grid, block, config.sharedMemBytes
    return function, int(config.hStream), shape, attributes, table, parameters


def attributes_of(config):
    address = c_uint64.from_address(config.getPtr() + 40).value
    return [cu.CUlaunchAttribute(_ptr=address)] * config.numAttrs


class Driver:
    def __init__(self):
        self.reset()
        self._export("cuCtxGetCurrent", "Q", self._get_current)
        self._export("cuCtxPushCurrent_v2", "Q", self._push)
        self._export("cuCtxPopCurrent_v2", "Q", self._pop)
        self._export("cuThreadExchangeStreamCaptureMode", "Q", self._exchange)
        self._export("cuStreamIsCapturing", "QQ", self._is_capturing)
        self._export("cuGetProcAddress_v2", "QQIQQ", self._look_up)
        for name, formats in CALLS.items():
            self._export(name, formats, lambda *args, name=name: self._call(name, args))

    def reset(self):
        self.calls, self.results, self.threads = [], {}, {}
        #: The thread, the context and the capture mode of each of those calls.
        self.settings = []
        #: Calls on other threads than the test's wait until it is set.
        self.go = threading.Event()
        self.go.set()
        self._test_thread = threading.get_ident()

    def _export(self, name, formats, function):
        types = [{"Q": c_uint64, "I": c_uint32}[format] for format in formats]
        setattr(self, name, ctypes.CFUNCTYPE(c_int32, *types)(lambda *args: function(*args) or 0))

    @property
    def thread(self):
        return self.threads.setdefault(threading.get_ident(), ThreadState())

    def _look_up(self, name, at, version, flags, status):
        name = ctypes.string_at(name).decode()
        function = getattr(self, f"{name}_v2", None) or getattr(self, name)
        c_uint64.from_address(at).value = ctypes.cast(function, ctypes.c_void_p).value

    def _get_current(self, at):
        c_uint64.from_address(at).value = [0, *self.thread.contexts][-1]

    def _push(self, context):
        if not (error := self.results.get("push")):
            self.thread.contexts.append(context)
        return error

    def _pop(self, at):
        c_uint64.from_address(at).value = self.thread.contexts.pop()

    def _exchange(self, at):
        mode = c_int32.from_address(at)
        mode.value, self.thread.mode = self.thread.mode, mode.value

    def _is_capturing(self, stream, at):
        c_int32.from_address(at).value = self.results.get("capture status", 0)
        return self.results.get("cuStreamIsCapturing")

    def _call(self, name, args):
        if threading.get_ident() != self._test_thread:
            self.go.wait(HANG)
        self.calls.append((name, *(read_launch(*args) if name == "cuLaunchKernelEx" else args)))
        context = [0, *self.thread.contexts][-1]
        self.settings.append((threading.get_ident(), context, self.thread.mode))
        return self.results.get(name)


class Failure(Exception):
    pass


class Stream(Queue):
    """Its calls give the driver's results, where a real one raises."""

    def explain(self, result, *, is_refusal):
        raise Failure(result)

    def submit(self, work):
        try:
            super().submit(work, False)
        except Failure as failure:
            return failure.args[0]
        return 0

    def query(self, event, receipt):
        try:
            return 0 if super().query(event, receipt) else NOT_READY
        except Failure as failure:
            return failure.args[0]


@pytest.fixture(scope="module")
def compiled():
    driver = Driver()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ctypes, "CDLL", lambda name: driver)
        return driver, Submitter(cuda_driver(CONTEXT), 2)


@pytest.fixture
def driver(compiled):
    compiled[0].reset()
    return compiled[0]


@pytest.fixture
def stream(compiled, driver):
    stream = Stream(compiled[1], STREAM, SPARE_EVENT)
    yield stream
    driver.go.set()
    stream.flush()


def launch(kind, parameters):
    return launch_record(kind, A, CONFIG, parameters)


def graph(handle):
    return command(records.GRAPH, handle)


def replays(*handles):
    return [("cuGraphLaunch", handle, STREAM) for handle in handles]


COMMANDS = [
    (command(records.UPLOAD, A, B, C), ("cuMemcpyHtoDAsync_v2", A, B, C, STREAM)),
    (command(records.DOWNLOAD, A, B, C), ("cuMemcpyDtoHAsync_v2", A, B, C, STREAM)),
    (command(records.COPY, A, B, C), ("cuMemcpyAsync", A, B, C, STREAM)),
    (records.fill(A, b"\xf1", C), ("cuMemsetD8Async", A, 0xF1, C, STREAM)),
    (records.fill(A, b"\x01\xf2", C), ("cuMemsetD16Async", A, 0xF201, C, STREAM)),
    (records.fill(A, b"\x01\x02\x03\xf4", C), ("cuMemsetD32Async", A, 0xF4030201, C, STREAM)),
    (graph(A), ("cuGraphLaunch", A, STREAM)),
    (command(records.RECORD_EVENT, A), ("cuEventRecord", A, STREAM)),
    (command(records.WAIT_EVENT, A), ("cuStreamWaitEvent", STREAM, A, 0)),
    (command(records.WAIT_VALUE, A, 2**31), ("cuStreamWaitValue32_v2", STREAM, A, 2**31, 0)),
]


@pytest.mark.parametrize(("record", "call"), COMMANDS, ids=[call[0] for _, call in COMMANDS])
def test_a_command_is_one_call_whose_error_ends_the_submission(driver, stream, record, call):
    assert stream.submit(record * 2) == 0
    driver.results[call[0]] = 700
    assert stream.submit(record * 2) == 700
    assert driver.calls == [call] * 3


@pytest.mark.parametrize("parameters", [b"", b"\x01", bytes(range(8)), bytes(range(250)) * 16])
@pytest.mark.parametrize("kind", [records.LAUNCH, records.COOPERATIVE_LAUNCH])
def test_a_launch_passes_its_parameters_as_one_buffer(driver, stream, kind, parameters):
    cooperative = (cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1)
    attributes = [cooperative] if kind == records.COOPERATIVE_LAUNCH else []
    assert stream.submit(launch(kind, parameters) + graph(B)) == 0
    assert driver.calls == [
        ("cuLaunchKernelEx", A, STREAM, CONFIG, attributes, 0, parameters or None),
        *replays(B),
    ]


def test_a_refused_launch_does_no_lasting_harm(driver, stream):
    driver.results["cuLaunchKernelEx"] = 1
    assert stream.submit(graph(1) + launch(records.LAUNCH, b"") + graph(2)) == 1
    assert stream.submit(graph(3)) == stream.submit(b"") == 0
    assert driver.calls[::2] == replays(1, 3)


@pytest.mark.parametrize(
    ("results", "calls", "result"),
    [
        ({}, 1, 0),
        ({"cuStreamQuery": 400}, 1, 400),
        ({"cuStreamQuery": NOT_READY}, 3, 0),
        ({"cuStreamQuery": NOT_READY, "cuEventRecord": 401}, 2, 401),
        ({"cuStreamQuery": NOT_READY, "cuStreamWaitEvent": 402}, 3, 402),
        ({"capture status": 1}, 0, 0),
        ({"cuStreamIsCapturing": int(cu.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)}, 0, 0),
    ],
)
def test_another_stream_is_waited_for_only_if_it_is_busy(driver, stream, results, calls, result):
    driver.results = results
    assert stream.submit(command(records.WAIT_STREAM, A)) == result
    sequence = [
        ("cuStreamQuery", A),
        ("cuEventRecord", SPARE_EVENT, A),
        ("cuStreamWaitEvent", STREAM, SPARE_EVENT, 0),
    ]
    assert driver.calls == sequence[:calls]


def test_a_notification_is_a_host_function_that_adds_one(driver, stream):
    eventfd = os.eventfd(40, os.EFD_NONBLOCK)
    assert stream.submit(command(records.NOTIFY, eventfd)) == 0
    [(name, handle, function, argument)] = driver.calls
    assert (name, handle) == ("cuLaunchHostFunc", STREAM)
    ctypes.CFUNCTYPE(None, c_uint64)(function)(argument)
    assert os.eventfd_read(eventfd) == 41
    os.close(eventfd)


@pytest.mark.parametrize("result", [0, 700])
@pytest.mark.parametrize("contexts", [[], [CONTEXT], [CONTEXT, FOREIGN]])
def test_calls_are_in_our_context_and_leave_the_thread_as_it_was(driver, stream, contexts, result):
    driver.threads[threading.get_ident()] = ThreadState(contexts, THREAD_LOCAL)
    driver.results = {"cuGraphLaunch": result, "cuEventQuery": result}
    for call in (lambda: stream.submit(graph(1)), lambda: stream.query(A, 0)):
        assert call() == result
        assert driver.settings.pop() == (threading.get_ident(), CONTEXT, RELAXED)
        assert (driver.thread.contexts, driver.thread.mode) == (contexts, THREAD_LOCAL)


def test_a_context_that_could_not_be_pushed_is_not_popped(driver, stream):
    driver.threads[threading.get_ident()] = ThreadState([FOREIGN])
    driver.results["push"] = 700
    stream.submit(graph(1))
    assert driver.thread.contexts == [FOREIGN]


def test_event_zero_stands_for_the_stream(driver, stream):
    driver.results["cuStreamQuery"] = NOT_READY
    assert (stream.query(A, 0), stream.query(0, 0)) == (0, NOT_READY)
    assert driver.calls == [("cuEventQuery", A), ("cuStreamQuery", STREAM)]


def test_posts_are_copied_and_go_in_order_on_another_thread(driver, stream):
    driver.go.clear()
    receipts = [stream.post(graph(number) + graph(number + 1)) for number in range(0, 200, 2)]
    assert receipts == list(range(1, 101)) and not driver.calls
    driver.go.set()
    stream.flush()
    assert driver.calls == replays(*range(200))
    [(thread, context, mode)] = set(driver.settings)
    assert (context, mode) == (CONTEXT, RELAXED) and thread != threading.get_ident()


def test_a_posted_launch_keeps_its_parameters(driver, stream):
    parameters = struct.pack("<3QB", A, B, C, 9)
    stream.post(launch(records.LAUNCH, parameters))
    stream.flush()
    assert driver.calls == [("cuLaunchKernelEx", A, STREAM, CONFIG, [], 0, parameters)]


def test_the_driver_is_not_asked_about_an_event_that_it_has_yet_to_see(driver, stream):
    earlier = stream.post(graph(1))
    stream.flush()
    driver.go.clear()
    later = stream.post(command(records.RECORD_EVENT, A))
    assert stream.query(A, later) == stream.query(0, later) == NOT_READY
    assert driver.calls == replays(1)
    assert stream.query(B, earlier) == 0
    driver.go.set()
    stream.flush()
    assert stream.query(A, later) == 0


def test_an_error_on_the_thread_stays_with_its_stream(compiled, driver, stream):
    driver.results["cuMemcpyAsync"] = 1
    stream.post(command(records.COPY, A, B, C) + graph(1))
    receipt = stream.post(graph(2))
    stream.flush()
    assert stream.submit(graph(3)) == stream.query(A, receipt) == stream.query(0, receipt) == 1
    driver.results["cuStreamQuery"] = NOT_READY
    assert not stream.idle()  # earlier work may still be using its memory

    other = Stream(compiled[1], STREAM, SPARE_EVENT)
    other.post(graph(4))
    other.flush()
    assert [call for call in driver.calls if call[0] == "cuGraphLaunch"] == replays(4)
    assert other.query(A, 1) == 0
