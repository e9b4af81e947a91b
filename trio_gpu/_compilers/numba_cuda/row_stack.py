"""Lets numba-cuda 0.30 compile under NumPy 2.5 and later.

The first compile imports a module of numba-cuda's that overloads `np.row_stack`, which NumPy 2.5
removed. Nothing else stands in the way, so we import that module first, with the name lent to
NumPy for that moment.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np


def lend_while_importing() -> None:
    """Takes 10 ms under a NumPy that needs it, which the first compile would otherwise spend."""
    if "row_stack" in vars(np):
        return

    # Lending `np.vstack` itself would give that function a second overload.
    def row_stack(*args: Any, **kwargs: Any) -> Any:
        return np.vstack(*args, **kwargs)

    vars(np)["row_stack"] = row_stack
    try:
        importlib.import_module("numba.cuda.np.arrayobj")
    finally:
        del vars(np)["row_stack"]
