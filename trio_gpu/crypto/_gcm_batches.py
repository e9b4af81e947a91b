"""AES-GCM for a batch: reads the arguments, and gives the results their shape."""

from __future__ import annotations

from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from .._api import library
from ._aes import Key
from ._columns import is_column, is_text_column
from ._gcm_flow import Job, check_size, run
from ._inputs import (
    INLINE_BYTES,
    OBJECT_COST,
    Buffer,
    check_rows,
    checked_out,
    converted,
    host_work,
    is_sequence,
    layout,
    new_bytes,
    overlap,
    read_out,
    refuse_text,
)
from ._kernels.gcm import TAG_BYTES
from ._messages import Messages, joined, read_messages
from ._nonces import read_nonces
from ._offsets import Offsets
from ._sequences import Items, read_items

if TYPE_CHECKING:
    from .. import GpuContext

_NOTHING = np.empty(0, np.uint8)


async def run_batch(
    gpu: GpuContext, key: Key, given_nonces: Any, given: Any, extra: Any, out: Any, growth: int
) -> tuple[Any, tuple[int, ...]]:
    """The result, or else the messages that are not authentic.

    `growth` is how much longer a result is than its message: negative for decryption.
    """
    refuse_text(given_nonces, "nonces", ", in a list with one nonce for each message")
    if is_text_column(given_nonces):
        raise TypeError(
            "nonces is a column of text, and must be of bytes: decode them if they are hex or "
            "base64, or cast it to `pyarrow.binary()` if the text itself is meant"
        )
    place = await checked_out(gpu, out)
    given_nonces = await _converted(gpu, given_nonces, "nonces")
    given = await _converted(gpu, given, "messages")
    extra = await _converted(gpu, extra, "associated_data")
    count = _count(gpu, given, "messages")
    _check_count(gpu, given_nonces, "nonces", count)
    if extra is not None:
        _check_count(gpu, extra, "associated_data", count)

    # Reading may queue copies, so the messages are first only measured.
    measured, width, cut_short = await _measure(gpu, given), 0, np.empty(0, np.intp)
    if isinstance(measured, int):
        check_size(measured, growth)
        width = max(measured + growth, 0)
        size = count * width
        if out is not None and width:
            check_rows(gpu, place, width, "a result")
    else:
        assert measured.offsets is not None
        check_size(measured.longest, growth)
        cost = 16 * count
        size, cut_short = await host_work(gpu, cost, _result_size, measured.offsets, growth)
        if out is not None:
            await _check_row_for_each(gpu, place, measured.offsets, growth)
    target, result = (None, None) if out is None else await read_out(gpu, out, place, size)
    nonces = await read_nonces(gpu, given_nonces, distinct=growth > 0)
    associated = await _read_associated(gpu, extra, count)
    if isinstance(measured, int):
        if count and measured + growth < 0:
            return None, tuple(range(count))
        messages = await read_messages(gpu, given)
    else:
        messages = await joined(gpu, measured) if isinstance(measured, Items) else measured

    if target is None:
        on_host = isinstance(messages.data, np.ndarray)
        target = np.empty(size, np.uint8) if on_host else await library.empty(gpu, size)
    elif any(overlap(each.data, target) for each in (messages, nonces, associated)):
        raise ValueError("out overlaps the batch that is being read: give it memory of its own")
    if cut_short.size:
        # They have failed already, but the caller is to learn about the others too.
        parts = await host_work(gpu, count * OBJECT_COST, _with_bare_tags, messages)
        messages = await read_messages(gpu, parts)
    forged = np.zeros(count, np.bool) if growth < 0 else None
    await run(gpu, Job(key, nonces, associated, messages, target, forged))
    if forged is not None:
        forged[cut_short] = True
        if forged.any():
            return None, tuple(np.flatnonzero(forged).tolist())

    if out is not None:
        return result, ()
    if isinstance(measured, int):
        return target.reshape((count, width)), ()
    cost = count * OBJECT_COST + (size if isinstance(target, np.ndarray) else 0)
    return await host_work(gpu, cost, _split, target, messages.offsets, growth), ()


async def _converted(gpu: GpuContext, batch: object, name: str) -> object:
    return batch if is_column(batch) else await converted(gpu, batch, name)


async def _measure(gpu: GpuContext, messages: Any) -> Items | Messages | int:
    """For rows, it is their width. A column is on the host, and so can be read as well."""
    if is_sequence(messages):
        return await read_items(gpu, messages, "messages")
    if is_column(messages):
        return await read_messages(gpu, messages)
    shape, itemsize = layout(gpu, messages, "messages")
    return shape[1] * itemsize


def _result_size(offsets: Offsets, growth: int) -> tuple[int, NDArray[np.intp]]:
    """Also which messages are too short to hold a tag. Those have no result."""
    sizes = np.diff(offsets) + growth
    return int(np.maximum(sizes, 0).sum()), np.flatnonzero(sizes < 0)


async def _check_row_for_each(gpu: GpuContext, out: object, offsets: Offsets, growth: int) -> None:
    """An `out` with a row for each message suggests that each result will be in its row."""
    shape, _ = layout(gpu, out, "out")
    if len(shape) == 2 and 1 < shape[0] == offsets.size - 1:
        for width in await host_work(gpu, offsets.nbytes, _shortest_and_longest, offsets):
            if width + growth >= 0:  # a message that is cut short is an `InvalidTag`
                check_rows(gpu, out, width + growth, "a result")


def _shortest_and_longest(offsets: Offsets) -> tuple[int, int]:
    sizes = np.diff(offsets)
    return int(sizes.min()), int(sizes.max())


def _with_bare_tags(messages: Messages) -> list[Buffer | bytes]:
    """The messages, with the tag of an empty one in place of each that is shorter than that."""
    assert messages.offsets is not None
    return [
        bytes(TAG_BYTES) if stop - start < TAG_BYTES else messages.data[start:stop]
        for start, stop in pairwise(messages.offsets.data)
    ]


def _count(gpu: GpuContext, batch: Any, name: str) -> int:
    if is_sequence(batch) or is_column(batch):
        return len(batch)
    shape, _ = layout(gpu, batch, name)
    if len(shape) != 2:
        raise ValueError(
            f"{name} is {len(shape)}-D: pass one for each message, in a sequence or as the rows "
            "of a 2-D array"
        )
    return shape[0]


def _check_count(gpu: GpuContext, batch: object, name: str, count: int) -> None:
    if (given := _count(gpu, batch, name)) != count:
        raise ValueError(f"there are {count} messages, but {given} {name}: pass one for each")


async def _read_associated(gpu: GpuContext, extra: Any, count: int) -> Messages:
    if extra is None:
        return Messages(_NOTHING, count, 0)
    if is_sequence(extra):
        extra = [b"" if item is None else item for item in extra]
    return await read_messages(gpu, extra, name="associated_data")


def _split(results: Buffer, offsets: Offsets, growth: int) -> list[Any]:
    """Cut up the results of messages at `offsets`: into views on the device, else `bytes`."""
    bounds = pairwise((offsets + growth * np.arange(offsets.size)).data)
    if not isinstance(results, np.ndarray):
        return [results[start:stop] for start, stop in bounds]
    view = results.data
    return [
        view[start:stop].tobytes() if stop - start <= INLINE_BYTES else _copy(view[start:stop])
        for start, stop in bounds
    ]


def _copy(view: memoryview) -> bytes:
    """As `tobytes`, but without the GIL."""
    result, target = new_bytes(view.nbytes)
    target[:] = np.asarray(view)
    return result
