"""Ctrl-C and other signals stay the asyncio program's while a portal is open."""

import asyncio
import contextlib
import signal
import sys

import pytest
import trio
from support.common import ONE, bump, run_program, use_once, warm_counter
from support.portals import (
    LOOPS,
    SlowToStop,
    inside_trios_scheduler,
    new_loop,
    nothing,
    on_both_loops,
    settle,
    until,
)

from trio_gpu import open_gpu_executor
from trio_gpu.aio import open_portal
from trio_gpu.testing import hold


def press():
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(params=LOOPS)
def runner(request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with asyncio.Runner(loop_factory=lambda: new_loop(request.param)) as runner:
        yield runner
    assert signal.signal(signal.SIGINT, previous) is signal.default_int_handler
    assert not trio.lowlevel.in_trio_run()


@pytest.mark.parametrize("side", ["asyncio", "trio"])
def test_ctrl_c_cancels_the_main_task_and_the_clean_up_runs(runner, side):
    work = SlowToStop()
    work.release.set()

    async def job():
        if side == "trio":
            press()
        else:
            runner.get_loop().call_soon(press)
        await work.run()

    async def main():
        async with open_portal(open_gpu_executor("cpu")) as portal:
            await portal.call(job)

    with pytest.raises(KeyboardInterrupt):
        runner.run(main())
    assert work.stopped


def test_ctrl_c_abandons_work_if_the_executor_may(runner, gpu_device):
    async def main():
        async with open_portal(open_gpu_executor(gpu_device, abandon_on_cancel=True)) as portal:
            array = await portal.call(warm_counter, portal.value)
            held.enter_context(hold(portal.value))
            portal.value.launch_nowait(bump, array, 0, **ONE)
            press()
            await asyncio.Future()

    with contextlib.ExitStack() as held, pytest.raises(KeyboardInterrupt):
        runner.run(main())
    trio.run(use_once, gpu_device)


@pytest.fixture
def sigterm_exits():
    previous = signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    yield
    signal.signal(signal.SIGTERM, previous)


@pytest.mark.parametrize(
    ("number", "error"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_in_the_middle_of_a_round_loses_no_task(runner, sigterm_exits, number, error):
    work, loop = SlowToStop(), runner.get_loop()
    work.release.set()

    async def main():
        async with open_portal(nothing()) as portal:
            inside_trios_scheduler(lambda: signal.raise_signal(number))
            await portal.call(work.run)

    task = loop.create_task(main())
    with pytest.raises(error):
        loop.run_until_complete(task)  # unlike `run`, this leaves Python's own handler in place
    assert not task.done()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        loop.run_until_complete(task)
    assert work.stopped


def test_ctrl_c_stops_a_task_that_is_stuck_on_either_side(runner):
    async def stuck(presses):
        for _ in range(presses):
            press()
        pytest.fail("it was not interrupted")

    async def main():
        async with open_portal(nothing()) as portal:
            with pytest.raises(KeyboardInterrupt):
                await stuck(1)
            with pytest.raises(KeyboardInterrupt):
                await portal.call(stuck, 2)

    loop = runner.get_loop()
    task = loop.create_task(main())
    with pytest.raises(KeyboardInterrupt):  # the first of the two presses
        loop.run_until_complete(task)
    loop.run_until_complete(task)


@pytest.mark.quick_starts
def test_any_other_handler_that_exits_inside_trio_hangs_nobody():
    run_program("torn_guest.py")


@pytest.mark.parametrize("when", ["before", "inside"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@on_both_loops
async def test_the_loops_own_handlers_work_during_a_portal_and_after(loop_kind, number, when):
    loop, received = asyncio.get_running_loop(), []
    if when == "before":
        loop.add_signal_handler(number, received.append, number)
    try:
        async with open_portal(nothing()):
            if when == "inside":
                loop.add_signal_handler(number, received.append, number)
            signal.raise_signal(number)
            await until(lambda: received)
        signal.raise_signal(number)
        await until(lambda: len(received) == 2)
    finally:
        loop.remove_signal_handler(number)


@on_both_loops
async def test_a_signal_in_a_round_reaches_the_loops_own_handler_once(loop_kind):
    loop, received = asyncio.get_running_loop(), []

    async def raise_it():
        signal.raise_signal(signal.SIGTERM)

    loop.add_signal_handler(signal.SIGTERM, received.append, "first")
    loop.add_signal_handler(signal.SIGUSR1, received.append, "next")
    try:
        async with open_portal(nothing()) as portal:
            await portal.call(raise_it)
            await settle()
            signal.raise_signal(signal.SIGUSR1)  # uvloop would deliver a repeat along with this
            await settle()
    finally:
        loop.remove_signal_handler(signal.SIGTERM)
        loop.remove_signal_handler(signal.SIGUSR1)
    assert received == ["first", "next"]
