"""BLAKE3: the public calls."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from .. import DeviceArray, GpuContext
from .._api import library
from . import _shared
from ._blake3_flow import hash_batches
from ._blake3_launches import Batch, Mode
from ._digests import read_digests_out
from ._inputs import (
    OBJECT_COST,
    Buffer,
    address,
    check_context,
    checked_out,
    flatten,
    host_view,
    host_work,
    is_sequence,
    overlap,
    read_data,
    short_bytes,
)
from ._kernels.blake3_nodes import KEY_BYTES, KEYED_HASH, NODE_BYTES, ROOT
from ._messages import Messages, joined, read_messages
from ._pipeline import on_device
from ._sequences import Items, read_items
from ._tiles import Scattered, addresses

#: Copying a host item of this size takes longer than giving it launches of its own.
ALONE_BYTES = 4 << 20
_PLAIN = Mode()


@library.from_either_library
async def blake3(gpu: GpuContext, data: object, *, key: object = None) -> bytes:
    """The 32-byte BLAKE3 digest of `data`, on the host or the device: what `b3sum` prints.

    One message is parallel work, however large. With a `key` of 32 bytes it is the keyed hash.
    """
    check_context(gpu)
    secret = _read_key(key)
    message = data if type(data) is bytes else await read_data(gpu, data)
    if answer := await _shared.blake3(gpu, message, secret):
        return answer[0]
    message, target = await read_data(gpu, message), np.empty(NODE_BYTES, np.uint8)
    await hash_batches(gpu, [Messages(message, 1, message.size)], target, _mode(secret))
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
@library.from_either_library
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
    place, mode = await checked_out(gpu, out), _mode(_read_key(key))
    given: Items | Messages
    if is_sequence(messages) and offsets is None:
        given = await read_items(gpu, messages, "messages")
    else:
        given = await read_messages(gpu, messages, offsets)
    target, result = await read_digests_out(gpu, out, place, given.count)
    if out is not None and await _overlaps(gpu, given, target):
        raise ValueError("out overlaps the data being hashed: give it memory of its own")
    batches = [given] if isinstance(given, Messages) else await _batches(gpu, given)
    await hash_batches(gpu, batches, target, mode)
    return result


def _read_key(key: object) -> bytes | None:
    if key is None:
        return None
    advice = ". A password is no key: derive one from it with `hashlib.scrypt`"
    secret, size = short_bytes(key, "key", KEY_BYTES, advice)
    if size != KEY_BYTES:
        raise ValueError(
            f"key is {size} bytes long, but BLAKE3 takes {KEY_BYTES}. Do not cut or pad "
            "it: if it is hex or base64, decode it"
        )
    return secret


def _mode(key: bytes | None) -> Mode:
    return _PLAIN if key is None else Mode(tuple(np.frombuffer(key, "<u4")), ROOT | KEYED_HASH)


def _large_on_host(items: Items) -> list[int]:
    if items.longest < ALONE_BYTES:
        return []
    large = np.flatnonzero(np.diff(items.offsets) >= ALONE_BYTES).tolist()
    return [index for index in large if type(items.parts[index]) in (bytes, np.ndarray)]


async def _overlaps(gpu: GpuContext, given: Items | Messages, target: Buffer) -> bool:
    """Whether writing digests could change a message. Items that are copied first are safe."""
    if isinstance(given, Messages):
        return overlap(given.data, target)
    for index in _large_on_host(given):
        part = host_view(given.parts[index], "messages")
        if part.flags.c_contiguous and overlap(flatten(part), target):
            return True
    if not given.on_device:
        return False
    return await host_work(gpu, given.count * OBJECT_COST, _any_overlaps, given.parts, target)


def _any_overlaps(parts: list[Any], target: Buffer) -> bool:
    arrays = [part for part in parts if type(part) is DeviceArray]
    starts, first = addresses(arrays), address(target)
    ends = starts + np.array([array.nbytes for array in arrays], np.int64)
    return bool((np.maximum(starts, first) < np.minimum(ends, first + target.size)).any())


async def _batches(gpu: GpuContext, items: Items) -> list[Batch]:
    """Each large host item is a batch as it lies, and so are the runs of items between those."""
    alone = set(_large_on_host(items))
    batches: list[Batch] = []
    for start, stop in pairwise(sorted({0, items.count, *alone, *(index + 1 for index in alone)})):
        run = items.part(start, stop)
        if start in alone:
            batches.append(Messages(await read_data(gpu, run.parts[0]), 1, run.longest))
        elif run.on_device:
            arrays = [
                part
                if type(part) is DeviceArray
                else await on_device(gpu, await read_data(gpu, part))
                for part in run.parts
            ]
            batches.append(Scattered(arrays, run.longest, run.offsets))
        else:
            batches.append(await joined(gpu, run))
    return batches
