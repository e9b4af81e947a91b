"""Calls, cancellations, answers and deaths in random orders, one step at a time.

Real processes seldom hit the narrow gaps between those steps. So here the sockets are real, and the
test itself plays the replicas.
"""

import math
import random

import pytest

from trio_gpu._replicas.channel import Channel, Kind
from trio_gpu._replicas.dispatcher import DEPTH, Dispatcher, Replica


class Puppet:
    """Stands for both a `Process` and the child at its other end."""

    def __init__(self):
        self.ours, self.theirs = Channel.pair()
        self.send, self.take_back = self.ours.send, self.theirs.receive_nowait
        self.running, self.deadline = None, math.inf

    def set_deadline(self, deadline):
        self.deadline = deadline

    def close(self):
        self.ours.close()
        self.theirs.close()


class World:
    def __init__(self, size):
        self.dispatcher = Dispatcher(kill_after=10)
        self.calls, self.begun, self.forbidden, self.lost = {}, set(), set(), set()
        for _ in range(size):
            self.dispatcher.add_replica(Replica(Puppet()))

    def call(self):
        call = self.dispatcher.add_call(b"%d" % (len(self.calls) + 1))
        self.calls[call.number] = call
        self.dispatcher.dispatch()
        return call

    def unanswered(self):
        return [call for call in self.calls.values() if not (call.answer or call.cancelled)]

    def cancel(self, call):
        self.forbidden |= {call.number} - self.begun
        self.dispatcher.cancel(call)
        self.dispatcher.dispatch()

    def work(self, replica):
        """The child ends its call, or else begins the next."""
        puppet = replica.process
        if puppet.running:
            puppet.theirs.send(Kind.RESULT, *puppet.running[1:])
            puppet.running = None
        elif message := puppet.theirs.receive_nowait():
            assert message.number not in self.begun and message.number not in self.forbidden
            self.begun.add(message.number)
            puppet.running = message

    def listen(self, replica):
        if message := replica.process.ours.receive_nowait():
            self.dispatcher.on_answer(replica, message)
        return message

    def replace(self, replica):
        while self.listen(replica):
            pass
        if replica.process.running:
            self.lost.add(replica.process.running.number)
        self.dispatcher.remove_replica(replica, RuntimeError("lost"))
        replica.process.close()
        self.dispatcher.add_replica(Replica(Puppet()))

    def check(self):
        ready = self.dispatcher.ready
        for replica in ready:
            puppet, calls = replica.process, list(replica.calls.values())
            assert len(calls) <= DEPTH
            # A replica is due to be killed just when the last call that it has was cancelled.
            assert (puppet.deadline < math.inf) == bool(calls and calls[-1].cancelled)
            if len(calls) == DEPTH and not all(each.calls for each in ready):
                assert calls[-1].number in self.begun  # or an idle replica should have had it
        if any(call.replica is None for call in self.unanswered()):
            assert all(len(each.calls) == DEPTH or each.abandoned for each in ready)

    def close(self):
        for replica in self.dispatcher.ready:
            replica.process.close()


@pytest.mark.parametrize("size", [1, 2, 3])
async def test_any_order_of_steps(size):
    rng, world = random.Random(size), World(size)
    for _ in range(4000):
        step, replica = rng.random(), rng.choice(world.dispatcher.ready)
        if step < 0.2:
            world.call()
        elif step < 0.26 and (calls := world.unanswered()):
            world.cancel(rng.choice(calls[:6]))
        elif step < 0.28:
            world.replace(replica)
        else:
            (world.work if step < 0.75 else world.listen)(replica)
        world.check()
    for _ in range(2 * len(world.unanswered()) + 4 * DEPTH):
        for replica in world.dispatcher.ready:
            world.work(replica)
            world.listen(replica)
    world.close()
    assert world.lost and world.forbidden and world.dispatcher.waiting() == 0
    for number, call in world.calls.items():
        if number in world.lost:
            assert isinstance(call.answer, RuntimeError)
        elif not call.cancelled:
            assert call.answer == (Kind.RESULT, number, b"%d" % number)


async def test_a_call_behind_a_slow_one_goes_elsewhere_though_no_replica_is_idle():
    world = World(2)
    calls = [world.call() for _ in range(20)]
    slow, quick = calls[0].replica, calls[1].replica
    world.work(slow)
    for _ in range(2 * 6):
        world.work(quick)
        world.listen(quick)
    assert [bool(call.answer) for call in calls[:5]] == [False, True, True, True, True]
    world.close()


async def test_the_word_to_leave_is_not_taken_back():
    world = World(2)
    first, *others = [world.call() for _ in range(4)]
    (second,) = [call for call in others if call.replica is first.replica]
    slow, quick = first.replica, others[0].replica
    for _ in range(3):  # it has begun both calls, and we have not yet read its first answer
        world.work(slow)
    world.cancel(first)
    world.cancel(second)
    slow.process.send(Kind.LEAVE)
    for _ in range(4):
        world.work(quick)
        world.listen(quick)
    assert slow.process.theirs.receive_nowait().kind == Kind.LEAVE
    world.close()
