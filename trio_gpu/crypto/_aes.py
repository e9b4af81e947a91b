"""What the AES modes share on the host: keys, launch shapes and results."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .._api import library
from ._inputs import (
    Buffer,
    check_in_place,
    checked_out,
    new_bytes,
    read_data,
    read_out,
    short_bytes,
)
from ._kernels import aes, ctr, tables

if TYPE_CHECKING:
    from .. import GpuContext


class Key:
    """A checked key. A shared launch takes it as it is, and any other takes it expanded."""

    def __init__(self, key: object) -> None:
        advice = ". A password is no key: derive one from it with `hashlib.scrypt`"
        self.secret, size = short_bytes(key, "key", 32, advice)
        if size not in (16, 24, 32):
            raise ValueError(
                f"key is {size} bytes long, but AES takes 16, 24 or 32. Do not cut or pad "
                "it: if it is hex or base64, decode it"
            )
        self.rounds = size // 4 + 6

    @cached_property
    def arguments(self) -> tuple[aes.RoundKeys, int]:
        """As kernel parameters, round keys never lie in pooled memory."""
        return aes.round_keys(self.secret)


def table_layout(gpu: GpuContext) -> tables.Layout:
    """The faster one, if the card has room for it."""
    fits = library.max_shared_bytes(gpu) >= tables.FULL.shared_bytes
    return tables.FULL if fits else tables.COMPACT


def table_call(
    gpu: GpuContext, kernel: Any, warps: int, *args: object, most_per_block: int = 32
) -> library.Call:
    """A launch of a kernel that fills shared memory with tables, and has work for `warps`.

    Every block builds its own tables, so a multiprocessor gets one block at most, unless a warp's
    share would then be too long. Little work is spread over more of them, in smaller blocks.
    """
    multiprocessors = library.multiprocessors(gpu)
    per_block = 8 if warps <= 8 * multiprocessors else most_per_block
    blocks = min(multiprocessors, -(-warps // per_block))
    blocks = max(blocks, -(-warps // (per_block * ctr.MOST_GROUPS)))
    layout = table_layout(gpu)
    return library.Call(
        kernel, (*args, layout.argument), blocks, 32 * per_block, layout.shared_bytes
    )


async def read_data_and_out(
    gpu: GpuContext, data: object, out: object, nbytes: int
) -> tuple[Buffer, Buffer, Any]:
    """The bytes of `data`, where `nbytes` of result go, and what the caller gets once they have."""
    if out is not None:
        target, result = await read_out(gpu, out, await checked_out(gpu, out), nbytes)
        source = await read_data(gpu, data)
        check_in_place(source, target)
        return source, target, result
    source = await read_data(gpu, data)
    if isinstance(source, np.ndarray):
        result, view = new_bytes(nbytes)
        return source, view, result
    target = await library.empty(gpu, nbytes)
    return source, target, target
