"""NumPy arrays in `run`: which come back, those that share memory, and calls that share them."""

import contextlib
import random
from functools import partial

import numpy as np
import pytest
import trio
from numba import cuda
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from support.common import AT_ONCE, INLINE, ONE, bump, until, until_waiting
from support.kernels import add, copy
from trio.testing import wait_all_tasks_blocked

from trio_gpu import BrokenGpuError, open_gpu_executor
from trio_gpu.testing import hold, inject_fault

#: Numbers of int64 items that are copied by the task, by threads, and in pieces.
SMALL, MEDIUM, LARGE = 8, INLINE // 8 + 8, AT_ONCE // 8 + 8
each_size = pytest.mark.parametrize(
    "size", [SMALL, MEDIUM, LARGE], ids=["small", "medium", "large"]
)
PAIR = np.dtype([("key", "i1"), ("value", "i8")], align=True)


@cuda.jit
def write_then_read(first, i, second, j):
    """If those are one item, it ends as 6."""
    first[i] = 5
    second[j] += 1


@cuda.jit
def take_ends(target, source):
    target[0], target[-1] = source[0], source[-1]


@cuda.jit
def append_digit(array, digit):
    """Both ends of the array come to spell out the order of the calls."""
    array[0] = 10 * array[0] + digit
    array[-1] = 10 * array[-1] + digit


def ends(array):
    return array[0], array[-1]


async def warm_up(gpu, size):
    """Pinned memory cannot be had from the driver under a hold, and neither can a kernel."""
    staging = [await gpu.pinned_empty(AT_ONCE, np.uint8) for _ in range(3 * (size == LARGE))]
    del staging
    array = np.zeros(size, np.int64)
    await gpu.run(append_digit, array, 0, **ONE)
    await gpu.run(take_ends, np.zeros(2, np.int64), array, **ONE)
    return array


async def start_in_order(nursery, *calls):
    for call in calls:
        nursery.start_soon(call)
        await wait_all_tasks_blocked()


def appending(gpu, array, digit):
    return partial(gpu.run, append_digit, array, digit, **ONE)


# Arguments of one call that share memory.


@each_size
@pytest.mark.parametrize("second", ["itself", "a view of it"])
async def test_the_same_array_twice_is_one_array(gpu, size, second):
    a = np.zeros(size, np.int64)
    await gpu.run(write_then_read, a, -1, a if second == "itself" else a[:], -1, **ONE)
    assert (a[-1], a.sum()) == (6, 6)


async def test_an_array_may_be_both_input_and_output(gpu):
    @cuda.jit
    def spread(source, target):
        for i in range(1, target.size):
            target[i] = source[i - 1]

    a = np.arange(1, 7)
    await gpu.run(take_ends, a[1:], a[:2], **ONE)
    assert a.tolist() == [1, 1, 3, 4, 5, 2]
    await gpu.run(spread, a, a, **ONE)
    assert a.tolist() == [1] * 6


@each_size
async def test_overlapping_views_overlap_on_the_device(gpu, size):
    a = np.arange(size)
    await gpu.run(write_then_read, a[1:-2], 3, a[3:], 1, **ONE)
    expected = np.arange(size)
    expected[4] = 6
    assert np.array_equal(a, expected)


@each_size
async def test_views_may_lie_inside_another_in_either_order(gpu, size):
    for inner in (slice(None, -1), slice(1, None), slice(1, -1)):
        a, expected = np.arange(size), np.arange(size)
        await gpu.run(write_then_read, a[inner], 0, a, -1, **ONE)
        await gpu.run(write_then_read, a, 2, a[inner].view(np.uint64), -1, **ONE)
        expected[inner][0], expected[2] = 5, 5
        expected[-1] += 1
        expected[inner][-1] += 1
        assert np.array_equal(a, expected)


async def test_views_of_other_shapes_types_and_orders_overlap_too(gpu):
    a = np.zeros((2, 3), np.int64)
    await gpu.run(write_then_read, a, (1, 0), a.T, (0, 1), **ONE)
    assert a.tolist() == [[0, 0, 0], [6, 0, 0]]
    await gpu.run(write_then_read, a[0], 1, a[0].view(np.uint8)[3:], 6, **ONE)
    assert a[0].tolist() == [0, 5 + 256, 0]


async def test_an_input_may_join_two_outputs_that_do_not_touch(gpu):
    @cuda.jit
    def relay(left, right, whole):
        left[0] = 7
        right[0] = whole[0] + 1

    a = np.zeros(4, np.int64)
    await gpu.run(relay, a[:2], a[2:], a, **ONE)
    assert a.tolist() == [7, 0, 8, 0]


async def test_a_strided_array_may_share_memory_only_with_itself_or_among_inputs(gpu):
    @cuda.jit
    def total(target, first, second):
        target[0] = first[1] + second[1]

    a = np.arange(8)
    for first, second in ((a[::2], a), (a, a[::-1]), (a[::2], a[::3])):
        with pytest.raises(ValueError, match=r"share memory.*copy"):
            await gpu.run(write_then_read, first, 0, second, 0, **ONE)
    assert (a.tolist(), gpu.statistics().launches) == (list(range(8)), 0)
    await gpu.run(write_then_read, a[::2], 1, a[::2], 1, **ONE)
    await gpu.run(write_then_read, a[::2], 0, a[1::2], 0, **ONE)  # interleaved, but apart
    assert a.tolist() == [5, 2, 6, 3, 4, 5, 6, 7]
    await gpu.run(total, out := np.zeros(1, np.int64), a[::2], a, **ONE)
    assert out[0] == 8


async def test_empty_arrays_share_nothing(gpu):
    a, nothing = np.arange(4), np.zeros(0, np.int64)
    calls = [(nothing, nothing), (a[:0], a), (a[2:2], a[2:2]), (a, a)] * 3
    await gpu.gather(*[lambda gpu, c=c: gpu.run(copy, *c, grid=1, block=4) for c in calls])
    assert a.tolist() == [0, 1, 2, 3]


@each_size
async def test_a_tensor_and_an_array_share_memory_or_are_refused(gpu, torch, size):
    """Only the CPU device uses a CPU tensor in place."""
    a = np.zeros(size, np.int64)
    t = torch.from_numpy(a)
    for first, second in (t, a), (a, t), (t[1:], a[1:]):
        a[1:3] = 0
        call = gpu.run(write_then_read, first, 1, second, 1, **ONE)
        if gpu.device.kind == "cpu":
            with pytest.raises(ValueError, match=r"in place.*copy"):
                await call
        else:
            await call
        assert a.sum() == (0 if gpu.device.kind == "cpu" else 6)


async def test_a_tensor_and_an_array_may_be_interleaved_or_both_read(gpu, torch):
    @cuda.jit
    def total(target, first, second):
        target[0] = first[0] + second[1]

    a = np.zeros(4, np.int64)
    t = torch.from_numpy(a)
    await gpu.run(write_then_read, t[::2], 0, a[1::2], 0, **ONE)
    await gpu.run(total, t[2:], t[:2], a[:2], **ONE)
    await gpu.run(copy, a[:0], t[:0], grid=1, block=4)
    assert a.tolist() == [5, 1, 6, 0]


async def test_on_the_cpu_device_a_device_array_and_a_view_of_it_are_refused():
    async with open_gpu_executor("cpu") as gpu:
        x = await gpu.to_device(np.arange(4))
        view = np.from_dlpack(x)
        await gpu.run(take_ends, x[:2], view[2:], **ONE)
        for target, source in (x[:2], view[1:3]), (view, x):
            with pytest.raises(ValueError, match="in place"):
                await gpu.run(take_ends, target, source, **ONE)
        assert (await gpu.to_host(x)).tolist() == [2, 3, 2, 3]


# An array whose own items share memory.


@each_size
async def test_overlapping_windows_can_be_read_but_not_written(gpu, size):
    a = np.arange(size // 2 + 1)
    windows = sliding_window_view(a, 2, writeable=True)
    with pytest.raises(ValueError, match=r"items share memory.*copy"):
        await gpu.run(write_then_read, windows, (0, 1), np.zeros(1), 0, **ONE)
    with pytest.raises(ValueError, match="items share memory"):
        await gpu.to_host(await gpu.zeros(windows.shape, a.dtype), out=windows)
    assert np.array_equal(a, np.arange(a.size))
    await gpu.run(cuda.jit(reads_a_row), out := np.zeros(1, np.int64), windows[2:], **ONE)
    assert out[0] == 9


async def test_an_array_is_refused_exactly_if_its_items_overlap(gpu):
    @cuda.jit
    def mark(array):
        array[cuda.threadIdx.x, cuda.threadIdx.y, cuda.threadIdx.z] = -1

    choices, outcomes = random.Random(0), set()
    for _ in range(300):
        shape = [choices.randint(1, 3) for _ in range(3)]
        strides = [choices.randint(-12, 12) for _ in shape]
        memory = np.zeros(200, np.uint8)
        array = as_strided(memory[100:].view(np.int16), shape, strides)
        starts = [100 + np.dot(index, strides) for index in np.ndindex(*shape)]
        touched = {start + byte for start in starts for byte in range(2)}
        outcomes.add(apart := len(touched) == array.nbytes)
        with contextlib.nullcontext() if apart else pytest.raises(ValueError, match="items share"):
            await gpu.run(mark, array, grid=1, block=array.shape)
        assert set(np.flatnonzero(memory)) == (touched if apart else set())
    assert outcomes == {False, True}


# Concurrent calls.


@each_size
@pytest.mark.parametrize("where", ["one context", "forks", "executors"])
async def test_writers_of_one_array_take_turns_in_order(gpu, gpu_device, size, where):
    a = await warm_up(gpu, size)
    async with contextlib.AsyncExitStack() as stack:
        contexts = [gpu] * 3
        if where != "one context":
            opener = gpu.fork if where == "forks" else partial(open_gpu_executor, gpu_device)
            contexts[1:] = [await stack.enter_async_context(opener()) for _ in range(2)]
        async with trio.open_nursery() as nursery:
            with hold(gpu):
                calls = [appending(context, a, n) for n, context in enumerate(contexts, 1)]
                await start_in_order(nursery, *calls)
                assert ends(a) == (0, 0)
    # Calls that wait for room behind a large copy get their turns in the order that they wake.
    orders = (123, 132) if (size, where) == (LARGE, "one context") else (123,)
    assert a[0] == a[-1] and a[0] in orders


@each_size
async def test_a_run_does_not_undo_a_later_download(gpu, size):
    a = await warm_up(gpu, size)
    sevens = await gpu.to_device(np.full(2, 7))
    await gpu.synchronize()
    async with gpu.fork() as fork, trio.open_nursery() as nursery:
        with hold(gpu):
            download = partial(fork.to_host, sevens, out=a[1:3])
            await start_in_order(nursery, appending(gpu, a, 4), download)
            await fork.synchronize()  # a download that took no turn would have ended by now
            await wait_all_tasks_blocked()
    assert a[:4].tolist() == [4, 7, 7, 0]


async def test_a_run_sees_an_earlier_download_and_outlives_a_cancelled_one(gpu):
    a, sevens = await warm_up(gpu, SMALL), await gpu.to_device(np.full(SMALL, 7))
    async with gpu.fork() as fork:
        async with trio.open_nursery() as nursery:
            with hold(gpu):
                download = partial(gpu.to_host, sevens, out=a)
                await start_in_order(nursery, download, appending(fork, a, 4))
        assert ends(a) == (74, 74)
        with hold(gpu):
            async with trio.open_nursery() as nursery:
                await start_in_order(nursery, download)
                nursery.cancel_scope.cancel()
            await appending(fork, a, 5)()
    assert ends(a) == (745, 745)


@each_size
async def test_a_reader_sees_what_an_earlier_call_writes(gpu, size):
    a, seen = await warm_up(gpu, size), np.zeros(2, np.int64)
    async with gpu.fork() as fork, trio.open_nursery() as nursery:
        with hold(gpu):
            read = partial(fork.run, take_ends, seen, a, **ONE)
            await start_in_order(nursery, appending(gpu, a, 4), read)
            assert fork.statistics().tasks_waiting >= 2
    assert seen.tolist() == [4, 4]


@each_size
async def test_a_reader_sees_nothing_of_a_later_writer(gpu, size):
    a, seen = await warm_up(gpu, size), np.full(2, -1)
    async with gpu.fork() as fork, trio.open_nursery() as nursery:
        with hold(gpu):
            read = partial(gpu.run, take_ends, seen, a, **ONE)
            await start_in_order(nursery, read, appending(fork, a[-2:], 4))
    assert (seen.tolist(), a[-1]) == ([0, 0], 4)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("kind", ["ordinary", "pinned", "over a buffer"])
async def test_writers_of_views_of_every_kind_lose_nothing(gpu, kind, overlap):
    a = np.zeros(36, np.int64)
    if kind == "pinned":
        a = await gpu.pinned_empty(36, np.int64)
        a[:] = 0
    elif kind == "over a buffer":
        a = np.frombuffer(bytearray(a.nbytes), np.int64)
    expected, choices, jobs = a.copy(), random.Random(0), []
    for _ in range(200):
        low, high = sorted(choices.sample(range(37), 2))
        part = choices.choice([..., slice(low, high), slice(low, None, 6), slice(high, low, -1)])
        expected[part] += 1
        view = a if part is ... else a[part]
        jobs.append(lambda gpu, view=view: gpu.run(add, view, 1, grid=1, block=64))
    await gpu.gather(*jobs, overlap=overlap)
    assert a.tolist() == expected.tolist()


async def test_writers_of_two_arrays_in_either_order_do_not_deadlock(gpu):
    @cuda.jit
    def bump_both(first, second):
        first[0] += 1
        second[0] += 1

    a, b = np.zeros(1, np.int64), np.zeros(1, np.int64)
    pairs = [(a, b), (b, a), (a[:], b)] * 20
    await gpu.gather(*[lambda gpu, p=p: gpu.run(bump_both, *p, **ONE) for p in pairs])
    assert (a[0], b[0]) == (60, 60)


async def test_rows_of_one_array_and_a_shared_input_share_one_sync(gpu):
    async def fill_rows():
        await gpu.gather(*[lambda g, r=r: g.run(copy, r, source, grid=1, block=4) for r in rows])

    rows, source = np.zeros((32, 4), np.int64), np.arange(4)
    await fill_rows()
    source += 1
    syncs = gpu.statistics().syncs
    await fill_rows()
    assert (rows == source).all()
    assert gpu.statistics().syncs == syncs + 1


@each_size
@pytest.mark.parametrize("cancelled", [1, 2, 3])
async def test_a_cancelled_writer_leaves_the_others_in_order(gpu, size, cancelled):
    a = await warm_up(gpu, size)
    async with gpu.fork() as b, gpu.fork() as c, gpu.fork() as d, trio.open_nursery() as nursery:
        with hold(gpu):
            async with trio.open_nursery() as doomed:
                for digit, context in enumerate((gpu, b, c, d), 1):
                    place = doomed if digit == cancelled else nursery
                    await start_in_order(place, appending(context, a, digit))
                doomed.cancel_scope.cancel()
            await wait_all_tasks_blocked()
            assert cancelled == 1 or ends(a) == (0, 0)
    assert ends(a) == (int("1234".replace(str(cancelled), "")),) * 2
    assert gpu.statistics().tasks_waiting == 0


@each_size
async def test_a_writer_goes_on_after_an_earlier_ones_executor_fails(gpu, size):
    async def fail():
        with pytest.raises(BrokenGpuError):
            async with open_gpu_executor("cpu") as doomed, trio.open_nursery() as calls:
                await warm_up(doomed, size)
                with hold(doomed):
                    calls.start_soon(appending(doomed, a, 1))
                    calls.start_soon(appending(doomed, a, 1))
                    await until(lambda: doomed.statistics().tasks_waiting >= 2)
                    nursery.start_soon(appending(gpu, a, 2))
                    await until_waiting(gpu, 1)
                    inject_fault(doomed)

    a = await warm_up(gpu, size)
    async with trio.open_nursery() as nursery:
        await fail()
    assert ends(a) == (2, 2)


async def test_a_refused_call_gives_up_its_turn(small):
    a = np.zeros(1000, np.int64)
    with pytest.raises(MemoryError):
        await small.run(add, a, 1, **ONE)
    with pytest.raises(ValueError, match="block"):
        await small.run(add, a[:1], 1, grid=1, block=(64, 64))
    await small.run(add, a[:1], 1, **ONE)
    assert a.sum() == 1


# Which arrays come back.


@cuda.jit(device=True)
def first_of(array):
    return array[0]


@cuda.jit(device=True)
def store(array, value):
    array[0] = value


def reads_an_item(out, x):
    out[0] = x[0]


def reads_in_a_device_function(out, x):
    store(out, first_of(x))


def reads_a_slice(out, x):
    out[0] = first_of(x[1:][::2])


def reads_in_a_loop(out, x):
    for item in x:
        out[0] = item


def reads_a_tuple(out, x):
    for array in x:
        out[0] = array[0]


def reads_a_row(out, x):
    out[0] = x[1][0] * x[0, 1]


def reads_by_way_of_shared_memory(out, x):
    tile = cuda.shared.array(2, np.int64)
    tile[0] = x[0]
    cuda.syncthreads()
    cuda.atomic.add(out, 0, tile[0])


def reads_a_field(out, x):
    out[0] = x[0].value


READERS = {
    reads_an_item: lambda x: x,
    reads_in_a_device_function: lambda x: x,
    reads_a_slice: lambda x: x,
    reads_in_a_loop: lambda x: x[::2],
    reads_a_tuple: lambda x: (x[:2], x[2:]),
    reads_a_row: lambda x: x.reshape(2, -1),
    reads_by_way_of_shared_memory: lambda x: x,
    reads_a_field: lambda x: x.view(PAIR),
}


async def change_during(gpu, kernel, out, argument, x):
    await gpu.run(kernel, out.copy(), argument, **ONE)
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            nursery.start_soon(partial(gpu.run, kernel, out, argument, **ONE))
            await wait_all_tasks_blocked()
            x[:] = 9


@pytest.mark.parametrize("debug", [False, True])
@pytest.mark.parametrize("reader", READERS)
async def test_an_input_keeps_what_the_host_writes_during_the_call(gpu, reader, debug):
    kernel = cuda.jit(reader, debug=debug, opt=not debug)
    x, out = np.ones(4, np.int64), np.zeros(1, np.int64)
    await change_during(gpu, kernel, out, READERS[reader](x), x)
    assert (out[0], x.tolist()) == (1, [9] * 4)


@pytest.mark.parametrize("size", [MEDIUM, LARGE])
async def test_a_big_input_is_not_brought_back_either(gpu, size):
    x, out = np.ones(size, np.int64), np.zeros(2, np.int64)
    await change_during(gpu, take_ends, out, x, x)
    assert (x == 9).all()
    assert out[0] in (1, 9)  # threads upload it, and may have been late


async def test_an_array_marked_in_neither_comes_back_nor_holds_up_other_calls(gpu):
    a = np.zeros(1, np.int64)
    await gpu.run(bump, cuda.In(a), 0, **ONE)
    async with gpu.fork() as fork, trio.open_nursery() as nursery:
        await fork.run(bump, a, 0, **ONE)
        with hold(gpu):
            await start_in_order(nursery, partial(gpu.run, bump, cuda.In(a), 0, **ONE))
            await fork.run(bump, a, 0, **ONE)
    assert a[0] == 2


def writes_by_atomic_add(a, other):
    cuda.atomic.add(a, 1, 7)


def writes_by_atomic_max(a, other):
    cuda.atomic.max(a, 1, 7)


def writes_by_compare_and_swap(a, other):
    cuda.atomic.cas(a, 1, 0, 7)


def writes_by_exchange(a, other):
    cuda.atomic.exch(a, 1, 7)


def writes_in_a_device_function(a, other):
    store(a[1:], 7)


def writes_a_slice_at_once(a, other):
    a[1:2] = 7


def writes_another_type(a, other):
    a.view(np.uint8)[8] = 7


def writes_whichever_is_chosen(a, other):
    chosen = a if other[0] == 0 else other
    chosen[1] = 7


def writes_after_swapping(a, other):
    for _ in range(other[0] + 3):
        a, other = other, a
    other[1] = 7


def writes_an_item_of_a_tuple(a, other):
    (a, other)[other[0]][1] = 7


def writes_all_of_a_tuple(arrays, other):
    for array in arrays:
        array[0] = 7 * (array.size == 1)


def writes_a_row(a, other):
    a[0][1] = 7


def writes_a_field(a, other):
    a[0].value = 7


def writes_a_whole_record(a, other):
    a[0] = other[0]


def writes_a_lone_record(record, other):
    record.value = 7


WRITERS = {
    writes_by_atomic_add: None,
    writes_by_atomic_max: None,
    writes_by_compare_and_swap: None,
    writes_by_exchange: None,
    writes_in_a_device_function: None,
    writes_a_slice_at_once: None,
    writes_another_type: None,
    writes_whichever_is_chosen: None,
    writes_after_swapping: None,
    writes_an_item_of_a_tuple: None,
    writes_all_of_a_tuple: lambda a, other: ((other, a[1:]), 0),
    writes_a_row: lambda a, other: (a.reshape(1, 2), other),
    writes_a_field: lambda a, other: (a.view(PAIR), other),
    writes_a_whole_record: lambda a, other: (a.view(PAIR), np.array([0, 7]).view(PAIR)),
    writes_a_lone_record: lambda a, other: (a.view(PAIR)[0], other),
}


@pytest.mark.parametrize("writer", WRITERS)
async def test_every_way_of_writing_comes_back(gpu, writer):
    arrays = np.zeros(2, np.int64), np.zeros(2, np.int64)
    args = arrays if WRITERS[writer] is None else WRITERS[writer](*arrays)
    await gpu.run(cuda.jit(writer), *args, **ONE)
    assert arrays[0].tolist() == [0, 7]


async def test_a_debug_kernels_writes_come_back(gpu):
    a = np.zeros(2, np.int64)
    await gpu.run(cuda.jit(writes_in_a_device_function, debug=True, opt=False), a, 0, **ONE)
    assert a.tolist() == [0, 7]
