"""Whether the CUDA toolkit that numba compiles with is whole, and suits the driver and the card."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from cuda.bindings import nvjitlink
from cuda.core import Linker, LinkerOptions, ObjectCode
from numba.cuda import cuda_paths
from numba.cuda.cudadrv import nvrtc, nvvm

from ..._errors import NoGpuError

Version = tuple[int, int]

#: The first CUDA whose driver has `cuFuncLoad` and `cuFuncGetParamInfo`.
_OLDEST_DRIVER = (12, 4)
#: The advice names a new environment, because in this one the newer toolkit would still be found
#: first.
_USE_CUDA_12 = "Install trio_gpu with its cu12 extra, in a new environment that has no CUDA 13."
_EMPTY_KERNEL = """
target triple = "nvptx64-nvidia-cuda"
target datalayout = "{layout}"
define void @empty() {{
  ret void
}}
!nvvm.annotations = !{{!0}}
!0 = !{{void ()* @empty, !"kernel", i32 1}}
!nvvmir.version = !{{!1}}
!1 = !{{i32 {0}, i32 {1}, i32 {2}, i32 {3}}}
"""


def check_driver(found: Version) -> None:
    """Raises NoGpuError if a driver for this CUDA lacks calls that we make."""
    if found < _OLDEST_DRIVER:
        raise NoGpuError(
            f"the NVIDIA driver is for CUDA {_dotted(found)}, and trio_gpu needs one for CUDA "
            f"{_dotted(_OLDEST_DRIVER)} or later. Update it to version 550 or later, or use "
            "device='cpu'."
        )


def version(driver_major: int = 13) -> Version:
    """Raises NoGpuError, naming the extra that suits the driver, if a part is missing."""
    try:
        nvvm.NVVM()
        nvvm.LibDevice()
        major, minor = nvrtc._get_nvrtc_version()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        extra = "cu12" if driver_major <= 12 else "cu13"
        raise NoGpuError(
            f"the CUDA toolkit, which compiles kernels for a GPU, is missing ({cause}). "
            f"Install trio_gpu's {extra} extra, or run: pip install 'numba-cuda[{extra}]'"
        ) from error
    if major > driver_major:
        raise NoGpuError(
            f"the CUDA {major}.{minor} toolkit is too new for a CUDA {driver_major} driver. "
            + _USE_CUDA_12
        )
    _use_its_own_device_runtime()
    return major, minor


def _use_its_own_device_runtime() -> None:
    """Has numba link a kernel that syncs its grid with the library that came with the compiler.

    numba prefers the one in CUDA 12's runtime package, which every installation of ours has, even
    beside CUDA 13. That one has no code for the newest cards.
    """
    paths = cuda_paths.get_cuda_paths()
    folder = Path(paths["nvrtc"].info).parent
    if (folder / "libcudadevrt.a").exists():
        paths["static_cudalib_dir"] = paths["static_cudalib_dir"]._replace(info=str(folder))


def check_card(name: str, capability: Version) -> None:
    """Raises NoGpuError if the toolkit, which must be there, no longer compiles for this card."""
    oldest = nvrtc.get_lowest_supported_cc()
    if capability < oldest:
        release = nvrtc._get_nvrtc_version()
        remedy = _USE_CUDA_12 if release[0] > 12 else "Use a newer card, or device='cpu'."
        raise NoGpuError(
            f"{name} has compute capability {_dotted(capability)}, and the CUDA "
            f"{_dotted(release)} toolkit compiles only for {_dotted(oldest)} or later. {remedy}"
        )


def mismatch() -> str | None:
    """Why no kernel can be linked, and the cure, if the reason is a linker that is too old.

    NVVM compiles a kernel and nvJitLink links it. PyTorch pins the second but not the first, so
    installing it can part them. Only a link that really fails counts, whatever the versions say.
    """
    linker, compiler = _nvjitlink_release(), _nvvm_release()
    if linker is None or compiler is None or linker >= compiler or _links():
        return None
    return (
        f"no kernel can be compiled for a GPU, because nvJitLink {_dotted(linker)} is older than "
        f"NVVM {_dotted(compiler)}, whose output it must link. Installing PyTorch can cause this. "
        + _match_nvvm_to(linker, compiler)
    )


def possible_mismatch() -> str | None:
    """Like `mismatch`, for a linker that is installed beside the one that this process uses."""
    try:
        major, minor = map(int, metadata.version("nvidia-nvjitlink-cu12").split(".")[:2])
    except metadata.PackageNotFoundError:
        return None
    linker, compiler = (major, minor), _nvvm_release()
    if compiler is None or linker >= compiler or linker == _nvjitlink_release():
        return None
    return (
        f"nvJitLink {_dotted(linker)} is installed too, and is older than NVVM "
        f"{_dotted(compiler)}. A program that loads it first, as importing PyTorch for CUDA 12 "
        "does, can compile no kernel. " + _match_nvvm_to(linker, compiler)
    )


@contextlib.contextmanager
def explaining_mismatch() -> Iterator[None]:
    """Turns the linker's error into a NoGpuError, if the toolkit is at fault and not the kernel."""
    try:
        yield
    except nvjitlink.nvJitLinkError as error:
        if explanation := mismatch():
            raise NoGpuError(explanation) from error
        raise


def _match_nvvm_to(linker: Version, compiler: Version) -> str:
    """Advice on installing the matching NVVM.

    A newer linker would break whatever pinned this one.
    """
    package = "nvidia-cuda-nvcc-cu12" if linker[0] == 12 else "nvidia-nvvm"
    command = f"pip install '{package}=={_dotted(linker)}.*'"
    if linker[0] < compiler[0]:
        # The two packages can be installed side by side, and the newer one is found first.
        command = f"pip uninstall nvidia-nvvm && {command}"
    return f"To get the NVVM that matches, and leave PyTorch as it is, run: {command}"


def code_generators() -> tuple[Version | None, Version | None]:
    """The releases of NVVM and nvJitLink, which are installed apart from the rest."""
    return _nvvm_release(), _nvjitlink_release()


def _nvjitlink_release() -> Version | None:
    try:
        major, minor = nvjitlink.version()
    except Exception:
        # numba links with the driver if nvJitLink is missing, or too old to tell its version.
        return None
    return major, minor


def _nvvm_release() -> Version | None:
    """NVVM's own `version` is that of its interface. Only its output names the CUDA release."""
    found = re.search(rb"release (\d+)\.(\d+)", _compile_empty_kernel())
    return (int(found[1]), int(found[2])) if found else None


def _links() -> bool:
    code = ObjectCode.from_ltoir(_compile_empty_kernel(**{"gen-lto": None}))
    options = LinkerOptions(arch="sm_80", link_time_optimization=True)
    try:
        Linker(code, options=options).link("cubin")
    except nvjitlink.nvJitLinkError:
        return False
    return True


def _compile_empty_kernel(**options: None) -> bytes:
    """Compile for an architecture that every toolkit knows. The kernel is never run."""
    compiler = nvvm.NVVM()
    source = _EMPTY_KERNEL.format(*compiler.get_ir_version(), layout=compiler.data_layout)
    return bytes(nvvm.compile_ir(source, arch="compute_80", **options))


def _dotted(number: Version) -> str:
    return "{}.{}".format(*number)
