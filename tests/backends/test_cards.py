"""The real CUDA backend on each kind of card, which the stand-in driver plays."""

import struct

import numpy as np
import pytest
import trio
from numba import cuda
from numpy.testing import assert_array_equal
from support.cards import B200, RTX_3090, SMALL, T4, on_cards, on_each
from support.common import AT_ONCE, INLINE, until, until_waiting

import trio_gpu
from trio_gpu.testing import hold

on_every_card = on_each(T4, RTX_3090, B200, SMALL)


@cuda.jit
def store(array, value):
    array[cuda.grid(1)] = value


@cuda.jit
def share(array):
    """Has 1 KiB of static shared memory."""
    static, dynamic = cuda.shared.array(128, np.int64), cuda.shared.array(0, np.int64)
    static[cuda.threadIdx.x] = dynamic[cuda.threadIdx.x] = array[0]
    cuda.syncthreads()
    array[1] = static[array[2]] + dynamic[array[3]]


@cuda.jit
def look_up(array):
    """Has 8 KiB of local memory."""
    table = cuda.local.array(1024, np.int64)
    for i in range(array[0]):
        table[i] = array[i]
    array[1] = table[array[2]]


@cuda.jit
def wait_for_the_grid():
    cuda.cg.this_grid().sync()


@pytest.fixture(autouse=True)
def nothing_is_refused(driver):
    """Whatever a card cannot do, we say so ourselves before we ask the driver."""
    yield
    assert not driver.refusals


def address_of(array):
    return array._address


@on_every_card
async def test_opening(gpu, card):
    assert (gpu.device.kind, gpu.device.index, gpu.device.name) == ("cuda", 0, card.name)
    with pytest.raises(trio_gpu.GpuMemoryError):
        await gpu.empty(card.memory_bytes + 1, np.uint8)
    with pytest.raises(trio_gpu.NoGpuError, match="sees 1 GPU"):
        async with trio_gpu.open_gpu_executor("cuda:1"):
            pass


@on_every_card
async def test_copies_of_every_size(gpu, driver, card):
    data = np.random.default_rng(0).integers(256, size=AT_ONCE + 3, dtype=np.uint8)
    for nbytes in (0, 1, 4099, INLINE, INLINE + 1, AT_ONCE, AT_ONCE + 3):
        array = await gpu.to_device(data[:nbytes])
        copy = await gpu.to_device(array)
        assert (await gpu.to_host(copy)).tobytes() == data[:nbytes].tobytes()
    assert driver.peek(address_of(copy), len(data)) == data.tobytes()


@on_cards(T4)
async def test_pinned_memory_is_copied_without_staging(gpu, driver):
    source, target = [await gpu.pinned_empty(INLINE, np.int32) for _ in range(2)]
    source[:] = np.arange(INLINE)
    await gpu.to_host(await gpu.to_device(source), out=target)
    assert_array_equal(target, source)
    [up], [down] = driver.calls("cuMemcpyHtoDAsync"), driver.calls("cuMemcpyDtoHAsync")
    assert (up.source, down.target) == (source.ctypes.data, target.ctypes.data)


@on_every_card
async def test_a_fill_writes_only_its_view(gpu, card):
    for dtype, value in [("u1", 201), ("i2", -259), ("f4", 1.5), ("i8", -1), ("f8", 0.1)]:
        array = await gpu.zeros(1003, dtype)
        await gpu.to_device(value, out=array[1:-1])
        assert (await gpu.to_host(array)).tolist() == [0, *[value] * 1001, 0]


@on_every_card
async def test_held_work_waits_and_a_fork_waits_behind_it(gpu, driver, card):
    array, results = await gpu.zeros(4, np.uint8), []
    await gpu.synchronize()

    async def read_in_a_fork():
        async with gpu.fork(priority=-1) as fork:
            results.append((await fork.to_host(array)).tolist())

    async with trio.open_nursery() as nursery:
        with hold(gpu):
            await gpu.to_device(7, out=array)
            nursery.start_soon(read_in_a_fork)
            await until_waiting(gpu, 1)
            assert driver.peek(address_of(array), 4) == bytes(4)
    assert results == [[7] * 4]
    made = [each for each in driver.history if each.call == "cuStreamCreateWithPriority"]
    [down] = driver.calls("cuMemcpyDtoHAsync")
    assert [each.priority for each in made if each.stream == down.stream] == [-1]


@on_every_card
async def test_an_event_orders_one_fork_after_another(gpu, card):
    array, copy = await gpu.zeros(4, np.int32), await gpu.zeros(4, np.int32)
    async with gpu.fork() as first, gpu.fork() as second:
        start = first.record(timing=True)
        await start.wait()
        with hold(first):
            await first.to_device(5, out=array)
            filled = first.record(timing=True)
            await second.synchronize()  # the hold is not on this fork
            second.wait_event(filled)
            await second.to_device(array, out=copy)
            assert not filled.is_set()
        assert (await second.to_host(copy)).tolist() == [5] * 4
    assert filled.seconds_since(start) > 0


@on_cards(T4)
async def test_a_hold_reaches_the_default_stream_once_ours_is_handed_out(gpu):
    marker = cuda.event()
    with hold(gpu):
        marker.record()
        marker.synchronize()
    _ = gpu.stream
    with hold(gpu):
        marker.record()
        assert not marker.query()
        with pytest.raises(RuntimeError, match="hold"):
            await gpu.trim()
    marker.synchronize()


@on_cards(T4)
async def test_a_long_wait_ends_through_a_host_function(gpu, driver):
    array = await gpu.zeros(1, np.uint8)
    await gpu.synchronize()
    driver.clear()
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            nursery.start_soon(gpu.to_host, array)
            await until(lambda: driver.calls("cuLaunchHostFunc"))
    [copy], [notification] = driver.calls("cuMemcpyDtoHAsync"), driver.calls("cuLaunchHostFunc")
    assert notification.stream == copy.stream


@on_every_card
async def test_a_kernel_is_compiled_for_the_card(gpu, driver, card):
    array = await gpu.empty(6, np.int64)
    await gpu.launch(store, array, 7, grid=2, block=3)
    await gpu.synchronize()
    [launch] = driver.calls("ran")
    assert launch.architecture == card.architecture
    assert (launch.grid, launch.block) == ((2, 1, 1), (3, 1, 1))
    assert struct.pack("Q", address_of(array)) in launch.parameters
    assert launch.parameters[-1] == struct.pack("q", 7)


@on_every_card
async def test_a_kernel_can_have_all_the_shared_memory_and_no_more(gpu, driver, card):
    most, array = card.shared_bytes - 1024, np.zeros(4, np.int64)
    with pytest.raises(ValueError, match="shared"):
        await gpu.run(share, array, grid=1, block=128, shared_bytes=most + 1)
    await gpu.run(share, array, grid=1, block=128, shared_bytes=most)
    assert [launch.shared_bytes for launch in driver.launches] == [most]


@on_cards(T4)
async def test_local_memory_is_set_aside_before_the_launch(gpu, driver):
    await gpu.run(look_up, np.zeros(4, np.int64), threads=1)
    limit, launch = driver.calls("cuCtxSetLimit", "launch")
    assert limit.stack_bytes >= 8192 and "look_up" in launch.name


@on_cards(RTX_3090)
async def test_a_cooperative_grid_must_fit_the_card(gpu, driver):
    async def record(recorder):
        await recorder.launch(wait_for_the_grid, grid=16, block=1024)

    with pytest.raises(ValueError, match="at once"):
        await gpu.launch(wait_for_the_grid, grid=17, block=1024)
    await record(gpu)
    await gpu.replay(await gpu.capture(record))
    await gpu.synchronize()
    assert [launch.cooperative for launch in driver.launches] == [True, True]


@on_every_card
async def test_a_graph_replays_its_copies_fills_and_launches(gpu, driver, card):
    source = await gpu.pinned_empty(8, np.int32)
    first, second = await gpu.zeros(8, np.int32), await gpu.zeros(8, np.int32)

    async def record(recorder):
        await recorder.to_device(source, out=first)
        await recorder.to_device(-1, out=first[6:])
        await recorder.to_device(-1, out=first[:0])
        await recorder.to_device(source[:0], out=first[:0])
        await recorder.launch(store, first, 9, grid=4, block=2)
        await recorder.to_device(first, out=second)

    graph = await gpu.capture(record)
    assert not driver.launches
    for value in (3, 4):
        source[:] = value
        await gpu.replay(graph)
        assert (await gpu.to_host(second)).tolist() == [value] * 6 + [-1] * 2
    await gpu.launch(store, first, 9, grid=4, block=2)
    await gpu.synchronize()
    *replayed, direct = driver.launches
    assert replayed == [direct] * 2


@on_cards(T4)
async def test_a_dropped_graph_is_destroyed(gpu, driver):
    await gpu.replay(await gpu.capture(lambda recorder: recorder.zeros(4, np.uint8)))
    await gpu.synchronize()
    await gpu.trim()
    [launched] = driver.calls("cuGraphLaunch")
    assert launched.graph in [each.graph for each in driver.calls("cuGraphExecDestroy")]


@on_cards(T4)
async def test_a_timeline_has_the_work_of_the_device():
    timeline = trio_gpu.Timeline()
    async with trio_gpu.open_gpu_executor("cuda", timeline=timeline) as gpu:
        await gpu.launch(store, await gpu.empty(1, np.int64), 1, threads=1)
    assert "store" in str(timeline)


@on_cards(T4, fresh=True)
async def test_a_fault_ends_a_wait_and_spoils_the_process(driver):
    async def fault(gpu):
        await until_waiting(gpu, 1)
        driver.fault()

    with pytest.raises(trio_gpu.BrokenGpuError, match="ILLEGAL_ADDRESS"):
        async with trio_gpu.open_gpu_executor("cuda") as gpu, trio.open_nursery() as nursery:
            with driver.stall(gpu.stream.handle):
                nursery.start_soon(fault, gpu)
                await gpu.synchronize()
    with pytest.raises(trio_gpu.BrokenGpuError):
        async with trio_gpu.open_gpu_executor("cuda") as gpu:
            await gpu.synchronize()
