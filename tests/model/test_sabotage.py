"""The model test can fail: it notices each of these ways of breaking the runtime."""

import model_world
import pytest
from hypothesis import Phase, given, seed, settings
from model_programs import SETTINGS, check, programs
from model_world import Violation

from trio_gpu._devices.interface import Kernel
from trio_gpu._runtime import coalescer, host
from trio_gpu._runtime.allocator import Allocator
from trio_gpu._runtime.coalescer import Coalescer
from trio_gpu._runtime.lane import Lane
from trio_gpu._runtime.pool import Block, Pool
from trio_gpu._runtime.scheduler import Scheduler
from trio_gpu._runtime.waits import Waits

SABOTAGES = []


def noticed_as(complaint):
    def register(sabotage):
        SABOTAGES.append(pytest.param(sabotage, complaint, id=sabotage.__name__))
        return sabotage

    return register


def wrap(patch, owner, name, wrapper):
    """The wrapper gets the original as its first argument."""
    original = getattr(owner, name)
    patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))


@noticed_as("returned before|wrong values")
def waiter_joins_a_sync_already_begun(patch):
    def checkpoint(original, waits):
        if waits._sync is None:
            return original(waits)
        return waits.reach(waits._sync)

    wrap(patch, Waits, "checkpoint", checkpoint)


@noticed_as("returned before|wrong values")
def marker_stays_where_the_first_waiter_put_it(patch):
    def join(original, self, waiter):
        unmarked = self.unmarked or not self.waiters
        group = original(self, waiter)
        self.unmarked = unmarked
        return group

    wrap(patch, Coalescer, "join", join)


@noticed_as("did not share")
def one_quiet_tick(patch):
    patch.setattr(coalescer, "QUIET_TICKS", 1)
    patch.setattr("trio_gpu._runtime.waits.QUIET_TICKS", 1)


@noticed_as("starved")
def endless_patience(patch):
    patch.setattr(coalescer, "PATIENCE", 10**9)


@noticed_as("before held work|wrong values")
def fork_does_not_follow_its_parent(patch):
    patch.setattr(Lane, "follow", lambda lane, leader: None)


@noticed_as("fork was left|wrong values")
def fork_is_left_without_waiting(patch):
    async def leave(fork, kind, error, traceback):
        fork._lane.close()

    patch.setattr("trio_gpu._fork.Fork.__aexit__", leave)


@noticed_as("handed out again|wrong values")
def fence_lets_go_when_placed(patch):
    def mark(original, lane):
        fence = original(lane)
        fence.keep.clear()
        return fence

    wrap(patch, Lane, "mark", mark)


@noticed_as("handed out again|wrong values")
def launch_does_not_keep_its_arrays(patch):
    def add(original, lane, places, used=()):
        original(lane, places, [one for one in used if isinstance(one, Kernel)] or used)

    wrap(patch, Lane, "add", add)


@noticed_as("wrong values")
def staging_is_reused_before_its_fence(patch):
    def mark(original, lane):
        fence, staged = original(lane), lane.admission.staged
        fence.keep -= {one for one in fence.keep if getattr(one, "account", None) is staged}
        return fence

    wrap(patch, Lane, "mark", mark)


@noticed_as("handed out again|wrong values")
def span_is_returned_twice(patch):
    def release(original, block):
        original(block)
        block.span.spares.append(block.span)

    wrap(patch, Block, "__del__", release)


@noticed_as("did not return to its pool")
def span_is_never_returned(patch):
    def take(original, pool, nbytes):
        span = original(pool, nbytes)
        if span is not None:
            span.spares = []
        return span

    wrap(patch, Pool, "take", take)


@noticed_as("left in use")
def cancelled_wait_leaks_its_work(patch):
    leaked = []

    async def checkpoint(original, waits):
        used = set(waits._lane.keep)
        try:
            await original(waits)
        except BaseException:
            leaked.append(used)
            raise

    wrap(patch, Waits, "checkpoint", checkpoint)


@noticed_as("limit was exceeded")
def limit_is_ignored(patch):
    wrap(patch, Allocator, "__init__", lambda original, *args: original(*args[:-1], None))


@noticed_as("would have made room")
def allocation_does_not_wait_for_queued_work(patch):
    wrap(patch, Scheduler, "hurry", lambda original, self: original(self) and False)


@noticed_as("succeeded after a fault|not reported")
def fault_is_lost(patch):
    patch.setattr(model_world, "inject_fault", lambda gpu: None)


@pytest.fixture(scope="module")
def corpus(gpu_device):
    if gpu_device != "cpu":
        pytest.skip("only the CPU device is sabotaged: run with --gpu=cpu")
    found = []

    @seed(2)
    @settings(SETTINGS, max_examples=80, phases=[Phase.generate])
    @given(programs(faults=True))
    def collect(program):
        found.append(program)

    collect()
    check(found[0], "cpu")  # compiles the kernel, for all the spare devices
    return found


@pytest.fixture
def spare_device(monkeypatch, corpus):
    """Pools of its own, because a sabotage can ruin them for good."""
    choice = host.discovery.Choice("cpu")
    real = host._hosts[choice]
    spare = host.Host(type(real.device)())
    spare.compiled, spare.loaded = real.compiled, real.loaded
    monkeypatch.setitem(host._hosts, choice, spare)


def first_complaint(corpus):
    # The device's threads are not seeded, so a program that passed once may yet fail.
    for program in 5 * corpus:
        complaint = None
        try:
            check(program, "cpu")
        except* Violation as group:
            complaint = repr(group)
        if complaint is not None:
            return complaint
    return "the model noticed nothing"


@pytest.mark.parametrize(("sabotage", "complaint"), SABOTAGES)
def test_the_model_notices(sabotage, complaint, corpus, spare_device, monkeypatch):
    sabotage(monkeypatch)
    found = first_complaint(corpus)
    assert any(words in found for words in complaint.split("|")), found
