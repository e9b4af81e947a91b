"""SHA-256 and HMAC-SHA-256."""

from __future__ import annotations

import hashlib
import inspect
import warnings
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from .. import DeviceArray, GpuContext
from .._api import library
from . import _small
from ._batch import Batch, only_message, uploaded
from ._inputs import (
    Buffer,
    HostBytes,
    converted,
    copy_on_device,
    deliver,
    flatten,
    host_view,
    host_work,
    on_device,
    output_for,
    public_call,
    read_data,
    refuse_text,
)
from ._kernels.sha256 import (
    BLOCK_BYTES,
    DIGEST_BYTES,
    INITIAL_STATE,
    NO_TAG,
    SCHEDULE_BYTES,
    hash_ragged,
    hash_rows,
    resume_hash,
)
from ._kernels.shared import SHA256_WARPS, shared_sha256
from ._keys import state_after
from ._launches import THREADS, launch_over
from ._messages import read_chunks, read_for_digests, read_messages
from ._pieces import UNLIMITED, Cost, Plan

#: A longer message takes so long on one GPU thread that we warn, and name the alternatives.
WARNING_BYTES = 16 << 20
_ALTERNATIVES = (
    "use merkle_root to fingerprint large data in parallel, or blake3, or hashlib on the host"
)
#: Blocks of `hash_ragged` on a multiprocessor. With more, each thread would get fewer messages,
#: and more of the time would go by with the last few running alone.
RAGGED_BLOCKS = 4
#: How much of one message is hashed between two chances to cancel.
SLICE_BYTES = 1 << 20
MIN_PIECE_BYTES, MAX_PIECE_BYTES = 32 << 20, 256 << 20
#: The link is about a thousand times as fast as one thread. So that hashing keeps up with it, the
#: pieces in flight together need more messages than that.
_MESSAGES_IN_A_PIECE = 512
#: Room for a message's digest and offset. It also covers a leaf's part of a Merkle tree.
_BYTES_PER_MESSAGE = 48


@dataclass(frozen=True, repr=False)
class Scheme:
    """What is hashed around each message. The kernels' module explains the first three fields."""

    state: tuple[np.uint32, ...] = tuple(map(np.uint32, INITIAL_STATE))
    absorbed: int = 0
    tag: int = NO_TAG
    #: Each digest is hashed once more, under this: HMAC's outer hash.
    outer: Scheme | None = None


PLAIN = Scheme()
_SHARED = _small.SharedKernel(shared_sha256, SHA256_WARPS, SCHEDULE_BYTES * SHA256_WARPS)
_INITIAL_BYTES = np.array(INITIAL_STATE, "<u4").tobytes()


@public_call
async def sha256(gpu: GpuContext, data: object) -> bytes:
    """The SHA-256 digest of one message, on the host or the device.

    One message is serial work for one thread, far slower than `hashlib`. A long one goes in slices,
    so that the call can be cancelled and other tasks get their turn.
    """
    message = data if type(data) is bytes else await read_data(gpu, data)
    if call := _small.share(gpu, _SHARED, _INITIAL_BYTES, message, len(message)):
        return (await call)[0]
    message = await read_data(gpu, message)
    warn_if_long(Batch.of(message), _ALTERNATIVES)
    return (await hash_one(gpu, message, PLAIN)).tobytes()


@overload
async def sha256_many(
    gpu: GpuContext, messages: object, *, offsets: object = None, out: None = None
) -> NDArray[np.uint8]: ...
@overload
async def sha256_many(
    gpu: GpuContext, messages: object, *, offsets: object = None, out: object
) -> Any: ...
@public_call
async def sha256_many(
    gpu: GpuContext, messages: object, *, offsets: object = None, out: object = None
) -> Any:
    """The SHA-256 digest of each message: a new `(n, 32)` uint8 NumPy array, or `out`.

    `messages` is a sequence, a 2-D array with a message per row, or one flat buffer in which
    message `i` is the bytes from `offsets[i]` to `offsets[i + 1]`. If `out` is longer than the
    digests, the call returns a flat `uint8` view of just those.
    """
    return await _hash_into(gpu, partial(read_messages, gpu, messages, offsets), out, PLAIN)


@overload
async def sha256_chunks(
    gpu: GpuContext, data: object, chunk_size: int, *, out: None = None
) -> NDArray[np.uint8]: ...
@overload
async def sha256_chunks(gpu: GpuContext, data: object, chunk_size: int, *, out: object) -> Any: ...
@public_call
async def sha256_chunks(
    gpu: GpuContext, data: object, chunk_size: int, *, out: object = None
) -> Any:
    """Like `sha256_many`, for each `chunk_size` bytes of `data`. The last chunk may be short."""
    return await _hash_into(gpu, partial(read_chunks, gpu, data, chunk_size), out, PLAIN)


@overload
async def hmac_sha256_many(
    gpu: GpuContext, key: object, messages: object, *, offsets: object = None, out: None = None
) -> NDArray[np.uint8]: ...
@overload
async def hmac_sha256_many(
    gpu: GpuContext, key: object, messages: object, *, offsets: object = None, out: object
) -> Any: ...
@public_call
async def hmac_sha256_many(
    gpu: GpuContext, key: object, messages: object, *, offsets: object = None, out: object = None
) -> Any:
    """Like `sha256_many`, but HMAC-SHA-256 under one `key` of any length, on the host."""
    refuse_text(
        key, "key", ". Only if its characters are themselves the key, pass `bytes(s, 'utf-8')`"
    )
    secret = host_view(await converted(gpu, key, "key"), "key")
    scheme = await host_work(gpu, secret.nbytes, _hmac_scheme, secret)
    return await _hash_into(gpu, partial(read_messages, gpu, messages, offsets), out, scheme)


def _hmac_scheme(secret: NDArray[Any]) -> Scheme:
    """RFC 2104, with each padded key already absorbed: they reach the device as parameters only."""
    flat = flatten(secret)
    key = hashlib.sha256(flat.data).digest() if flat.size > BLOCK_BYTES else flat.tobytes()

    def absorb(pad: int) -> tuple[np.uint32, ...]:
        return state_after(bytes(byte ^ pad for byte in key.ljust(BLOCK_BYTES, b"\0")))

    return Scheme(absorb(0x36), BLOCK_BYTES, outer=Scheme(absorb(0x5C), BLOCK_BYTES))


def warn_if_long(batch: Batch, advice: str) -> None:
    """The result will be right, but slow. The warning points at the line that made the call."""
    if batch.longest <= WARNING_BYTES:
        return
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("trio_gpu."):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        "sha256 of one message is serial work for one thread, and a GPU is slow at it (the "
        f"longest has {batch.longest} bytes here): {advice}",
        RuntimeWarning,
        stacklevel=level,
    )


def plan_for(gpu: GpuContext, batch: Batch) -> Plan:
    size, room = UNLIMITED, MAX_PIECE_BYTES
    if batch.on_host:
        size = room = min(max(batch.longest * _MESSAGES_IN_A_PIECE, MIN_PIECE_BYTES), room)
    return Plan(
        gpu,
        batch.count,
        Cost(batch, batch.needs_copying, size),
        per_message=_BYTES_PER_MESSAGE,
        per_piece=512,  # for rounding up its arrays
        most_messages=room // _BYTES_PER_MESSAGE,
    )


async def _hash_into(
    gpu: GpuContext, read: Callable[[], Awaitable[Batch]], out: object, scheme: Scheme
) -> object:
    batch, target, result = await read_for_digests(gpu, read, out)
    # A fingerprint has no key, so it must not be offered in place of an HMAC.
    advice = _ALTERNATIVES if scheme is PLAIN else "use the hmac module on the host for it"
    warn_if_long(batch, advice)
    plan = plan_for(gpu, batch)

    async def work(gpu: GpuContext, span: slice) -> None:
        place = target[span.start * DIGEST_BYTES : span.stop * DIGEST_BYTES]
        if plan.is_long(span):  # one thread hashes it, so it leaves the other lanes free
            digest = await hash_one(gpu, await only_message(gpu, batch.part(span)), scheme)
            digests = await copy_on_device(gpu, digest)
        else:
            digests = await output_for(gpu, place, 16)
            await _queue(gpu, batch.part(span), digests, scheme)
        await deliver(gpu, digests, place)

    await plan.run(gpu, work)
    return result


def rows_launch(
    data: DeviceArray, row_size: int, digests: DeviceArray, scheme: Scheme, padded: bool = True
) -> library.Call:
    args = data, row_size, padded, digests, scheme.state, scheme.absorbed, scheme.tag
    return launch_over(digests.nbytes // DIGEST_BYTES, hash_rows, *args)


async def _queue(
    gpu: GpuContext, batch: Batch, digests: DeviceArray, scheme: Scheme, padded: bool = True
) -> None:
    batch = await uploaded(gpu, batch)
    if batch.offsets is None:
        call = rows_launch(batch.data, batch.longest, digests, scheme, padded)
    else:
        taken = await gpu.zeros(1, np.uint32)
        threads = min(batch.count, library.multiprocessors(gpu) * RAGGED_BLOCKS * THREADS)
        args = batch.data, batch.offsets, taken, digests, scheme.state, scheme.absorbed
        call = launch_over(threads, hash_ragged, *args)
    await _launch(gpu, call, digests, scheme)


async def _launch(
    gpu: GpuContext, call: library.Call, digests: DeviceArray, scheme: Scheme
) -> None:
    """HMAC's outer hash is queued with the inner one, and overwrites that one's secret digests."""
    outer = [rows_launch(digests, DIGEST_BYTES, digests, scheme.outer)] if scheme.outer else []
    await library.launch_together(gpu, call, *outer)


async def hash_one(gpu: GpuContext, data: Buffer, scheme: Scheme) -> HostBytes:
    """One message's digest, on the host. It waits after each slice of the message."""
    cost = Cost(Batch.of(data), isinstance(data, np.ndarray), SLICE_BYTES)
    plan = Plan(gpu, 1, cost, per_piece=DIGEST_BYTES)
    async with plan.taking_turns(gpu, 1) as reserved:
        return await _hash_in_slices(reserved, data, scheme, min(plan.size, SLICE_BYTES))


async def _hash_in_slices(gpu: GpuContext, data: Buffer, scheme: Scheme, size: int) -> HostBytes:
    digest = await library.empty(gpu, DIGEST_BYTES)
    if data.nbytes <= size:
        await _queue(gpu, Batch.of(data), digest, scheme)
        return await gpu.to_host(digest)
    # Between slices `digest` holds the running state, which for an HMAC is a secret.
    async with library.WipedOnError(gpu, digest):
        taken, inner = size - (scheme.tag != NO_TAG), replace(scheme, outer=None)
        await _queue(gpu, Batch.of(data[:taken]), digest, inner, padded=False)
        absorbed = scheme.absorbed + size
        for start in range(taken, data.nbytes, size):
            await gpu.synchronize()
            last = start + size >= data.nbytes
            args = await on_device(gpu, data[start : start + size]), last, digest, absorbed
            await _launch(
                gpu, library.Call(resume_hash, args, 1, 1), digest, scheme if last else inner
            )
            absorbed += size
    return await gpu.to_host(digest)
