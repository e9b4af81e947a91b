"""Which call goes to which replica, and what becomes of it. Nothing here waits.

A replica is sent its next call while it runs one. A call has *begun* once the replica has read it
from the socket. Until then the parent can read it instead, and the kernel gives it to only one of
the two. So a call that was taken back has certainly not begun, and only such a call is sent again.
"""

from __future__ import annotations

import itertools
import math
from collections import OrderedDict

import trio

from .channel import Kind, Message, Packet
from .process import Process

#: The calls that a replica has at once: one running, and one sent ahead.
DEPTH = 2


class Call:
    __slots__ = ("answer", "cancelled", "number", "packet", "replica", "task")

    def __init__(self, number: int, packet: Packet | None) -> None:
        self.number = number
        #: None while a thread pickles it, and while a replica has it.
        self.packet = packet
        self.replica: Replica | None = None
        self.answer: Message | Exception | None = None
        self.cancelled = False
        #: The task to wake when there is an answer.
        self.task: trio.lowlevel.Task | None = None

    def finish(self, answer: Message | Exception) -> None:
        self.answer, self.replica = answer, None
        if self.task is not None:
            trio.lowlevel.reschedule(self.task)
            self.task = None


class Replica:
    def __init__(self, process: Process) -> None:
        self.process = process
        #: In the order in which it runs them.
        self.calls: dict[int, Call] = {}
        #: Whether its running call has been cancelled. It then gets no more calls, because it may
        #: have to be killed.
        self.abandoned = False
        self.has_begun_a_call = False
        #: When it last answered, counted in the answers of all replicas.
        self.answered_at = 0

    def load(self) -> tuple[int, int]:
        """A sort key for choosing a replica.

        Idle replicas take turns. Among busy ones, the latest to answer is the least likely to be
        stuck.
        """
        if not self.calls:
            return 0, self.answered_at
        return DEPTH if self.abandoned else len(self.calls), -self.answered_at


class Dispatcher:
    def __init__(self, kill_after: float) -> None:
        self._kill_after = kill_after
        self.ready: list[Replica] = []
        self._waiting: OrderedDict[int, Call] = OrderedDict()
        self._answers = itertools.count(1)
        self.total_calls = 0

    def running(self) -> int:
        return sum(bool(replica.calls) for replica in self.ready)

    def waiting(self) -> int:
        return len(self._waiting) + sum(len(each.calls) for each in self.ready) - self.running()

    def add_call(self, packet: Packet | None) -> Call:
        self.total_calls += 1
        call = self._waiting[self.total_calls] = Call(self.total_calls, packet)
        return call

    def cancel(self, call: Call) -> None:
        """Withdraw a call.

        This dispatches no other, because the same scope may be about to cancel the next in line
        too.
        """
        call.cancelled, call.task = True, None
        if call.replica is not None:
            self._take_back(call.replica)
        # If a later call has begun, then this one has ended, and its answer is on the way.
        if (replica := call.replica) and next(reversed(replica.calls)) == call.number:
            replica.abandoned = True
            replica.process.set_deadline(trio.current_time() + self._kill_after)
        self._waiting.pop(call.number, None)
        call.packet = None

    def add_replica(self, replica: Replica) -> None:
        self.ready.append(replica)
        self.dispatch()

    def remove_replica(self, replica: Replica, error: Exception) -> None:
        """Take back the calls that a lost replica had not begun, and fail any that it had."""
        self.ready.remove(replica)
        self._take_back(replica)
        for call in replica.calls.values():
            replica.has_begun_a_call = True
            call.finish(error)
        replica.calls.clear()

    def fail_waiting(self, kind: type[Exception], message: str) -> None:
        while self._waiting:
            self._waiting.popitem(last=False)[1].finish(kind(message))

    def on_answer(self, replica: Replica, message: Message) -> None:
        replica.calls.pop(message.number).finish(message)
        replica.has_begun_a_call, replica.answered_at = True, next(self._answers)
        if replica.abandoned and not replica.calls:
            replica.abandoned = False
            replica.process.set_deadline(math.inf)
        # If a later call has finished while an earlier one is still waiting its turn in a replica,
        # that replica is slow. Take the waiting call back, so that it can go elsewhere.
        for other in self.ready:
            overtaken = len(other.calls) == DEPTH and next(reversed(other.calls)) < message.number
            if overtaken:
                self._take_back(other)
        self.dispatch()

    def dispatch(self) -> None:
        self._send_waiting()
        if len(self.ready) > 1:
            # No call stays behind another while a replica is idle.
            for replica in self.ready:
                if len(replica.calls) == DEPTH and not all(each.calls for each in self.ready):
                    self._take_back(replica)
                    self._send_waiting()

    def _send_waiting(self) -> None:
        while self._waiting and self.ready:
            call, replica = next(iter(self._waiting.values())), min(self.ready, key=Replica.load)
            if call.packet is None or replica.abandoned or len(replica.calls) == DEPTH:
                return
            del self._waiting[call.number]
            try:
                replica.process.send(Kind.CALL, call.number, call.packet)
            except OSError as error:
                call.finish(error)
            else:
                call.replica, replica.calls[call.number] = replica, call
            call.packet = None

    def _take_back(self, replica: Replica) -> None:
        """Put the calls that it has not begun at the front of the line."""
        for message in reversed(list(iter(replica.process.take_back, None))):
            if message.kind == Kind.CALL:
                call = self._waiting[message.number] = replica.calls.pop(message.number)
                call.packet, call.replica = message.packet, None
                self._waiting.move_to_end(call.number, last=False)
            else:
                replica.process.send(Kind.LEAVE)  # that was no call, and it still needs to see it
