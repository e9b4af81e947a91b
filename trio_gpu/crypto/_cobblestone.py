"""Cobblestone's public face: checks the arguments and the header, and says what was damaged."""

from __future__ import annotations

import hmac
import os
from typing import TYPE_CHECKING, Any

from .._api import library
from ._aes import read_data_and_out
from ._cobblestone_flow import Job, decrypt, encrypt
from ._cobblestone_format import (
    HEADER_BYTES,
    LONGEST_PLAINTEXT,
    SALT_BYTES,
    MessageKeys,
    plain_size,
    sealed_size,
    sealed_span,
)
from ._gcm import InvalidTag
from ._inputs import converted, flatten, host_view, overlap, short_bytes, size_of
from ._pipeline import clear, fetch

if TYPE_CHECKING:
    from .. import GpuContext


class Cobblestone:
    """Authenticated encryption of large messages, any range of which can be decrypted by itself.

    The format is C2SP's chunked encryption, as `cryptography.cobblestone` reads and writes it. A
    key of 16 bytes gives Cobblestone-128, and one of 32 Cobblestone-256. There is no nonce to
    manage. `context` is not stored, and a message opens only with the one that it was sealed with.
    """

    # With no `__dict__`, whatever logs an object's `vars` does not log the key.
    __slots__ = ("__weakref__", "_context", "_key")

    def __init__(self, key: object, context: object = b"") -> None:
        advice = ". A password is no key: derive one from it with `hashlib.scrypt`"
        self._key, size = short_bytes(key, "key", 32, advice)
        if size not in (16, 32):
            raise ValueError(
                f"key is {size} bytes long, but Cobblestone takes 16 or 32. Do not cut or pad it: "
                "if it is hex or base64, decode it"
            )
        self._context = flatten(host_view(context, "context")).tobytes()

    @library.from_either_library
    async def encrypt(self, gpu: GpuContext, data: object, *, out: object = None) -> Any:
        """The sealed message, which for n bytes of `data` has `n + 72 + 16 * (n // 16384)`.

        Returns `bytes` for host data, a `uint8` `DeviceArray` for device data, or `out`, which may
        start where `data` starts. If `out` is longer than the result, the call returns a flat
        `uint8` view of just the result.
        """
        data = await converted(gpu, data, "data")
        size = size_of(gpu, data, "data")
        if size > LONGEST_PLAINTEXT:
            raise ValueError("a Cobblestone message holds less than 4 PiB: cut the data up")
        source, target, result = await read_data_and_out(gpu, data, out, sealed_size(size))
        keys = MessageKeys(self._key, os.urandom(SALT_BYTES), self._context)
        await encrypt(gpu, Job(keys, source, target, size, range(size)))
        return result

    @library.from_either_library
    async def decrypt(
        self,
        gpu: GpuContext,
        data: object,
        *,
        start: int = 0,
        stop: int | None = None,
        out: object = None,
    ) -> Any:
        """Bytes `start` to `stop` of the plaintext, returned in the same ways.

        `data` is the whole message, of which only the header and the chunks that the range touches
        are read. Raises `InvalidTag` if any of those is not authentic, and then `out` holds zeros.
        """
        start = _place(start, "start")
        stop = None if stop is None else _place(stop, "stop")
        data = await converted(gpu, data, "data")
        length = size_of(gpu, data, "data")
        if (size := plain_size(length)) is None:
            raise _invalid(f"no Cobblestone message has {length:,} bytes: was it cut short?")
        wanted = _checked_range(start, stop, size)
        source, target, result = await read_data_and_out(gpu, data, out, len(wanted))

        header = await fetch(gpu, source[:HEADER_BYTES])
        keys = MessageKeys(self._key, header[:SALT_BYTES], self._context)
        if not hmac.compare_digest(keys.header, header):
            # In place, zeros would destroy a message that the right key can still open.
            if out is not None and not overlap(source, target):
                await clear(gpu, target)
            raise _invalid("the key or the context is wrong, or the header was altered")
        if (chunk := await decrypt(gpu, Job(keys, source, target, size, wanted))) is not None:
            span = sealed_span(range(chunk, chunk + 1), size)
            raise _invalid(
                f"the key and the context are right, but chunk {chunk:,} is damaged: bytes "
                f"{span.start:,} to {span.stop:,} of the message"
            )
        return result


def _place(value: Any, name: str) -> int:
    if (place := library.whole_number(value, f"{name} must be an int")) < 0:
        raise ValueError(f"{name} is {place}, but counts bytes from the plaintext's beginning")
    return place


def _checked_range(start: int, stop: int | None, size: int) -> range:
    if stop is not None and start > stop:
        raise ValueError(f"start is {start:,}, which is after stop, {stop:,}")
    name, last = ("start", start) if stop is None else ("stop", stop)
    if last > size:
        raise ValueError(
            f"{name} is {last:,}, but the plaintext of this message has only {size:,} bytes"
        )
    return range(start, size if stop is None else stop)


def _invalid(cause: str) -> InvalidTag:
    error = InvalidTag()
    error.add_note(cause)
    return error
