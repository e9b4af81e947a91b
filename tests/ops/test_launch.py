"""How a launch is bound, and when it does without copies."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import trio
from numba import cuda
from support.cards import H100, on_cards
from support.common import ONE
from support.kernels import add, copy

from trio_gpu._compilers import kernel_for
from trio_gpu._compilers.numba_cuda import NumbaKernel, abi


async def test_only_a_small_simple_kernel_works_on_the_staging_itself(gpu, monkeypatch):
    kernel, values = cuda.jit(add.py_func), np.arange(1024)
    if gpu.device.kind == "cpu":  # which has no PTX to count them in
        monkeypatch.setattr(abi, "LaunchPlan", partial(abi.LaunchPlan, most_accesses=2))
    await gpu.prepare(kernel, values, 1)

    class Peak(trio.abc.Instrument):
        def after_task_step(self, task):
            in_use.append(gpu.statistics().device_bytes)

    trio.lowlevel.add_instrument(Peak())
    for grid, on_device in ((4, 0), (400, values.nbytes)):
        in_use = []
        await gpu.run(kernel, values, 1, grid=grid, block=256)
        assert max(in_use) == on_device
    assert np.array_equal(values, np.arange(1024) + 2)


async def test_a_cold_kernel_is_compiled_once_while_the_loop_runs(gpu, monkeypatch):
    compiled = []
    compile_kernel, token = NumbaKernel._compile, trio.lowlevel.current_trio_token()

    def spy(*args):
        compiled.append(trio.from_thread.run_sync(lambda: "the loop ran", trio_token=token))
        return compile_kernel(*args)

    monkeypatch.setattr(NumbaKernel, "_compile", spy)
    monkeypatch.setattr(NumbaKernel, "check_signature", check := mock.Mock())
    cold, x = cuda.jit(add.py_func), await gpu.zeros(1, np.int64)
    await gpu.gather(*[lambda gpu: gpu.launch(cold, x, 1, grid=1, block=1)] * 50)
    assert compiled == ["the loop ran"] and check.call_count == 1
    assert await gpu.to_host(x) == 50


@on_cards(H100)
async def test_a_mapped_array_and_a_plain_view_of_it_are_refused(gpu):
    mapped = cuda.mapped_array(4)
    for args in (np.asarray(mapped), mapped), (mapped, np.asarray(mapped)):
        with pytest.raises(ValueError, match="in place"):
            await gpu.run(copy, *args, **ONE)


async def test_nothing_is_kept_for_a_shape_or_a_grid(gpu):
    async def add_to(size):
        array = np.zeros(2 * size, np.int64)
        await gpu.run(add, array[::2], size, grid=size, block=1)
        assert array.tolist() == [size, 0] * size
        kernel = kernel_for(gpu._stream.device, add)
        return len(kernel.forms), len(kernel.plans), len(kernel.compiled)

    assert len({await add_to(size) for size in range(1, 40)}) == 1
