"""Claims on host memory, against a list that is searched in full."""

from dataclasses import dataclass

import numpy as np
import trio
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_gpu._native.views import host_view
from trio_gpu._runtime import parking
from trio_gpu._runtime.claims import Claims

#: Which of two arrays, and all of it or a slice.
PART = st.tuples(st.integers(0, 1), st.none() | st.tuples(st.integers(0, 5), st.integers(1, 4)))
STEP = st.one_of(
    st.tuples(st.just("ask"), PART, st.booleans()),
    st.tuples(st.just("join"), st.lists(PART, max_size=2), st.lists(PART, max_size=1)),
    st.tuples(st.just("end"), st.integers(0, 3), st.none()),
)


@dataclass(eq=False)
class Call:
    writes: set
    reads: set
    #: The earlier calls that write what it uses, or read what it writes.
    after: list
    claim: object
    released: bool = False

    def has_turn(self):
        return all(call.released and call.has_turn() for call in self.after)


class Model:
    def __init__(self):
        self.claims, self.calls = Claims(), []
        self.owners = [np.zeros(8, np.int64), np.zeros(8, np.int64)]

    def array(self, part):
        which, cut = part
        owner = self.owners[which]
        return host_view(owner if cut is None else owner[cut[0] : sum(cut)])

    def items(self, parts):
        cuts = ((which, cut or (0, 8)) for which, cut in parts)
        return {(which, i) for which, cut in cuts for i in range(8)[cut[0] : sum(cut)]}

    def writers(self, parts):
        """One that is cancelled while it waits keeps its place until its turn."""
        live = (call for call in self.calls if not (call.released and call.has_turn()))
        return [call for call in live if call.writes & self.items(parts)]

    def earlier(self, written, read):
        unreleased = (call for call in self.calls if not call.released)
        readers = [call for call in unreleased if call.reads & self.items(written)]
        return self.writers(written + read) + readers

    def views(self, *groups):
        return [[self.array(part) for part in parts] for parts in groups]

    def ask(self, part, written):
        uses = ([part], []) if written else ([], [part])
        assert self.claims.are_free(*self.views(*uses)) == (not self.earlier(*uses))

    def join(self, written, read):
        after, claim = self.earlier(written, read), self.claims.join(*self.views(written, read))
        self.calls.append(Call(self.items(written), self.items(read), after, claim))

    def end(self, index, _=None):
        if calls := [call for call in self.calls if not call.released]:
            call = calls[index % len(calls)]
            call.released = True
            self.claims.release(call.claim)

    def check(self):
        for call in self.calls:
            assert call.has_turn() == (not call.claim.ahead)


@settings(derandomize=True, max_examples=250, deadline=None, database=None)
@given(st.lists(STEP, min_size=6, max_size=20))
def test_a_call_waits_for_just_those_earlier_ones_that_it_conflicts_with(steps):
    model = Model()
    for name, *args in steps + [("end", 0)] * len(steps):
        getattr(model, name)(*args)
        model.check()
    assert model.claims.are_free([host_view(owner) for owner in model.owners], [])


async def test_a_cancelled_call_does_not_let_those_behind_it_go_early():
    claims, array, turns = Claims(), host_view(np.zeros(3)), []
    first, cancelled, last = (claims.join([array], []) for _ in range(3))

    async def wait():
        await parking.park(last.waiter)
        turns.append(last)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        claims.release(cancelled)
        await trio.testing.wait_all_tasks_blocked()
        assert not turns
        claims.release(first)
    assert turns
