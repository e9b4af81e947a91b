"""The two layouts of the tables that AES and GHASH keep in shared memory.

Either table has an entry for each value of a byte. In the *full* layout an entry takes 256 bytes,
so that one instruction finds it. Some cards give a block too little shared memory for that. Their
*compact* entries are the first half of the full ones, and the kernels work out the other half.

numba compiles a kernel anew for each type of argument. So a kernel's `layout` argument says which
it is by its type alone, which becomes the dtype of the table, and the choice costs nothing when the
kernel runs.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .intrinsics import Table, Word, unrolled


class Layout(NamedTuple):
    argument: Any
    shared_bytes: int


FULL, COMPACT = Layout(np.uint8(0), 256 * 256), Layout(np.int8(0), 256 * 128)


def is_compact(table: Table) -> bool:
    return table.dtype == str(COMPACT.argument.dtype)


@unrolled
def entry_bits(table: Table) -> int:
    """The base-2 logarithm of an entry's size."""
    return 7 if is_compact(table) else 8


def offset_of(table: Table, word: Word, byte: int, within: Word) -> Word:
    """The place that is `within` the entry for one byte of `word`."""
    if is_compact(table):
        return (word >> 8 * byte & 0xFF) << 7 | within
    return word.permute(within, 0x5504 | byte << 4)
