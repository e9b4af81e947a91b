"""Takes checked BLAKE3 input through the device: at once if it fits, else in pieces.

A message that is too long for a piece is cut into subtrees. Each leaves one node on the device,
and those are then joined as any level of the tree is.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._api import library
from .._api.wiping import WipedOnError
from ._blake3_launches import Batch, Mode, queue_batch, queue_join
from ._inputs import Buffer, address, read_data
from ._kernels.blake3_nodes import CHUNK_BYTES, NODE_BYTES
from ._messages import Messages
from ._pipeline import LANES, deliver, each_piece, piece_size, spans, taking_turns
from ._sequences import ARRAYS_AT_ONCE
from ._tiles import Scattered

if TYPE_CHECKING:
    from .. import DeviceArray, GpuContext

#: The most bytes in a piece. Device data needs room only for its nodes.
HOST_PIECE_BYTES, DEVICE_PIECE_BYTES = 32 << 20, 4 << 30
#: The nodes of all levels take less than this fraction of the data.
_DATA_PER_NODES = 16
#: The most that a message needs beside: its digest, its places in the table, and spare nodes.
_BYTES_PER_MESSAGE = 128


def _is_on_host(batch: Batch) -> bool:
    return isinstance(batch, Messages) and isinstance(batch.data, np.ndarray)


class Limits(NamedTuple):
    #: The most bytes in a piece. It is a power of two, so that a piece can be a subtree.
    size: int
    #: The device memory that a piece may use for its data and nodes, and again for its messages.
    room: int

    @classmethod
    def of(cls, gpu: GpuContext, batch: Batch) -> Limits:
        on_host = _is_on_host(batch)
        most, ratio = (HOST_PIECE_BYTES, 1) if on_host else (DEVICE_PIECE_BYTES, _DATA_PER_NODES)
        room = 1 << piece_size(gpu, 2, most // ratio).bit_length() - 1
        return cls(max(room * ratio, CHUNK_BYTES), room)


class Piece(NamedTuple):
    """Some messages of a batch, and the place of their digests."""

    batch: Batch
    span: slice
    target: Buffer
    mode: Mode

    @property
    def nbytes(self) -> int:
        return self.batch.start(self.span.stop) - self.batch.start(self.span.start)

    def cost(self) -> int:
        """The device memory that it takes to do it at once."""
        uploaded = _is_on_host(self.batch)
        overhead = self.target.size // NODE_BYTES * _BYTES_PER_MESSAGE
        return self.nbytes * uploaded + self.nbytes // _DATA_PER_NODES + overhead


async def hash_batches(
    gpu: GpuContext, batches: Iterable[Batch], target: Buffer, mode: Mode
) -> None:
    """Fill `target` with a digest for each message of each batch, and wait for that."""
    short: list[Piece] = []
    long: list[Piece] = []
    end = 0
    for batch in batches:
        limits = Limits.of(gpu, batch)
        most = limits.room // _BYTES_PER_MESSAGE
        if isinstance(batch, Scattered):
            most = min(most, ARRAYS_AT_ONCE)
        for span in batch.spans(limits.size, most):
            start, end = end, end + (span.stop - span.start) * NODE_BYTES
            piece = Piece(batch, span, target[start:end], mode)
            (long if piece.nbytes > limits.size else short).append(piece)
    if short or not long:  # an empty batch is a checkpoint too
        await each_piece(gpu, short, _at_once, Piece.cost)
    # Each of these uses all the pipeline's lanes by itself.
    for piece in long:
        await _in_subtrees(gpu, piece)


async def _digests_for(gpu: GpuContext, target: Buffer) -> DeviceArray:
    """The target itself if the kernels can write it, else room from which to `deliver` to it."""
    if isinstance(target, np.ndarray) or address(target) % 16:
        return await library.empty(gpu, target.size)
    return target


async def _at_once(gpu: GpuContext, piece: Piece) -> None:
    digests = await _digests_for(gpu, piece.target)
    await queue_batch(gpu, piece.batch.part(piece.span), digests, piece.mode)
    await deliver(gpu, digests, piece.target)


async def _in_subtrees(gpu: GpuContext, piece: Piece) -> None:
    message, limits = piece.batch.part(piece.span), Limits.of(gpu, piece.batch)
    data = (
        message.data if isinstance(message, Messages) else await read_data(gpu, message.arrays[0])
    )
    async with taking_turns(gpu, lambda: (LANES + 2) * limits.room) as reserved:
        digest = await _digests_for(reserved, piece.target)
        await _queue_subtree(reserved, data, digest, piece.mode, limits)
        await deliver(reserved, digest, piece.target)


async def _queue_subtree(
    gpu: GpuContext, data: Buffer, value: DeviceArray, mode: Mode, limits: Limits
) -> None:
    """Have `value` be the node above `data`, for the work that `gpu` is given afterwards."""
    if data.size <= limits.size:
        await queue_batch(gpu, Messages(data, 1, data.size), value, mode)
        return
    # Under a tight limit even a node for each piece is too much, and the parts are cut up again.
    size, most = limits.size, max(limits.room // (4 * NODE_BYTES), 4)
    while data.size > size * most:
        size *= most
    nodes = await library.empty(gpu, -(-data.size // size) * NODE_BYTES)

    def node_of(span: slice) -> DeviceArray:
        return nodes[span.start // size * NODE_BYTES :][:NODE_BYTES]

    def piece_of(span: slice) -> Piece:
        message = Messages(data[span], 1, span.stop - span.start)
        return Piece(message, slice(0, 1), node_of(span), mode.subtree(span.start))

    async with WipedOnError(gpu, nodes):
        if size == limits.size:
            await each_piece(gpu, map(piece_of, spans(data.size, size)), _at_once, Piece.cost)
        else:
            for span in spans(data.size, size):
                await _queue_subtree(
                    gpu, data[span], node_of(span), mode.subtree(span.start), limits
                )
        await queue_join(gpu, nodes, value, mode)
