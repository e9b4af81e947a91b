"""Refusing a release of a kernel library for what it lacks.

We use parts of these libraries that they do not promise to keep. If one is gone, Python raises an
error that seems to be a bug of ours, and this file turns it into one that says what to do. If a
library passes parameters in a new way instead, `check_parameters` notices that when the code loads.
"""

from __future__ import annotations

import re
import traceback
from importlib import import_module
from types import TracebackType

#: The advice for a kernel that we cannot launch.
BY_HAND = "launch it with its own library inside `gpu.run_sync`"


class ReleaseCheck:
    """A context manager around our use of one library. It has no state, so threads may share it."""

    def __init__(self, package: str) -> None:
        self._package = package

    def require(self, oldest: tuple[int, int]) -> None:
        if tuple(map(int, re.findall(r"\d+", self._version())[:2])) < oldest:
            raise TypeError(
                f"trio_gpu launches the kernels of {self._package}>={oldest[0]}.{oldest[1]}, and "
                f"this is {self._version()}: install such a version, or {BY_HAND}"
            )

    def refusal(self, reason: str) -> TypeError:
        return TypeError(
            f"trio_gpu cannot launch this kernel of {self._package} {self._version()}, which "
            f"{reason}. Upgrade trio_gpu, install an earlier {self._package}, or {BY_HAND}"
        )

    def _version(self) -> str:
        return str(import_module(self._package).__version__)

    def __enter__(self) -> ReleaseCheck:
        return self

    def __exit__(
        self, cls: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        if isinstance(error, ImportError | AttributeError | KeyError):
            # An error from deeper down is the compiler's own, or is about the user's kernel.
            *_, (innermost, _) = traceback.walk_tb(frames)
            if innermost.f_globals.get("__name__", "").startswith(__package__):
                missing = f"no entry {error}" if isinstance(error, KeyError) else error
                raise self.refusal(f"lacks something that trio_gpu uses ({missing})") from error
