"""The test kit and the pytest plugin."""

import numpy as np
import pytest
import trio
from kernels import add, slow_fill
from numba import cuda
from trio.testing import wait_all_tasks_blocked

from trio_gpu._devices import discovery
from trio_gpu.testing import _controls, hold

pytest_plugins = ["pytester"]


async def test_the_clock_stands_still_while_work_compiles_and_runs(gpu, autojump_clock):
    values = np.zeros(1 << 19, np.int64)
    with trio.fail_after(1):
        await gpu.run(cuda.jit(slow_fill.py_func), values, 1, 5_000_000, grid=1, block=1)
    assert (trio.current_time(), values.all()) == (0, True)


async def test_the_clock_jumps_while_work_is_held(gpu, autojump_clock):
    with hold(gpu):
        async with trio.open_nursery() as nursery, gpu.fork(abandon_on_cancel=True) as fork:
            nursery.cancel_scope.deadline = 3600
            await fork.synchronize()
    assert trio.current_time() == 3600


async def test_wait_all_tasks_blocked_outlasts_running_work(gpu):
    x, out = await gpu.zeros(1, np.int64), await gpu.pinned_empty(1, np.int64)
    await gpu.launch(slow_fill, x, 7, 5_000_000, grid=1, block=1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: gpu.to_host(x, out=out))
        await wait_all_tasks_blocked()
        assert (gpu.statistics().tasks_waiting, out[0]) == (0, 7)


async def test_a_hold_spares_what_came_before_it(gpu):
    values = np.zeros(1, np.int64)
    await gpu.prepare(add, values, 1)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: gpu.run(add, values, 1, grid=1, block=1))
        while not gpu.statistics().tasks_waiting:
            await trio.lowlevel.checkpoint()
        with hold(gpu):
            await wait_all_tasks_blocked()
            assert values == 1


async def test_a_hold_that_is_waited_for_lets_go_and_raises(gpu, monkeypatch):
    monkeypatch.setattr(_controls, "PATIENCE", 0.05)
    with pytest.raises(RuntimeError, match="let go"), hold(gpu):
        await gpu.synchronize()


SUITE = """
import pytest

async def test_fixture(gpu, gpu_device):
    assert gpu.device.kind == gpu_device == "cpu"

@pytest.mark.cuda
def test_marked():
    pass
"""


@pytest.mark.parametrize(
    ("option", "outcomes"),
    [
        ("--gpu=cpu", {"passed": 1, "skipped": 1}),
        ("--gpu=auto", {"passed": 1, "skipped": 1}),
        ("--gpu=cuda -m cuda", {"errors": 1}),
    ],
)
def test_the_plugin_with_no_gpu(pytester, monkeypatch, option, outcomes):
    monkeypatch.setattr(discovery, "has_nvidia_gpu", lambda: False)
    pytester.makeini("[pytest]\ntrio_mode = true")
    pytester.makepyfile(SUITE)
    pytester.runpytest_inprocess("--strict-markers", *option.split()).assert_outcomes(**outcomes)
