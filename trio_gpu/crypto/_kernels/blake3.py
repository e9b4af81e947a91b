"""BLAKE3 of a batch of messages: one launch for all their chunks, then one for every four levels.

In each launch a thread makes one node, which covers one tile of its message: see `tiles.py`. A node
that covers the whole message goes to `digests`, and any other to `nodes`, for the next launch.
BLAKE3 splits a message at the largest power of two of chunks, so every such tile is a subtree.

`flags` has `ROOT` unless the messages are themselves subtrees of a longer one. `nodes` and
`digests` are flat, and aligned to 16 bytes.

A node's value is 8 little-endian words. The root's are the digest. `key` is `IV` and `flags` is 0
for the plain hash; for the keyed hash they are the key's words and `KEYED_HASH`.
"""

from __future__ import annotations

from typing import Any

from numba import cuda, int32, uint32

from ..._api.library import cached
from .intrinsics import (
    ZERO,
    Word,
    address_of,
    device_function,
    load_block,
    load_bytes,
    store_block,
    unrolled,
)
from .sha256 import INITIAL_STATE
from .tiles import find_tile, first_tile, size_of, tiles_in

BLOCK_BYTES, CHUNK_BYTES, NODE_BYTES, KEY_BYTES = 64, 1024, 32, 32
IV = INITIAL_STATE
CHUNK_START, CHUNK_END, PARENT, ROOT, KEYED_HASH = 1, 2, 4, 8, 16

_ROUNDS = 7
#: The four words of the state that each G mixes: the columns, and then the diagonals.
_QUARTERS = [
    [4 * row + (column + slant * row) % 4 for row in range(4)]
    for slant in (0, 1)
    for column in range(4)
]
_PERMUTATION = (2, 6, 3, 10, 7, 0, 4, 13, 1, 11, 12, 5, 9, 14, 15, 8)

_LANES, _WHOLE_WARP = 32, 0xFFFFFFFF
#: The longest message that `hash_in_warp` takes.
WARP_BYTES = 2 * _LANES * CHUNK_BYTES
#: The levels that one thread of `hash_parents` climbs. Its stack has a node for each.
LEVELS = 4
_FAN_IN = 1 << LEVELS


@unrolled
def _rounds(value: list[Word], block: list[Word], last_row: list[Word], one: Word) -> list[Word]:
    # As in SHA-256, logic and rotations fill the integer pipe, so sums go to the multiplier's, as
    # `term * one + total`. Constants are added plainly, for the reason that is given there.
    def add(total: Word | int, term: Word) -> Word:
        return term + total if isinstance(total, int) else term.ptx("mad.lo.u32", one, total)

    v: list[Any] = [*value, *IV[:4], *last_row]
    for _ in range(_ROUNDS):
        words = iter(block)
        for a, b, c, d in _QUARTERS:
            for first_turn, second_turn in (16, 12), (8, 7):
                v[a] = add(add(v[a], next(words)), v[b])
                v[d] = (v[d] ^ v[a]).rotate_right(first_turn)
                v[c] = add(v[c], v[d])
                v[b] = (v[b] ^ v[c]).rotate_right(second_turn)
        block = [block[n] for n in _PERMUTATION]
    return [v[n] ^ v[n + 8] for n in range(8)]


@device_function
def _compress(value: Any, block: Any, counter: int, length: int, flags: int) -> Any:
    last_row = uint32(counter), uint32(counter >> 32), uint32(length), uint32(flags)
    return _rounds(value, block, last_row, cuda.blockDim.z)  # 1, as every launch is one-dimensional


@unrolled
def _shifted(words: list[Word], skip: Word) -> list[Word]:
    """The 16 words that start `skip` bytes, modulo 4, into 17."""
    return [words[n].funnel_right(words[n + 1], skip << 3) for n in range(16)]


@device_function
def _skipping(words: Any, skip: int) -> Any:
    """The 16 words that start `skip` bytes, 0 to 15, into 20."""
    # Registers cannot be indexed, so each offset of a whole word is a branch.
    if skip < 4:
        return _shifted(words[0:17], skip)
    if skip < 8:
        return _shifted(words[1:18], skip)
    if skip < 12:
        return _shifted(words[2:19], skip)
    return _shifted(words[3:20], skip)


@device_function
def _load(data: Any, aligned: int, skip: int) -> Any:
    """The 64 bytes that start `skip` bytes after an address that is a multiple of 16."""
    words = (
        load_block(data, aligned)
        + load_block(data, aligned + 16)
        + load_block(data, aligned + 32)
        + load_block(data, aligned + 48)
    )
    return _skipping(words + load_block(data, aligned + 64), skip) if skip else words


@device_function
def _load_part(data: Any, start: int, count: int) -> Any:
    return load_bytes(data, start, min(count, 16)) if count > 0 else ZERO


@device_function
def _load_last(data: Any, start: int, count: int) -> Any:
    """Fewer than 64 bytes, padded with zeros."""
    return (
        _load_part(data, start, count)
        + _load_part(data, start + 16, count - 16)
        + _load_part(data, start + 32, count - 32)
        + _load_part(data, start + 48, count - 48)
    )


@device_function
def chunk_value(data: Any, start: int, size: int, number: int, key: Any, flags: int) -> Any:
    """The value of a message's chunk `number`: `size` bytes, 0 to 1,024, at any alignment.

    `flags` has `ROOT` if the chunk is the whole message.
    """
    skip = int32(address_of(data) + start & 15)
    aligned, left = start - skip, int32(size)
    value, block_flags = key, int32(flags & KEYED_HASH | CHUNK_START)
    # With its test anywhere but at the end, the compiler would make two copies of this loop's body.
    while True:
        if left >= BLOCK_BYTES:
            block, length = _load(data, aligned, skip), int32(BLOCK_BYTES)
        else:
            block, length = _load_last(data, aligned + skip, left), left
        if left <= BLOCK_BYTES:
            block_flags = int32(block_flags | flags | CHUNK_END)
        value = _compress(value, block, number, length, block_flags)
        aligned, left = aligned + BLOCK_BYTES, int32(left - BLOCK_BYTES)
        block_flags = int32(block_flags & ~CHUNK_START)
        if left <= 0:
            return value


@device_function
def parent_value(left: Any, right: Any, key: Any, flags: int) -> Any:
    return _compress(key, left + right, 0, BLOCK_BYTES, flags | PARENT)


@device_function
def _from_lane_above(value: Any, distance: int) -> Any:
    for _ in range(8):
        word = uint32(cuda.shfl_down_sync(_WHOLE_WARP, int32(value[0]), distance))
        value = value[1:] + (word,)  # noqa: RUF005, as numba has no starred tuples
    return value


@device_function
def hash_in_warp(data: Any, start: int, size: int, key: Any, flags: int) -> Any:
    """The digest of `size` bytes, 0 to `WARP_BYTES`, at any alignment. Only lane 0 gets it.

    All 32 lanes call it together, with the same arguments. Each hashes a chunk, or two neighbours
    if there are more than 32, and then the tree is built by shuffles, a level at a time.
    """
    chunks = max((size + CHUNK_BYTES - 1) // CHUNK_BYTES, 1)
    each = 1 if chunks <= _LANES else 2
    first = cuda.laneid * each
    left = right = key
    for number in range(min(first + each, chunks) - 1, first - 1, -1):
        at, root = number * CHUNK_BYTES, ROOT if chunks == 1 else 0
        right = left
        left = chunk_value(data, start + at, min(size - at, CHUNK_BYTES), number, key, flags | root)
    width = 1
    while width < chunks:
        if width >= each:
            right = _from_lane_above(left, width >> (each - 1))
        # A subtree with nothing to its right moves up as it is.
        if first + width < chunks:
            left = parent_value(left, right, key, flags | (ROOT if 2 * width >= chunks else 0))
        width *= 2
    return left


@device_function
def _store(nodes: Any, index: int, value: Any) -> None:
    store_block(nodes, index * NODE_BYTES, value[:4])
    store_block(nodes, index * NODE_BYTES + 16, value[4:])


@device_function
def _take(nodes: Any, index: int, flags: int) -> Any:
    """Every node is read once. Those of a keyed hash are secret, so they are wiped as they go."""
    value = load_block(nodes, index * NODE_BYTES) + load_block(nodes, index * NODE_BYTES + 16)
    if flags & KEYED_HASH:
        _store(nodes, index, ZERO + ZERO)
    return value


@cached("blake3-chunks")
@cuda.jit
def hash_chunks(
    data: Any,
    starts: Any,
    first_chunk: int,
    extents: Any,
    tiling: Any,
    key: Any,
    flags: int,
    nodes: Any,
    digests: Any,
) -> None:
    """Messages lie at `starts` from `data`, at any alignment. If that is empty, they are its rows.

    Each message's chunks are counted from `first_chunk`.
    """
    tile = cuda.grid(1)
    message, chunk = find_tile(extents, tiling, tile)
    if message * NODE_BYTES >= digests.size:
        return
    size = size_of(extents, message)
    chunks = tiles_in(size, tiling)
    if chunk >= chunks:
        return
    start, before = starts[message] if starts.size else message * size, chunk * CHUNK_BYTES
    length, flags = min(size - before, CHUNK_BYTES), flags if chunks == 1 else flags & ~ROOT
    value = chunk_value(data, start + before, length, first_chunk + chunk, key, flags)
    if chunks == 1:
        _store(digests, message, value)
    else:
        _store(nodes, tile, value)


@device_function
def _subtree(nodes: Any, first: int, count: int, key: Any, flags: int) -> Any:
    """The node above `count` neighbours, 1 to `_FAN_IN`. Only that one gets `ROOT` from `flags`.

    Each 1 in a node's index stands for a subtree that waits on the stack. The node completes those
    of its trailing ones, and the last node completes them all.
    """
    # Registers cannot be indexed, so the whole stack moves.
    top = second = third = fourth = value = key
    for index in range(count):
        top, second, third, fourth = value, top, second, third
        value, last = _take(nodes, first + index, flags), index == count - 1
        merges = cuda.popc(index if last else index & ~(index + 1))
        for still in range(merges, 0, -1):
            value = parent_value(top, value, key, flags if last and still == 1 else flags & ~ROOT)
            top, second, third = second, third, fourth
    return value


@cached("blake3-parents")
@cuda.jit
def hash_parents(
    below: Any,
    tiling_below: Any,
    extents: Any,
    tiling: Any,
    key: Any,
    flags: int,
    nodes: Any,
    digests: Any,
) -> None:
    """Climb `LEVELS` from the nodes `below`."""
    tile = cuda.grid(1)
    message, group = find_tile(extents, tiling, tile)
    if message * NODE_BYTES >= digests.size:
        return
    count, before = tiles_in(size_of(extents, message), tiling_below), group * _FAN_IN
    if count == 1 or before >= count:
        return
    whole, first = count <= _FAN_IN, first_tile(extents, tiling_below, message) + before
    flags = flags if whole else flags & ~ROOT
    value = _subtree(below, first, min(count - before, _FAN_IN), key, flags)
    if whole:
        _store(digests, message, value)
    else:
        _store(nodes, tile, value)
