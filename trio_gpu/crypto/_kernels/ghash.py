"""Multiplication in GCM's field (SP 800-38D, section 6.3), in two ways. Elements are blocks.

`multiply` takes any two elements, and uses no table. `horner` is several times as fast, for a
factor that a whole thread block shares. Neither branches on a secret.
"""

from __future__ import annotations

from functools import reduce
from operator import or_, xor
from typing import Any

import numpy as np
from numba import cuda

from .intrinsics import (
    ZERO,
    Table,
    Word,
    block_of_lane,
    byteswap_each,
    device_function,
    load_block,
    load_bytes,
    shift_right,
    store_block,
    unrolled,
    xor_each,
)
from .tables import entry_bits, is_compact, offset_of


def _add(*terms: list[Word]) -> list[Word]:
    return [reduce(xor, words) for words in zip(*terms, strict=True)]


def _carryless_words(a: Word, b: Word) -> list[Word]:
    """The carry-less product of two words, low word first, from integer multiplications.

    With only every fourth bit of each factor, at most eight terms meet at a bit of the product,
    so their carries stay in the three unused bits above it.
    """
    masks = [0x11111111 << n for n in range(4)]
    parts = []
    for n, mask in enumerate(masks):
        terms = ([*(a & masks[i]).multiply_wide(b & masks[n - i])] for i in range(4))
        parts.append([word & mask for word in _add(*terms)])
    return [reduce(or_, words) for words in zip(*parts, strict=True)]


def _carryless(a: list[Word], b: list[Word]) -> list[Word]:
    """The carry-less product of longer numbers, low word first, by Karatsuba's method."""
    if len(a) == 1:
        return _carryless_words(a[0], b[0])
    half = len(a) // 2
    low, high = _carryless(a[:half], b[:half]), _carryless(a[half:], b[half:])
    middle = _add(_carryless(_add(a[:half], a[half:]), _add(b[:half], b[half:])), low, high)
    return low[:half] + _add(low[half:] + high[:half], middle) + high[half:]


def _reverse_bytes(words: list[Word]) -> list[Word]:
    return [word.byteswap() for word in reversed(words)]


@unrolled
def multiply(a: list[Word], b: list[Word]) -> list[Word]:
    # As a big-endian number, a block has x^0 in its top bit, and shifting right multiplies by x.
    # The product has 255 bits, so it takes a shift left to put x^0 at the top again.
    product = _carryless(_reverse_bytes(a), _reverse_bytes(b))
    return _reduced([product[0] << 1, *shift_right(product, 31)[:-1]])


def _times_x_64(block: list[Word]) -> list[Word]:
    zeros = [block[0] & 0] * 2
    return _reduced([*zeros, *_reverse_bytes(block), *zeros])


def _reduced(product: list[Word]) -> list[Word]:
    """The block for a number of eight words, low word first, that has x^0 in its top bit."""
    excess, result = product[:4], product[4:]
    # x^128 = 1 + x + x^2 + x^7. What these shifts will push out is excess too, so add it first.
    excess[3] ^= excess[0] << 31 ^ excess[0] << 30 ^ excess[0] << 25
    return _reverse_bytes(_add(result, excess, *(shift_right(excess, n) for n in (1, 2, 7))))


@device_function
def power(base: Any, exponent: int) -> Any:
    """For a public exponent of at least 1."""
    bit = 1
    while 2 * bit <= exponent:
        bit *= 2
    result = base
    while bit > 1:
        bit >>= 1
        result = multiply(result, result)
        if exponent & bit:
            result = multiply(result, base)
    return result


@device_function
def lengths_block(first: int, second: int) -> Any:
    return byteswap_each((first >> 29, first << 3, second >> 29, second << 3))


@device_function
def sum_of_lanes(block: Any) -> Any:
    """The sum of every lane's block, in every lane."""
    for level in range(5):
        block = xor_each(block, block_of_lane(block, cuda.threadIdx.x & 31 ^ 1 << level))
    return block


@device_function
def powers_in_lanes(base: Any) -> Any:
    """In lane n, the base to the power of n + 1. A whole warp calls it."""
    lane, result = cuda.threadIdx.x & 31, base
    for level in range(5):
        # The first `distance` lanes have their powers, and the others have the last of those.
        distance = 1 << level
        product = multiply(result, block_of_lane(result, max(lane - distance, 0)))
        if lane >= distance:
            result = product
    return result


@device_function
def hash_in_lanes(powers: Any, first: Any, second: Any) -> Any:
    """GHASH of two byte strings, each padded, and then their lengths. A whole warp calls it.

    Each lane takes every 32nd block, by Horner's rule in H^32. Lane n ends n blocks before the last
    one, and so owes the power of H that `powers_in_lanes` gave it.
    """
    power_32 = block_of_lane(powers, 31)
    first_blocks, second_blocks = (first.size + 15) >> 4, (second.size + 15) >> 4
    last = first_blocks + second_blocks - (cuda.threadIdx.x & 31)
    total = ZERO
    for number in range(last & 31, last + 1, 32):
        if number < first_blocks + second_blocks:
            data, at = first, 16 * number
            if number >= first_blocks:
                data, at = second, 16 * (number - first_blocks)
            block = load_bytes(data, at, min(data.size - at, 16))
        else:
            block = lengths_block(first.size, second.size)
        total = multiply(xor_each(total, block), powers if number == last else power_32)
    return sum_of_lanes(total)


@device_function
def fill_table(table: Any, factor: Any) -> None:
    """Fill shared memory for `horner`. Every thread must call it.

    A value's entry has a block for each place: the factor times the block that has the value in
    that byte, and zeros elsewhere. Only single bits need multiplying: the rest are sums of those.
    """
    bits = np.int64(entry_bits(table)) - 4
    places = 1 << bits
    for n in range(cuda.threadIdx.x, 8 * places, cuda.blockDim.x):
        value, place = 1 << (n >> bits), n & places - 1
        word, where = value << 8 * (place & 3), place >> 2
        bit = (word * (where == 0), word * (where == 1), word * (where == 2), word * (where == 3))
        store_block(table, 16 * (places * value + place), multiply(factor, bit))
    cuda.syncthreads()
    for n in range(cuda.threadIdx.x, 256 * places, cuda.blockDim.x):
        value, place = n >> bits, n & places - 1
        if value == 0 or value & (value - 1):
            entry = ZERO
            while value:
                entry = xor_each(entry, load_block(table, 16 * (places * (value & -value) + place)))
                value &= value - 1
            store_block(table, 16 * n, entry)
    cuda.syncthreads()


def _times_fixed(table: Table, lane: Word, block: list[Word]) -> list[Word]:
    """The product of a block and the table's factor: the sum of an entry for each of its bytes.

    Shared memory serves 16-byte reads to eight lanes at a time, and an entry's banks depend only
    on its place, modulo 8. At step n a lane takes place `n ^ lane % 8`. So the eight are always in
    different banks, whatever the secret values are, and the table needs no copies.
    """
    order = (lane & 7) * 0x1111 ^ 0x3210
    words = [block[n].permute(block[n ^ 1], order) for n in range(4)]
    entries = []
    for n in range(16):
        offset = offset_of(table, words[n // 4], n % 4, (lane & 7) << 4 ^ n % 8 << 4)
        entries.append(table.block(offset, 0 if is_compact(table) else 16 * (n & 8)))
    if is_compact(table):  # it has only eight places, and eight bytes further on is x^64 times that
        return _add(*entries[:8], _times_x_64(_add(*entries[8:])))
    return _add(*entries)


@unrolled
def horner(table: Table, lane: Word, total: list[Word], blocks: list[list[Word]]) -> list[Word]:
    """For each block, multiply the total by the table's factor and add the block."""
    for block in blocks:
        total = _add(_times_fixed(table, lane, total), block)
    return total
