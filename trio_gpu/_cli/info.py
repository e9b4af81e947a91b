"""`trio-gpu info`: what was found, and how to mend what is missing."""

from __future__ import annotations

import os
import platform
import textwrap
from importlib import metadata
from pathlib import Path

import trio

from .. import NoGpuError, open_gpu_executor
from .._backends import discovery
from .._compilers import cache

_PACKAGES = ("trio-gpu", "trio", "numba", "numba-cuda", "cuda-bindings", "llvmlite", "numpy")
_SETTINGS = (
    "TRIO_GPU_DEVICE",
    "TRIO_GPU_CACHE_DIR",
    "CUDA_VISIBLE_DEVICES",
    "NUMBA_ENABLE_CUDASIM",
)


def show(device: str | None) -> int:
    """Returns 0 if the device that an executor would use can run kernels, and else 1."""
    _line("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _PACKAGES:
        _line(package, _version(package))
    for name in _SETTINGS:
        if name in os.environ:
            _line("Setting", f"{name}={os.environ[name]}")
    _line("Kernel cache", _cache(cache.folder()))
    try:
        # Any device that opens proves that numba's compiler, which the next step imports, is there.
        trio.run(_open, "cpu")
        mismatched = _show_cuda()
        if discovery.parse(device).kind == "auto" and not discovery.has_nvidia_gpu():
            _line("Device in use", f"{trio.run(_open, 'cpu')}, because no NVIDIA GPU was found")
        elif mismatched and discovery.parse(device).kind != "cpu":
            raise NoGpuError(f"{trio.run(_open, device)} opens, but the toolkit is unusable")
        else:
            _line("Device in use", trio.run(_open, device))
    except NoGpuError as error:
        _line("Device in use", f"none: {error}")
        return 1
    return 0


def _show_cuda() -> bool:
    """Returns whether the toolkit's parts are mismatched, which opening a GPU does not notice."""
    from .._backends.cuda import toolkit

    driver_major = _show_driver()
    try:
        found = toolkit.version(driver_major) if driver_major else toolkit.version()
    except NoGpuError as error:
        _line("CUDA toolkit", f"unusable, which matters only for a GPU: {error}")
        return False
    if mismatch := toolkit.mismatch():
        _line("CUDA toolkit", f"unusable: {mismatch}")
        return True
    _line("CUDA toolkit", "{}.{}".format(*found))
    if warning := toolkit.possible_mismatch():
        _line("Warning", warning)
    return False


def _show_driver() -> int | None:
    """Returns the major version of the driver's CUDA, if it has a GPU."""
    from .._backends.cuda import driver, toolkit

    try:
        names = driver.device_names()
    except NoGpuError as error:
        _line("GPUs", f"none: {error}")
        return None
    found = driver.version()
    try:
        toolkit.check_driver(found)
        _line("NVIDIA driver", "for CUDA {}.{}".format(*found))
    except NoGpuError as error:
        _line("NVIDIA driver", f"too old: {error}")
    for index, name in enumerate(names):
        _line(f"cuda:{index}", name)
    return found[0]


async def _open(device: str | None) -> str:
    async with open_gpu_executor(device) as gpu:
        found = gpu.device
    return found.name if found.kind == "cpu" else f"{found.name} ({found})"


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed as a package"


def _cache(folder: Path) -> str:
    nearest = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return (
            f"{folder} cannot be written, so kernels that it lacks are compiled in every process. "
            "Set TRIO_GPU_CACHE_DIR to a folder that can."
        )
    sizes = [path.stat().st_size for path in folder.glob("*.bin")]
    return f"{folder} ({len(sizes)} kernels, {sum(sizes) / 2**20:.1f} MiB)"


def _line(name: str, value: str) -> None:
    # A command gets a line of its own, however long, so that it can be copied.
    text, run, command = value.partition(" run: ")
    lines = textwrap.wrap(text + run, 80, break_long_words=False, break_on_hyphens=False)
    if command:
        lines.append(command)
    print(f"{name:15}" + f"\n{'':15}".join(lines), flush=True)
