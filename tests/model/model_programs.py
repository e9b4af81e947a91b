"""Random programs, and running one from the executor's opening to its end."""

import contextlib
import functools
import gc
import sys
import threading
import time
import traceback
from dataclasses import dataclass

import model_steps as steps
import numpy as np
import outcome
import pytest
import trio
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from model_world import Context, World, mix, require

import trio_gpu
from trio_gpu import crypto
from trio_gpu._backends.cpu.stream import CpuStreamPool
from trio_gpu._core import limits
from trio_gpu._ops import staged
from trio_gpu._runtime import staging, stream
from trio_gpu._runtime.enqueuer import Enqueuer
from trio_gpu.crypto import _small

SETTINGS = settings(database=None, deadline=None, suppress_health_check=list(HealthCheck))
#: Seconds after which a program counts as hung. The first one compiles a kernel.
HANG = 30
START = [steps.New(32, "plain", 1), steps.New(100, "plain", 2), steps.New(32, "plain", 3)]


@dataclass
class Program:
    body: list
    memory_limit: int | None
    #: Whether the runtime's bounds are so small that small programs run into them.
    cramped: bool
    #: Whether the CPU device lags behind each event, so that a misplaced one shows.
    lagging: bool
    #: How many steps begin before the device fails.
    fault_at: int | None
    #: For each task of the last act, how many calls it makes before its checkpoint.
    chorus: list
    #: Of Trio's scheduler.
    seed: int


_WAYS_TO_FOLLOW = ["wait_event", "wait_event", "wait", "poll"]


def _chains():
    """Some overflow the cramped stream, some its backlog too, and a few the ordinary stream."""
    index, times = st.integers(0, 3), st.sampled_from([1, 2, 3, 5, 14, 14, 30, 30, 70, 70, 1100])
    return st.builds(steps.Chain, index, index, st.sampled_from([0, 0, 1, 7]), times)


def _simple_phrases():
    index, cut, salt = st.integers(0, 3), st.sampled_from([0, 0, 1, 7]), st.integers(0, 999)
    length = st.sampled_from([32, 32, 32, 1, 33, 100, 300, 1500])
    new = st.builds(
        steps.New, length, st.sampled_from(["plain", "strided", "pinned", "zeros"]), salt
    )
    read = st.builds(steps.Read, index, st.sampled_from(["new", "out", "pinned"]))
    launch = st.builds(steps.Launch, index, index, cut, st.sampled_from([1, 1, 2, 12]))
    drop = st.builds(steps.Drop, index)
    record = st.builds(steps.Record, st.booleans())
    follow = st.builds(steps.Follow, index, st.sampled_from([*_WAYS_TO_FOLLOW, "peek"]))
    patience = st.sampled_from([None, None, None, 1, 3, 6])
    writer = st.builds(steps.Writer, cut, st.booleans(), index, patience, st.booleans())
    simple = [
        new,
        read,
        launch,
        drop,
        st.builds(steps.Wait),
        st.builds(steps.Run, length, index, salt),
        st.builds(steps.Feed, index, length),
        st.builds(steps.Write, index, cut, salt, st.booleans()),
        st.builds(steps.Copy, index, index, cut) | st.builds(steps.Clone, index),
        st.builds(steps.Narrow, index, cut),
        st.builds(steps.Pause, st.integers(1, 6)),
        st.builds(steps.LockDriver),
        st.builds(steps.RunSync, index),
        _chains(),
        record | follow,
        st.builds(steps.Overtake, _chains(), st.sampled_from(["wait", "poll"])),
        st.builds(steps.Contend, length, st.lists(writer, min_size=1, max_size=4)),
    ]
    # Left to chance, few programs would drop an array that is in use and then ask for another.
    phrases = [st.tuples(step) for step in simple]
    small = st.one_of(
        st.builds(steps.Digest, index, cut, st.sampled_from(["sha256", "blake3"])),
        st.builds(steps.Scramble, index, cut, salt),
        st.builds(steps.Seal, length, salt),
        st.builds(steps.Unseal, length, salt, st.booleans(), st.none() | index),
    )
    crowd = st.lists(st.lists(small | launch, min_size=1, max_size=3), min_size=3, max_size=6)
    phrases += [st.tuples(small), st.tuples(st.builds(steps.Spawn, crowd))]
    phrases += [st.tuples(new, launch, drop, new), st.tuples(launch, read)]
    phrases += [st.tuples(st.just(steps.LockDriver()), _chains(), record, follow)]
    return phrases


def _turnover(rounds):
    """An array that only one held call still uses is dropped, and others of its size are made."""
    new, drop = steps.New(32, "plain", 4), steps.Drop(0)
    uses = [steps.Launch(0, 1, 0, 1), steps.Launch(1, 0, 0, 1), steps.Write(0, 0, 5, True)]
    body = st.sampled_from([[use, drop, new, drop, new, drop, new] for use in uses])
    return st.tuples(st.just(new), st.just(steps.Wait()), st.builds(steps.Hold, rounds, body))


def _latecomer():
    """A wait arrives while the sync of an earlier one is in flight, as the hold makes sure."""
    read = steps.Read(0, "new")
    late = st.integers(6, 16).map(
        lambda rounds: [steps.Pause(rounds), steps.Launch(0, 1, 0, 1), read]
    )
    return late.map(lambda late: (steps.Hold(None, [steps.Spawn([[read], late])]),))


def _cut_short(rounds):
    """A copy that needs threads if the runtime is cramped, and is cancelled or held on its way."""
    length = st.sampled_from([100, 300, 1500])
    copies = st.one_of(
        st.just(steps.Read(0, "out")),
        st.just(steps.Write(0, 0, 6, False)),
        st.builds(steps.Run, length, st.just(0), st.just(7)),
        st.builds(steps.Feed, st.just(0), length),
    )
    cancel = st.builds(steps.Cancel, rounds, copies.map(lambda step: [step]))
    held = st.builds(steps.Hold, rounds, cancel.map(lambda step: [step]))
    return st.tuples(st.builds(steps.New, length, st.just("plain"), st.just(8)), cancel | held)


def _blocks(body):
    def alone(step):
        return st.tuples(step).map(list)

    rounds = st.none() | st.integers(0, 40)
    fork = st.builds(
        steps.Fork,
        st.booleans(),
        body,
        how=st.none() | st.sampled_from(_WAYS_TO_FOLLOW),
        priority=st.sampled_from([None, None, 0, -1, -99, 3]),
        reserve=st.sampled_from([0, 0, 0, 256, 700, 1500]),
    )
    cancel = st.builds(steps.Cancel, rounds, body | alone(fork))
    held = st.builds(steps.Hold, rounds, body)
    spawn = st.builds(steps.Spawn, st.lists(body | alone(fork | held), min_size=2, max_size=4))
    all_held = st.builds(steps.Hold, rounds, alone(fork | cancel | spawn))
    # Waits that arrive a few rounds apart are the coalescer's hard case.
    late = st.tuples(st.builds(steps.Pause, st.integers(0, 5)), st.just(steps.Read(0, "new")))
    staggered = st.builds(steps.Spawn, st.lists(late.map(list), min_size=2, max_size=3))
    blocks = [st.tuples(block) for block in (spawn, held, fork, cancel, all_held, staggered)]
    return [*blocks, _turnover(rounds), _latecomer(), _cut_short(rounds)]


def _sequences(phrases):
    chosen = st.lists(st.one_of(phrases), min_size=2, max_size=4)
    return chosen.map(lambda chosen: [step for phrase in chosen for step in phrase])


def _bodies():
    simple = _simple_phrases()
    body = _sequences(simple)
    for _ in range(2):
        body = _sequences(simple + _blocks(body))
    return _sequences(_blocks(body))


def programs(*, faults):
    return st.builds(
        Program,
        body=_bodies().map(lambda body: START + body),
        memory_limit=st.sampled_from([None, None, 1600, 2400, 16384]),
        cramped=st.booleans(),
        lagging=st.booleans(),
        fault_at=st.sampled_from([None] * 12 + [4, 6, 9, 13, 18, 24]) if faults else st.none(),
        chorus=st.lists(st.integers(0, 8), max_size=2).map(lambda calls: [0, 8, *calls]),
        seed=st.integers(0, 2**16),
    )


class _EagerlyBatchingEnqueuer(Enqueuer):
    """Two tasks make a crowd, whose ops are batched and given to the submitting thread."""

    def expect(self, tasks):
        super().expect(8 * tasks)


def _cramp(patch):
    """Arrays of 100 items then go by native threads, and those of 300 through a ring."""
    for module, name, value in (
        (limits, "DEEP", 12),
        (limits, "DEEP_TOTAL", 16),
        (limits, "SHALLOW", 4),
        (limits, "TOTAL", 40),
        (limits, "BACKLOG", 48),
        (staging, "SHARE", 2048),
        (staging, "SCARCE", 3072),
        (_small, "CAPACITY", 3),
        (staged, "INLINE", 512),
        (staged, "RING", 2048),
    ):
        patch.setattr(module, name, value)


def _lag(patch):
    reach = CpuStreamPool.reach

    def reach_and_lag(pool, point):
        reach(pool, point)
        time.sleep(5e-4)

    patch.setattr(CpuStreamPool, "reach", reach_and_lag)


async def _check_coalescing(gpu, chorus):
    """Tasks up to 8 calls apart share one sync, and one that never pauses starves nobody."""

    async def sing(calls):
        for _ in range(calls):
            await gpu.empty(0, np.int64)
        await gpu.synchronize()

    before = gpu.statistics().syncs
    async with trio.open_nursery() as nursery:
        for calls in chorus:
            nursery.start_soon(sing, calls)
    require(gpu.statistics().syncs == before + 1, "checkpoints did not share a sync")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(gpu.synchronize)
        for _ in range(40):
            await gpu.empty(0, np.int64)
        require(gpu.statistics().syncs == before + 2, "a busy task starved a waiting one")


def _bytes_out(gpu):
    """What the pools have handed out and not got back, whatever the statistics say."""
    pools = gpu._stream.device.memory, gpu._stream.device.pinned
    for pool in pools:
        pool.merge()
    holes = sum(size for pool in pools for size, _, _ in pool._holes)
    spares = sum(span.size for pool in pools for span in pool._large_spares)
    return sum(pool.reserved_bytes() for pool in pools) - holes - spares


async def _act(program, world, patch):
    task = steps.Task(world, Context(world.gpu))
    try:
        if program.cramped:
            _cramp(patch)
        if program.lagging:
            _lag(patch)
        async with world.gpu.fork() as world.idle:
            await task.perform(program.body)
        await task.perform([steps.Read(index, "new") for index in range(len(task.twins))])
        await world.check_undecided()
    finally:
        task.twins.clear()
        world.undecided.clear()
    patch.undo()  # a bound that is reached may split a sync
    await task.perform([steps.Wait()])
    if not world.abandoned:
        world.check_nothing_in_use()
        await _check_coalescing(world.gpu, program.chorus)


async def _load_the_shared_kernels(device):
    """No kernel can be loaded under a hold, and a program's memory may be too small for this."""
    async with trio_gpu.open_gpu_executor(device) as gpu:
        await crypto.sha256(gpu, b"")
        await crypto.blake3(gpu, b"")
        await crypto.aes_ctr(gpu, bytes(16), bytes(16), b"")
        await crypto.AESGCM(bytes(16)).encrypt(gpu, bytes(12), b"")


async def _main(program, device, patch):
    broken = False
    if program.cramped and stream.Enqueuer is Enqueuer:
        patch.setattr(stream, "Enqueuer", _EagerlyBatchingEnqueuer)
    try:
        async with trio_gpu.open_gpu_executor(device, memory_limit=program.memory_limit) as gpu:
            world = World(gpu, program.memory_limit, program.fault_at, program.cramped)
            out_before = _bytes_out(gpu)
            sample = np.zeros(1, np.int64)
            await gpu.prepare(mix, sample, sample, 0)
            await _act(program, world, patch)
    except trio_gpu.BrokenGpuError:
        if not world.faulted:
            raise
        broken = True
    if broken:
        gc.collect(0)  # since Python 3.12, contextlib leaves the exception it replaced in a cycle
    require(broken == world.faulted, "a fault was not reported")
    require(not any(host.any() for host in world.reused), "a cancelled call wrote to the host")
    world.check_nothing_in_use()
    require(_bytes_out(gpu) <= out_before, "memory did not return to its pool")


@contextlib.contextmanager
def _repeatable(seed):
    """With the collector off, memory that only it would release counts as leaked."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trio._core._run, "_ALLOW_DETERMINISTIC_SCHEDULING", True)
        trio._core._run._r.seed(seed)
        gc.disable()
        try:
            yield
        finally:
            gc.enable()


@functools.cache
def _prepare(device):
    trio.run(_load_the_shared_kernels, device)


def _show_what_waits(program):
    """A hang may never come again, so its report says all that it can."""
    print(program, file=sys.stderr)
    for frame in sys._current_frames().values():
        print("A thread:", *traceback.format_stack(frame), file=sys.stderr)
    for task in gc.get_objects():
        if type(task) is trio.lowlevel.Task and task.coro.cr_frame is not None:
            stack = traceback.StackSummary.extract(task.iter_await_frames())
            print(f"Task {task.name}:", *stack.format(), file=sys.stderr)


def check(program, device):
    """Raises Violation, perhaps inside groups, if the runtime breaks a promise."""
    _prepare(device)
    results = []
    with _repeatable(program.seed), pytest.MonkeyPatch.context() as patch:
        # Exits are shielded, so only another thread can report a hang.
        thread = threading.Thread(
            target=lambda: results.append(outcome.capture(trio.run, _main, program, device, patch)),
            daemon=True,
        )
        thread.start()
        thread.join(HANG)
        if not results:
            _show_what_waits(program)
    require(results, "the program hung")
    results.pop().unwrap()
