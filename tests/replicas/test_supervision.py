"""Losing replicas, replacing them, and leaving the block."""

import contextlib
import math
import os
import re
import signal
import sys
import threading
import traceback

import pytest
import trio
from support.common import FAR

import trio_gpu
from trio_gpu import LostReplicaError, open_replicas
from trio_gpu._replicas import supervisor

from . import setups
from .setups import die, echo, hang_with_the_gil, record, run_anything, wait_at
from .watching import Attempt, Gate, children, is_alive, lines, until

pytestmark = pytest.mark.quick_starts

CPU = ["cpu"]


async def test_a_death_costs_the_call_that_had_begun_and_no_other(gate, log, caplog):
    async with open_replicas(run_anything, devices=CPU) as replicas, trio.open_nursery() as nursery:
        begun = await Attempt.start(nursery, replicas, wait_at, gate.path)
        pid = await gate.reached()
        (spare,) = children() - {pid}
        large = await Attempt.start(nursery, replicas, echo, b"x" * (1 << 20))
        others = [await Attempt.start(nursery, replicas, record, log, word) for word in "ab"]
        os.kill(pid, signal.SIGSEGV)
        error = await begun.outcome()
        assert isinstance(error, LostReplicaError) and "SIGSEGV" in str(error)
        assert await large.outcome() == b"x" * (1 << 20)
        assert [await call.outcome() for call in others] == lines(log) == ["a", "b"]
        assert len(lines(f"{gate.path}.pid")) == replicas.statistics().restarts == 1
        assert "SIGSEGV" in caplog.text
        assert await replicas.call(os.getpid) == spare

        # A replica that dies idle costs nothing, even if its spare has died too.
        for child in children():
            os.kill(child, signal.SIGKILL)
        assert await replicas.call(echo, 1) == 1
        with pytest.raises(LostReplicaError, match="SystemExit: 3"):
            await replicas.call(sys.exit, 3)


async def test_restarts_back_off_until_a_replica_has_begun_a_call(tmp_path, caplog):
    async with open_replicas(setups.unless_told, tmp_path, devices=CPU) as replicas:
        for count in 1, 2:
            os.kill(int(lines(tmp_path / "starts")[-1]), signal.SIGKILL)
            await until(lambda n=count: (s := replicas.statistics()).restarts == n and s.ready)
        with pytest.raises(LostReplicaError):
            await replicas.call(die)
    assert re.findall(r"restarting after (\S+) s", caplog.text) == ["0.1", "0.2", "0"]


async def test_kill_after_ends_native_code_and_spares_the_call_behind_it(gate, log, caplog):
    # A restart needs none of the program's threads, which may all be waiting for a replica.
    threads = trio.to_thread.current_default_thread_limiter()
    threads.total_tokens = 1
    threads.acquire_on_behalf_of_nowait("a thread of the program's")
    async with (
        open_replicas(run_anything, devices=CPU, kill_after=0.05) as replicas,
        trio.open_nursery() as nursery,
    ):
        stuck = await Attempt.start(nursery, replicas, hang_with_the_gil, gate.path)
        pid = await gate.reached()
        behind = await Attempt.start(nursery, replicas, record, log, "behind")
        await stuck.cancel()
        assert await behind.outcome() == "behind"
        assert lines(log) == ["behind"] and not is_alive(pid) and "kill_after" in caplog.text


async def test_calls_go_round_a_replica_that_is_busy(gate, tmp_path):
    async with (
        open_replicas(run_anything, devices=CPU, per_device=2) as replicas,
        trio.open_nursery() as nursery,
    ):
        assert replicas.capacity == 4 and len(children()) == 3
        other_gate = Gate(tmp_path / "other")
        for each in (gate, other_gate):
            await Attempt.start(nursery, replicas, wait_at, each.path)
        stuck, free = await gate.reached(), await other_gate.reached()
        calls = [await Attempt.start(nursery, replicas, os.getpid) for _ in range(30)]
        other_gate.open()
        assert {await call.outcome() for call in calls} == {free} != {stuck}
        gate.open()


async def test_the_batcher_finds_the_item_that_kills_replicas():
    async def submit(item):
        try:
            answers[item] = await batcher.submit(item)
        except RuntimeError as error:
            answers[item] = type(error.__cause__)

    answers = {}
    async with (
        open_replicas(doubling, devices=CPU) as replicas,
        trio_gpu.open_batcher(
            replicas.call, max_size=4, concurrency=replicas.capacity, split_on_error=True
        ) as batcher,
        trio.open_nursery() as nursery,
    ):
        for item in range(40):
            nursery.start_soon(submit, item)
    assert answers == {item: 2 * item for item in range(40)} | {13: LostReplicaError}


def doubling(device):
    return lambda items: [die() if item == 13 else 2 * item for item in items]


async def test_an_executor_s_fault_is_blamed_on_the_call_that_had_returned(gpu_device, log):
    async with open_replicas(setups.with_executor, log, devices=[gpu_device]) as replicas:
        assert await replicas.call(1) == [0, 1, 0, 0]
        with pytest.raises(TypeError):
            await replicas.call()
        async with trio.open_nursery() as nursery:
            guilty = await Attempt.start(nursery, replicas, FAR, False)
            innocent = await Attempt.start(nursery, replicas, 2)
        error = await guilty.outcome()
        assert isinstance(error, LostReplicaError) and "bump" in str(error)
        assert await innocent.outcome() == [0, 0, 1, 0]
    assert lines(log) == ["left"]


async def test_an_error_on_leaving_a_replica_s_manager_is_raised():
    with pytest.raises(OSError, match="not saved"):
        async with open_replicas(setups.failing_to_leave, devices=CPU) as replicas:
            await replicas.call(0)


@pytest.mark.parametrize("killed", [False, True])
async def test_a_manager_s_exit_can_be_cut_short(gate, caplog, killed):
    async def use():
        async with open_replicas(setups.slow_to_leave, gate.path, devices=CPU):
            pass

    async with trio.open_nursery() as nursery:
        nursery.start_soon(use)
        pid = await gate.reached()
        if killed:
            os.kill(pid, signal.SIGKILL)
        else:
            nursery.cancel_scope.cancel()
    assert ("SIGKILL" in caplog.text) == killed


async def test_failed_starts_back_off_and_end_the_block_only_when_all_fail(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(supervisor, "ATTEMPTS", 2)
    async with trio.open_nursery() as outside:
        with pytest.raises(FileNotFoundError, match="no weights"):
            async with open_replicas(setups.unless_told, tmp_path, devices=CPU * 2) as replicas:
                (tmp_path / "fail").touch()
                with pytest.raises(LostReplicaError):
                    await replicas.call(die)
                await until(lambda: "again in 0.2 s" in caplog.text)
                assert "again in 0.1 s" in caplog.text and "no weights" in caplog.text
                assert await replicas.call(echo, 1) == 1
                assert replicas.statistics().ready == replicas.statistics().starting == 1
                with pytest.raises(LostReplicaError):
                    await replicas.call(die)
                waiting = await Attempt.start(outside, replicas, echo, 2)
                await trio.sleep_forever()
    error = await waiting.outcome()
    assert isinstance(error, LostReplicaError) and "no weights" in str(error)


async def test_leaving_finishes_calls_and_kills_one_that_nobody_wants(gate, tmp_path):
    other_gate = Gate(tmp_path / "other")

    async def open_once_closed():
        await until(lambda: leaving)
        with pytest.raises(trio.ClosedResourceError):
            await replicas.call(echo, 0)
        gate.open()

    manager = open_replicas(run_anything, devices=CPU * 2, kill_after=math.inf)
    async with trio.open_nursery() as outside, manager as replicas:
        unwanted = await Attempt.start(outside, replicas, hang_with_the_gil, other_gate.path)
        await other_gate.reached()
        await unwanted.cancel()
        calls = [await Attempt.start(outside, replicas, wait_at, gate.path)]
        calls += [await Attempt.start(outside, replicas, echo, number) for number in range(3)]
        pid, leaving = await gate.reached(), True
        outside.start_soon(open_once_closed)
    assert [await call.outcome() for call in calls] == [pid, 0, 1, 2]


def start_a_child():
    return os.spawnlp(os.P_NOWAIT, "sleep", "sleep", "600")


async def test_a_cancelled_block_kills_calls_and_the_replicas_children(gate):
    async with trio.open_nursery() as outside:
        with trio.CancelScope() as scope:
            async with open_replicas(run_anything, devices=CPU) as replicas:
                grandchild = await replicas.call(start_a_child)
                calls = [await Attempt.start(outside, replicas, hang_with_the_gil, gate.path)]
                calls += [await Attempt.start(outside, replicas, echo, n) for n in range(2)]
                await gate.reached()
                scope.cancel()
        assert scope.cancelled_caught and not is_alive(grandchild)
    assert {type(await call.outcome()) for call in calls} == {trio.ClosedResourceError}


async def test_entering_can_be_cancelled_during_setup(gate):
    async def enter():
        async with open_replicas(setups.gated, gate.path, devices=CPU):
            pytest.fail("setup has not ended")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(enter)
        await gate.reached()
        nursery.cancel_scope.cancel()


def check_sum(device, weights):
    raise ValueError(f"the sum is {sum(weights)}")


async def test_setup_s_error_comes_with_its_traceback():
    with pytest.raises(ValueError, match=f"the sum is {1 << 20}") as caught:
        async with open_replicas(check_sum, b"\1" * (1 << 20), devices=CPU):
            pass
    assert "in check_sum" in "".join(traceback.format_exception(caught.value))


def crash(device):
    os._exit(4)


@contextlib.asynccontextmanager
async def yielding_a_blocking_function(device):
    yield len


async def test_an_async_manager_must_yield_an_async_function():
    async with open_replicas(yielding_a_blocking_function, devices=CPU) as replicas:
        with pytest.raises(TypeError, match="must yield an async function"):
            await replicas.call("abc")


@contextlib.contextmanager
def blocking_manager(device):
    yield echo


@pytest.mark.parametrize(
    ("args", "options", "kind", "message"),
    [
        ((crash,), {}, LostReplicaError, "on cpu did not start.*status 4"),
        ((echo,), {}, TypeError, "must return a blocking function"),
        ((blocking_manager,), {}, TypeError, "or an async context manager"),
        ((lambda device: print,), {}, TypeError, "setup cannot be pickled(?s:.*)top level"),
        ((echo, threading.Lock()), {}, TypeError, "arguments of setup cannot be pickled"),
        ((trio.sleep,), {}, TypeError, "plain function"),
        ((None,), {}, TypeError, "plain function"),
        ((echo,), {"devices": ["cuda:99"]}, trio_gpu.NoGpuError, "cuda:99|NVIDIA driver"),
        ((echo,), {"devices": ["tpu"]}, ValueError, "unknown device 'tpu'"),
        ((echo,), {"devices": []}, ValueError, "devices is empty"),
        ((echo,), {"per_device": 0}, ValueError, "per_device must be at least 1"),
        ((echo,), {"per_device": 1.5}, TypeError, "per_device is a whole number"),
        ((echo,), {"kill_after": -1}, ValueError, "kill_after"),
        ((echo,), {"kill_after": math.nan}, ValueError, "kill_after"),
        ((echo,), {"kill_after": None}, TypeError, "kill_after"),
    ],
)
async def test_bad_input(args, options, kind, message):
    with pytest.raises(kind, match=message):
        async with open_replicas(*args, **{"devices": CPU} | options):
            pass
