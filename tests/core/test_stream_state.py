"""A stream's state, with no loop, no threads and no device."""

import weakref

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trio_gpu._backends import records
from trio_gpu._backends.interface import DeviceFault, Refusal
from trio_gpu._core import limits
from trio_gpu._core.dependencies import Hold, is_held
from trio_gpu._core.stream_state import Obstacle, Status
from trio_gpu._errors import GpuMemoryError

from .fakes import FakeDevice, Kept, op, spell


@pytest.fixture
def device():
    return FakeDevice()


@pytest.fixture
def state(device):
    return device.new_state()


def add(state, *numbers):
    for number in numbers:
        state.buffer.add(op(number))


def sent(state):
    return spell(state.stream.work)


def raiser(error):
    def fail(*args):
        raise error

    return fail


ROUTES = {
    Status.OPEN: [],
    Status.DRAINING: ["drain"],
    Status.ABANDONED: ["abandon"],
    Status.CLOSED: ["drain", "close"],
}
ALLOWED = {
    (Status.OPEN, "drain"): Status.DRAINING,
    (Status.OPEN, "abandon"): Status.ABANDONED,
    (Status.DRAINING, "close"): Status.CLOSED,
    (Status.DRAINING, "abandon"): Status.ABANDONED,
    (Status.ABANDONED, "close"): Status.CLOSED,
}


@pytest.mark.parametrize("call", ["drain", "abandon", "close"])
@pytest.mark.parametrize("status", Status)
def test_every_transition(state, status, call):
    for step in ROUTES[status]:
        getattr(state, step)()
    if (status, call) in ALLOWED:
        getattr(state, call)()
    else:
        with pytest.raises(RuntimeError, match=f"is {status.name} cannot"):
            getattr(state, call)()
    assert state.status is ALLOWED.get((status, call), status)


def test_an_open_buffer_is_submitted_a_few_records_at_a_time(state, device):
    add(state, 1, 2)
    assert (state.queued(), state.in_flight) == (2, 0)
    assert state.submit() is None
    add(state, 3)
    assert (state.queued(), state.in_flight) == (3, 2)
    submission = state.seal()
    assert sent(state) == [1, 2] and not submission.submitted
    assert state.submit() is state.submit() is None
    assert sent(state) == [1, 2, 3, "event"] and state.stream.receipts == 2
    assert state.in_flight == device.limits.in_flight == 4
    assert not submission.reached()
    state.stream.finish()
    assert submission.reached() and state.has_ended(submission) and not submission.done
    state.retire(1)
    assert submission.done and not state.has_work()
    assert state.in_flight == device.limits.in_flight == 0


def test_retiring_checks_and_lets_go_of_submissions_up_to_a_number(state):
    blocks, checked = [], []
    for number in (1, 2, 3):
        state.retain(block := Kept())
        blocks.append(weakref.ref(block))
        state.buffer.checks.append(lambda number=number: checked.append(number))
        state.buffer.callbacks.append(number)
        assert state.seal().number == number
    del block
    state.submit()
    assert all(state.uses(block()) for block in blocks)
    assert state.retire(2) == checked == [1, 2]
    assert [block() is None for block in blocks] == [True, True, False]
    assert (state.completed, state.sealed, state.pending(3).number) == (2, 3, 3)
    assert state.retire(1) == []


def test_work_that_fails_its_check_is_never_done_and_nor_is_later_work(state):
    state.buffer.checks.append(raiser(DeviceFault("a kernel raised")))
    first, second = state.seal(), state.seal()
    state.submit()
    state.stream.finish()
    for ask in (lambda: state.retire(2), lambda: state.has_ended(second)):
        with pytest.raises(DeviceFault, match="a kernel raised"):
            ask()
    assert not (first.done or second.done or state.completed)


def test_the_driver_lock_is_an_obstacle_unless_forced(state, device):
    device.lock.acquire()
    device.lock.acquire()
    add(state, 1)
    device.lock.release()
    assert state.submit() is Obstacle.LOCKED and not sent(state)
    assert state.submit(force=True) is None and sent(state) == [1]
    add(state, 2)
    device.lock.release()
    assert state.submit() is None and sent(state) == [1, 2]


def test_only_the_backlog_waits_for_room(state):
    add(state, *range(limits.DEEP))
    state.begin_backlog()
    add(state, 9999)
    state.count_backlog()
    assert state.submit() is Obstacle.FULL
    assert sent(state) == [*range(limits.DEEP), "event"] and state.backlog == 1
    state.retire(1)
    assert state.submit() is None and sent(state)[-1] == 9999
    state.seal()
    state.submit()
    state.retire(2)
    assert state.backlog == state.in_flight == 0


def test_a_second_submitter_is_turned_away(state):
    answers = []
    state.stream.on_submit = lambda: answers.append(state.submit())
    add(state, 1)
    assert state.submit() is None
    assert answers == [Obstacle.BUSY] and sent(state) == [1]


def test_a_follower_waits_until_its_leader_has_been_submitted(state, device):
    leader = device.new_state()
    submission = leader.seal()
    add(state, 1)
    state.add_dependency(submission)
    add(state, 2)
    assert state.submit() is state.submit(force=True) is Obstacle.DEPENDENCY
    assert not state.flush()
    assert sent(state) == [1, "event"] and not device.woken
    leader.submit()
    assert device.woken == [state.stream]
    assert state.submit() is None and sent(state) == [1, "event", "wait", 2]
    assert records.command(records.WAIT_EVENT, submission.event) in state.stream.work
    assert leader.stream.awaited == [leader.stream.receipts]


def test_a_wait_goes_in_once_and_not_at_all_for_work_that_has_ended(state, device):
    leader = device.new_state()
    ended, running = leader.seal(), leader.seal()
    leader.submit()
    leader.retire(1)
    state.add_dependency(running)
    state.submit()
    add(state, 1)
    state.submit()
    state.add_dependency(ended)
    add(state, 2)
    state.submit()
    assert sent(state) == ["wait", 1, "event", 2]


def test_a_leader_that_is_lost_lets_its_follower_find_out(state, device):
    leader = device.new_state()
    submission = leader.seal()
    state.add_dependency(submission)
    state.buffer.add_leader(leader, submission.number)
    state.seal()
    assert state.submit() is Obstacle.DEPENDENCY
    leader.lose_unsubmitted()
    assert device.woken == [state.stream] and state.submit() is None
    for ask in (lambda: state.retire(1), leader.submit):
        with pytest.raises(DeviceFault):
            ask()
    assert not sent(leader)


def test_a_refusal_that_nobody_can_take_back_is_a_fault_for_good(state):
    state.stream.on_submit = raiser(Refusal("INVALID_VALUE"))
    add(state, 1)
    with pytest.raises(DeviceFault, match="INVALID_VALUE"):
        state.submit()
    state.stream.on_submit = lambda: None
    submission = state.seal()
    with pytest.raises(DeviceFault, match="INVALID_VALUE"):
        state.submit()
    assert not sent(state) and not submission.reached()


def test_a_stream_goes_on_after_a_refusal_that_was_taken_back(state, device):
    state.stream.on_submit = raiser(Refusal("INVALID_VALUE"))
    add(state, 1)
    with pytest.raises(Refusal):
        state.submit(refusable=True)
    state.stream.on_submit = lambda: None
    add(state, 2)
    state.seal()
    state.submit()
    state.retire(1)
    assert sent(state) == [2, "event"] and device.limits.in_flight == 0


def test_with_no_memory_for_an_event_followers_wait_for_the_whole_stream(state, device):
    leader = device.new_state()
    leader.stream.handle = 77
    device.events.take = raiser(GpuMemoryError())
    add(leader, 1)
    state.add_dependency(leader.seal())
    leader.submit()
    state.submit()
    assert sent(leader) == [1]
    assert state.stream.work == records.command(records.WAIT_STREAM, 77)
    leader.retire(1)
    assert leader.in_flight == 0


def test_an_event_is_reused_only_when_nobody_can_ask_about_it(state):
    def use_an_event():
        submission = state.seal()
        state.submit()
        state.retire(submission.number)
        return submission

    kept = use_an_event()
    dropped = use_an_event().event
    assert use_an_event().event == dropped != kept.event


def test_a_notification_goes_only_straight_after_its_submission(state, device):
    first, last = state.seal(), state.seal()
    state.submit()
    assert state.could_notify(last) and not state.could_notify(first)
    assert state.notify(5) and sent(state)[-1] == "notify"
    device.lock.acquire()
    assert not state.could_notify(last)
    device.lock.release()
    add(state, 1)
    assert not state.could_notify(last)
    state.stream.on_submit = raiser(Refusal("NOT_SUPPORTED"))
    assert not state.notify(5)


def test_closing_gives_back_all_that_was_counted_and_kept(state, device):
    state.retain(block := Kept())
    block = weakref.ref(block)
    add(state, 1)
    submission = state.seal()
    add(state, 2)
    state.submit()
    state.abandon()
    state.close()
    assert block() is None and device.limits.in_flight == 0 and not state.has_work()
    assert not state.has_ended(submission)


def test_a_hold_stops_later_work_and_its_followers(device):
    streams = leader, early, late = [device.new_state() for _ in range(3)]
    early.add_dependency(leader.seal())
    leader.add_dependency(hold := Hold(op(0), lambda: None, set()))
    leader.seal()
    late.add_dependency(leader.seal())
    assert is_held([late.buffer], set(streams)) and not is_held([early.buffer], set(streams))
    assert hold.end() and not hold.end()
    assert not is_held([late.buffer], set(streams))


CALLS = ["add", "backlog", "follow", "seal", "submit", "retire", "lock"]


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.tuples(st.sampled_from(CALLS), st.integers(0, 1)), min_size=20, max_size=60))
def test_every_record_goes_in_once_in_order_and_the_counts_add_up(calls):
    device = FakeDevice()
    states, asked = [device.new_state(), device.new_state()], [[], []]

    def retire(state):
        while state.submissions and state.submissions[0].submitted:
            state.retire(state.completed + 1)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "DEEP", 2)
        for number, (call, which) in enumerate(calls):
            state = states[which]
            if call == "backlog":
                state.begin_backlog()
                state.count_backlog()
            if call in ("add", "backlog"):
                add(state, number)
                asked[which].append(number)
            elif call == "follow":
                state.add_dependency(states[1 - which].seal())
            elif call == "retire":
                retire(state)
            elif call == "lock":
                device.lock.locked = which
            else:
                getattr(state, call)()
            assert device.limits.in_flight == sum(each.in_flight for each in states)
            assert state.sealed - state.completed == len(state.submissions)
        device.lock.locked = 0
        for state in states:
            state.seal()
        for _ in range(2 * len(calls)):
            for state in states:
                state.submit()
                retire(state)
    for state, numbers in zip(states, asked, strict=True):
        assert [record for record in sent(state) if type(record) is int] == numbers
        assert sent(state).count("event") == state.completed == state.sealed
        assert state.in_flight == state.backlog == 0
