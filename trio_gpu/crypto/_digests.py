"""Plans the launches and copies that turn messages into SHA-256 digests."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._api import library
from .._api.wiping import WipedOnError
from ._inputs import Buffer, HostBytes, address, check_rows, read_out
from ._kernels.sha256 import NO_TAG, hash_ragged, hash_rows
from ._kernels.sha256_resume import resume_hash
from ._kernels.sha256_rounds import DIGEST_BYTES, INITIAL_STATE
from ._launches import THREADS, launch_over
from ._messages import Messages
from ._pipeline import deliver, each_piece, host_bytes, on_device, piece_size, taking_turns

if TYPE_CHECKING:
    from .. import DeviceArray, GpuContext

#: Blocks of `hash_ragged` on a multiprocessor. With more, each thread would get fewer messages,
#: and more of the time would go by with the last few running alone.
RAGGED_BLOCKS = 4
#: How much of one message is hashed between two chances to cancel.
SLICE_BYTES = 1 << 20
MIN_PIECE_BYTES, MAX_PIECE_BYTES = 32 << 20, 256 << 20
#: The link is about a thousand times as fast as one thread. So that hashing keeps up with it, the
#: pieces in flight together need more messages than that.
_MESSAGES_IN_A_PIECE = 512
#: A message's digest and its offset.
_SCRATCH_BYTES = DIGEST_BYTES + 8


def as_state(words: Iterable[int]) -> tuple[np.uint32, ...]:
    return tuple(map(np.uint32, words))


@dataclass(frozen=True, repr=False)
class Scheme:
    """What is hashed around each message. The kernels' module explains the first three fields."""

    state: tuple[np.uint32, ...] = as_state(INITIAL_STATE)
    absorbed: int = 0
    tag: int = NO_TAG
    #: Each digest is hashed once more, under this: HMAC's outer hash.
    outer: Scheme | None = None


PLAIN = Scheme()


def rows_launch(
    data: DeviceArray, row_size: int, digests: DeviceArray, scheme: Scheme, padded: bool = True
) -> library.Call:
    args = data, row_size, padded, digests, scheme.state, scheme.absorbed, scheme.tag
    return launch_over(digests.nbytes // DIGEST_BYTES, hash_rows, *args)


async def read_digests_out(
    gpu: GpuContext, out: object, place: object, count: int
) -> tuple[Buffer, Any]:
    """As `read_out`, for so many digests. If there is no `out`, they get a new array."""
    if out is None:
        digests = np.empty((count, DIGEST_BYTES), np.uint8)
        return digests.reshape(-1), digests
    check_rows(gpu, place, DIGEST_BYTES, "a digest")
    return await read_out(gpu, out, place, count * DIGEST_BYTES)


def piece_limits(gpu: GpuContext, batch: Messages) -> tuple[int, int]:
    """The most bytes, and the most messages, to take in one piece."""
    if not isinstance(batch.data, np.ndarray):
        return batch.data.nbytes, piece_size(gpu, 1, MAX_PIECE_BYTES) // _SCRATCH_BYTES
    wanted = min(max(batch.longest * _MESSAGES_IN_A_PIECE, MIN_PIECE_BYTES), MAX_PIECE_BYTES)
    size = piece_size(gpu, 2, wanted)
    return size, size // _SCRATCH_BYTES


def piece_cost(batch: Messages, span: slice, max_bytes: int) -> int:
    """The device memory for a piece. Two levels of a Merkle tree are 48 bytes for each leaf."""
    data = batch.data[batch.start(span.start) : batch.start(span.stop)]
    return min(host_bytes(data), max_bytes) + 48 * int(span.stop - span.start + 1)


async def _queue(
    gpu: GpuContext, batch: Messages, digests: DeviceArray, scheme: Scheme, padded: bool = True
) -> None:
    data = await on_device(gpu, batch.data)
    if batch.offsets is None:
        launches = [rows_launch(data, batch.longest, digests, scheme, padded)]
    else:
        offsets, taken = await library.upload(gpu, batch.offsets), await gpu.zeros(1, np.uint32)
        threads = min(batch.count, library.multiprocessors(gpu) * RAGGED_BLOCKS * THREADS)
        args = data, offsets, taken, digests, scheme.state, scheme.absorbed
        launches = [launch_over(threads, hash_ragged, *args)]
    if scheme.outer is not None:
        # In place, and queued as one with the inner hash, so no inner digest is ever left behind.
        launches.append(rows_launch(digests, DIGEST_BYTES, digests, scheme.outer))
    await library.launch_together(gpu, *launches)


async def hash_one(gpu: GpuContext, data: Buffer, scheme: Scheme) -> HostBytes:
    """One message's digest, on the host. It waits after each slice of the message."""
    size = piece_size(gpu, 1, SLICE_BYTES) if isinstance(data, np.ndarray) else SLICE_BYTES
    async with taking_turns(gpu, lambda: min(host_bytes(data), size) + DIGEST_BYTES) as reserved:
        return await _hash_in_slices(reserved, data, scheme, size)


async def _hash_in_slices(gpu: GpuContext, data: Buffer, scheme: Scheme, size: int) -> HostBytes:
    digest = await library.empty(gpu, DIGEST_BYTES)
    if data.nbytes <= size:
        await _queue(gpu, Messages(data, 1, data.nbytes), digest, scheme)
        return await gpu.to_host(digest)
    # Between slices `digest` holds the running state, which for an HMAC is a secret.
    async with WipedOnError(gpu, digest):
        taken, inner = size - (scheme.tag != NO_TAG), replace(scheme, outer=None)
        await _queue(gpu, Messages(data[:taken], 1, taken), digest, inner, padded=False)
        absorbed = scheme.absorbed + size
        for start in range(taken, data.nbytes, size):
            await gpu.synchronize()
            last = start + size >= data.nbytes
            await _resume(gpu, data[start : start + size], last, digest, absorbed, scheme)
            absorbed += size
    return await gpu.to_host(digest)


async def _resume(
    gpu: GpuContext, data: Buffer, last: bool, digest: DeviceArray, absorbed: int, scheme: Scheme
) -> None:
    args = await on_device(gpu, data), last, digest, absorbed
    launches = [library.Call(resume_hash, args, 1, 1)]
    if last and scheme.outer is not None:
        launches.append(rows_launch(digest, DIGEST_BYTES, digest, scheme.outer))
    await library.launch_together(gpu, *launches)


async def hash_batch(gpu: GpuContext, batch: Messages, target: Buffer, scheme: Scheme) -> None:
    """Fill `target` with a digest for each message."""
    max_bytes, max_count = piece_limits(gpu, batch)

    async def hash_piece(gpu: GpuContext, span: slice) -> None:
        piece = batch.part(span)
        place = target[span.start * DIGEST_BYTES : span.stop * DIGEST_BYTES]
        if piece.data.nbytes > max_bytes:
            # A single message, too long to upload at once.
            digests = await library.upload(gpu, await hash_one(gpu, piece.data, scheme))
        else:
            if isinstance(place, np.ndarray) or address(place) % 16:
                digests = await library.empty(gpu, place.nbytes)
            else:
                digests = place
            await _queue(gpu, piece, digests, scheme)
        await deliver(gpu, digests, place)

    pieces = batch.spans(max_bytes, max_count)
    await each_piece(gpu, pieces, hash_piece, lambda span: piece_cost(batch, span, max_bytes))
