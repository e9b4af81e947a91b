"""The exceptions that users catch."""

import trio


class BrokenGpuError(trio.BrokenResourceError):
    """The device faulted, or a `debug=True` kernel raised. The executor cannot go on."""


class GpuMemoryError(MemoryError):
    """There is no room for an allocation, and waiting would not make any."""


class NoGpuError(RuntimeError):
    """The device that was asked for is absent or unusable."""
