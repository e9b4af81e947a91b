"""The model test can fail: it notices each of these ways of breaking the runtime."""

import re
from types import SimpleNamespace

import model_steps as steps
import pytest
import trio
from hypothesis import Phase, given, seed, settings
from model_programs import SETTINGS, START, Program, check, programs
from model_world import Violation

from trio_gpu import BrokenGpuError
from trio_gpu._api import context
from trio_gpu._api.context import GpuContext
from trio_gpu._api.event import GpuEvent
from trio_gpu._api.fork import Fork
from trio_gpu._backends import discovery, records
from trio_gpu._core import coalescer, device_state
from trio_gpu._core.blocks import Account, Block, Segment, Span
from trio_gpu._core.coalescer import Coalescer
from trio_gpu._core.pool import Pool
from trio_gpu._core.stream_state import StreamState
from trio_gpu._native.copies import HostCopy
from trio_gpu._ops import run, staged, transfer
from trio_gpu._runtime import allocator, claims, stream, waits
from trio_gpu._runtime.allocator import Allocator
from trio_gpu._runtime.bridge import start_thread
from trio_gpu._runtime.enqueuer import Enqueuer
from trio_gpu._runtime.errors import Health
from trio_gpu._runtime.staging import Staging
from trio_gpu._runtime.waits import Waits
from trio_gpu._runtime.workers import Workers
from trio_gpu.crypto import _small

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


def override(patch, module, compiled, name, wrapper):
    """As `wrap`, for a compiled class. The module gets a subclass of it."""

    def method(*args, **kwargs):
        return wrapper(getattr(compiled, name), *args, **kwargs)

    patch.setattr(module, compiled.__name__, type("Sabotaged", (compiled,), {name: method}))


@noticed_as("returned before|wrong values")
def waiter_joins_a_sync_already_begun(patch):
    def synchronize(original, self):
        if not self._coalesced:
            return original(self)
        return self.reach(self._state.pending(self._coalesced))

    wrap(patch, Waits, "synchronize", synchronize)


@noticed_as("returned before|wrong values")
def event_stays_where_the_first_waiter_put_it(patch):
    def join(original, self):
        number = self.number if self.waiters else 0
        group = original(self)
        self.number = number
        return group

    wrap(patch, Coalescer, "join", join)


@noticed_as("did not share")
def one_quiet_tick(patch):
    patch.setattr(coalescer, "QUIET_TICKS", 1)
    patch.setattr(waits, "QUIET_TICKS", 1)


@noticed_as("starved")
def endless_patience(patch):
    patch.setattr(coalescer, "PATIENCE", 10**9)


@noticed_as("before held work|wrong values")
def fork_does_not_follow_its_parent(patch):
    patch.setattr("trio_gpu._api.fork.events", SimpleNamespace(follow=lambda stream, leader: None))


@noticed_as("fork was left|wrong values")
def fork_is_left_without_waiting(patch):
    async def leave(fork, kind, error, traceback):
        fork._stream.close()
        fork._end_reservation()

    patch.setattr(Fork, "__aexit__", leave)


@noticed_as("handed out again|wrong values")
def submission_lets_go_when_sealed(patch):
    def seal(original, state, *args):
        submission = original(state, *args)
        # A record has a `HostCopy`'s address. Without it, anything could happen to the process.
        retained = submission.commands.retained
        retained -= {each for each in retained if not isinstance(each, HostCopy)}
        return submission

    override(patch, stream, StreamState, "seal", seal)


@noticed_as("handed out again|wrong values")
def launch_does_not_keep_its_arrays(patch):
    def add_launch(original, queue, buffer, call):
        before = set(buffer.retained)
        original(queue, buffer, call)
        if call.hosts is None:
            buffer.retained.intersection_update(before)

    wrap(patch, context, "add_launch", add_launch)
    wrap(patch, run, "add_launch", add_launch)


@noticed_as("wrong values")
def staging_is_reused_before_its_event(patch):
    """The work keeps only a likeness of its block, and the block itself goes at the next seal."""
    blocks = []

    def take_nowait(original, staging, nbytes):
        blocks.append(block := original(staging, nbytes))
        span = Span(block.address, block.span.size, Segment(0, 0, True), [])
        return Block(span, nbytes, Account())

    def seal(original, state, *args):
        blocks.clear()
        return original(state, *args)

    wrap(patch, Staging, "take_nowait", take_nowait)
    override(patch, stream, StreamState, "seal", seal)


@noticed_as("handed out again|wrong values")
def span_is_returned_twice(patch):
    def take_nowait(original, allocator, *args):
        if (block := original(allocator, *args)) is not None:
            span = block.span
            block.defer_free_by(lambda heir: span.spares.append(span))  # and the heir goes too
        return block

    wrap(patch, Allocator, "take_nowait", take_nowait)


@noticed_as("did not return to its pool")
def span_is_never_returned(patch):
    leaked = []

    def take(original, pool, nbytes):
        span = original(pool, nbytes)
        if span is None:
            return None
        leaked.append(Block(span, 0, Account()))
        return Span(span.address, span.size, span.segment, [])

    wrap(patch, Pool, "take", take)


@noticed_as("left in use")
def cancelled_wait_leaks_its_work(patch):
    leaked = []

    async def synchronize(original, self):
        # Not staging, for lack of which a program would hang, and that takes long to see.
        pool, kept = self._resources.device.memory, self._state.buffer.retained
        used = [one for one in kept if type(one) is Block and pool.owns(one)]
        try:
            await original(self)
        except BaseException:
            leaked.append(used)
            raise

    wrap(patch, Waits, "synchronize", synchronize)


@noticed_as("limit was exceeded")
def limit_is_ignored(patch):
    wrap(
        patch,
        Allocator,
        "__init__",
        lambda original, *args, **more: original(*args[:-1], None, **more),
    )


@noticed_as("would have made room")
def allocation_does_not_wait_for_queued_work(patch):
    patch.setattr(Allocator, "_is_busy", lambda allocator: False)


@noticed_as("succeeded after a fault|not reported")
def fault_is_lost(patch):
    def leave(original, health):
        original(health)
        health.fault = None

    wrap(patch, Health, "leave", leave)


@noticed_as("before held work|wrong values")
def wait_event_is_ignored(patch):
    patch.setattr(GpuContext, "wait_event", lambda gpu, event: None)


@noticed_as("set before held work|wrong values")
def event_is_set_once_the_driver_has_it(patch):
    def is_set(original, event):
        faulted = event._stream.resources.stream_pool.stop.value
        return original(event) or (event._submission.submitted and not faulted)

    wrap(patch, GpuEvent, "is_set", is_set)


@noticed_as("before held work|wrong values")
def event_leaves_out_the_open_buffer(patch):
    def record(original, gpu, **options):
        event = original(gpu, **options)
        earlier = list(gpu._stream.state.submissions)[-2:]
        return GpuEvent(gpu._stream, earlier[0]) if earlier else event

    wrap(patch, GpuContext, "record", record)


@noticed_as("wrong values")
def backlog_is_submitted_out_of_order(patch):
    def submit(original, state, *args):
        for buffer in state.buffers():
            if buffer.backlog > 1 and not buffer.taken and buffer not in turned:
                buffer.records[: buffer.backlog] = buffer.records[: buffer.backlog][::-1]
                turned.add(buffer)
        return original(state, *args)

    turned = set()
    override(patch, stream, StreamState, "submit", submit)


@noticed_as("on one host array")
def claims_are_ignored(patch):
    class NoClaims(claims.Claims):
        def join(self, written, read):
            return super().join([], [])

    patch.setattr(claims, "of_this_run", NoClaims)


@noticed_as("on one host array")
def claims_do_not_wait_for_their_turn(patch):
    async def wait_for_turn(stream, claim):
        pass

    patch.setattr(transfer, "wait_for_turn", wait_for_turn)


@noticed_as("left in use|would have made room")
def reservation_is_never_given_back(patch):
    def reserve(original, account, nbytes):
        if nbytes:
            original(account, nbytes)

    override(patch, allocator, Account, "reserve", reserve)


@noticed_as("wrong values")
def shared_launch_is_joined_across_other_work(patch):
    patch.setattr(_small._Group, "admits", lambda group, call, unsubmitted: True)


@noticed_as("wrong values")
def shared_launch_comes_after_its_download(patch):
    def seal(original, state, *args):
        buffer = state.buffer
        ending = buffer.ending().records.copy()
        buffer.ending().records.clear()
        submission = original(state, *args)
        buffer.records.extend(ending)
        return submission

    override(patch, stream, StreamState, "seal", seal)


@noticed_as("decrypt read wrong values as its verdict")
def shared_calls_all_get_the_first_reply(patch):
    override(patch, _small, _small.CallTable, "reply", lambda reply, table, index: reply(table, 0))


@noticed_as("wrong values")
def line_is_served_from_its_end(patch):
    def join_line(original, enqueuer, *args):
        waiting = original(enqueuer, *args)
        enqueuer.line.move_to_end(trio.lowlevel.current_task(), last=False)
        return waiting

    override(patch, stream, Enqueuer, "join_line", join_line)


@noticed_as("cancelled call wrote")
def cancelled_copy_is_left_running(patch):
    async def settle(stream, threaded):
        stream.schedule()
        return False

    patch.setattr(staged, "stop_unless_begun", lambda copies: True)
    patch.setattr(transfer, "settle", settle)


@noticed_as("not all there")
def launch_goes_on_after_its_upload_was_stopped(patch):
    def submit(original, state, *args):
        for buffer in state.buffers():
            for place, record in enumerate(buffer.records):
                if record and record[0] == records.HOST_UPLOAD:
                    buffer.records[place] = record[:16] + bytes(8) + record[24:]
        return original(state, *args)

    override(patch, stream, StreamState, "submit", submit)


@noticed_as("wrong values")
def download_is_not_waited_for(patch):
    """The call returns once the device has done its part, and the threads are stopped."""

    async def wait_for_copies(original, workers, copies):
        for copy in copies:
            if not copy.is_upload:
                copy.stop()
        await original(workers, copies)

    wrap(patch, Workers, "wait_for_copies", wait_for_copies)
    patch.setattr(transfer, "check", lambda stream, threaded: 0)


def written_programs():
    """Orders of steps that few random programs have.

    A seed does not fix the random ones, since Hypothesis also draws constants from our source.
    """
    launch, digest = steps.Launch(0, 0, 0, 1), steps.Digest(0, 0)
    following = steps.Fork(False, [steps.Wait()], how="wait_event")
    polling = steps.Fork(False, [], how="poll")
    # The tasks are a round apart, so launches come between the calls that might share one.
    arrays = [steps.New(32, "plain", salt) for salt in range(4)]
    staggered = [[launch] * count + [digest] for count in range(6)]
    writers = [steps.Writer(0, False, 0, None, False)] * 3
    for body in (
        [steps.Hold(None, [launch, following])],
        [steps.Hold(None, [launch, polling])],
        [steps.Record(False), steps.Hold(None, [launch, following])],
        [*arrays, steps.Spawn(staggered)],
        [steps.Spawn([[steps.Seal(32, salt)] for salt in range(4)])],
        [steps.Spawn([[steps.Unseal(32, salt, salt % 2 == 1)] for salt in range(6)])],
        [*arrays, steps.Spawn([[steps.Unseal(20, salt, salt % 2 == 1, 0)] for salt in range(6)])],
        [steps.Contend(32, writers)],
    ):
        for schedule in range(6):
            yield Program(START + body, None, False, False, None, [0], schedule)
    # Only a cramped runtime has a line, threads and rings for arrays as small as these.
    threaded, ring = steps.New(100, "plain", 5), steps.New(1500, "plain", 5)
    for body in (
        [steps.Line(5)],
        [threaded, steps.Wait(), steps.Hold(None, [steps.Cancel(30, [steps.Read(0, "out")])])],
        [ring, steps.Wait(), steps.Hold(None, [steps.Cancel(30, [steps.Feed(0, 1500)])])],
        [ring, steps.Read(0, "out")],
    ):
        for schedule in range(3):
            yield Program(START + body, None, True, False, None, [0], schedule)


@pytest.fixture(scope="module")
def corpus(gpu_device):
    if gpu_device != "cpu":
        pytest.skip("only the CPU device is sabotaged: run with --gpu=cpu")
    found = list(written_programs())

    @seed(2)
    @settings(SETTINGS, max_examples=160, phases=[Phase.generate])
    @given(programs(faults=True))
    def collect(program):
        found.append(program)

    collect()
    # This compiles the kernels for all the spare devices, and shows that it takes a sabotage.
    for program in written_programs():
        check(program, "cpu")
    return found


@pytest.fixture
def spare_device(monkeypatch, corpus):
    """Pools of its own, because a sabotage can ruin them for good."""
    choice = discovery.Choice("cpu")
    real = device_state._devices[choice]
    spare = device_state.DeviceState(real.backend, start_thread)
    spare.kernels, spare.function_names = real.kernels, real.function_names
    for kernel in real.kernels.values():
        monkeypatch.setattr(kernel, "device", spare)
    monkeypatch.setitem(device_state._devices, choice, spare)


def complaints(corpus):
    # The device's threads are not seeded, so a program that passed once may yet fail.
    for program in 3 * corpus:
        complaint = None
        try:
            check(program, "cpu")
        except* Violation as group:
            complaint = repr(group)
        except* BrokenGpuError:
            if complaint is None:  # else the program's own fault came with the violation
                raise
        if complaint is not None:
            yield complaint


@pytest.mark.parametrize(("sabotage", "complaint"), SABOTAGES)
def test_the_model_notices(sabotage, complaint, corpus, spare_device, monkeypatch):
    sabotage(monkeypatch)
    others = set()
    # One breakage can show in several ways, and which comes first is a matter of timing.
    for found in complaints(corpus):
        if re.search(complaint, found):
            return
        assert "hung" not in found
        others.add(found)
    pytest.fail(f"the model noticed only {others}" if others else "the model noticed nothing")
