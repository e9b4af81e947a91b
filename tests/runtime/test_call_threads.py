"""Which thread `run_sync` uses, and when another takes over."""

import contextlib
import functools
import threading
from pathlib import Path

import pytest
import trio
from support.cards import H100, on_cards
from support.common import HANG, until
from support.driver import DEFAULT_STREAM
from support.timelines import spans_of, trace

from trio_gpu import Timeline, open_gpu_executor


@pytest.fixture
def patient(monkeypatch):
    """However busy the machine is, no call is taken to be blocked."""
    monkeypatch.setattr("trio_gpu._runtime.call_threads.PATIENCE", HANG)


async def test_calls_run_in_order_on_one_thread(gpu, patient):
    seen, arrived = [], []

    async def call(number):
        arrived.append(number)
        await gpu.run_sync(lambda: seen.append((number, threading.get_ident())))

    await call(0)
    async with trio.open_nursery() as nursery:
        for number in range(1, 300):
            nursery.start_soon(call, number)
            nursery.start_soon(trio.to_thread.run_sync, int)
    numbers, threads = zip(*seen, strict=True)
    assert list(numbers) == arrived and len(set(threads)) == 1


async def test_the_thread_sleeps_once_no_call_comes(gpu):
    status = Path(f"/proc/self/task/{await gpu.run_sync(threading.get_native_id)}/status")
    await until(lambda: "State:\tS" in status.read_text())
    assert await gpu.run_sync(abs, -1) == 1


async def test_a_context_comes_back_to_its_thread_after_a_blocked_call(gpu):
    own, release = await gpu.run_sync(threading.get_ident), threading.Event()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(gpu.run_sync, release.wait, HANG)
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        others = await gpu.gather(*[lambda gpu: gpu.run_sync(threading.get_ident)] * 50)
        async with gpu.fork() as fork:
            assert await fork.run_sync(threading.get_ident) != own
        release.set()
    assert own not in others
    assert await gpu.run_sync(threading.get_ident) == own


async def test_a_result_does_not_wait_for_the_next_call(gpu):
    async def short(gpu):
        await gpu.run_sync(int)
        answered.append(True)
        if len(answered) == 500:
            release.set()

    answered, release = [], threading.Event()
    async with trio.open_nursery() as nursery:
        for _ in range(500):
            nursery.start_soon(short, gpu)
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        assert await gpu.run_sync(release.wait, HANG)


async def test_a_function_may_call_run_sync_itself(gpu):
    assert await gpu.run_sync(trio.from_thread.run, gpu.run_sync, divmod, 7, 2) == (3, 1)


async def test_forks_reuse_threads_and_each_keeps_to_one(gpu, patient):
    async def threads_of(fork):
        found = {await fork.run_sync(threading.get_ident)}
        opened.append(fork)
        await until(lambda: len(opened) >= at_once)
        return found | {await fork.run_sync(threading.get_ident)}

    opened, at_once = [], 1
    in_turn = [await gpu.gather(threads_of, overlap=True) for _ in range(5)]
    assert len(set().union(*(found for (found,) in in_turn))) == 1
    opened, at_once = [], 100
    together = await gpu.gather(*[threads_of] * at_once, overlap=True)
    assert {len(found) for found in together} == {1}
    assert len(set().union(*together)) == 32


async def test_later_executors_get_the_same_thread(gpu_device):
    threads = set()
    for _ in range(3):
        async with open_gpu_executor(gpu_device) as gpu:
            threads.add(await gpu.run_sync(threading.get_ident))
    assert len(threads) == 1


@on_cards(H100)
async def test_a_function_that_leaves_no_work_costs_no_event(gpu, driver):
    await gpu.run_sync(int)
    driver.clear()
    await gpu.gather(*[lambda gpu: gpu.run_sync(int)] * 20)
    assert not driver.calls("cuEventRecord", "cuStreamWaitEvent")


@on_cards(H100)
@pytest.mark.parametrize("others", [0, 20])
async def test_work_that_a_function_leaves_is_waited_for_and_timed(driver, tmp_path, others):
    async def call(fn, *args):
        await gpu.run_sync(fn, *args)
        answered.append(fn)

    answered, timeline = [], Timeline()
    async with open_gpu_executor("cuda", timeline=timeline) as gpu, trio.open_nursery() as nursery:
        with contextlib.ExitStack() as stalls:
            nursery.start_soon(call, stalls.enter_context, driver.stall(DEFAULT_STREAM))
            await until(lambda: gpu.statistics().tasks_waiting == 1)
            for _ in range(others):
                nursery.start_soon(call, int)
            await until(lambda: gpu.statistics().tasks_waiting == 1 + others)
            assert not answered
    assert len(answered) == 1 + others
    names = [span["name"] for span in spans_of(trace(timeline, tmp_path), "kernel")]
    assert sorted(names) == ["enter_context", *["int"] * others]


@pytest.mark.cuda
async def test_a_compiled_models_graphs_are_replayed(gpu, torch, patient):
    @torch.compile(backend="cudagraphs")
    def model(x):
        return x * 2 + 1

    def predict(value):
        return model(torch.full((8,), value, device="cuda")).sum().item()

    async def ask(gpu, value):
        await trio.to_thread.run_sync(int)
        assert await gpu.run_sync(predict, value) == 8 * (2 * value + 1)

    for _ in range(3):
        await ask(gpu, 0.0)
    await gpu.gather(*[functools.partial(ask, value=float(value)) for value in range(32)])
