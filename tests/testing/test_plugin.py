"""The pytest plugin, the limits of `hold`, and where `defer_signatures` acts."""

from importlib.util import find_spec, module_from_spec

import pytest
from numba.cuda.dispatcher import CUDADispatcher
from support.cards import T4, on_cards

from trio_gpu._backends import discovery
from trio_gpu._compilers import mlir_declared
from trio_gpu.testing import _controls, defer_signatures, hold

pytest_plugins = ["pytester"]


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
    pytester.makeini("[pytest]\ntrio_mode = true\nasyncio_default_fixture_loop_scope = function")
    pytester.makepyfile(SUITE)
    pytester.runpytest_inprocess("--strict-markers", *option.split()).assert_outcomes(**outcomes)


def test_tests_that_no_async_plugin_runs_are_each_told_what_to_set(pytester):
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    pytester.makepyfile("async def test_async(gpu): pass\ndef test_plain(gpu): pass")
    result = pytester.runpytest_inprocess("--gpu=cpu")
    result.assert_outcomes(errors=2)
    result.stdout.fnmatch_lines(["the gpu fixture *trio_mode = true*asyncio_mode = auto*"] * 2)


ASYNCIO_SUITE = """
import asyncio

import numpy as np
import pytest
import pytest_asyncio

from trio_gpu import open_gpu_executor
from trio_gpu.testing import hold

@pytest.fixture
def kind(gpu):
    return gpu.device.kind

@pytest.mark.asyncio
async def test_fixture(gpu, kind):
    assert kind == "cpu"
    x = await gpu.to_device(np.arange(3))
    with hold(gpu), pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await gpu.to_host(x)
    assert (await gpu.to_host(x)).tolist() == [0, 1, 2]

@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared(gpu_device):
    async with open_gpu_executor(gpu_device) as gpu:
        yield gpu

@pytest.mark.parametrize("turn", [1, 2])
@pytest.mark.asyncio(loop_scope="module")
async def test_one_executor_for_several_tests(shared, turn):
    await shared.synchronize()
    assert shared.statistics().checkpoints == turn
"""


@pytest.mark.parametrize("options", ["--asyncio-mode=strict", "--asyncio-mode=auto -p no:trio"])
@pytest.mark.quick_starts
def test_the_plugin_with_pytest_asyncio(pytester, options):
    pytest.importorskip("pytest_asyncio")
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    pytester.makepyfile(ASYNCIO_SUITE)
    result = pytester.runpytest_subprocess("--gpu=cpu", *options.split())
    result.assert_outcomes(passed=3)


def test_the_plugin_loads_beside_a_pytest_asyncio_that_has_no_loop_scopes(monkeypatch):
    def fixture(fixture_function=None, **options):
        return pytest.fixture(fixture_function, **options)

    monkeypatch.setattr(pytest.importorskip("pytest_asyncio"), "fixture", fixture)
    plugin = module_from_spec(spec := find_spec("trio_gpu._pytest_plugin"))
    spec.loader.exec_module(plugin)
    assert hasattr(plugin, "_gpu_under_asyncio")


DECLARED = """
import numpy as np
from numba import cuda

@cuda.jit("int64(int64)", device=True)
def triangle(n):
    return 0 if n == 0 else n + triangle(n - 1)

@cuda.jit("void(int64[::1])", cache=True)
def kernel(values):
    values[0] = triangle(values[0])

async def test_it(gpu):
    values = np.array([4])
    await gpu.run(kernel, values, grid=1, block=1)
    assert values[0] == 10
"""


@pytest.mark.quick_starts
def test_a_conftest_that_defers_signatures_lets_a_module_declare_them(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makeini("[pytest]\ntrio_mode = true")
    pytester.makeconftest("import trio_gpu.testing; trio_gpu.testing.defer_signatures()")
    pytester.makepyfile(DECLARED)
    pytester.runpytest_subprocess("--gpu=cpu").assert_outcomes(passed=1)


DECLARED_FOR_MLIR = """
import sys
import trio_gpu.testing

trio_gpu.testing.defer_signatures()
print("numba_cuda_mlir" in sys.modules)

import numpy as np
import trio
from numba_cuda_mlir import cuda, types

@cuda.jit("int64(int64)", device=True)
def unused(n):
    return n

@cuda.jit("void(float64[:], float32)")
def declared(out, value):
    out[0] = value

@cuda.jit
def annotated(out: types.float64[:], value: types.int8):
    out[1] = value

async def main():
    out = np.zeros(2)
    async with trio_gpu.open_gpu_executor("cpu") as gpu:
        await gpu.run(declared, out, 2**24 + 1, grid=1, block=1)
        await gpu.run(annotated, out, 255, grid=1, block=1)
    print(out.tolist())

trio.run(main)
"""


@pytest.mark.skipif(not find_spec("numba_cuda_mlir"), reason="needs numba-cuda-mlir")
@pytest.mark.quick_starts
def test_numba_cuda_mlir_is_deferred_once_the_user_imports_it(pytester, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    result = pytester.runpython(pytester.makepyfile(DECLARED_FOR_MLIR))
    assert result.outlines == ["False", "[16777216.0, -1.0]"]


def test_numba_cuda_mlir_is_deferred_if_it_is_imported_already(monkeypatch):
    dispatcher = pytest.importorskip("numba_cuda_mlir.descriptor").MLIRDispatcher
    monkeypatch.setattr(dispatcher, "compile", dispatcher.compile)
    mlir_declared.defer()
    kernel = pytest.importorskip("numba_cuda_mlir.cuda").jit("void(int8)")(lambda n: None)
    assert [list(map(str, argtypes)) for argtypes in kernel.signatures] == [["int8"]]


@on_cards(T4)
def test_with_a_gpu_nothing_is_deferred():
    before = dict(vars(CUDADispatcher))
    defer_signatures()
    assert vars(CUDADispatcher) == before
