"""A device that does nothing until a test says so."""

import itertools

from trio_gpu._backends import records
from trio_gpu._core.blocks import Account, Block, Segment, Span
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


def block_at(address, nbytes):
    return Block(Span(address, nbytes, Segment(address, nbytes, True), []), nbytes, Account())


class Kept:
    """Stands for anything that work retains."""


class FakeStream:
    def __init__(self):
        self.work, self.receipts = b"", 0
        #: The receipts that other streams have waited to see submitted.
        self.awaited = []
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
        return True

    def block_until_room(self):
        pass

    def query(self, event, receipt):
        return receipt <= self.ended

    def idle(self):
        return self.ended == self.receipts

    def wait_until_submitted(self, receipt):
        self.awaited.append(receipt)
        return b""

    def wait_record(self):
        return records.command(records.WAIT_STREAM, self.handle)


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
