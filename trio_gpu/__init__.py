"""Use a CUDA GPU from Trio, without blocking the event loop."""

# This comes first, since on a system that we do not support the others fail in obscure ways.
from ._backends import systems as _systems  # noqa: F401

# isort: split
from ._api.batcher import Batcher, BatcherStatistics, BatchReport, open_batcher
from ._api.context import GpuContext, GpuStatistics
from ._api.event import GpuEvent
from ._api.executor import open_gpu_executor
from ._arrays.device_array import DeviceArray
from ._backends.interface import DeviceInfo
from ._compilers.numba_cuda import row_stack as _row_stack
from ._errors import GpuMemoryError, NoGpuError, OverloadedError
from ._ops.graph import Graph
from ._replicas.api import Replicas, ReplicaStatistics, open_replicas
from ._replicas.process import LostReplicaError
from ._runtime.errors import BrokenGpuError
from ._timeline import Timeline

__all__ = [
    "BatchReport",
    "Batcher",
    "BatcherStatistics",
    "BrokenGpuError",
    "DeviceArray",
    "DeviceInfo",
    "GpuContext",
    "GpuEvent",
    "GpuMemoryError",
    "GpuStatistics",
    "Graph",
    "LostReplicaError",
    "NoGpuError",
    "OverloadedError",
    "ReplicaStatistics",
    "Replicas",
    "Timeline",
    "open_batcher",
    "open_gpu_executor",
    "open_replicas",
]

# This cannot wait for an executor, because a program may compile a kernel by hand before that.
_row_stack.patch_and_import()
