"""Machine code of our own kernels, kept on disk between processes.

numba's `cache=True` misses for generated kernels and watches only one source file. Here an entry
is named after everything that went into it and carries a checksum, and is renamed into place when
whole. So whatever is wrong with the cache, the cost is a compile.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .._errors import logger

_PACKAGE = Path(__file__).parent.parent
_names: dict[Any, str] = {}


def register(kernel: Any, name: str) -> None:
    _names[kernel] = name


def folder() -> Path:
    if chosen := os.environ.get("TRIO_GPU_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "trio_gpu")


def _files() -> list[tuple[str, int, int]]:
    """Each file of the package, with its size and the time of its last change.

    The compiled modules are left out. Their sources are here, and two builds of those can differ.
    """
    found = []
    for parent, folders, names in os.walk(_PACKAGE):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for name in names:
            if name.endswith(".so"):
                continue
            with contextlib.suppress(OSError):  # it has just been removed
                status = os.stat(path := os.path.join(parent, name))
                found.append((path, status.st_size, status.st_mtime_ns))
    return sorted(found)


_files_at_import = _files()


def _is_what_was_imported() -> bool:
    """After an upgrade under a running program, the files no longer describe its code."""
    return bool(_files_at_import) and _files() == _files_at_import


@functools.cache
def _fingerprint() -> bytes:
    """Of the whole package, since a kernel may take a constant from anywhere in it."""
    digest = hashlib.sha256()
    for path, size, _ in _files_at_import:
        digest.update(f"{os.path.relpath(path, _PACKAGE)} {size}".encode())
        digest.update(Path(path).read_bytes())
    return digest.digest()


def _compilers() -> list[object]:
    """Their versions, and numba's settings, which come from the environment and from a file."""
    import llvmlite
    import numba
    import numba_cuda  # type: ignore[import-untyped]
    import numpy
    from numba import cuda

    # No setting about threads bears on a kernel, and their number differs from machine to machine.
    settings = [
        (name, value)
        for config in (numba.config, cuda.config)
        for name, value in sorted(vars(config).copy().items())
        if name.isupper() and "THREAD" not in name and isinstance(value, int | str | tuple | None)
    ]
    versions = [each.__version__ for each in (llvmlite, numba, numba_cuda, numpy)]
    return [sys.version, sys.flags.optimize, versions, settings]


class Entry:
    """The place of one kernel's code, for one signature and one target."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._path = folder() / f"{key.hex()}.bin"

    def read(self) -> bytes | None:
        try:
            data = self._path.read_bytes()
        except OSError:
            return None
        checksum, code = data[:32], data[32:]
        return code if checksum == hashlib.sha256(self._key + code).digest() else None

    def write(self, code: bytes) -> None:
        if not _is_what_was_imported():  # parts of the compilers are imported only when needed
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(dir=self._path.parent, suffix=".draft")
            try:
                with open(descriptor, "wb") as file:
                    file.write(hashlib.sha256(self._key + code).digest() + code)
                os.replace(draft, self._path)
            finally:
                Path(draft).unlink(missing_ok=True)
        except OSError as error:
            logger.info("a kernel was not cached, so the next process compiles it again: %s", error)


def entry(kernel: Any, argtypes: Sequence[Any], target: str) -> Entry | None:
    """None for a kernel that is not ours, or a debug one: its exceptions cannot be saved."""
    name = _names.get(kernel)
    if name is None or kernel.targetoptions.get("debug") or not _is_what_was_imported():
        return None
    build = f"{name} {argtypes} {target} {kernel.targetoptions} {_compilers()}"
    try:
        return Entry(hashlib.sha256(_fingerprint() + build.encode()).digest())
    except OSError:
        return None
