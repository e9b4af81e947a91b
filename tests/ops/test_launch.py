"""How a launch is bound, when it does without copies, and when it is refused."""

from functools import partial
from unittest import mock

import numpy as np
import pytest
import trio
from cuda.bindings.driver import CUresult
from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError
from support.common import ONE
from support.hopper import open_hopper
from support.kernels import add, copy

from trio_gpu import GpuMemoryError, open_gpu_executor
from trio_gpu._backends import records
from trio_gpu._backends.cpu.stream import CpuStream
from trio_gpu._backends.interface import Refusal
from trio_gpu._compilers.numba_cuda import NumbaKernel, abi, for_cpu, for_cuda
from trio_gpu._compilers.numba_cuda.abi import Signature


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


@pytest.mark.parametrize("on_host", [False, True])
async def test_a_launch_that_the_driver_has_no_memory_for_can_be_tried_again(monkeypatch, on_host):
    submit = CpuStream.submit

    def refuse_launches(stream, work, background):
        if any(isinstance(record, records.Launch) for record in records.decode(work)):
            raise Refusal("CUDA_ERROR_OUT_OF_MEMORY", out_of_memory=True)
        return submit(stream, work, background)

    kernel, values = cuda.jit(add.py_func), np.zeros(1, np.int64)
    async with open_gpu_executor("cpu") as gpu:
        array = values if on_host else await gpu.to_device(values)
        with monkeypatch.context() as patch:
            patch.setattr(CpuStream, "submit", refuse_launches)
            with pytest.raises(GpuMemoryError, match="no memory left to start add"):
                await gpu.run(kernel, array, 1, **ONE)
        await gpu.run(kernel, array, 2, **ONE)
        assert (values if on_host else await gpu.to_host(array))[0] == 2


@pytest.mark.parametrize("step", ["get_cufunc", "bind"])
@pytest.mark.parametrize(
    ("code", "expected", "message"),
    [
        (CUresult.CUDA_ERROR_OUT_OF_MEMORY, GpuMemoryError, "no memory left for the code of add"),
        (CUresult.CUDA_ERROR_INVALID_IMAGE, CudaAPIError, "INVALID_IMAGE"),
    ],
)
async def test_a_module_that_numba_cannot_load(monkeypatch, step, code, expected, message):
    def fail():
        raise CudaAPIError(code, f"Call to cuLibraryLoadData results in {code.name}")

    def compile_kernel(backend, dispatcher, kinds):
        signature = Signature(dispatcher, kinds)
        return partial(for_cuda._load_overload, mock.Mock(), dispatcher, signature, compiled, {})

    compiled = mock.Mock(launch_config_sensitive=False)
    compiled._codelibrary.get_cufunc.return_value.module.get_function.__self__ = None
    setattr(compiled if step == "bind" else compiled._codelibrary, step, fail)
    monkeypatch.setattr(for_cuda, "compile_kernel", compile_kernel)
    kernel = cuda.jit(add.py_func)
    async with open_hopper() as gpu:
        x = await gpu.zeros(1, np.int64)
        for _ in range(2):
            with pytest.raises(expected, match=message):
                await gpu.launch(kernel, x, 1, **ONE)
        assert await gpu.to_host(x) == 0
    assert not kernel.overloads


async def test_a_mapped_array_and_a_plain_view_of_it_are_refused(monkeypatch):
    class Mapped(np.ndarray):
        __cuda_array_interface__ = property(lambda self: self.__array_interface__)

    monkeypatch.setattr(for_cuda, "compile_kernel", for_cpu.compile_kernel)
    a = np.zeros(4)
    async with open_hopper() as gpu:
        for args in (a, a.view(Mapped)), (a.view(Mapped), a):
            with pytest.raises(ValueError, match="in place"):
                await gpu.run(copy, *args, **ONE)
