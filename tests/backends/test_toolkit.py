"""Installations that cannot work are named, and those that can are not refused.

The toolkit is the real one. Old drivers, cards and linkers are made up.
"""

import re
from importlib import metadata
from pathlib import Path

import numba.cuda.cudadrv.driver
import pytest
from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import cuda_paths
from numba.cuda.cudadrv import libs, nvrtc
from support.common import bump, counter

from trio_gpu import NoGpuError
from trio_gpu._backends.cuda import backend, driver, toolkit
from trio_gpu._cli import info
from trio_gpu._compilers.numba_cuda import for_cuda

from ..compilers.compiling import on_hopper, signature_for


@pytest.fixture
def real_toolkit():
    try:
        return toolkit.version()
    except NoGpuError:
        pytest.skip("needs the CUDA toolkit")


@pytest.fixture
def shown(capsys):
    """Runs `trio-gpu info`, and returns its exit code and its output on one line."""
    return lambda device: (info.show(device), " ".join(capsys.readouterr().out.split()))


def pretend_gpu(monkeypatch, cuda_version):
    monkeypatch.setattr(driver, "device_names", lambda: ["Tesla V100"])
    monkeypatch.setattr(driver, "version", lambda: cuda_version)


def refuse_to_link(*codes, options):
    raise nvjitlink.nvJitLinkError(nvjitlink.Result.ERROR_INTERNAL)


def pretend_failing_linker(monkeypatch, release):
    monkeypatch.setattr(nvjitlink, "version", lambda: release)
    monkeypatch.setattr(toolkit, "Linker", refuse_to_link)
    monkeypatch.setattr(numba.cuda.cudadrv.driver, "Linker", refuse_to_link)


def compile_for_a_gpu():
    kernel = cuda.jit(bump.py_func)
    with on_hopper():
        return for_cuda._compile(kernel, signature_for(kernel, counter(), 0).argtypes)


@pytest.mark.parametrize("found", [(11, 8), (12, 0), (12, 3)])
def test_an_old_driver_is_refused_by_name(found, monkeypatch, shown):
    pretend_gpu(monkeypatch, found)
    message = r"driver is for CUDA {}\.{}, and trio_gpu needs one for CUDA 12\.4".format(*found)
    with pytest.raises(NoGpuError, match=message):
        backend.CudaBackend(0)
    code, text = shown("cpu")
    assert code == 0
    assert re.search(message, text)


@pytest.mark.parametrize("found", [(12, 4), (12, 10), (13, 0)])
def test_a_newer_driver_is_accepted(found):
    toolkit.check_driver(found)


def test_a_card_that_the_toolkit_has_dropped_is_refused_by_name(real_toolkit, monkeypatch):
    pretend_gpu(monkeypatch, (13, 0))
    monkeypatch.setattr(backend, "_compute_capability", lambda index: (7, 0))
    monkeypatch.setattr(nvrtc, "_get_nvrtc_version", lambda: (13, 0))
    monkeypatch.setattr(nvrtc, "get_supported_ccs", lambda: [(7, 5), (9, 0)])
    with pytest.raises(NoGpuError, match=r"V100 has compute capability 7\.0.*7\.5 or later.*cu12"):
        backend.CudaBackend(0)
    toolkit.check_card("Tesla T4", (7, 5))


@pytest.mark.cuda
async def test_the_cards_capability_is_read_as_numba_reads_it(gpu):
    index = gpu.device.index
    assert backend._compute_capability(index) == tuple(cuda.gpus[index].compute_capability)


def test_this_installation_passes(real_toolkit):
    assert toolkit._nvvm_release() >= (12, 0)
    assert toolkit.mismatch() is None


def test_the_device_runtime_is_the_compilers_own(real_toolkit, monkeypatch, tmp_path):
    paths = cuda_paths.get_cuda_paths()
    for name, folder in ("nvrtc", "cu13/libnvrtc.so"), ("static_cudalib_dir", "cu12"):
        monkeypatch.setitem(paths, name, paths[name]._replace(info=str(tmp_path / folder)))
    for folder in "cu12", "cu13":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "libcudadevrt.a").touch()
        toolkit.version()
        assert Path(libs.get_cudalib("cudadevrt", static=True)).parent.name == folder


def test_an_older_linker_that_works_is_not_blamed(real_toolkit, monkeypatch):
    monkeypatch.setattr(toolkit, "_nvvm_release", lambda: (99, 0))
    assert toolkit.mismatch() is None


@pytest.mark.parametrize(
    ("linker", "compiler", "cure"),
    [
        ((13, 0), (13, 5), "pip install 'nvidia-nvvm==13.0.*'"),
        ((12, 8), (12, 9), "pip install 'nvidia-cuda-nvcc-cu12==12.8.*'"),
        (
            (12, 8),
            (13, 5),
            "pip uninstall nvidia-nvvm && pip install 'nvidia-cuda-nvcc-cu12==12.8.*'",
        ),
    ],
)
def test_a_mismatch_and_its_cure_are_named(
    linker, compiler, cure, real_toolkit, monkeypatch, shown
):
    pretend_failing_linker(monkeypatch, linker)
    monkeypatch.setattr(toolkit, "_nvvm_release", lambda: compiler)
    with pytest.raises(NoGpuError) as caught:
        compile_for_a_gpu()
    assert isinstance(caught.value.__cause__, nvjitlink.nvJitLinkError)
    code, text = shown("cpu")
    assert code == 0
    for message in str(caught.value), text:
        assert "nvJitLink {}.{} is older than NVVM {}.{}".format(*linker, *compiler) in message
        assert f"run: {cure}" in message


def test_info_fails_if_the_gpu_opens_but_nothing_links(real_toolkit, monkeypatch, shown):
    async def opens(device):
        return "A card"

    pretend_failing_linker(monkeypatch, (12, 3))
    monkeypatch.setattr(info, "_open", opens)
    code, text = shown("cuda")
    assert code == 1
    assert "A card opens, but the toolkit is unusable" in text


@pytest.mark.cuda
async def test_the_mismatch_reaches_the_task_that_compiles(gpu, monkeypatch):
    pretend_failing_linker(monkeypatch, (12, 3))
    with pytest.raises(NoGpuError, match=r"nvJitLink 12\.3 is older"):
        await gpu.prepare(cuda.jit(bump.py_func), counter(), 0)


def test_another_error_of_the_linker_stays_as_it_is(real_toolkit, monkeypatch):
    pretend_failing_linker(monkeypatch, (99, 0))
    with pytest.raises(nvjitlink.nvJitLinkError):
        compile_for_a_gpu()


@pytest.mark.parametrize(("installed", "warns"), [("12.3.101", True), ("99.0.1", False)])
def test_info_warns_of_a_linker_that_pytorch_would_load(
    installed, warns, real_toolkit, monkeypatch, shown
):
    real = metadata.version
    monkeypatch.setattr(
        metadata, "version", lambda name: installed if "nvjitlink" in name else real(name)
    )
    code, text = shown("cpu")
    assert code == 0
    assert ("is installed too" in text) == warns
