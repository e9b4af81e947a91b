"""Tools for testing GPU code without sleeps."""

from ._controls import hold, inject_fault

__all__ = ["hold", "inject_fault"]
