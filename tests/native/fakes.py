"""A device under the real queues and threads, whose streams run only when a test lets them."""

import ctypes
import itertools
import threading
import time
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
from support.common import HANG

from trio_gpu._backends import records
from trio_gpu._backends.machine import cores
from trio_gpu._native import copies
from trio_gpu._native.drivers import python_driver
from trio_gpu._native.queues import Queue, Submitter

NOT_READY = 600


class Failure(Exception):
    pass


class Stream(Queue):
    def explain(self, result, *, is_refusal):
        raise Failure(result, is_refusal)


class Device:
    def __init__(self):
        copies.set_up(cores())
        self.submitter = Submitter(python_driver(self), cores())
        self.new_event = itertools.count(1000).__next__
        self._lock = threading.Lock()
        self.reset()

    def reset(self):
        #: Each record that it was given, with its stream; and those that it has yet to carry out.
        self.log, self._pending = [], defaultdict(deque)
        self._reached = {}
        self._is_stalled = False
        #: What it answers to each kind of record, and to a "query", in place of success.
        self.errors = {}
        self.moves_bytes = True

    def stream(self, handle=1):
        return Stream(self.submitter, handle, 0)

    def kinds(self, stream=1):
        return [record.kind for handle, record in self.log if handle == stream]

    def stall(self):
        self._is_stalled = True

    def resume(self):
        with self._lock:
            self._is_stalled = False
            self._work()

    def submit(self, stream, work):
        [record] = records.decode(work)
        if record.kind in self.errors:
            return self.errors[record.kind]
        with self._lock:
            self.log.append((stream, record))
            if record.kind == records.RECORD_EVENT:
                self._reached[record.operands[0]] = False
            self._pending[stream].append(record)
            self._work()
        return 0

    def query(self, stream, event):
        ended = self._reached.get(event) if event else not self._pending[stream]
        return self.errors.get("query") or (0 if ended else NOT_READY)

    def _work(self):
        for pending in list(self._pending.values()):
            while pending and not self._is_stalled:
                record = pending[0]
                if record.kind in (records.UPLOAD, records.DOWNLOAD) and self.moves_bytes:
                    ctypes.memmove(*record.operands[:3])
                elif record.kind == records.RECORD_EVENT:
                    self._reached[record.operands[0]] = True
                pending.popleft()


def host_copy(stream, is_upload, host, memory, staging_bytes):
    """`memory` is an array of bytes that stands for the device's."""
    space = np.zeros(staging_bytes, np.uint8)
    staging = SimpleNamespace(address=space.ctypes.data, space=space, memory=memory)
    return copies.HostCopy(
        is_upload, host, memory.ctypes.data, staging, 0, staging_bytes, stream.submitter
    )


def until(condition):
    deadline = time.monotonic() + HANG
    while not condition():
        assert time.monotonic() < deadline, "it never came about"
        time.sleep(1e-4)


def carry_out(stream, copy):
    """Returns how it went, once the device has done its part too."""
    copy.start()
    stream.submit(copy.record(False), False)
    until(lambda: copy.done and stream.idle())
    return copy.finish()
