"""AES-GCM's calls: they check the arguments, and give the results their shape."""

from __future__ import annotations

from collections.abc import Awaitable
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import GpuContext
from .._api import library
from . import _small
from ._batch import Batch, keep_apart
from ._gcm_pieces import Job
from ._inputs import (
    INLINE_BYTES,
    OBJECT_COST,
    Buffer,
    Key,
    check_rows,
    checked_out,
    converted,
    host_scratch,
    host_work,
    is_sequence,
    layout,
    new_bytes,
    public_call,
    read_data,
    read_data_and_out,
    read_key,
    read_out,
    refuse_text,
    size_of,
)
from ._kernels.gcm import TAG_BYTES
from ._kernels.shared import shared_aes_gcm
from ._launches import table_layout
from ._messages import Offsets, is_column, is_text_column, read_messages
from ._nonces import check_length, read_nonces

#: SP 800-38D, section 5.2.1.1. Beyond it the 32-bit counter would come round again.
_LONGEST_PLAINTEXT = 2**36 - 32
_SHARED = _small.for_each_layout(shared_aes_gcm)


class InvalidTag(Exception):
    """A message was altered, or its key, nonce or associated data is not the one it was made with.

    `indices` says which messages of the call failed; from `decrypt` it is `(0,)`.
    """

    def __init__(self, indices: tuple[int, ...] = (0,)) -> None:
        super().__init__(indices)
        self.indices = indices

    def __str__(self) -> str:
        shown = ", ".join(map(str, self.indices[:8]))
        more = f" and {len(self.indices) - 8} more" if len(self.indices) > 8 else ""
        return (
            f"authentication failed for message {shown}{more}: the data was altered, "
            "or the key, nonce or associated data is wrong"
        )


def _unless_forged(forged: object, result: Any) -> Any:
    if forged:
        raise InvalidTag
    return result


class AESGCM:
    """Authenticated encryption with a key of 16, 24 or 32 bytes, and 16-byte tags.

    Arguments and results are those of `cryptography`'s class of this name, so either can open what
    the other sealed. Never encrypt two messages with the same key and nonce.
    """

    def __init__(self, key: object) -> None:
        self._key = Key(read_key(key, "AES", 16, 24, 32))

    @public_call
    async def encrypt(
        self,
        gpu: GpuContext,
        nonce: object,
        data: object,
        associated_data: object = None,
        *,
        out: object = None,
    ) -> Any:
        """The ciphertext followed by its tag. `nonce` is 8 to 128 bytes, usually 12.

        Returns `bytes` for host data, a `uint8` `DeviceArray` for device data, or `out`, which may
        start where `data` starts. If `out` is longer than the result, the call returns a flat
        `uint8` view of just the result.
        """
        return await self._one(gpu, nonce, data, associated_data, out, TAG_BYTES)

    @public_call
    async def decrypt(
        self,
        gpu: GpuContext,
        nonce: object,
        data: object,
        associated_data: object = None,
        *,
        out: object = None,
    ) -> Any:
        """The plaintext of what `encrypt` made, returned in the same ways.

        Raises `InvalidTag` if the message is not authentic, and then `out` holds zeros in place
        of the plaintext.
        """
        return await self._one(gpu, nonce, data, associated_data, out, -TAG_BYTES)

    @public_call
    async def encrypt_many(
        self,
        gpu: GpuContext,
        nonces: object,
        messages: object,
        associated_data: object = None,
        *,
        out: object = None,
    ) -> Any:
        """`encrypt` for a batch. Each argument is a sequence, an Arrow column, or rows.

        Returns `uint8` rows for rows and otherwise a list, on the host or the device as the
        messages were; or `out` as `encrypt` does, with the results end to end. A repeated nonce is
        a `ValueError`.
        """
        return await self._many(gpu, nonces, messages, associated_data, out, TAG_BYTES)

    @public_call
    async def decrypt_many(
        self,
        gpu: GpuContext,
        nonces: object,
        messages: object,
        associated_data: object = None,
        *,
        out: object = None,
    ) -> Any:
        """`decrypt` for a batch, given and returned as in `encrypt_many`.

        If any message is not authentic, none is returned, and `InvalidTag` lists all that are not.
        `out` then holds zeros for those, and the plaintexts of the others.
        """
        return await self._many(gpu, nonces, messages, associated_data, out, -TAG_BYTES)

    async def _one(
        self, gpu: GpuContext, nonce: object, data: Any, extra: object, out: object, growth: int
    ) -> Any:
        """`growth` is how much longer a result is than its message: negative for decryption."""
        key, extra = self._key, b"" if extra is None else extra
        all_bytes = type(nonce) is type(data) is type(extra) is bytes
        if not all_bytes:
            refuse_text(nonce, "nonce")
            nonce = await converted(gpu, nonce, "nonce")
            extra = await converted(gpu, extra, "associated_data")
            size_of(gpu, extra, "associated_data")  # refuses a wrong type before anything is queued
            data = await converted(gpu, data, "data")
        check_length(size_of(gpu, nonce, "nonce"))
        size = size_of(gpu, data, "data")
        _check_size(size, growth)
        if size + growth < 0:
            raise InvalidTag
        if (
            all_bytes
            and out is None
            and (call := _share(gpu, key, nonce, extra, data, size + growth))
        ):
            reply, result = await call
            return _unless_forged(reply[0], result)
        source, target, result = await read_data_and_out(gpu, data, out, size + growth)
        inputs = await read_data(gpu, nonce), await read_data(gpu, extra), source
        if call := _share(gpu, key, *inputs, target):
            return _unless_forged((await call)[0][0], result)
        nonces, associated, messages = map(Batch.of, inputs)
        forged = np.zeros(1, np.uint8) if growth < 0 else None
        await Job(key, nonces, associated, messages, target, forged).run(gpu)
        return _unless_forged(forged is not None and forged[0], result)

    async def _many(
        self, gpu: GpuContext, nonces: Any, given: Any, extra: Any, out: Any, growth: int
    ) -> Any:
        _refuse_text_nonces(nonces)
        place = await checked_out(gpu, out)
        given, count = await _counted(gpu, given, "messages")
        nonces, _ = await _counted(gpu, nonces, "nonces", count)
        if extra is not None:
            extra, _ = await _counted(gpu, extra, "associated_data", count)

        # Reading rows may queue a copy, so until all has been checked they are only measured.
        if are_rows := not (is_sequence(given) or is_column(given)):
            shape, itemsize = layout(gpu, given, "messages")
            messages = Batch.sizes(count, shape[1] * itemsize)
        else:
            messages = await read_messages(gpu, given)
        _check_size(messages.longest, growth)
        cost = 0 if are_rows else 16 * count
        size, widths, cut_short = await host_work(gpu, cost, _result_sizes, messages, growth)
        target = result = None
        if out is not None:
            # An `out` with a row for each message suggests that each result will be in its row.
            if are_rows or (count > 1 and layout(gpu, place, "out")[0][:1] == (count,)):
                for width in widths:
                    check_rows(gpu, place, width, "a result")
            target, result = await read_out(gpu, out, place, size)
        nonces = await read_nonces(gpu, nonces, distinct=growth > 0)
        associated = await _read_associated(gpu, extra, count)
        if are_rows:
            if cut_short.size:
                raise InvalidTag(tuple(range(count)))
            messages = await read_messages(gpu, given)

        if target is None:
            on_host = messages.on_host
            target = np.empty(size, np.uint8) if on_host else await library.empty(gpu, size)
        else:
            for batch in messages, nonces, associated:
                await keep_apart(gpu, batch, target, "the batch that is being read")
        if cut_short.size:
            # These have failed already, but `InvalidTag` must list any others that fail too.
            items = await host_work(gpu, count * OBJECT_COST, _with_bare_tags, messages)
            messages = await read_messages(gpu, items)
        forged = await host_scratch(gpu, count, np.uint8) if growth < 0 else None
        if forged is not None:
            forged.fill(1)  # until a piece says otherwise
        await Job(self._key, nonces, associated, messages, target, forged).run(gpu)
        if forged is not None:
            forged[cut_short] = 1
            if np.count_nonzero(forged):
                raise InvalidTag(tuple(np.flatnonzero(forged).tolist()))

        if out is not None:
            return result
        if are_rows:
            return target.reshape((count, widths[0] if widths else 0))
        cost = count * OBJECT_COST + (size if isinstance(target, np.ndarray) else 0)
        return await host_work(gpu, cost, _split, target, messages.offsets, growth)


def _share(
    gpu: GpuContext, key: Key, nonce: Any, associated: Any, source: Any, target: Buffer | int
) -> Awaitable[tuple[bytes, bytes]] | None:
    """Decrypts if the target is the shorter. The reply begins with 1 if the message is forged."""
    sizes, size = (len(nonce), len(associated)), target if isinstance(target, int) else len(target)
    if max(sizes[1], min(size, len(source))) > _small.MOST_BYTES:
        return None
    if not (library.is_ordinary(gpu, nonce) and library.is_ordinary(gpu, associated)):
        return None
    extra = b"".join((nonce, bytes(-sizes[0] % 16), associated, bytes(-sizes[1] % 16)))
    decrypts, kernel = size < len(source), _SHARED[table_layout(gpu)]
    parameters = _small.parameters(key.secret, key.rounds, decrypts, *sizes, b"")
    return _small.share(gpu, kernel, parameters, source, min(size, len(source)), target, extra)


def _check_size(size: int, growth: int) -> None:
    if size + min(growth, 0) > _LONGEST_PLAINTEXT:
        raise ValueError(
            f"a GCM message holds at most {_LONGEST_PLAINTEXT} bytes of plaintext: "
            "cut the data into several, each with a nonce of its own"
        )


def _refuse_text_nonces(nonces: object) -> None:
    refuse_text(nonces, "nonces", ", in a list with one nonce for each message")
    if is_text_column(nonces):
        raise TypeError(
            "nonces is a column of text, and must be of bytes: decode them if they are hex or "
            "base64, or cast it to `pyarrow.binary()` if the text itself is meant"
        )


async def _counted(
    gpu: GpuContext, batch: Any, name: str, expected: int | None = None
) -> tuple[Any, int]:
    """One argument of a batch call, converted if need be, and how many messages it is for."""
    if is_sequence(batch) or is_column(batch):
        count = len(batch)
    else:
        batch = await converted(gpu, batch, name)
        shape, _ = layout(gpu, batch, name)
        if len(shape) != 2:
            raise ValueError(
                f"{name} is {len(shape)}-D: pass one for each message, in a sequence or as the "
                "rows of a 2-D array"
            )
        count = shape[0]
    if expected not in (None, count):
        raise ValueError(f"there are {expected} messages, but {count} {name}: pass one for each")
    return batch, count


def _result_sizes(messages: Batch, growth: int) -> tuple[int, list[int], NDArray[np.intp]]:
    """Returns the results' total size, their least and greatest size, and the messages cut short.

    A message is cut short if it has no room for a tag. It has no result, and is an `InvalidTag`.
    """
    if messages.offsets is None:
        width, count = messages.longest + growth, messages.count
        widths = [width] if width > 0 else []
        return count * max(width, 0), widths, np.arange(count if width < 0 else 0)
    sizes = np.diff(messages.offsets) + growth
    extremes = [int(sizes.min()), int(sizes.max())] if sizes.size else []
    widths = [width for width in extremes if width >= 0]
    return int(np.maximum(sizes, 0).sum()), widths, np.flatnonzero(sizes < 0)


def _with_bare_tags(messages: Batch) -> list[Any]:
    """The messages, with 16 zeros in place of each that is too short to hold a tag."""
    data, bounds = messages.data, list(pairwise(messages.offsets.data))
    items = data if messages.is_list else [data[start:stop] for start, stop in bounds]
    return [
        bytes(TAG_BYTES) if stop - start < TAG_BYTES else item
        for item, (start, stop) in zip(items, bounds, strict=True)
    ]


async def _read_associated(gpu: GpuContext, extra: Any, count: int) -> Batch:
    if extra is None:
        return Batch.sizes(count, 0)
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
