"""Lending our arrays to other libraries, ordered after the work that we have queued on them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._runtime.pool import Block
from . import dlpack

if TYPE_CHECKING:
    from .._runtime.host import Host
    from .._runtime.lane import Lane
    from .device_array import DeviceArray

#: CUDA's legacy default stream, as both DLPack and the CUDA Array Interface name it.
DEFAULT_STREAM = 1
#: In place of a stream, asks a DLPack producer to order nothing.
NO_ORDERING = -1


class Lender:
    """Memory as NumPy takes it, and whatever keeps that memory valid."""

    def __init__(
        self,
        owner: object,
        address: int,
        shape: tuple[int, ...],
        typestr: str,
        strides: tuple[int, ...] | None = None,
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
        }


def _lend(array: DeviceArray) -> list[Lane]:
    """Ready an array for use by others, and return the lanes whose work may still touch it.

    Once dropped, its memory will wait for work launched by hand. Buffered work is sent now.
    """
    host, block = array._host, array._block
    if isinstance(block, Block):
        block.on_drop = host.quarantine
    lanes = [lane for lane in host.lanes.copy() if lane.uses(block)]
    for lane in lanes:
        lane.publish()
    return lanes


def cuda_array_interface(array: DeviceArray) -> dict[str, Any]:
    stream = array._host.device.export_stream
    if stream is None:
        raise AttributeError("an array of the CPU device has no __cuda_array_interface__")
    lanes = _lend(array)
    if len(lanes) > 1:
        for lane in lanes:
            lane.queue.lead_stream(stream)
    else:
        stream = lanes[0].queue.handle if lanes else None
    interface = {
        "version": 3,
        "data": (array._address if array.size else 0, False),
        "shape": array.shape,
        "strides": None,
        "typestr": array.dtype.str,
        "stream": stream,
    }
    if array.dtype.names:
        interface["descr"] = array.dtype.descr
    return interface


def dlpack_device(host: Host) -> tuple[int, int]:
    info = host.device.info
    return dlpack.CUDA if info.kind == "cuda" else dlpack.CPU, info.index


def to_dlpack(array: DeviceArray, stream: int | None, max_version: tuple[int, int] | None) -> Any:
    # NumPy never reads through this array. It only builds the capsule, with a deleter that is
    # safe on any thread, and we then correct the device in it.
    stand_in = np.asarray(Lender(array._block, array._address, array.shape, array.dtype.str))
    capsule = stand_in.__dlpack__(max_version=max_version)
    tensor, _ = dlpack.open_capsule(capsule)
    tensor.device_type, tensor.device_id = dlpack_device(array._host)

    lanes = _lend(array)
    if stream == NO_ORDERING:
        return capsule
    if array._host.device.export_stream is None:
        if any(hold.active for lane in lanes for hold in lane.holds) and array._host.held():
            raise RuntimeError(
                "on the CPU device an export waits for the work queued on the array, which is "
                "held: export it after the hold"
            )
    else:
        stream = int(stream or DEFAULT_STREAM)
        for lane in array._host.exposed.copy():
            if lane.queue.handle == stream:
                # A launch by hand is like any other of that context's: not ordered after others'.
                lane.keep.add(array._block)
                return capsule
    for lane in lanes:
        lane.queue.lead_stream(stream)
    return capsule
