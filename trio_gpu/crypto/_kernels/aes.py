"""The AES block cipher (FIPS 197), by table lookups in shared memory.

A word is a column of the state, with row 0 in its low byte, so blocks need no byte swapping.

*T-tables.* One lookup gives a byte's whole contribution to a column: SubBytes and MixColumns at
once. Row r needs the table rotated by r bytes. We keep those of rows 0 and 1; rows 2 and 3 use
them too, and their sum is rotated by half a word.

*A copy per bank.* Entry v takes 256 bytes: 32 copies for row 0, then 32 for row 1. Each lane reads
only its own copies, which all lie in one bank, so no lookup conflicts whatever the secret index
is. And since the index is the address's second byte, one `prmt` builds the address. The
compact layout of `tables.py` has only the copies for row 0, and rotates them for row 1.

*One kernel for all key sizes.* `keys` is always 15 round keys, as `_expand` lays them out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import cuda

from .intrinsics import Table, Word, device_function, store_block, unrolled
from .tables import entry_bits, is_compact, offset_of

LAST = 14  # where the last round's key is, whatever the number of rounds


def _double(byte: int) -> int:
    """FIPS 197's xTimes."""
    return byte << 1 ^ 0x11B * (byte >> 7)


def _substitution_box() -> bytes:
    """Section 5.1.1: the inverse in GF(256), found among the powers of 3, then an affine map."""
    powers = [1]
    while len(powers) < 255:
        powers.append(powers[-1] ^ _double(powers[-1]))
    box = bytearray([0x63] * 256)
    for exponent, byte in enumerate(powers):
        b = powers[-exponent]
        spread = b ^ b << 1 ^ b << 2 ^ b << 3 ^ b << 4
        box[byte] ^= (spread ^ spread >> 8) & 0xFF
    return bytes(box)


SBOX = _substitution_box()
ROW_0 = np.array([_double(s) | s << 8 | s << 16 | (_double(s) ^ s) << 24 for s in SBOX], np.uint32)


def _expand(
    words: list[Any], sub_word: Callable[[Any], Any], rotr: Callable[..., Any]
) -> list[Any]:
    """Section 5.2's key expansion, with the caller's operations on words."""
    length = len(words)
    rounds = length + 6
    count, constant, word = 4 * (rounds + 1), 1, words[-1]
    step = 4 if length == 8 else length  # between words that are substituted
    for start in range(0, count - length, step):
        if start % length:  # the middle of a 256-bit key's eight words
            word = sub_word(word)
        else:
            word = sub_word(rotr(word, 8)) ^ constant
            constant = _double(constant)
        words += [word := word ^ earlier for earlier in words[start : start + step]]
    del words[count:]
    # `_column` adds these before its half rotation, where an XOR has an input to spare.
    middle = [rotr(word, 16) for word in words[4:-4]]
    unused = [0] * 4 * (LAST - rounds)
    return words[:4] + middle + unused + words[-4:]


@device_function
def fill_tables(tables: Any) -> None:
    """Every thread of the block must call it."""
    entries, bits = cuda.const.array_like(ROW_0), np.int64(entry_bits(tables))
    for offset in range(16 * cuda.threadIdx.x, 256 << bits, 16 * cuda.blockDim.x):
        row = (offset & (1 << bits) - 1) >> 7
        store_block(tables, offset, _four_copies(entries[offset >> bits], row))
    cuda.syncthreads()


@unrolled
def _four_copies(entry: Word, row: Word) -> list[Word]:
    return [entry.rotate_right(row * 24)] * 4


def _look_up(tables: Table, lane: Word, column: Word, row: int) -> Word:
    """The entry for one byte of a column. For rows 2 and 3 it lacks the half rotation."""
    offset = offset_of(tables, column, row, lane << 2)
    if is_compact(tables) and row % 2:
        return tables.word(offset).rotate_right(24)
    return tables.word(offset, 128 * (row % 2))


def _column(tables: Table, lane: Word, rows: Sequence[Word | None], key: Word) -> Word:
    """A round's output column, which takes row r from `rows[r]`, and leaves it out for None."""
    total = key
    for row in (3, 2, 1, 0):
        if row == 1:
            total = total.rotate_right(16)
        if (column := rows[row]) is not None:
            total ^= _look_up(tables, lane, column, row)
    return total


def _round(tables: Table, lane: Word, state: Sequence[Word | None], key: list[Word]) -> list[Word]:
    # ShiftRows: column c takes its row r from column c + r.
    return [_column(tables, lane, [*state[c:], *state[:c]], key[c]) for c in range(4)]


def _rounds(first: int, last: int) -> Any:
    @unrolled
    def run(tables: Table, lane: Word, keys: list[Word], state: list[Word]) -> list[Word]:
        for n in range(first, last + 1):
            state = _round(tables, lane, state, keys[4 * n : 4 * n + 4])
        return state

    return run


_rounds_3_to_9 = _rounds(3, 9)
_rounds_10_and_11 = _rounds(10, 11)
_rounds_12_and_13 = _rounds(12, 13)


def _substituted(tables: Table, lane: Word, rows: Sequence[Word]) -> Word:
    """SubBytes of the column that takes row r from `rows[r]`. Byte 2 of any entry is that."""
    s0, s1, s2, s3 = (_look_up(tables, lane, rows[r], r) for r in range(4))
    return s0.permute(s1, 0x62).permute(s2.permute(s3, 0x62), 0x5410)


@unrolled
def _last_round(tables: Table, lane: Word, keys: list[Word], state: list[Word]) -> list[Word]:
    """It has no MixColumns."""
    columns = (_substituted(tables, lane, [*state[c:], *state[:c]]) for c in range(4))
    return [column ^ key for column, key in zip(columns, keys[4 * LAST :], strict=True)]


@unrolled
def _expand_words(tables: Table, lane: Word, key: list[Word]) -> list[Word]:
    return _expand(key, lambda word: _substituted(tables, lane, [word] * 4), Word.rotate_right)


@device_function
def expand_key(tables: Any, lane: int, key: Any, rounds: int) -> Any:
    """The round keys, in every lane's registers. `key` is padded to eight words."""
    if rounds == 10:
        return _expand_words(tables, lane, key[:4])
    if rounds == 12:
        return _expand_words(tables, lane, key[:6])
    return _expand_words(tables, lane, key)


@unrolled
def begin_blocks(tables: Table, lane: Word, keys: list[Word], block: list[Word]) -> list[Word]:
    """All of rounds 1 and 2 that does not depend on a block's last byte.

    That byte reaches only column 0 in round 1, and so only four lookups in round 2. Counters that
    differ in nothing else share the other 27 lookups.
    """
    a, b, c, d = (word ^ key for word, key in zip(block, keys[:4], strict=True))
    column_0 = _column(tables, lane, [a, b, c, None], keys[4])
    others = _round(tables, lane, [a, b, c, d], keys[4:8])[1:]
    return [column_0, *_round(tables, lane, [None, *others], keys[8:12])]


@unrolled
def _finish_round_2(
    tables: Table, lane: Word, keys: list[Word], begun: list[Word], last_byte: Word
) -> list[Word]:
    def contribution(column: Word, row: int) -> Word:
        entry = _look_up(tables, lane, column, row)
        return entry.rotate_right(16) if row >= 2 else entry

    column_0 = begun[0] ^ contribution(last_byte << 24 ^ keys[3], 3)
    return [begun[1 + c] ^ contribution(column_0, -c % 4) for c in range(4)]


@device_function
def finish_block(tables: Any, lane: int, keys: Any, rounds: int, begun: Any, last_byte: int) -> Any:
    """Encrypt the block that `begin_blocks` saw, with `last_byte` in place of its own."""
    state = _finish_round_2(tables, lane, keys, begun, last_byte)
    state = _rounds_3_to_9(tables, lane, keys, state)
    if rounds > 10:
        state = _rounds_10_and_11(tables, lane, keys, state)
        if rounds > 12:
            state = _rounds_12_and_13(tables, lane, keys, state)
    return _last_round(tables, lane, keys, state)


@device_function
def encrypt_block(tables: Any, lane: int, keys: Any, rounds: int, block: Any) -> Any:
    begun = begin_blocks(tables, lane, keys, block)
    return finish_block(tables, lane, keys, rounds, begun, block[3] >> 24)
