"""How contexts are ordered against CUDA's default stream, where other libraries do their work."""

import contextlib
import threading

import numpy as np
import pytest
import trio
from numba import cuda
from support.common import HANG, ONE, bump, warm_counter
from support.kernels import SLOW, add, copy, slow_fill

from trio_gpu.testing import hold

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:.*Grid size")]

#: So many integers are a size that no other array of these tests has.
SIZE = 5_000_003


class Torch:
    def __init__(self):
        self.module = pytest.importorskip("torch")
        self.wrap = self.module.from_dlpack

    def full(self, value):
        return self.module.full((SIZE,), value, device="cuda")

    def stream(self):
        return self.module.cuda.current_stream().cuda_stream


class Cupy:
    def __init__(self):
        self.module = pytest.importorskip("cupy")
        self.wrap = self.module.asarray

    def full(self, value):
        return self.module.full(SIZE, value)

    def stream(self):
        return self.module.cuda.get_current_stream().ptr


@pytest.fixture(params=[Torch, Cupy])
async def library(request, gpu):
    """Its kernels are loaded, since loading one waits for the whole GPU and would hide a race."""
    library, scratch = request.param(), cuda.device_array(1, np.int64)

    def stall(steps=10 * SLOW):
        """Keep the library's current stream busy for some tenths of a second."""
        slow_fill[1, 1, cuda.external_stream(library.stream())](scratch, 0, steps)

    def warm():
        stall(1)
        return int((library.full(1) + 1).max())

    library.stall = stall
    assert await gpu.run_sync(warm) == warm() == 2
    return library


async def test_an_array_that_run_sync_drops_is_not_reused_while_its_work_reads_it(gpu, library):
    state, dropped = {"x": library.full(1)}, threading.Event()

    def step():
        library.stall()
        state["x"] = state["x"] + 1
        dropped.set()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(gpu.run_sync, step)
        await trio.to_thread.run_sync(dropped.wait, HANG)
        others = [library.full(100) for _ in range(4)]
    assert int(state["x"].max()) == 2 and int(others[0].max()) == 100


async def test_an_array_may_be_made_on_one_fork_and_dropped_on_another(gpu, library):
    results, dropped = [], threading.Event()

    def consume():
        library.stall()
        results.append(made.pop() + 1)
        dropped.set()

    async with gpu.fork() as producer, gpu.fork() as consumer, trio.open_nursery() as nursery:
        made = [await producer.run_sync(library.full, 1)]
        nursery.start_soon(consumer.run_sync, consume)
        await trio.to_thread.run_sync(dropped.wait, HANG)
        await producer.run_sync(lambda: [library.full(100) for _ in range(4)])
    assert int(results[0].max()) == 2


@pytest.mark.parametrize("where", ["on the loop", "in run_sync", "on a fork's stream"])
async def test_an_export_that_is_dropped_is_not_reused_while_they_read_it(gpu, library, where):
    results, dropped = [], threading.Event()
    ours = [await gpu.to_device(np.ones(SIZE, np.int64))]
    await gpu.synchronize()

    def consume():
        theirs = library.wrap(ours.pop())
        library.stall()
        results.append(theirs + 1)
        del theirs
        dropped.set()

    own_stream = where == "on a fork's stream"
    async with gpu.fork(library_stream=own_stream) as fork, trio.open_nursery() as nursery:
        if where == "on the loop":
            consume()
        else:
            nursery.start_soon(fork.run_sync, consume)
        await trio.to_thread.run_sync(dropped.wait, HANG)
        others = [await gpu.zeros(SIZE, np.int64) for _ in range(4)]
        await gpu.synchronize()
    assert int(results.pop().min()) == 2
    others.clear()
    assert gpu.statistics().device_bytes == 0


async def test_an_allocation_waits_for_the_default_stream_to_be_done_with_an_export(small):
    x, y = await small.empty(512, np.int64), cuda.device_array(512, np.int64)
    slow_fill[1, 1](y, 0, 1)  # compiling leaves the arguments in a cycle
    copy[2, 256](y, y)
    for value in 1, 2:
        slow_fill[1, 1](x, value, 4 * SLOW)
        copy[2, 256](y, x)
        del x
        x = await small.zeros(512, np.int64)
        assert not (await small.to_host(x)).any() and (y.copy_to_host() == value).all()


async def test_the_libraries_have_a_forks_stream_only_on_request(gpu, library):
    assert await gpu.run_sync(library.stream) == 0
    async with gpu.fork(library_stream=True) as fork, fork.fork() as heir:
        assert await heir.run_sync(library.stream) == 0
        assert await fork.run_sync(library.stream) not in (0, 1, 2)
        inside = await fork.run_sync(lambda: (int(fork.stream.handle), library.stream()))
        assert inside == (await fork.run_sync(library.stream),) * 2
    assert await trio.to_thread.run_sync(library.stream) == 0


async def test_forks_with_their_own_library_streams_overlap(gpu, library):
    queued, ended = threading.Event(), []

    def slow():
        library.stall(40 * SLOW)
        queued.set()

    def quick():
        return int(library.full(1).max())

    async def run(fork, function):
        await fork.run_sync(function)
        ended.append(function)

    async with gpu.fork(library_stream=True) as a, gpu.fork(library_stream=True) as b:
        await b.run_sync(quick)  # its library allocates for this stream
        async with trio.open_nursery() as nursery:
            nursery.start_soon(run, a, slow)
            await trio.to_thread.run_sync(queued.wait, HANG)
            await run(b, quick)
    assert ended == [quick, slow]


async def test_a_library_stream_follows_the_default_stream_and_is_waited_for(gpu, library):
    theirs = library.full(1)

    def add_one():
        library.stall(SLOW)
        theirs[...] = theirs + 1

    async with gpu.fork(library_stream=True) as fork:
        for turn in 1, 2:
            add_one()
            await fork.run_sync(add_one)
            assert (await fork.to_host(theirs) == 1 + 2 * turn).all()


async def test_the_default_stream_and_a_stream_that_was_handed_out_wait_for_each_other(gpu):
    x, total = await gpu.zeros(64, np.int64), cuda.reduce(lambda a, b: a + b)
    view = cuda.as_cuda_array(x, sync=False)
    for value in 1, 2, 3:
        async with gpu.fork() as fork:
            await fork.launch(slow_fill, x, value, SLOW, **ONE)
            assert total(view, stream=fork.stream) == 64 * value
            slow_fill[1, 1](view, -value, SLOW)
            add[1, 64, fork.stream](view, -1)
            assert (await fork.to_host(x) == -value - 1).all()


async def test_a_stream_that_nobody_has_asked_for_holds_up_no_default_stream(gpu):
    theirs = cuda.to_device(np.zeros(4, np.int64))
    add[1, 4](theirs, 1)
    async with gpu.fork() as fork:
        assert fork.stream.handle
    async with gpu.fork() as fork:  # which has the same stream from the pool
        await fork.run_sync(int)
        with hold(fork):
            add[1, 4](theirs, 1)
            assert (theirs.copy_to_host() == 2).all()


async def test_a_stream_can_be_handed_out_while_the_gpu_is_busy(gpu):
    async with contextlib.AsyncExitStack() as stack:
        forks = [await stack.enter_async_context(gpu.fork()) for _ in range(40)]
        with hold(gpu):  # it would raise, had making a stream waited for it
            assert len({int(fork.stream.handle) for fork in forks}) == 40


async def test_launch_nowait_leaves_nothing_for_a_launch_by_hand_to_overtake(gpu):
    x, queued = await warm_counter(gpu), 0
    view, seen = cuda.as_cuda_array(x, sync=False), cuda.device_array(1, np.int64)
    by_hand = copy[1, 1, gpu.stream]
    await gpu.run_sync(by_hand, seen, view)
    await gpu.launch(bump, x, 0, **ONE)
    with hold(gpu):
        with pytest.raises(trio.WouldBlock, match="overtake"):
            while True:
                gpu.launch_nowait(bump, x, 0, **ONE)
                queued += 1
        by_hand(seen, view)
    assert queued > 100 and (await gpu.to_host(seen))[0] == queued + 1
