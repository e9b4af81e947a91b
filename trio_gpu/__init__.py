"""Use a CUDA GPU from Trio, without blocking the event loop."""

from ._arrays.device_array import DeviceArray
from ._batcher import Batcher, open_batcher
from ._context import GpuContext, GpuStatistics
from ._devices.interface import DeviceInfo
from ._errors import BrokenGpuError, GpuMemoryError, NoGpuError
from ._executor import open_gpu_executor
from ._graph import Graph
from ._timeline import Timeline

__all__ = [
    "Batcher",
    "BrokenGpuError",
    "DeviceArray",
    "DeviceInfo",
    "GpuContext",
    "GpuMemoryError",
    "GpuStatistics",
    "Graph",
    "NoGpuError",
    "Timeline",
    "open_batcher",
    "open_gpu_executor",
]
