"""What happens to the caller's memory while native threads copy it."""

import contextlib
import mmap
import time
from functools import partial

import numpy as np
import pytest
import trio
from support.cards import H100, on_cards
from support.common import HANG, until
from support.kernels import add, spread

from trio_gpu import BrokenGpuError, open_gpu_executor
from trio_gpu._backends.interface import DeviceFault
from trio_gpu._ops import staged
from trio_gpu.testing import hold, inject_fault

RING = 1 << 20
#: Items of 8 bytes. The first takes several pieces, and the second goes round its ring.
WHOLE, IN_A_RING = RING // 8, 3 * RING // 8 + 5
SHAPE = {"grid": 1, "block": 32}
sizes = pytest.mark.parametrize("size", [WHOLE, IN_A_RING], ids=["whole", "in a ring"])


@pytest.fixture(autouse=True)
def small_rings(monkeypatch):
    monkeypatch.setattr(staged, "RING", RING)


async def cancelled_at_each_step(call):
    """Cancels it after more and more rounds. Yields whether it raised, until it outruns that."""
    rounds = 0
    while True:
        outcomes = []

        async def attempt(outcomes=outcomes):
            await call()
            outcomes.append("returned")

        async with trio.open_nursery() as nursery:
            nursery.start_soon(attempt)
            for _ in range(rounds):
                if not outcomes:
                    await trio.lowlevel.checkpoint()
            outran = bool(outcomes)
            nursery.cancel_scope.cancel()
        yield not outcomes
        if outran:
            return
        rounds += 1 + rounds // 4


@sizes
async def test_a_cancelled_download_writes_nothing_once_it_has_raised(gpu, size):
    ones, out = await gpu.to_device(np.ones(size, np.int64)), np.zeros(size, np.int64)
    async for raised in cancelled_at_each_step(lambda: gpu.to_host(ones, out=out)):
        written, out[::-1] = out.sum(), 0
        assert written == (0 if raised else size) or (raised and size == IN_A_RING)
        await gpu.to_host(ones)
        assert not out.any()


@sizes
async def test_a_cancelled_upload_reads_nothing_once_it_has_ended(gpu, size):
    target, ones = await gpu.zeros(size, np.int64), np.ones(size, np.int64)
    async for raised in cancelled_at_each_step(lambda: gpu.to_device(ones, out=target)):
        ones[::-1] = 2
        found = await gpu.to_host(target)
        assert found.max() < 2
        assert found.sum() == (0 if raised else size) or (raised and size == IN_A_RING)
        ones[:] = 1
        await gpu.to_device(0, out=target)


async def test_a_cancelled_run_writes_back_all_its_arrays_or_none(gpu):
    large, small, ones = np.zeros(WHOLE // 2), np.zeros(3), np.ones(WHOLE // 2)
    await gpu.prepare(spread, large, small, ones)
    for _ in range(3):  # a kernel's first launch takes another way
        call = cancelled_at_each_step(lambda: gpu.run(spread, large, small, ones, **SHAPE))
        async for raised in call:
            await gpu.to_host(await gpu.to_device(ones))
            assert {*np.unique(large), *small} == {0 if raised else 1}
            large[:] = small[:] = 0


@sizes
async def test_a_cancelled_run_never_launches_on_part_of_an_array(gpu, size):
    target, spare = await gpu.zeros(size, np.int64), await gpu.zeros(1, np.int64)
    source = np.ones(size, np.int64)
    await gpu.run(spread, target, spare, source, **SHAPE)
    source += 1
    before = 1
    async for raised in cancelled_at_each_step(
        lambda: gpu.run(spread, target, spare, source, **SHAPE)
    ):
        sent, source[::-1] = source[0], source[0] + 1
        [found] = np.unique(await gpu.to_host(target))
        assert found == sent or (raised and found == before)
        before = found


def numpy_array(nbytes):
    owner = np.zeros(nbytes, np.uint8)
    return owner[:], lambda: owner.resize(1, refcheck=False)


def a_bytearray(nbytes):
    owner = bytearray(nbytes)
    return owner, owner.clear


def array_on_a_bytearray(nbytes):
    owner = bytearray(nbytes)
    return np.ndarray(nbytes, np.uint8, owner), owner.clear


def array_on_a_map(nbytes):
    owner = mmap.mmap(-1, nbytes)
    return np.ndarray(nbytes, np.uint8, owner), owner.close


def a_tensor(nbytes):
    torch = pytest.importorskip("torch")
    owner = torch.zeros(nbytes, dtype=torch.uint8)
    return owner, lambda: owner.untyped_storage().resize_(4 * nbytes)


@pytest.mark.parametrize("nbytes", [64, 8 * WHOLE, 8 * IN_A_RING])
@pytest.mark.parametrize(
    "make", [numpy_array, a_bytearray, array_on_a_bytearray, array_on_a_map, a_tensor]
)
async def test_memory_cannot_be_taken_from_under_a_call(gpu, make, nbytes):
    out, take_away = make(nbytes)
    ones = await gpu.to_device(np.ones(nbytes, np.uint8))
    await gpu.to_host(ones)
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            nursery.start_soon(partial(gpu.to_host, ones, out=out))
            await until(lambda: gpu._stream.state.uses(ones._block))
            try:
                take_away()
            except (ValueError, BufferError, RuntimeError):
                was_taken = False
            else:
                was_taken = True
                nursery.cancel_scope.cancel()
                await until(lambda: not nursery.child_tasks)
    if was_taken:
        del out  # showing it in the report would crash
        pytest.fail("its memory was freed", pytrace=False)
    assert np.asarray(out).all()


@pytest.mark.parametrize("ending", ["a fault", "abandonment"])
async def test_a_run_in_a_ring_that_outlives_its_executor_raises_and_writes_nothing(ending):
    host = np.arange(IN_A_RING)

    async def run(gpu):
        with trio.fail_after(HANG / 4), pytest.raises((BrokenGpuError, trio.ClosedResourceError)):
            await gpu.run(add, host, 1, **SHAPE)

    held = contextlib.ExitStack()
    async with trio.open_nursery() as outside:
        with contextlib.suppress(BrokenGpuError), trio.CancelScope() as scope:
            async with open_gpu_executor("cpu", abandon_on_cancel=True) as gpu:
                await gpu.run(add, host[::-1].copy(), 1, **SHAPE)
                await gpu.run(add, host[::-1].copy(), 1, **SHAPE)
                held.enter_context(hold(gpu))
                outside.start_soon(run, gpu)
                await until(lambda: gpu._stream.resources.workers.copying)
                if ending == "a fault":
                    inject_fault(gpu)
                else:
                    scope.cancel()
        held.close()
    assert np.array_equal(host, np.arange(IN_A_RING))


def report_an_exception():
    """As a `debug=True` kernel does on a GPU, where the stream goes on to its later work."""
    raise DeviceFault("a kernel raised")


@pytest.mark.parametrize("first", ["the fault", "a timeout"])
async def test_a_download_that_has_begun_does_not_return_after_a_failed_kernel(first):
    out, returned, scope = np.ones(WHOLE, np.int64), [], trio.CancelScope()

    async def download():
        with scope:
            returned.append(await gpu.to_host(array, out=out))

    async def download_before_long_work():
        """Its sync also covers later work, so that the background task learns nothing."""
        record, release = gpu._stream.resources.stream_pool.new_hold()
        gpu._stream.state.buffer.ending().add(record)
        try:
            await download()
        finally:
            release()

    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu") as gpu, trio.open_nursery() as nursery:
            array = await gpu.zeros(out.size, np.int64)
            await gpu.to_host(array)
            with hold(gpu):
                gpu._stream.state.buffer.checks.append(report_an_exception)
                gpu.record()
                nursery.start_soon(download if first == "the fault" else download_before_long_work)
                await until(lambda: gpu._stream.waits.numbers)
            # The loop is busy elsewhere, so the threads get there before it learns of the failure.
            deadline = time.monotonic() + HANG
            while out.any() and time.monotonic() < deadline:
                time.sleep(1e-3)
            if first == "a timeout":
                scope.cancel()
    assert not returned


def test_arrays_that_do_not_fit_their_staging_are_left_to_threads():
    array = np.zeros(128 << 10, np.uint8)
    ends = [staged.host_end_of(None, array) for _ in range(1025)]
    copies = staged.Copies(ends, [], False, None, 0)
    assert copies.staging_bytes < len(ends) * array.nbytes and copies.uses_threads


@on_cards(H100)
@sizes
async def test_uploads_on_a_lent_stream_may_be_cancelled_at_any_step(gpu, size):
    source, array = np.arange(size), await gpu.zeros(size, np.int64)
    assert gpu.stream

    async for raised in cancelled_at_each_step(partial(gpu.to_device, source, out=array)):
        expected = source.copy()
        source[:] = -1
        found = await gpu.to_host(array)
        assert found.min() >= 0 and (raised or np.array_equal(found, expected))
        source[:] = expected + 1


@on_cards(H100)
async def test_a_stream_may_be_handed_out_in_the_middle_of_a_ring(gpu, driver):
    host = np.arange(IN_A_RING)
    await gpu.run(add, host, 1, **SHAPE)
    driver.clear()
    async with trio.open_nursery() as nursery:
        with driver.stall(gpu._stream.handle):
            nursery.start_soon(partial(gpu.run, add, host, 1, **SHAPE))
            await until(lambda: driver.calls("cuMemcpyHtoDAsync"))
            assert gpu.stream
    work = driver.calls("cuMemcpyHtoDAsync", "launch", "cuMemcpyDtoHAsync")
    assert len({each.stream for each in work}) == 1
    await gpu.run(add, host, 1, **SHAPE)
    assert driver.launches[-1].stream == gpu._stream.handle != work[0].stream
    assert np.array_equal(host, np.arange(IN_A_RING))  # the stand-in runs no kernel


@on_cards(H100)
@pytest.mark.parametrize("size", [WHOLE // 8, WHOLE, IN_A_RING])
async def test_copies_go_through_cudas_own_calls(gpu, driver, size, tmp_path):
    source = np.arange(2 * size)[::-2]
    array = await gpu.to_device(source)
    await gpu.write_file(tmp_path / "file", array)
    found = await gpu.to_host(await gpu.read_file(tmp_path / "file"))
    assert found.tobytes() == source.tobytes() and not driver.refusals
    assert sum(each.nbytes for each in driver.calls("cuMemcpyHtoDAsync")) == 2 * source.nbytes
