"""The driver refuses a call, as it does on a full card. The caller is told, and may try again."""

import numpy as np
import pytest
from cuda.bindings.driver import CUresult
from numba import cuda
from support.cards import T4, on_cards
from support.common import ONE, bump, counter, warm_counter

from trio_gpu import GpuMemoryError

pytestmark = on_cards(T4)
NO_MEMORY = CUresult.CUDA_ERROR_OUT_OF_MEMORY


@pytest.mark.parametrize("on_host", [False, True])
async def test_a_launch(gpu, driver, on_host):
    kernel = cuda.jit(bump.py_func)
    array = counter() if on_host else await gpu.to_device(counter())
    with (
        driver.refusing("cuLaunchKernel", NO_MEMORY),
        pytest.raises(GpuMemoryError, match="no memory left to start bump"),
    ):
        await gpu.run(kernel, array, 0, **ONE)
    await gpu.run(kernel, array, 0, **ONE)
    assert len(driver.calls("ran")) == 1


@pytest.mark.parametrize("call", ["cuLibraryLoad", "cuLibraryGetKernel", "cuKernelGetFunction"])
@pytest.mark.parametrize(
    ("error", "message"),
    [
        (NO_MEMORY, "no memory left for the code of bump"),
        (CUresult.CUDA_ERROR_INVALID_IMAGE, "INVALID_IMAGE"),
    ],
    ids=["no memory", "another error"],
)
async def test_loading_a_kernel(gpu, driver, call, error, message):
    async def be_refused(gpu):
        with pytest.raises(Exception, match=message) as caught:
            await gpu.run(kernel, counter(), 0, **ONE)
        assert isinstance(caught.value, GpuMemoryError) == (error is NO_MEMORY)

    kernel = cuda.jit(bump.py_func)
    with driver.refusing(call, error):
        await gpu.gather(*[be_refused] * 3)
        await be_refused(gpu)
    assert not kernel.overloads
    await gpu.run(kernel, counter(), 0, **ONE)
    assert len(driver.calls("ran")) == 1


async def test_a_graph(gpu, driver):
    async def steps(recorder):
        await recorder.to_device(7, out=array)
        await recorder.launch(bump, array, 0, **ONE)

    array = await warm_counter(gpu)
    with driver.refusing("cuGraphInstantiate", NO_MEMORY), pytest.raises(GpuMemoryError):
        await gpu.capture(steps)
    await gpu.replay(await gpu.capture(steps))
    assert np.array_equal(await gpu.to_host(array), [7])
    assert len(driver.calls("ran")) == 1
