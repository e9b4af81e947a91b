"""The exceptions that users catch, and that any layer may raise."""

import logging

#: For what goes wrong where no caller is waiting to be told.
logger = logging.getLogger("trio_gpu")


class GpuMemoryError(MemoryError):
    """There is no room for an allocation, and waiting would not make any."""


class NoGpuError(RuntimeError):
    """The device that was asked for is absent or unusable."""


class OverloadedError(RuntimeError):
    """A batcher already has `max_pending` items waiting, and has not taken this one."""
