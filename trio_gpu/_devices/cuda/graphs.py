"""A list of steps as a CUDA graph.

It is built node by node. Stream capture would make any thread's device-wide synchronization fail
for as long as it lasts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from ..interface import Copy, Fill, Launch, Step
from .driver import Context, DriverError
from .queue import Parameters


class CudaGraph:
    executable = None

    def __init__(self, context: Context, steps: Sequence[Step], dropped: list[Any]) -> None:
        self._dropped = dropped
        call = context.call
        graph = call(cu.cuGraphCreate, 0)
        try:
            after: list[Any] = []
            for step in steps:
                if isinstance(step, Launch):
                    after = [_add_launch(context, graph, after, step)]
                elif isinstance(step, Copy):
                    add, node = cu.cuGraphAddMemcpyNode, _copy_node(step)
                    after = [call(add, graph, after, len(after), node, context.handle)]
                else:
                    add, node = cu.cuGraphAddMemsetNode, _fill_node(step)
                    after = [call(add, graph, after, len(after), node, context.handle)]
            self.executable = call(cu.cuGraphInstantiate, graph, 0)
            call(cu.cuGraphUpload, self.executable, context.spare_stream)
        except DriverError as error:
            raise ValueError(f"the GPU cannot run the captured work: {error}") from None
        finally:
            call(cu.cuGraphDestroy, graph)

    def __del__(self) -> None:
        if self.executable is not None:
            self._dropped.append(self.executable)  # a destructor must not call the driver


def _add_launch(context: Context, graph: Any, after: list[Any], step: Launch) -> Any:
    kernel: Any = step.kernel
    room = Parameters(len(step.parameters))
    room.data[: len(step.parameters)] = step.parameters
    node = cu.CUDA_KERNEL_NODE_PARAMS()
    node.func = kernel.function
    node.gridDimX, node.gridDimY, node.gridDimZ = step.shape[:3]
    node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = step.shape[3:]
    node.kernelParams = room.table
    added = context.call(cu.cuGraphAddKernelNode, graph, after, len(after), node)
    if kernel.cooperative:
        value = cu.CUkernelNodeAttrValue()
        value.cooperative = 1
        attribute = cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        context.call(cu.cuGraphKernelNodeSetAttribute, added, attribute, value)
    return added


def _copy_node(step: Copy) -> Any:
    node = cu.CUDA_MEMCPY3D()
    node.srcMemoryType = node.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
    node.srcDevice, node.dstDevice = step.source, step.target
    node.WidthInBytes, node.Height, node.Depth = step.nbytes, 1, 1
    return node


def _fill_node(step: Fill) -> Any:
    node = cu.CUDA_MEMSET_NODE_PARAMS()
    node.dst = step.target
    node.value = int.from_bytes(step.pattern, "little")
    node.elementSize, node.width, node.height = len(step.pattern), step.repeats, 1
    return node
