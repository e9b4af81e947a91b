"""Opening and leaving portals: failures on either side, and several portals, loops and threads."""

import asyncio
import concurrent.futures
import contextlib
import subprocess
import sys

import pytest
import trio
from support.common import environment, small_job
from support.portals import LOOPS, SlowToStop, nothing, on_both_loops, run_in, settle, until

from trio_gpu import BrokenGpuError, open_gpu_executor
from trio_gpu.aio import open_portal
from trio_gpu.testing import inject_fault


@contextlib.asynccontextmanager
async def failing():
    """Yields an event, at which a background task fails."""
    now = trio.Event()

    async def fail():
        await now.wait()
        raise OSError("background")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(fail)
        yield now


async def fault(gpu):
    inject_fault(gpu)
    await gpu.synchronize()


async def use_once(device):
    async with open_portal(open_gpu_executor(device)) as portal:
        await portal.call(small_job, portal.value)


@pytest.mark.quick_starts
def test_importing_the_package_does_not_import_the_portal():
    check = "import sys, trio_gpu; assert 'trio_gpu.aio' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], env=environment(), check=True)


async def test_a_portal_under_trio_is_refused():
    with pytest.raises(RuntimeError, match="a Trio task needs no portal"):
        async with open_portal(nothing()):
            pass


@on_both_loops
async def test_mistakes_in_opening(loop_kind):
    with pytest.raises(TypeError, match="takes an async context manager"):
        open_portal(open_gpu_executor)
    block = open_portal(nothing())
    with pytest.raises(TypeError, match="async with open_portal"), block:
        pass
    async with block as portal:
        with pytest.raises(RuntimeError, match="only once"):
            async with block:
                pass
        await portal.call(trio.sleep, 0)
    with pytest.raises(trio.ClosedResourceError, match="portal was closed"):
        await portal.call(trio.sleep, 0)


@on_both_loops
async def test_an_error_in_entering_comes_out(loop_kind):
    @contextlib.asynccontextmanager
    async def unopenable():
        raise OSError("at once")
        yield

    with pytest.raises(OSError, match="at once"):
        async with open_portal(unopenable()):
            pytest.fail("the body ran")


@on_both_loops
async def test_the_manager_sees_the_bodys_error_and_may_swallow_it(loop_kind):
    @contextlib.asynccontextmanager
    async def forgiving():
        with contextlib.suppress(KeyError):
            yield

    async with open_portal(forgiving()):
        raise KeyError
    error = ValueError()
    for manager in (forgiving(), open_gpu_executor("cpu")):
        with pytest.raises(ValueError) as caught:
            async with open_portal(manager):
                raise error
        assert caught.value is error


@pytest.mark.parametrize("side", ["body", "call", "manager"])
@on_both_loops
async def test_an_error_that_is_false_is_still_an_error(loop_kind, side):
    class NoProblemsListed(Exception):
        def __len__(self):
            return 0

    async def fail_if(where):
        if where == side:
            raise NoProblemsListed

    @contextlib.asynccontextmanager
    async def manager():
        yield
        await fail_if("manager")

    with pytest.raises(NoProblemsListed):
        async with open_portal(manager()) as portal:
            await fail_if("body")
            await portal.call(fail_if, "call")


@pytest.mark.parametrize("where", ["entering", "body", "leaving"])
@on_both_loops
async def test_cancelling_the_block_cancels_the_manager_and_waits_for_it(loop_kind, where):
    work = SlowToStop()

    @contextlib.asynccontextmanager
    async def manager():
        if where == "entering":
            await work.run()
        try:
            yield
        finally:
            await work.run()

    async def block():
        async with open_portal(manager()):
            if where == "body":
                work.started.set()
                await asyncio.Future()

    task = asyncio.create_task(block())
    await work.started.wait()
    for _ in range(3):
        task.cancel()
        await work.stopping.wait()
        await settle()
        assert not task.done()
    work.release.set()
    await asyncio.wait([task])
    assert task.cancelled() and work.stopped


@on_both_loops
async def test_a_block_may_be_cancelled_at_any_moment(loop_kind):
    inside = []

    @contextlib.asynccontextmanager
    async def manager():
        inside.append(1)
        try:
            yield
        finally:
            inside.pop()

    async def block():
        async with open_portal(manager()) as portal:
            await portal.call(trio.lowlevel.checkpoint)

    for steps in range(40):
        task = asyncio.create_task(block())
        for _ in range(steps):
            await asyncio.sleep(0)
        cancelled = task.cancel()
        await asyncio.wait([task])
        assert task.cancelled() == cancelled
        assert not inside and not trio.lowlevel.in_trio_run()


@on_both_loops
async def test_leaving_waits_for_other_tasks_calls_and_refuses_new_ones(loop_kind):
    release = trio.Event()

    async def come_late():
        with pytest.raises(trio.ClosedResourceError):
            await portal.call(trio.sleep, 0)
        await settle()
        release.set()

    async def job():
        await release.wait()
        await small_job(portal.value)

    async with open_portal(open_gpu_executor("cpu")) as portal:
        early = asyncio.create_task(portal.call(job))
        await until(lambda: release.statistics().tasks_waiting)
        late = asyncio.create_task(come_late())
    assert release.is_set()
    await asyncio.gather(early, late)


@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
@on_both_loops
async def test_a_body_that_fails_cuts_other_tasks_calls_off(loop_kind, error):
    work = SlowToStop()
    work.release.set()
    with pytest.raises(error):
        async with open_portal(nothing()) as portal:
            other = asyncio.create_task(portal.call(work.run))
            await work.started.wait()
            raise error
    assert work.stopped
    with pytest.raises(trio.ClosedResourceError):
        await other


@on_both_loops
async def test_a_fault_cancels_the_body_and_fails_every_caller(loop_kind):
    with pytest.raises(BrokenGpuError, match="illegal address"):
        async with open_portal(open_gpu_executor("cpu")) as portal:
            calls = [portal.call(trio.sleep_forever), portal.call(fault, portal.value)]
            others = asyncio.gather(*calls, return_exceptions=True)
            with pytest.raises(asyncio.CancelledError):
                await asyncio.Future()
            for _ in range(2):  # before the manager has ended, and after
                with pytest.raises(BrokenGpuError, match="illegal address"):
                    await portal.call(trio.sleep, 0)
    assert [type(error) for error in await others] == [BrokenGpuError] * 2
    assert asyncio.current_task().cancelling() == 0
    await use_once("cpu")


@on_both_loops
async def test_a_fault_comes_out_once_however_many_tasks_meet_it(loop_kind):
    async def shielded(gpu):
        with trio.CancelScope(shield=True):
            await fault(gpu)

    async def go_on(portal):
        with contextlib.suppress(asyncio.CancelledError, BrokenGpuError):
            await portal.call(shielded, portal.value)
        await portal.call(trio.sleep_forever)

    with pytest.raises(BrokenGpuError):
        async with open_portal(open_gpu_executor("cpu")) as portal, asyncio.TaskGroup() as group:
            group.create_task(go_on(portal))
            for _ in range(8):
                group.create_task(portal.call(trio.sleep_forever))


@on_both_loops
async def test_a_fault_and_an_error_of_the_bodys_own_come_out_together(loop_kind):
    with pytest.RaisesGroup(BrokenGpuError, KeyError):
        async with open_portal(open_gpu_executor("cpu")) as portal:
            try:
                await portal.call(fault, portal.value)
            finally:
                raise KeyError


@on_both_loops
async def test_a_fault_that_nobody_waited_for_comes_out(loop_kind):
    with pytest.raises(BrokenGpuError):
        async with open_portal(open_gpu_executor("cpu")) as portal:
            inject_fault(portal.value)


@on_both_loops
async def test_any_failure_of_the_manager_reaches_the_body_and_the_callers(loop_kind):
    with pytest.RaisesGroup(OSError) as caught:
        async with open_portal(failing()) as portal:
            other = asyncio.create_task(portal.call(trio.sleep_forever))
            await settle()
            portal.value.set()
            await asyncio.Future()
    with pytest.raises(trio.BrokenResourceError, match="background") as told:
        await other
    assert told.value.__cause__ is caught.value


@pytest.mark.parametrize("from_outside_too", [False, True])
@on_both_loops
async def test_a_manager_that_cancels_itself_ends_the_block_quietly(loop_kind, from_outside_too):
    @contextlib.asynccontextmanager
    async def stoppable():
        with trio.CancelScope() as scope:
            yield scope

    async def block():
        async with open_portal(stoppable()) as portal:
            portal.value.cancel()
            try:
                await asyncio.Future()
            finally:
                if from_outside_too:
                    task.cancel()

    task = asyncio.create_task(block())
    await asyncio.wait([task])
    assert task.cancelled() if from_outside_too else task.result() is None


@on_both_loops
async def test_a_manager_that_fails_as_it_is_entered_runs_no_body_for_long(loop_kind):
    @contextlib.asynccontextmanager
    async def too_slow():
        with trio.fail_after(0):
            yield

    with pytest.raises(trio.TooSlowError):
        async with open_portal(too_slow()):
            await asyncio.Future()


@on_both_loops
async def test_portals_overlap_in_any_order_and_fail_alone(loop_kind):
    async with contextlib.AsyncExitStack() as stack:
        async with open_portal(open_gpu_executor("cpu")) as first:
            second = await stack.enter_async_context(open_portal(open_gpu_executor("cpu")))
            with pytest.raises(BrokenGpuError):
                async with open_portal(open_gpu_executor("cpu")) as third:
                    await third.call(fault, third.value)
            await first.call(small_job, first.value)
        await second.call(small_job, second.value)
    await use_once("cpu")


@on_both_loops
async def test_a_portal_may_open_at_any_moment_of_anothers_end(loop_kind):
    async def block(steps):
        for _ in range(steps):
            await asyncio.sleep(0)
        async with open_portal(nothing()) as portal:
            await portal.call(trio.lowlevel.checkpoint)

    for steps in range(40):
        await asyncio.gather(block(0), block(steps), block(steps))
        assert not trio.lowlevel.in_trio_run()


def test_loops_in_several_threads_each_have_their_own(gpu_device):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda kind: run_in(kind, use_once(gpu_device)), LOOPS * 2))


@on_both_loops
async def test_another_loop_is_refused_and_told_what_to_do(loop_kind):
    loop = asyncio.get_running_loop()
    async with open_portal(nothing()) as portal:
        with pytest.raises(RuntimeError, match="run_coroutine_threadsafe"):
            await asyncio.to_thread(asyncio.run, portal.call(trio.sleep, 0))
        call = portal.call(trio.sleep, 0)
        await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(call, loop).result())


@on_both_loops
async def test_a_guest_run_of_somebody_elses_is_left_alone(loop_kind):
    loop, stop = asyncio.get_running_loop(), trio.Event()
    done = loop.create_future()
    trio.lowlevel.start_guest_run(
        stop.wait,
        run_sync_soon_threadsafe=loop.call_soon_threadsafe,
        done_callback=done.set_result,
        host_uses_signal_set_wakeup_fd=True,
    )
    with pytest.raises(RuntimeError, match="only one Trio run"):
        await use_once("cpu")
    stop.set()
    (await done).unwrap()


@on_both_loops
async def test_async_generators_are_closed_by_the_side_that_began_them(loop_kind):
    closed = []

    async def generator(name, checkpoint):
        try:
            yield
        finally:
            await checkpoint()
            closed.append(name)

    async def in_trio():
        kept.append(generator("trio", trio.lowlevel.cancel_shielded_checkpoint))
        await anext(kept[-1])

    hooks, kept = sys.get_asyncgen_hooks(), []
    async with open_portal(nothing()) as portal:
        await portal.call(in_trio)
        kept.append(generator("outliving", settle))
        await anext(kept[-1])
        await anext(generator("dropped", settle))
        await until(lambda: closed)
    assert closed == ["dropped", "trio"]
    assert sys.get_asyncgen_hooks() == hooks
    kept.clear()
    await until(lambda: "outliving" in closed)
