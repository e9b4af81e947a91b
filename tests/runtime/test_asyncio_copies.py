"""Asyncio tasks that wait for native threads, and are interrupted at any moment."""

import asyncio
import contextlib

import anyio
import numpy as np
import pytest
import trio
from support.kernels import spread
from support.portals import on_both_loops, until

from trio_gpu import BrokenGpuError, open_gpu_executor
from trio_gpu._asyncio.calls import Calls
from trio_gpu._ops import staged, transfer
from trio_gpu.testing import inject_fault

RING = 1 << 20
#: Items of 8 bytes. The first takes several pieces, and the second goes round its ring.
WHOLE, IN_A_RING = RING // 12, 3 * RING // 8 + 5
SHAPE = {"grid": 2, "block": 64}


@pytest.fixture(autouse=True)
def small_rings(monkeypatch):
    monkeypatch.setattr(staged, "RING", RING)


class Job:
    """Copies ones into a large output and a small one, and takes them back as soon as it ends."""

    def __init__(self, size):
        self.large, self.small = np.zeros(size, np.int64), np.zeros(4, np.int64)
        self.source, self.scope = np.ones(size, np.int64), anyio.CancelScope()
        self.found = None

    async def run(self, gpu):
        try:
            with self.scope:
                await gpu.run(spread, self.large, self.small, self.source, **SHAPE)
        except asyncio.CancelledError as error:
            assert error.args == ("first",)
            raise
        finally:
            last, self.large[-1] = self.large[-1], 7  # the threads would write this one last
            self.found = {last, self.large[:-1].min(), self.large[:-1].max(), *self.small}
            self.large[:] = 7

    def check(self):
        assert (self.large == 7).all()
        if self.large.size == WHOLE:
            assert self.found in ({0}, {1})


async def after(rounds, task):
    """Returns whether the task is still under way."""
    for _ in range(rounds):
        if not task.done():
            await asyncio.sleep(0)
    return not task.done()


def more_and_more():
    rounds = 1
    while True:
        yield rounds
        rounds += 1 + rounds // 4


@pytest.mark.parametrize("size", [WHOLE, IN_A_RING], ids=["whole", "in a ring"])
@pytest.mark.parametrize("how", ["once", "again and again", "by AnyIO"])
@on_both_loops
async def test_a_cancelled_run_writes_all_or_nothing_and_no_more(loop_kind, gpu_device, size, how):
    async with open_gpu_executor(gpu_device) as gpu:
        await Job(size).run(gpu)
        kept = []  # their errors must hold no memory
        for rounds in more_and_more():
            kept.append(task := asyncio.create_task((job := Job(size)).run(gpu)))
            if not await after(rounds, task):
                break
            job.scope.cancel() if how == "by AnyIO" else task.cancel("first")
            while how == "again and again" and await after(1, task):
                task.cancel()
            await asyncio.wait([task])
            await gpu.synchronize()
            assert task.result() is None if how == "by AnyIO" else task.cancelled()
            job.check()
        await task
        assert job.found == {1}
        left = gpu.statistics()
        assert (left.device_bytes, left.pinned_bytes, left.tasks_waiting) == (0, 0, 0)


@pytest.mark.parametrize("tasks", [1, 3])
@pytest.mark.parametrize("end", ["left", "abandoned", "broken"])
@on_both_loops
async def test_the_block_may_end_while_other_tasks_copy(loop_kind, end, tasks):
    """Trio's run ends with it, so nothing may be left that only a Trio task would do."""
    for rounds in more_and_more():
        jobs = [Job(WHOLE) for _ in range(tasks)]
        with contextlib.suppress(BrokenGpuError), anyio.CancelScope() as scope:
            async with open_gpu_executor("cpu", abandon_on_cancel=True) as gpu:
                await Job(WHOLE).run(gpu)
                running = [asyncio.create_task(job.run(gpu)) for job in jobs]
                was_under_way = await after(rounds, running[-1])
                if end == "broken":
                    inject_fault(gpu)
                elif end == "abandoned":
                    scope.cancel()
                    await anyio.sleep_forever()
        outcomes = await asyncio.gather(*running, return_exceptions=True)
        for job, outcome in zip(jobs, outcomes, strict=True):
            assert (job.large == 7).all()
            if outcome is None:
                assert job.found == {1}
            else:
                assert isinstance(outcome, BrokenGpuError | trio.ClosedResourceError)
                assert end != "left" or job.found == {0}
        if not was_under_way:
            break


@on_both_loops
async def test_a_run_is_finished_if_its_fork_closes_as_it_writes(loop_kind, monkeypatch):
    job, queued, in_turn = Job(WHOLE), asyncio.Event(), transfer._enqueue_in_turn

    def no_room(*op):
        raise trio.WouldBlock

    async def answer_late(*args):
        await in_turn(*args)
        queued.set()
        await args[0].finished.wait()

    async with open_gpu_executor("cpu") as gpu:
        await Job(WHOLE).run(gpu)
        monkeypatch.setattr(transfer, "_enqueue_in_turn", answer_late)
        async with gpu.fork() as fork:
            fork._stream.enqueue_nowait = no_room
            task = asyncio.create_task(job.run(fork))
            await queued.wait()
            fork.record()
            await until(job.large.any)
        await task
    assert job.found == {1}


@on_both_loops
async def test_a_run_whose_coroutine_is_closed_stops_its_threads(loop_kind, gpu_device):
    """Python closes those that a closed loop has left pending."""
    async with open_gpu_executor(gpu_device) as gpu:
        await Job(WHOLE).run(gpu)
        running = (job := Job(WHOLE)).run(gpu)
        running.send(None)
        running.close()
        await gpu.synchronize()
    assert (job.large == 7).all()


@on_both_loops
async def test_a_large_job_needs_no_trio_task(loop_kind, gpu_device, monkeypatch):
    async def three_calls():
        job = Job(WHOLE)
        await gpu.to_host(await gpu.to_device(job.source), out=job.large)
        assert job.large.all()

    async with open_gpu_executor(gpu_device) as gpu:
        await Job(WHOLE).run(gpu)
        with monkeypatch.context() as patch:
            patch.delattr(Calls, "call")
            await asyncio.gather(Job(WHOLE).run(gpu), three_calls(), three_calls())
