"""Files in pieces, with the pieces made so small that every boundary can be tried."""

import os
from functools import partial
from itertools import count

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_gpu._ops import staged
from trio_gpu.testing import hold

from ..crypto.hashing import contents, noise

RING = 1024
DATA = noise(20_000)


@pytest.fixture(autouse=True)
def tiny_pieces(monkeypatch):
    monkeypatch.setattr(staged, "RING", RING)


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_bytes(DATA)
    return tmp_path / "source"


@pytest.mark.parametrize("edge", [64, RING, RING + 64, 2 * RING, 19_000])
async def test_lengths_around_every_boundary_at_odd_places(gpu, source, tmp_path, edge):
    for size, offset, shift in (edge - 1, 0, 3), (edge, 511, 0), (edge + 1, 7, 9):
        whole, expected = await gpu.zeros(size + 32, np.uint8), DATA[offset : offset + size]
        out = await gpu.read_file(source, offset=offset, nbytes=size, out=whole[shift:][:size])
        await gpu.write_file(tmp_path / "target", out)
        assert await contents(gpu, whole) == bytes(shift) + expected + bytes(32 - shift)
        assert (tmp_path / "target").read_bytes() == expected


async def test_a_slot_is_not_filled_again_until_it_has_gone_up(gpu, source):
    out = await gpu.read_file(source)
    await gpu.to_device(0, out=out)
    await gpu.synchronize()
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            nursery.start_soon(partial(gpu.read_file, source, out=out))
            await wait_all_tasks_blocked()
            assert gpu.statistics().tasks_waiting == 1
    assert await contents(gpu, out) == DATA


class CancelAtStep(trio.abc.Instrument):
    """It counts the steps of the call's own tasks, since the background task's are unbounded."""

    def __init__(self, scope, steps):
        self.scope, self.steps = scope, steps

    def after_task_step(self, task):
        self.steps -= not task.name.startswith("trio_gpu ")
        if self.steps < 0:
            self.scope.cancel()


@pytest.mark.parametrize("size", [600, 3000])
@pytest.mark.parametrize("reading", [True, False])
async def test_cancellation_at_each_step(gpu, source, tmp_path, size, reading):
    target, array = tmp_path / "target", await gpu.to_device(DATA[:size])
    target.write_bytes(b"earlier")
    await gpu.write_file(tmp_path / "target", await gpu.read_file(target))
    for step in count():
        descriptors = len(os.listdir("/proc/self/fd"))
        with trio.CancelScope() as scope:
            trio.lowlevel.add_instrument(instrument := CancelAtStep(scope, step))
            try:
                if reading:
                    await gpu.read_file(source, nbytes=size, out=array)
                else:
                    await gpu.write_file(target, array)
            finally:
                trio.lowlevel.remove_instrument(instrument)
        assert len(os.listdir("/proc/self/fd")) <= descriptors
        assert sorted(os.listdir(tmp_path)) == ["source", "target"]
        assert await contents(gpu, array) == DATA[:size]
        untouched = reading or scope.cancelled_caught
        assert target.read_bytes() == (b"earlier" if untouched else DATA[:size])
        if not scope.cancelled_caught:
            break
    assert step > 3
