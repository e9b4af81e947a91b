"""Tools for testing GPU code without sleeps, and without a GPU."""

from ._controls import defer_signatures, hold, inject_fault

__all__ = ["defer_signatures", "hold", "inject_fault"]
