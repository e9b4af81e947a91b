"""AES-GCM's public face: checks the arguments, and gives results their shape."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._api import library
from . import _shared
from ._aes import Key, read_data_and_out
from ._gcm_batches import run_batch
from ._gcm_flow import Job, check_size, run
from ._inputs import (
    check_context,
    converted,
    read_data,
    refuse_text,
    size_of,
)
from ._kernels.gcm import TAG_BYTES
from ._messages import Messages
from ._nonces import check_length

if TYPE_CHECKING:
    from .. import GpuContext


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
        self._key = Key(key)

    @library.from_either_library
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

    @library.from_either_library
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

    @library.from_either_library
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

    @library.from_either_library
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
        check_context(gpu)
        extra = b"" if extra is None else extra
        all_bytes = type(nonce) is type(data) is type(extra) is bytes
        if not all_bytes:
            refuse_text(nonce, "nonce")
            nonce = await converted(gpu, nonce, "nonce")
            extra = await converted(gpu, extra, "associated_data")
            size_of(gpu, extra, "associated_data")  # refuses a wrong type before anything is queued
            data = await converted(gpu, data, "data")
        check_length(size_of(gpu, nonce, "nonce"))
        size = size_of(gpu, data, "data")
        check_size(size, growth)
        if size + growth < 0:
            raise InvalidTag
        if all_bytes and out is None:
            answer = await _shared.aes_gcm(gpu, self._key, nonce, extra, data, size + growth)
            if answer is not None:
                return _unless_forged(answer[0][0], answer[1])
        source, target, result = await read_data_and_out(gpu, data, out, size + growth)
        inputs = await read_data(gpu, nonce), await read_data(gpu, extra), source
        if answer := await _shared.aes_gcm(gpu, self._key, *inputs, target):
            return _unless_forged(answer[0][0], result)
        nonces, associated, messages = (Messages(each, 1, each.nbytes) for each in inputs)
        forged = np.zeros(1, np.bool) if growth < 0 else None
        await run(gpu, Job(self._key, nonces, associated, messages, target, forged))
        return _unless_forged(forged is not None and forged[0], result)

    async def _many(self, gpu: GpuContext, *batch: Any) -> Any:
        result, failed = await run_batch(gpu, self._key, *batch)
        if failed:
            raise InvalidTag(failed)
        return result
