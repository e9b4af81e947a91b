"""The small calls that share their launches: what each gives to its kernel.

Each function returns None, having done nothing, for a call that needs launches of its own.
"""

from __future__ import annotations

import struct
from collections.abc import Awaitable
from typing import Any, TypeAlias

from .. import GpuContext
from .._api import library
from .._api.library import Answer
from ._inputs import Buffer
from ._kernels import blake3_nodes, shared, tables
from ._kernels.sha256_rounds import INITIAL_STATE
from ._kernels.sha256_warp import SCHEDULE_BYTES
from ._launches import Key, table_layout

#: The usual small call is from `bytes` to `bytes`, and wrapping those in arrays would double its
#: cost. So a source may be `bytes`, and a target the size of the `bytes` to be returned.
Source: TypeAlias = "Buffer | bytes"
Target: TypeAlias = "Buffer | int"

_SHA256 = library.SharedKernel(
    shared.shared_sha256, shared.SHA256_WARPS, SCHEDULE_BYTES * shared.SHA256_WARPS
)
_BLAKE3 = library.SharedKernel(shared.shared_blake3, shared.WARPS)
#: For each layout of their tables.
_CTR, _GCM = (
    {
        layout: library.SharedKernel(kernel, shared.WARPS, layout.shared_bytes, (layout.argument,))
        for layout in (tables.FULL, tables.COMPACT)
    }
    for kernel in (shared.shared_aes_ctr, shared.shared_aes_gcm)
)

#: A key, four words of options, and a counter.
_parameters = struct.Struct("<32s4I16s").pack
_SHA256_STATE = struct.pack("<8I", *INITIAL_STATE)
_BLAKE3_UNKEYED = struct.pack("<8I", *blake3_nodes.IV)
#: Beyond this, associated data would keep one warp busy for longer than any message does.
_MOST_ASSOCIATED_BYTES = 64 << 10


def sha256(gpu: GpuContext, data: Source) -> Awaitable[Answer | None]:
    """The reply is the digest."""
    return library.share(gpu, _SHA256, _SHA256_STATE, data, len(data))


def blake3(gpu: GpuContext, data: Source, key: bytes | None) -> Awaitable[Answer | None]:
    """The reply is the digest."""
    parameters = _BLAKE3_UNKEYED
    if key is not None:
        parameters = _parameters(key, blake3_nodes.KEYED_HASH, 0, 0, 0, b"")
    return library.share(gpu, _BLAKE3, parameters, data, len(data))


def _rounds(key: bytes) -> int:
    return len(key) // 4 + 6


def aes_ctr(
    gpu: GpuContext, key: bytes, counter: bytes, source: Source, target: Target
) -> Awaitable[Answer | None]:
    parameters = _parameters(key, _rounds(key), 0, 0, 0, counter)
    return library.share(gpu, _CTR[table_layout(gpu)], parameters, source, len(source), target)


async def aes_gcm(
    gpu: GpuContext, key: Key, nonce: Any, associated: Any, source: Source, target: Target
) -> Answer | None:
    """Decrypts if the target is the shorter. The reply begins with 1 if the message is forged."""
    if not (library.is_ordinary(gpu, nonce) and library.is_ordinary(gpu, associated)):
        return None
    sizes = len(nonce), len(associated)
    if sizes[1] > _MOST_ASSOCIATED_BYTES:
        return None
    extra = b"".join((nonce, bytes(-sizes[0] % 16), associated, bytes(-sizes[1] % 16)))
    size = target if isinstance(target, int) else len(target)
    decrypts = size < len(source)
    parameters = _parameters(key.secret, _rounds(key.secret), decrypts, *sizes, b"")
    kernel, size = _GCM[table_layout(gpu)], size if decrypts else len(source)
    return await library.share(gpu, kernel, parameters, source, size, target, extra)
