"""Lets numba-cuda 0.30 compile under NumPy 2.5 and later.

The first compile imports a module of numba-cuda's that overloads `np.row_stack`, which NumPy 2.5
removed. That is the only obstacle. So we import that module first, and define the name in NumPy for
just that moment.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np


def patch_and_import() -> None:
    """Import that module. It takes 10 ms, which the first compile would otherwise spend."""
    if "row_stack" in vars(np):
        return

    # An alias of `np.vstack` would give that function a second overload.
    def row_stack(*args: Any, **kwargs: Any) -> Any:
        return np.vstack(*args, **kwargs)

    vars(np)["row_stack"] = row_stack
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]
