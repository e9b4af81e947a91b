"""BLAKE3. `_kernels/blake3.py` explains the scheme.

A message that is too long for a piece is cut into subtrees. Each leaves one node on the device,
and those are then joined as any level of the tree is.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from .. import DeviceArray, GpuContext
from .._api import library
from .._api.library import Call, WipedOnError, launch_together
from . import _small
from ._batch import ARRAYS_AT_ONCE, Batch, only_message, upload_table, uploaded
from ._inputs import (
    Buffer,
    deliver,
    host_work,
    on_device,
    output_for,
    public_call,
    read_data,
    read_key,
)
from ._kernels.blake3 import (
    CHUNK_BYTES,
    IV,
    KEY_BYTES,
    KEYED_HASH,
    LEVELS,
    NODE_BYTES,
    ROOT,
    hash_chunks,
    hash_parents,
)
from ._kernels.shared import shared_blake3
from ._launches import Tiling, launch_over, tiling_of
from ._messages import read_for_digests, read_messages
from ._pieces import Cost, Plan, spans

#: The most bytes in a piece. Device data needs room only for its nodes.
HOST_PIECE_BYTES, DEVICE_PIECE_BYTES = 32 << 20, 4 << 30
#: The nodes of all levels take less than this fraction of the data.
_DATA_PER_NODES = 16
#: What a message needs besides that: its digest, its entries in the table, and spare nodes.
_BYTES_PER_MESSAGE = 128
_MOST_MESSAGES = 1 << 21
_CHUNK_BITS = CHUNK_BYTES.bit_length() - 1


@dataclass(frozen=True, repr=False)
class Mode:
    """The key and the flags. They are kernel parameters, and so never lie in pooled memory."""

    key: tuple[np.uint32, ...] = tuple(map(np.uint32, IV))
    flags: int = ROOT
    first_chunk: int = 0

    def subtree(self, start: int) -> Mode:
        """For the part of a message that begins `start` bytes further on."""
        first_chunk = self.first_chunk + start // CHUNK_BYTES
        return replace(self, flags=self.flags & ~ROOT, first_chunk=first_chunk)


_PLAIN = Mode()
_SHARED = _small.SharedKernel(shared_blake3)
_IV_BYTES = np.array(IV, "<u4").tobytes()


@public_call
async def blake3(gpu: GpuContext, data: object, *, key: object = None) -> bytes:
    """The 32-byte BLAKE3 digest of `data`, on the host or the device: what `b3sum` prints.

    One message is parallel work, however large. With a `key` of 32 bytes it is the keyed hash.
    """
    secret = _read_key(key)
    message = data if type(data) is bytes else await read_data(gpu, data)
    parameters = _small.parameters(secret or _IV_BYTES, KEYED_HASH if secret else 0, 0, 0, 0, b"")
    if call := _small.share(gpu, _SHARED, parameters, message, len(message)):
        return (await call)[0]
    message, target = await read_data(gpu, message), np.empty(NODE_BYTES, np.uint8)
    await _hash(gpu, Batch.of(message), target, _mode(secret))
    return target.tobytes()


@overload
async def blake3_many(
    gpu: GpuContext,
    messages: object,
    *,
    key: object = None,
    offsets: object = None,
    out: None = None,
) -> NDArray[np.uint8]: ...
@overload
async def blake3_many(
    gpu: GpuContext, messages: object, *, key: object = None, offsets: object = None, out: object
) -> Any: ...
@public_call
async def blake3_many(
    gpu: GpuContext,
    messages: Any,
    *,
    key: object = None,
    offsets: object = None,
    out: object = None,
) -> Any:
    """The BLAKE3 digest of each message: a new `(n, 32)` uint8 NumPy array, or `out`.

    `messages` is as for `sha256_many`, and may have any mix of sizes. Device arrays in a sequence
    are read where they lie, and `out` is as there too.
    """
    mode, read = _mode(_read_key(key)), partial(read_messages, gpu, messages, offsets)
    batch, target, result = await read_for_digests(gpu, read, out)
    await _hash(gpu, batch, target, mode)
    return result


def _read_key(key: object) -> bytes | None:
    return None if key is None else read_key(key, "BLAKE3", KEY_BYTES)


def _mode(key: bytes | None) -> Mode:
    return _PLAIN if key is None else Mode(tuple(np.frombuffer(key, "<u4")), ROOT | KEYED_HASH)


async def _plan(gpu: GpuContext, batch: Batch) -> Plan:
    """Every byte needs room for its share of the nodes, and some need room for a copy too."""
    copied, most = batch if batch.on_host else Batch.sizes(batch.count, 0), _MOST_MESSAGES
    if batch.is_list and not batch.on_host:
        copied, most = await host_work(gpu, 64 * batch.count, _to_copy, batch), ARRAYS_AT_ONCE
    costs = Cost(batch, 1 / _DATA_PER_NODES, DEVICE_PIECE_BYTES), Cost(copied, 1, HOST_PIECE_BYTES)
    return Plan(gpu, batch.count, *costs, per_message=_BYTES_PER_MESSAGE, most_messages=most)


def _to_copy(batch: Batch) -> Batch:
    """The sizes of the items, with 0 for each that the kernel reads where it lies."""
    if set(map(type, batch.data)) == {DeviceArray}:
        return Batch.sizes(batch.count, 0)
    sizes = np.diff(batch.offsets) * [type(item) is not DeviceArray for item in batch.data]
    offsets = np.concatenate([[0], sizes.cumsum()])
    return Batch(None, batch.count, int(offsets[-1]), int(sizes.max()), offsets)


async def _hash(gpu: GpuContext, batch: Batch, target: Buffer, mode: Mode) -> None:
    """Fill `target` with a digest for each message, and wait for that."""

    async def at_once(gpu: GpuContext, span: slice) -> None:
        place = target[span.start * NODE_BYTES : span.stop * NODE_BYTES]
        digests = await output_for(gpu, place, 16)
        await queue_batch(gpu, batch.part(span), digests, mode)
        await deliver(gpu, digests, place)

    async def in_subtrees(gpu: GpuContext, span: slice) -> None:
        place = target[span.start * NODE_BYTES : span.stop * NODE_BYTES]
        data = await only_message(gpu, batch.part(span))
        plan = await _plan(gpu, Batch.of(data))
        async with plan.taking_turns(gpu) as reserved:
            digest = await output_for(reserved, place, 16)
            await _queue_subtree(reserved, data, digest, mode, plan)
            await deliver(reserved, digest, place)

    await (await _plan(gpu, batch)).run(gpu, at_once, in_subtrees)


def _power_of_two(most: int, least: int) -> int:
    return 1 << max(most, least).bit_length() - 1


async def _queue_subtree(
    gpu: GpuContext, data: Buffer, value: DeviceArray, mode: Mode, plan: Plan
) -> None:
    """Queue the work that puts the root of `data`'s subtree into `value`."""
    size = piece_size = _power_of_two(plan.size, CHUNK_BYTES)
    if data.size <= size:
        return await queue_batch(gpu, Batch.of(data), value, mode)
    # Under a tight limit there is no room even for one node for each piece. Then we cut the data
    # into fewer, larger subtrees, and each of those is cut up in turn.
    most = _power_of_two(plan.memory_for_bytes(size) // (4 * NODE_BYTES), 4)
    while data.size > size * most:
        size *= most
    nodes = await library.empty(gpu, -(-data.size // size) * NODE_BYTES)

    async def work(gpu: GpuContext, span: slice) -> None:
        node = nodes[span.start // size * NODE_BYTES :][:NODE_BYTES]
        await _queue_subtree(gpu, data[span], node, mode.subtree(span.start), plan)
        await gpu.synchronize()

    async with WipedOnError(gpu, nodes):
        if size == piece_size:
            await plan.each_span(gpu, data.size, work, size)
        else:
            for span in spans(data.size, size):
                await work(gpu, span)
        # To the kernel, the nodes are a message with a tile for each byte.
        count = nodes.size // NODE_BYTES
        tilings, extents = _tilings(1, count, count, 0), (library.no_items(nodes, np.int64), count)
        spare = await library.empty(gpu, _room(tilings, 1))
        await launch_together(gpu, *_climb(tilings, extents, mode, nodes, spare, value))


def _tilings(count: int, longest: int, total: int, bits: int) -> list[Tiling]:
    """A tiling for each launch. The tiles grow until one holds a whole message."""
    tilings = [tiling_of(count, longest, total, bits)]
    while longest > 1 << bits:
        bits += LEVELS
        tilings.append(tiling_of(count, longest, total, bits))
    return tilings


def _climb(
    tilings: list[Tiling],
    extents: tuple[DeviceArray, int],
    mode: Mode,
    below: DeviceArray,
    spare: DeviceArray,
    digests: DeviceArray,
) -> list[Call]:
    """The launches for all but the first tiling. `below` and `spare` swap after each."""
    calls = []
    for lower, tiling in pairwise(tilings):
        args = below, lower.argument, extents, tiling.argument, mode.key, mode.flags, spare, digests
        calls.append(launch_over(tiling.numbers, hash_parents, *args))
        below, spare = spare, below
    return calls


def _room(tilings: list[Tiling], level: int) -> int:
    """The bytes for a launch's nodes. The last launch makes only digests."""
    return tilings[level].numbers * NODE_BYTES if level < len(tilings) - 1 else 0


async def queue_batch(gpu: GpuContext, batch: Batch, digests: DeviceArray, mode: Mode) -> None:
    """Queue what fills `digests`. No cancellation leaves a keyed hash's nodes behind."""
    arrays: Sequence[DeviceArray] = ()
    if batch.is_list and not batch.on_host:
        arrays = [
            item if type(item) is DeviceArray else await on_device(gpu, await read_data(gpu, item))
            for item in batch.data
        ]
        data = digests  # the kernel counts addresses from an array, and any will do
        starts, offsets = await upload_table(gpu, arrays, batch.offsets, data)
    else:
        batch = await uploaded(gpu, batch)
        data = batch.data
        offsets = library.no_items(digests, np.int64) if batch.offsets is None else batch.offsets
        starts = offsets
    tilings = _tilings(batch.count, batch.longest, batch.nbytes, _CHUNK_BITS)
    extents = offsets, batch.longest
    lowest = _room(tilings, 0)
    scratch = await library.empty(gpu, lowest + _room(tilings, 1)) if lowest else digests[:0]
    nodes, spare = scratch[:lowest], scratch[lowest:]
    args = data, starts, mode.first_chunk, extents, tilings[0].argument, mode.key, mode.flags
    chunks = launch_over(tilings[0].numbers, hash_chunks, *args, nodes, digests)
    await launch_together(gpu, chunks, reading=arrays)
    # The chunks are nearly all of the work. Queued first, they run while we prepare the rest.
    if lowest:
        async with WipedOnError(gpu, nodes):
            await launch_together(gpu, *_climb(tilings, extents, mode, nodes, spare, digests))
