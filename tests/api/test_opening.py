"""Choosing a device, and what the package exports."""

import os
import subprocess
import sys

import pytest
from support.cards import driver_folder
from support.common import environment
from support.driver import variables

import trio_gpu
from trio_gpu import aio, crypto, testing

OPEN = """
import sys, trio, trio_gpu
async def main():
    for _ in range(2):
        async with trio_gpu.open_gpu_executor(*sys.argv[1:]) as gpu:
            print(gpu.device.kind)
trio.run(main)
"""


def python(code, *args, **variables):
    env = {name: value for name, value in os.environ.items() if name != "TRIO_GPU_DEVICE"}
    command = [sys.executable, "-W", "always::RuntimeWarning", "-c", code, *args]
    return subprocess.run(command, env=env | variables, capture_output=True, text=True, timeout=120)


def test_with_no_gpu_auto_is_the_cpu_with_one_warning():
    done = python(OPEN, CUDA_VISIBLE_DEVICES="")
    assert done.stdout.split() == ["cpu", "cpu"]
    assert done.stderr.count("RuntimeWarning: no NVIDIA GPU") == 1
    assert done.stderr.startswith("<string>:5")  # the user's line, not ours


def test_the_simulator_is_named_as_the_cause():
    done = python(OPEN, "cpu", NUMBA_ENABLE_CUDASIM="1")
    assert "NoGpuError: NUMBA_ENABLE_CUDASIM=1" in done.stderr


def test_neither_pytorch_nor_cupy_is_imported(gpu_device):
    code = OPEN.replace("print(gpu.device.kind)", "await gpu.run_sync(int)")
    code += "import trio_gpu.crypto; print({'torch', 'cupy', 'trio_gpu'} & set(sys.modules))"
    assert python(code, gpu_device).stdout == "{'trio_gpu'}\n"


def test_importing_touches_no_gpu(pytestconfig):
    """Its driver is one that reports being started, so this can fail on a machine with no GPU."""
    code = """if True:
        import trio_gpu.crypto, trio_gpu.testing
        from support.driver import Driver
        driver = Driver()
        print(bool(driver.log), "/dev/nvidia" in open("/proc/self/maps").read())
        import numba.cuda
        numba.cuda.is_available()
        print(driver.log[0].call)
    """
    stand_in = variables(driver_folder(pytestconfig), cards=[])
    done = python(code, PYTHONPATH=environment()["PYTHONPATH"], **stand_in)
    # The last call shows that a start would have been seen.
    assert done.stdout.splitlines() == ["False False", "cuInit"], done.stderr


async def test_an_absent_gpu_is_not_replaced():
    with pytest.raises(trio_gpu.NoGpuError, match=r"cuda:99|device='cpu'"):
        async with trio_gpu.open_gpu_executor(99):
            pass


async def test_the_environment_chooses_the_device(monkeypatch):
    monkeypatch.setenv("TRIO_GPU_DEVICE", "cpu")
    async with trio_gpu.open_gpu_executor() as gpu:
        assert (gpu.device.kind, gpu.device.index) == ("cpu", 0)
        with pytest.raises(RuntimeError, match=r"gpu\.launch"):
            _ = gpu.stream
    monkeypatch.setenv("TRIO_GPU_DEVICE", "gpu0")
    with pytest.raises(ValueError, match="'gpu0' in TRIO_GPU_DEVICE"):
        trio_gpu.open_gpu_executor()


@pytest.mark.cuda
async def test_arrays_stay_on_their_device(gpu):
    async with trio_gpu.open_gpu_executor("cpu") as cpu:
        with pytest.raises(ValueError, match="made on cpu"):
            await gpu.to_host(await cpu.zeros(1, "u1"))


@pytest.mark.parametrize(
    ("error", "options"),
    [
        (ValueError, {"device": "tpu"}),
        (ValueError, {"device": "cuda:x"}),
        (ValueError, {"device": -1}),
        (TypeError, {"device": True}),
        (TypeError, {"memory_limit": 1e9}),
        (ValueError, {"memory_limit": 0}),
        (TypeError, {"timeline": "trace.json"}),
    ],
)
def test_bad_options(error, options):
    with pytest.raises(error, match=next(iter(options))):
        trio_gpu.open_gpu_executor(**options)


@pytest.mark.parametrize("module", [trio_gpu, aio, crypto, testing])
def test_public_modules_export_nothing_by_accident(module):
    public = {name for name in vars(module) if not name.startswith(("_", "@"))}
    assert public - {"aio", "crypto", "testing"} == set(module.__all__)
