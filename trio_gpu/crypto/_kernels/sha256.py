"""SHA-256 (FIPS 180-4). A message is serial work, so in a batch each belongs to one thread.

The kernels hash "a prefix, then the message", which covers everything built on SHA-256 here:

- `state` is the hash state after `absorbed` earlier bytes, a whole number of blocks: HMAC's padded
  key, or the earlier slices of a long message.
- `tag`, unless it is `NO_TAG`, is one byte in front of each message, as in a Merkle tree.

`data` may have any alignment. `digests` is flat, and aligned to 16 bytes.

A small call has a whole warp for its message, to shorten its wait. The rounds are serial, but a
block's message schedule depends on that block alone. So in `hash_message` the lanes load, pad and
expand 32 blocks at once into shared memory, and leave only the rounds to lane 0.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

from numba import cuda

from ..._api.library import cached
from .intrinsics import (
    Table,
    Word,
    address_of,
    byteswap_each,
    device_function,
    load_block,
    store_block,
    unrolled,
)

BLOCK_BYTES = 64
DIGEST_BYTES = 32
_MASK = 0xFFFFFFFF
NO_TAG, LEAF_TAG, NODE_TAG = -1, 0x00, 0x01
#: Padding is at least a marker byte and an 8-byte length.
MIN_PADDING = 9
_WHOLE_WARP = 0xFFFFFFFF
#: A row has four rounds' terms for each lane, so that no two lanes store to one bank.
_ROW_BYTES = 32 * 16
#: The shared memory that each warp needs for `hash_message`.
SCHEDULE_BYTES = 16 * _ROW_BYTES


def _cube_root(n: int) -> int:
    """Rounded down, by Newton's method from above."""
    root = 1 << -(-n.bit_length() // 3)
    while (better := (2 * root + n // root**2) // 3) < root:
        root = better
    return root


_PRIMES = [p for p in range(2, 312) if all(p % q for q in range(2, p))]
#: The first 32 fractional bits of the cube roots, and of the square roots, of the first primes.
K = tuple(_cube_root(p << 96) & _MASK for p in _PRIMES)
INITIAL_STATE = tuple(math.isqrt(p << 64) & _MASK for p in _PRIMES[:8])


# The caller says how words rotate and add, since kernels differ in that. In each sum the term that
# is ready last comes last, which shortens the chain of instructions that wait for each other.
Operation = Callable[..., Any]


def schedule(block: Sequence[Any], rotr: Operation, add: Operation) -> Iterator[Any]:
    """What each of the 64 rounds takes from a block of 16 words, with its constant added."""
    w = list(block)
    for t in range(64):
        if t >= 16:
            sigma0 = rotr(w[t - 15], 7) ^ rotr(w[t - 15], 18) ^ (w[t - 15] >> 3)
            sigma1 = rotr(w[t - 2], 17) ^ rotr(w[t - 2], 19) ^ (w[t - 2] >> 10)
            w.append(add(w[t - 16], sigma0, w[t - 7], sigma1))
        yield K[t] + w[t]


def rounds(
    variables: Sequence[Any], terms: Iterable[Any], rotr: Operation, add: Operation
) -> list[Any]:
    """The eight working variables after a round for each of those terms."""
    a, b, c, d, e, f, g, h = variables
    for term in terms:
        choice = g ^ (e & (f ^ g))
        majority = (a & b) | (c & (a | b))
        t1 = add(term, h, choice, rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25))
        t2 = add(majority, rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22))
        a, b, c, d, e, f, g, h = add(t2, t1), a, b, c, add(d, t1), e, f, g
    return [a, b, c, d, e, f, g, h]


def compress(
    state: Sequence[Any], block: Sequence[Any], rotr: Operation, add: Operation
) -> list[Any]:
    """The state after one more block."""
    variables = rounds(state, schedule(block, rotr, add), rotr, add)
    return [add(old, new) for old, new in zip(state, variables, strict=True)]


@unrolled
def _rounds(state: list[Word], block: list[Word], one: Word) -> list[Word]:
    # Rotations and logic alone fill the integer pipe, while the multiplier's pipe stands idle. So
    # each sum is written `term * one + total`, with a 1 that the compiler cannot see through.
    # The round constants are added plainly: an instruction with a constant would need the 1 in an
    # ordinary register rather than a uniform one, and register bandwidth would be the limit.
    def add(*terms: Any) -> Any:
        return reduce(lambda total, term: term.ptx("mad.lo.u32", one, total), terms)

    return compress(state, block, Word.rotate_right, add)


@device_function
def _compress(state: Any, block: Any) -> Any:
    return _rounds(state, block, cuda.blockDim.z)  # 1, as every launch is one-dimensional


@unrolled
def _zero_block() -> list[int]:
    return [0] * 4


@unrolled
def _big_endian(words: list[Word], skip: Word) -> list[Word]:
    """The 16 words that start `skip` bytes, 0 to 3, into 17. One permutation shifts and swaps."""
    selector = 0x0123 + 0x1111 * skip
    return [words[n].permute(words[n + 1], selector) for n in range(16)]


@device_function
def _load(data: Any, position: int, first: int, count: int) -> Any:
    """The 64 bytes at `position` as big-endian words. Only bytes `first` to `count` are meant.

    They lie in up to five aligned 16-byte blocks. One that holds none of them is not touched.
    """
    skip = (address_of(data) + position) & 15
    start = position - skip
    end = skip + count if count > first else 0
    words = (
        (load_block(data, start) if end > 0 and skip + first < 16 else _zero_block())
        + (load_block(data, start + 16) if end > 16 else _zero_block())
        + (load_block(data, start + 32) if end > 32 else _zero_block())
        + (load_block(data, start + 48) if end > 48 else _zero_block())
        + (load_block(data, start + 64) if end > 64 else _zero_block())
    )
    # Registers cannot be indexed, so each offset of a whole word is a branch.
    if skip < 4:
        return _big_endian(words[0:17], skip)
    if skip < 8:
        return _big_endian(words[1:18], skip - 4)
    if skip < 12:
        return _big_endian(words[2:19], skip - 8)
    return _big_endian(words[3:20], skip - 12)


@unrolled
def _with_tag(block: list[Word], tag: Word) -> list[Word]:
    return [block[0].permute(tag, 0x4210), *block[1:]]


@unrolled
def _with_marker(block: list[Word], count: Word) -> list[Word]:
    """Keep `count` bytes, put 0x80 after them and clear the rest: all of it, if `count` < 0."""
    marked = []
    for n, word in enumerate(block):
        bits = (count << 3) - 32 * n
        reached = (bits >> 31) - 1
        after = (word | 0xFFFFFFFF).ptx("shf.r.clamp.b32", 0, bits)
        marker = after ^ (after >> 1)
        marked.append(((word & ~after) | marker) & reached)
    return marked


@unrolled
def _with_length(block: list[Word], high: Word, low: Word) -> list[Word]:
    return [*block[:14], high, low]


@device_function
def next_block(data: Any, end: int, left: int, size: int, absorbed: int, tag: int) -> Any:
    """The next block of a padded message that ends at `end`, with `left` of `size` bytes to go.

    The sizes count the tag, which stands in for the byte before the message. `left` is negative
    in a block that holds only padding.
    """
    tagged = tag != NO_TAG and left == size
    if left >= BLOCK_BYTES and not tagged:
        # The usual case. Constant bounds remove most of the load's comparisons.
        return _load(data, end - left, 0, BLOCK_BYTES)
    block = _load(data, end - left, 1 if tagged else 0, min(left, BLOCK_BYTES))
    if tagged:
        block = _with_tag(block, tag)
    if left < BLOCK_BYTES:
        block = _with_marker(block, left)
        if left + MIN_PADDING <= BLOCK_BYTES:
            bits = (absorbed + size) * 8
            block = _with_length(block, bits >> 32, bits)
    return block


@device_function
def _hash(data: Any, end: int, size: int, padded: bool, state: Any, absorbed: int, tag: int) -> Any:
    """The state after the message of `size` bytes that ends at `end`."""
    left = size = size + (tag != NO_TAG)
    padding = MIN_PADDING if padded else 0
    while left + padding > 0:
        state = _compress(state, next_block(data, end, left, size, absorbed, tag))
        left -= BLOCK_BYTES
    return state


@device_function
def _store(digests: Any, index: int, state: Any) -> None:
    store_block(digests, index * DIGEST_BYTES, byteswap_each(state[:4]))
    store_block(digests, index * DIGEST_BYTES + 16, byteswap_each(state[4:]))


@cached("sha256-rows")
@cuda.jit
def hash_rows(
    data: Any, row_size: int, padded: bool, digests: Any, state: Any, absorbed: int, tag: int
) -> None:
    """Hash messages of `row_size` bytes, the last of which may be short: one for each thread.

    Without `padded`, rows are whole blocks, and the result is the state from which to go on.
    Rows of 32 bytes may be hashed in place.
    """
    index = cuda.grid(1)
    if index * DIGEST_BYTES >= digests.size:
        return
    end = min((index + 1) * row_size, data.size)
    size = end - index * row_size
    _store(digests, index, _hash(data, end, size, padded, state, absorbed, tag))


@cached("sha256-level")
@cuda.jit
def hash_level(nodes: Any, parents: Any, state: Any) -> None:
    """One level of a Merkle tree: each pair of nodes gives a parent, and an odd one moves up."""
    index = cuda.grid(1)
    pair = 2 * DIGEST_BYTES
    start = index * pair
    if start + pair <= nodes.size:
        _store(parents, index, _hash(nodes, start + pair, pair, True, state, 0, NODE_TAG))
    elif start < nodes.size:
        store_block(parents, index * DIGEST_BYTES, load_block(nodes, start))
        store_block(parents, index * DIGEST_BYTES + 16, load_block(nodes, start + 16))


@cached("sha256-ragged")
@cuda.jit
def hash_ragged(
    data: Any, offsets: Any, taken: Any, digests: Any, state: Any, absorbed: int
) -> None:
    """Hash messages of any sizes. `taken[0]` starts at 0.

    The loop runs over blocks, not messages: a thread that finishes a message takes the next one
    that nobody has, and is back in step with its warp for the very next block. So a long message
    occupies one thread, and the warp's others go on through the short ones.
    """
    count = offsets.size - 1
    index = cuda.grid(1)
    end = left = size = 0
    if index < count:
        end = offsets[index + 1]
        left = size = end - offsets[index]
    current = state
    # Without the vote, the compiler splits this loop in two and parks threads between messages.
    while cuda.any_sync(_WHOLE_WARP, index < count):
        if index < count:
            current = _compress(current, next_block(data, end, left, size, absorbed, NO_TAG))
            left -= BLOCK_BYTES
            if left + MIN_PADDING <= 0:
                _store(digests, index, current)
                current = state
                index = cuda.gridsize(1) + cuda.atomic.add(taken, 0, 1)
                if index < count:
                    end = offsets[index + 1]
                    left = size = end - offsets[index]


@cached("sha256-resume")
@cuda.jit
def resume_hash(data: Any, padded: bool, digest: Any, absorbed: int) -> None:
    """For one thread. As `hash_rows`, from the state that the last slice left in `digest`."""
    state = byteswap_each(load_block(digest, 0) + load_block(digest, 16))
    _store(digest, 0, _hash(data, data.size, data.size, padded, state, absorbed, NO_TAG))


def _sum(*terms: Any) -> Any:
    return reduce(operator.add, terms)


@unrolled
def _store_schedule(schedules: Table, at: Word, block: list[Word]) -> list[Word]:
    terms = list(schedule(block, Word.rotate_right, _sum))
    for row in range(16):
        schedules.set_block(at, row * _ROW_BYTES, terms[4 * row : 4 * row + 4])
    return []


@unrolled
def _sixteen_rounds(schedules: Table, at: Word, variables: list[Word]) -> list[Word]:
    """A loop of these fits the instruction cache. No other warp is there to hide its misses."""
    terms = [term for row in range(4) for term in schedules.block(at, row * _ROW_BYTES)]
    return rounds(variables, terms, Word.rotate_right, _sum)


@unrolled
def _add_each(state: list[Word], variables: list[Word]) -> list[Word]:
    return [old + new for old, new in zip(state, variables, strict=True)]


@device_function
def hash_message(schedules: Any, start: int, data: Any, state: Any) -> Any:
    """In lane 0, the final state for all of `data`, given the initial one. A whole warp calls it.

    The warp has `schedules` to itself for `SCHEDULE_BYTES` from `start`.
    """
    lane, size = cuda.threadIdx.x & 31, data.size
    blocks = (size + MIN_PADDING + BLOCK_BYTES - 1) // BLOCK_BYTES
    for first in range(0, blocks, 32):
        if first + lane < blocks:
            left = size - (first + lane) * BLOCK_BYTES
            _store_schedule(
                schedules, start + 16 * lane, next_block(data, size, left, size, 0, NO_TAG)
            )
        cuda.syncwarp()
        if lane == 0:
            for column in range(start, start + 16 * min(blocks - first, 32), 16):
                variables = state
                for at in range(column, column + SCHEDULE_BYTES, 4 * _ROW_BYTES):
                    variables = _sixteen_rounds(schedules, at, variables)
                state = _add_each(state, variables)
        cuda.syncwarp()
    return state
