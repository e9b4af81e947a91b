"""`run_sync`: its order, its threads, and what it leaves behind."""

import contextvars
import dataclasses
import functools
import gc
import sys
import threading
import types
import weakref

import numpy as np
import pytest
import trio
from numba import cuda
from support.cards import H100, on_cards
from support.common import HANG, until
from support.kernels import SLOW, copy, slow_fill
from support.timelines import picture, spans_of, trace
from trio.testing import wait_all_tasks_blocked

from trio_gpu import Timeline, open_gpu_executor
from trio_gpu.testing import hold


async def test_run_sync_comes_after_our_work_and_waits_for_its_own(gpu, torch):
    x = await gpu.zeros(4, np.int64)
    tensor = torch.from_dlpack(x)

    def double():
        if tensor.is_cuda:
            torch.cuda._sleep(50_000_000)
        return tensor.mul_(2)

    await gpu.run_sync(double)
    await gpu.launch(slow_fill, x, 3, SLOW, grid=1, block=1)
    assert (await gpu.run_sync(double)).tolist() == [6] * 4


async def test_run_sync_leaks_no_state(gpu, torch):
    def meddle():
        torch.set_grad_enabled(False)
        if gpu.device.kind == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())

    def state():
        stream = torch.cuda.current_stream().cuda_stream if gpu.device.kind == "cuda" else 0
        return torch.is_grad_enabled(), stream

    for _ in range(5):
        await gpu.run_sync(meddle)
        assert await trio.to_thread.run_sync(state) == state() == (True, 0)


async def test_run_sync_calls_run_side_by_side_and_are_not_abandoned(gpu):
    barrier, returned = threading.Barrier(3, timeout=60), []

    def meet(cancel):
        barrier.wait()
        trio.from_thread.run_sync(cancel)
        returned.append(barrier.wait())

    with trio.CancelScope() as scope:
        await gpu.gather(*[lambda gpu: gpu.run_sync(meet, scope.cancel)] * 3)
    assert (scope.cancelled_caught, len(returned)) == (True, 3)
    await wait_all_tasks_blocked()


async def test_the_function_can_see_that_it_is_cancelled(gpu):
    steps = []

    def work():
        trio.from_thread.check_cancelled()
        steps.append("before")
        trio.from_thread.run_sync(scope.cancel)
        trio.from_thread.run_sync(int)  # by now its task has been told
        trio.from_thread.check_cancelled()
        steps.append("after")

    with trio.CancelScope() as scope:
        await gpu.run_sync(work)
    assert scope.cancelled_caught and steps == ["before"]
    assert await gpu.run_sync(divmod, 7, 2) == (3, 1)


async def test_calls_beyond_the_bound_wait_their_turn_or_leave(gpu):
    release, started = threading.Event(), []

    def work(name):
        started.append(name)
        release.wait(HANG)

    async with trio.open_nursery() as nursery:
        for number in range(66):
            nursery.start_soon(gpu.run_sync, work, number)
        await until(lambda: len(started) == 64)
        with trio.move_on_after(0.01):
            await gpu.run_sync(work, "cancelled")
        at_once = len(started)
        release.set()
    assert at_once == 64 and sorted(started) == list(range(66))


async def test_a_function_has_a_copy_of_its_callers_variables(gpu):
    name = contextvars.ContextVar("name", default=None)
    await gpu.run_sync(name.set, "the function's")
    assert await gpu.run_sync(name.get) is name.get() is None
    name.set("the caller's")
    assert await gpu.run_sync(name.get) == "the caller's"


async def test_no_repr_of_the_users_is_called(gpu_device):
    class Model:
        def __repr__(self):
            pytest.fail("it was called")

        __name__ = property(__repr__)

        def __call__(self, error):
            raise error

    async with open_gpu_executor(gpu_device, timeline=Timeline()) as gpu:
        for error in (KeyError(Model()), SystemExit(Model())):
            with pytest.raises(type(error)) as caught:
                await gpu.run_sync(functools.partial(Model()), error)
            assert caught.value is error


@pytest.mark.parametrize("library_stream", [False, True])
async def test_a_timeline_shows_each_function_on_both_sides(gpu_device, tmp_path, library_stream):
    class Model:
        def __call__(self):
            pass

        def forward(self):
            pass

    timeline = Timeline()
    async with (
        open_gpu_executor(gpu_device, timeline=timeline) as gpu,
        gpu.fork(library_stream=library_stream) as fork,
    ):
        for fn in (Model(), functools.partial(Model().forward), int):
            await fork.run_sync(fn)
        for fn in (np.sum, np.exp, functools.cache(abs), int.bit_length):
            await fork.run_sync(fn, 1)
    for kind in ("function", "kernel"):
        names = [span["name"] for span in spans_of(trace(timeline, tmp_path), kind)]
        assert names == ["Model", "forward", "int", "sum", "exp", "abs", "bit_length"]
    assert "▓ forward" in str(timeline) and "█ forward" in str(timeline)
    picture(timeline, tmp_path)


@pytest.mark.cuda
async def test_a_timeline_has_the_devices_time_for_a_function(gpu_device, torch, tmp_path):
    def spin():
        torch.cuda._sleep(100_000_000)

    timeline = Timeline()
    async with open_gpu_executor(gpu_device, timeline=timeline) as gpu:
        await gpu.run_sync(spin)
        await gpu.run_sync(spin)
    host, device = (spans_of(trace(timeline, tmp_path), k)[-1] for k in ("function", "kernel"))
    assert device["ts"] + device["dur"] > host["ts"] + host["dur"]


async def test_run_syncs_errors_are_the_callers(gpu):
    with pytest.raises(ZeroDivisionError):
        await gpu.run_sync(divmod, 1, 0)
    with pytest.raises(TypeError, match="is async"):
        await gpu.run_sync(trio.sleep, 0)
    assert await gpu.run_sync(divmod, 7, 2) == (3, 1)


async def test_the_function_is_not_called_before_our_work_has_ended(gpu):
    await gpu.zeros(4, np.int64)
    calls = []
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            await gpu.zeros(4, np.int64)
            nursery.start_soon(gpu.run_sync, calls.append, "called")
            await until(lambda: gpu.statistics().tasks_waiting)
            assert not calls
    assert calls == ["called"]


@dataclasses.dataclass
class Batch:
    tensor: object


@pytest.mark.cuda
@pytest.mark.parametrize("side_stream", [False, True])
async def test_tensors_follow_their_producer_wherever_they_are_kept(gpu, torch, side_stream):
    tensor = torch.zeros(4, device="cuda")
    calls = [
        (lambda: tensor.sum().item(),),
        (lambda batch: batch["x"].sum().item(), {"x": tensor}),
        (lambda batch: batch.tensor.sum().item(), Batch(tensor)),
    ]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        # The first round loads kernels, which waits for everything.
        for value, call in enumerate(calls * 2, 1):
            torch.cuda._sleep(100_000_000)
            tensor.fill_(value)
            assert await gpu.run_sync(*call) == 4 * value


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize("fails", [False, True])
async def test_work_left_on_the_default_stream_is_waited_for(gpu, fails):
    x = await gpu.zeros(4, np.int64)

    def fill(value):
        slow_fill[1, 1](x, value, SLOW)
        if fails:
            raise KeyError

    for value in 1, 2:
        try:
            await gpu.run_sync(fill, value)
        except KeyError:
            assert fails
        assert (await gpu.to_host(x) == value).all()


@pytest.mark.cuda
async def test_the_function_may_read_our_results_on_any_stream(gpu, torch):
    x = await gpu.zeros(4, np.int64)
    tensor, side = torch.from_dlpack(x), torch.cuda.Stream()

    def total():
        with torch.cuda.stream(side):
            return tensor.sum().item()

    for value in 1, 2:
        await gpu.launch(slow_fill, x, value, SLOW, grid=1, block=1)
        assert await gpu.run_sync(total) == 4 * value


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*Grid size")
@pytest.mark.parametrize("producer", ["the caller's stream", "a cancelled call"])
async def test_work_on_the_default_stream_follows_earlier_work(gpu, torch, producer):
    tensor, seen = torch.zeros(4, device="cuda"), cuda.to_device(np.zeros(4, np.float32))
    source, side = cuda.as_cuda_array(tensor), torch.cuda.Stream()

    def produce(value):
        torch.cuda._sleep(100_000_000)
        tensor.fill_(value)

    def produce_and_cancel(value, scope):
        produce(value)
        trio.from_thread.run_sync(scope.cancel)

    for value in 1, 2:
        with torch.cuda.stream(side if producer == "the caller's stream" else None):
            if producer == "the caller's stream":
                produce(value)
            else:
                with trio.CancelScope() as scope:
                    await gpu.run_sync(produce_and_cancel, value, scope)
            await gpu.run_sync(lambda: copy[1, 4](seen, source))
        assert (await gpu.to_host(seen) == value).all()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("error", [KeyError, MemoryError])
async def test_a_failed_call_keeps_nothing_alive(gpu, no_collector, error):
    seen = []

    def fail(argument):
        local = Batch(None)
        seen.extend(map(weakref.ref, (argument, local)))
        raise error

    with pytest.raises(error):
        await gpu.run_sync(fail, Batch(None))
    await until(lambda: not any(reference() for reference in seen))


@pytest.mark.parametrize("wrapped", [False, True])
async def test_a_retry_inside_the_handler_finds_the_memory_free(gpu, torch, no_collector, wrapped):
    seen = []

    def fail():
        activations = torch.empty(1024, device=gpu.device.kind)
        seen.append(weakref.ref(activations))
        raise torch.OutOfMemoryError

    def fail_in_other_words():
        try:
            fail()
        except torch.OutOfMemoryError as error:
            raise RuntimeError("the model failed") from error

    try:
        await gpu.run_sync(fail_in_other_words if wrapped else fail)
    except RuntimeError:
        assert await gpu.run_sync(seen[0]) is None
    else:
        pytest.fail("it did not raise")


@pytest.mark.parametrize(
    "meddle",
    [
        lambda torch: torch.set_autocast_enabled("cpu", True),
        lambda torch: torch.set_autocast_dtype("cpu", torch.float16),
        lambda torch: torch.set_default_device("meta"),
        lambda torch: torch.set_grad_enabled(False),
        lambda torch: torch.autocast("cpu").__enter__(),
        lambda torch: torch.inference_mode().__enter__(),
        lambda torch: torch.device("meta").__enter__(),
        lambda torch: (torch.set_default_device("cpu"), torch.device("meta").__enter__()),
        lambda torch: (torch.device("meta").__enter__(), torch.set_default_device("cpu")),
    ],
    ids=[
        *("autocast", "autocast's dtype", "default device", "grad mode", "nesting", "inference"),
        *("a device's block", "a default and then a block", "a block and then a default"),
    ],
)
async def test_pytorchs_settings_reach_no_later_call(gpu, torch, meddle):
    def settings():
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        depth = torch.autocast_increment_nesting(), torch.autocast_decrement_nesting()
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
        return autocast, depth, torch.empty(0).device, modes

    def on_every_thread(function, *args):
        together.wait()
        return function(*args)

    together, expected = threading.Barrier(4, timeout=HANG), settings()
    await gpu.gather(*[lambda gpu: gpu.run_sync(on_every_thread, meddle, torch)] * 4)
    looks = [lambda gpu: gpu.run_sync(on_every_thread, settings)] * 2
    looks += [lambda _: trio.to_thread.run_sync(on_every_thread, settings)] * 2
    assert await gpu.gather(*looks) == (expected,) * 4


@on_cards(H100)
@pytest.mark.parametrize("library", ["torch", "cupy"])
async def test_a_library_that_is_half_imported_is_left_alone(gpu, library, tmp_path, monkeypatch):
    gate = types.SimpleNamespace(reached=threading.Event(), release=threading.Event())
    (tmp_path / f"{library}.py").write_text(
        f"import gate\ngate.reached.set()\ngate.release.wait({HANG})\nraise ImportError"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "gate", gate)
    monkeypatch.delitem(sys.modules, library, raising=False)

    async with gpu.fork() as loader, trio.open_nursery() as nursery:
        nursery.start_soon(loader.run_sync, pytest.raises, ImportError, __import__, library)
        await until(gate.reached.is_set)
        try:
            assert await gpu.run_sync(int, "7") == 7
        finally:
            gate.release.set()
