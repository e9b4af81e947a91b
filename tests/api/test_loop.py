"""No call keeps the loop, or the other tasks on it, from going on."""

import contextlib
import inspect
import os
import signal
import sys
import tempfile
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import trio
from support.common import AT_ONCE, INLINE, ONE, bump, small_job, use_once, warm_counter

import trio_gpu
from trio_gpu import crypto, open_batcher, open_gpu_executor

PACKAGE = str(Path(trio_gpu.__file__).parent) + os.sep


@pytest.mark.parametrize("streamers", [1, 2])
@pytest.mark.parametrize("direction", ["up", "down"])
async def test_small_jobs_get_their_turns_between_large_copies(gpu, direction, streamers):
    async def stream(number, array):
        while copies[number] < most:
            await (gpu.to_device(host, out=array) if direction == "up" else gpu.to_host(array))
            copies[number] += 1
            if all(copies):
                under_way.set()

    copies, most, under_way = [0] * streamers, 40, trio.Event()
    host = np.ones(AT_ONCE + 1, np.uint8)
    arrays = [await gpu.to_device(host) for _ in copies]
    await small_job(gpu)
    async with trio.open_nursery() as nursery:
        for number, array in enumerate(arrays):
            nursery.start_soon(stream, number, array)
        await under_way.wait()
        await small_job(gpu)
        nursery.cancel_scope.cancel()
    assert max(copies) < most


async def test_a_large_copy_gets_its_turn_among_small_jobs(gpu):
    async def work():
        nonlocal jobs
        while jobs < 100_000:
            await gpu.run(bump, counter, 0, **ONE)
            jobs += 1

    jobs, counter = 0, await warm_counter(gpu)
    async with trio.open_nursery() as nursery:
        for _ in range(8):
            nursery.start_soon(work)
        assert (await gpu.to_host(await gpu.to_device(np.ones(AT_ONCE + 1, np.uint8)))).all()
        nursery.cancel_scope.cancel()
    assert jobs < 100_000


@pytest.mark.parametrize("call", ["empty", "zeros", "pinned_empty"])
async def test_an_array_given_as_a_shape_is_refused_without_reading_it(gpu, call):
    endless = np.broadcast_to(np.int64(3), 1 << 40)
    with pytest.raises(ValueError, match=r"dimensions.*\.shape"):
        await getattr(gpu, call)(endless, np.uint8)
    for wrong in (np.ones((2, 2), np.int64), np.ones(2), await gpu.zeros(2, np.int64)):
        with pytest.raises(TypeError, match="shape"):
            await getattr(gpu, call)(wrong, np.uint8)
    assert (await getattr(gpu, call)(np.array([2, 3]), np.uint8)).shape == (2, 3)


@pytest.mark.parametrize("nbytes", [800, 4 * INLINE, AT_ONCE + 800])
async def test_a_strided_memoryview_of_wide_items_is_never_packed_on_the_host(gpu, nbytes):
    items = np.arange(nbytes // 4)
    view, back = memoryview(items)[::2], np.zeros_like(items)
    await gpu.to_device(view)
    tracemalloc.start()
    try:
        array = await gpu.to_device(view)
        await gpu.to_host(array, out=memoryview(back)[::2])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < INLINE
    assert (array.shape, array.dtype) == ((nbytes,), np.uint8)
    assert (await gpu.to_host(array)).tobytes() == view.tobytes()
    assert np.array_equal(back[::2], items[::2]) and not back[1::2].any()


# Ctrl-C, at each place where Python could deliver it inside a task that the package started.


class Interrupter:
    """A profile function that notes such places, and presses Ctrl-C at the first sight of one."""

    def __init__(self, target=None):
        self.places, self.target, self.pressed = {}, target, False
        self.main = trio.lowlevel.current_task()

    def __call__(self, frame, event, arg):
        place = frame.f_code, frame.f_lasti
        if self.target not in (None, place) or event not in ("call", "c_return"):
            return
        if not frame.f_code.co_filename.startswith((PACKAGE, contextlib.__file__)):
            return
        try:
            task = trio.lowlevel.current_task()
        except RuntimeError:
            return
        if task is self.main:
            return
        if event == "call" and not self.is_starting(frame):
            return
        # Below a task's own function, only the starts of unprotected functions are tried.
        sampled = event == "call" and not trio.lowlevel.currently_ki_protected()
        if not sampled and frame is not task.coro.cr_frame:
            return
        self.places[place] = None
        if self.target is not None:
            sys.setprofile(None)
            self.pressed = True
            signal.raise_signal(signal.SIGINT)

    @staticmethod
    def is_starting(frame):
        """Python looks for signals when a function starts, but not when it resumes an `await`."""
        code = frame.f_code
        resumable = code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR)
        return not resumable or not code.co_code[frame.f_lasti + 1]


async def copy_in_threads(gpu, nbytes):
    await gpu.to_host(await gpu.to_device(np.zeros(nbytes, np.uint8)))


async def gather_jobs(gpu):
    await gpu.gather(small_job, small_job, overlap=True)


async def batch_jobs(gpu):
    async def batch(items):
        await small_job(gpu)
        return items

    async with open_batcher(batch, max_size=2, max_delay=1e-3) as batcher:
        await gpu.gather(*[lambda gpu: batcher.submit(0)] * 3)


async def wait_for_memory(gpu):
    async def job(gpu):
        async with gpu.fork(reserve=1 << 16) as fork:
            await small_job(fork)

    await gpu.gather(job, job)


async def encrypt_in_lanes(gpu):
    await crypto.aes_ctr(gpu, bytes(16), bytes(16), bytes(40_000))


async def write_and_read(gpu, nbytes):
    async def job(gpu):
        await gpu.write_file(path, await gpu.zeros(nbytes, np.uint8))
        await gpu.read_file(path)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file")
        try:
            await gpu.gather(job)  # the main task is never interrupted
        finally:
            sizes = {file.name: file.stat().st_size for file in Path(folder).iterdir()}
            assert sizes in ({}, {"file": nbytes})


SCENES = {
    "threads": (None, partial(copy_in_threads, nbytes=2 * INLINE)),
    "pieces": (None, partial(copy_in_threads, nbytes=AT_ONCE + 1)),
    "files": (None, partial(write_and_read, nbytes=INLINE)),
    "files in pieces": (None, partial(write_and_read, nbytes=AT_ONCE + 1)),
    "gather": (None, gather_jobs),
    "batcher": (None, batch_jobs),
    "allocator": (1 << 16, wait_for_memory),
    "lanes": (1 << 16, encrypt_in_lanes),
}


@pytest.mark.parametrize("scene", SCENES)
def test_ctrl_c_in_any_task_of_ours_ends_the_block(gpu_device, ctrl_c, scene):
    memory_limit, play = SCENES[scene]

    async def main(target):
        interrupter, interrupted = Interrupter(target), False
        tasks = trio.lowlevel.current_statistics().tasks_living
        try:
            async with open_gpu_executor(gpu_device, memory_limit=memory_limit) as gpu:
                sys.setprofile(interrupter)
                try:
                    await play(gpu)
                finally:
                    sys.setprofile(None)
            await trio.lowlevel.checkpoint()
            await trio.lowlevel.checkpoint()
        except* KeyboardInterrupt:
            interrupted = True
        assert interrupted == interrupter.pressed, target
        await trio.lowlevel.checkpoint()  # a system task may end later in the block's last round
        assert trio.lowlevel.current_statistics().tasks_living == tasks, target
        assert gpu.statistics().tasks_waiting == 0, target
        return interrupter

    async def warm_up():
        async with open_gpu_executor(gpu_device, memory_limit=memory_limit) as gpu:
            await play(gpu)

    trio.run(warm_up)
    places = trio.run(main, None).places
    assert sum(trio.run(main, place).pressed for place in places) > 0
    trio.run(use_once, gpu_device)
