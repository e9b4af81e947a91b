"""A device that does nothing until a test says so."""

import itertools

from trio_gpu._backends import records
from trio_gpu._backends.interface import BackendStream
from trio_gpu._core.driver_lock import DriverLock
from trio_gpu._core.events import EventPool
from trio_gpu._core.limits import Limits
from trio_gpu._core.stream_state import StreamState


def op(number):
    return records.command(records.COPY, number)


def spell(work):
    """An `op` as its number, and any other record as its kind's name."""
    names = {records.RECORD_EVENT: "event", records.WAIT_EVENT: "wait", records.NOTIFY: "notify"}
    names |= {records.WAIT_STREAM: "wait stream"}
    return [names.get(kind, operands[0]) for kind, operands in records.decode(work)]


class FakeBlock:
    def __init__(self, address=0, nbytes=0):
        self.address, self.nbytes = address, nbytes

    def mark_secret(self):
        pass


class FakeStream(BackendStream):
    def __init__(self):
        self.work, self.receipts, self.flushes = b"", 0, 0
        #: The last receipt whose work has ended.
        self.ended = 0
        #: Called inside `submit`, where it can raise or stand for another thread.
        self.on_submit = lambda: None

    def submit(self, work, background):
        self.on_submit()
        self.work += work
        self.receipts += 1
        return self.receipts

    def finish(self):
        self.ended = self.receipts

    def flush(self):
        self.flushes += 1

    def query(self, event, receipt):
        return receipt <= self.ended

    def idle(self):
        return self.ended == self.receipts

    def precede(self, stream):
        raise NotImplementedError

    def numba_stream(self):
        raise NotImplementedError


class FakeDevice:
    def __init__(self):
        self._numbers = itertools.count(1)
        self.lock, self.limits = DriverLock(), Limits()
        self.events = EventPool(self, timing=False)
        #: The streams whose `wake` has been called.
        self.woken = []

    def new_event(self, timing):
        return next(self._numbers)

    def new_state(self):
        stream = FakeStream()
        return StreamState(
            stream, self.events, self.lock, self.limits, lambda: self.woken.append(stream)
        )
