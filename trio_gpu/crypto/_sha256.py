"""SHA-256 and HMAC-SHA-256: the public calls."""

from __future__ import annotations

import hashlib
import inspect
import warnings
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import NDArray

from .._api import library
from . import _shared
from ._digests import PLAIN, Scheme, as_state, hash_batch, hash_one, read_digests_out
from ._inputs import (
    check_context,
    checked_out,
    converted,
    flatten,
    host_view,
    host_work,
    overlap,
    read_data,
    refuse_text,
)
from ._kernels.sha256_rounds import BLOCK_BYTES, state_after
from ._messages import Messages, read_chunks, read_messages

if TYPE_CHECKING:
    from .. import GpuContext

#: Above this, one message takes long enough that the caller should hear of the alternatives.
WARNING_BYTES = 16 << 20
_ALTERNATIVES = (
    "use merkle_root to fingerprint large data in parallel, or blake3, or hashlib on the host"
)


@library.from_either_library
async def sha256(gpu: GpuContext, data: object) -> bytes:
    """The SHA-256 digest of one message, on the host or the device.

    One message is serial work for one thread, far slower than `hashlib`. A long one goes in slices,
    so that the call can be cancelled and other tasks get their turn.
    """
    check_context(gpu)
    message = data if type(data) is bytes else await read_data(gpu, data)
    if answer := await _shared.sha256(gpu, message):
        return answer[0]
    message = await read_data(gpu, message)
    warn_if_long(Messages(message, 1, message.nbytes), _ALTERNATIVES)
    return (await hash_one(gpu, message, PLAIN)).tobytes()


@overload
async def sha256_many(
    gpu: GpuContext, messages: object, *, offsets: object = None, out: None = None
) -> NDArray[np.uint8]: ...
@overload
async def sha256_many(
    gpu: GpuContext, messages: object, *, offsets: object = None, out: object
) -> Any: ...
@library.from_either_library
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
@library.from_either_library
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
@library.from_either_library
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
        return as_state(state_after(bytes(byte ^ pad for byte in key.ljust(BLOCK_BYTES, b"\0"))))

    return Scheme(absorb(0x36), BLOCK_BYTES, outer=Scheme(absorb(0x5C), BLOCK_BYTES))


def warn_if_long(batch: Messages, advice: str) -> None:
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


async def _hash_into(
    gpu: GpuContext, read: Callable[[], Awaitable[Messages]], out: object, scheme: Scheme
) -> object:
    # Reading the messages may queue copies, so an `out` of the wrong kind is refused before that.
    place = await checked_out(gpu, out)
    batch = await read()
    target, result = await read_digests_out(gpu, out, place, batch.count)
    if overlap(batch.data, target):
        raise ValueError("out overlaps the data being hashed: give it memory of its own")
    # A fingerprint has no key, so it must not be offered in place of an HMAC.
    advice = _ALTERNATIVES if scheme is PLAIN else "use the hmac module on the host for it"
    warn_if_long(batch, advice)
    await hash_batch(gpu, batch, target, scheme)
    return result
