"""Galois/Counter Mode (SP 800-38D, section 7) for a batch of messages.

    encryption: begin, gctr, ghash, write_tags
    decryption: begin, ghash, compare_tags, gctr

A tag is a sum: the encrypted first counter, plus each block of associated data, ciphertext and
lengths times a power of the hash key H. So any warp can add any run of blocks to it, in any order.
`wipe` ends both sequences.

*Extents* say where a batch's strings are, as `(offsets, width)`: n + 1 offsets and a width of 0, or
no offsets and the width of all. Ciphertexts have the plaintexts' extents and a `gap` for each tag.

*Shares.* Picture the messages end to end on a line, with some room after each for its fixed
costs. Every warp takes an equal share of the line, be that many messages or part of one.

`secrets` holds, as blocks: H^2 to H^33; H^1, H^2, H^4 and so on; and for each message its first
counter J0 and the sum that becomes its tag.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from ..._api.library import cached
from .aes import encrypt_block, fill_tables
from .ctr import GROUP_BYTES, KEEP_ALL, ROW_BYTES, counter_of, xor_run
from .ghash import fill_table, horner, lengths_block, multiply, power, sum_of_lanes
from .intrinsics import (
    ZERO,
    address_of,
    byteswap,
    computed_once,
    device_function,
    join_words,
    load_block,
    load_bytes,
    load_unaligned,
    store_block,
    store_bytes,
    xor_each,
)

TAG_BYTES = 16
POWERS = 32 + 40  # enough squarings for 16 TiB
SQUARES_AT = 16 * 32
H_32_AT = 16 * 30
#: In `begin`, messages start at a warp of their own, so that they do not wait for the powers.
FIRST_MESSAGE_TASK = 96

#: On gctr's line a step is a group. A message's last group may be short.
GCTR_ROOM = 1
#: On ghash's line a step is a block. Adding up a warp's lanes costs about as much as this many.
GHASH_ROOM = 256
#: The most warps in a block of a kernel that calls `multiply`. With more it would run out of
#: registers, and keep secrets in local memory.
MULTIPLYING_WARPS = 16


def secrets_size(count: int) -> int:
    return 16 * POWERS + 32 * count


@device_function
def _counter_at(message: int) -> int:
    return 16 * POWERS + 32 * message


@device_function
def _sum_at(message: int) -> int:
    return 16 * POWERS + 32 * message + 16


@device_function
def _start(extents: Any, message: int) -> Any:
    offsets, width = extents
    return offsets[message] if offsets.size else message * width


@device_function
def _size(extents: Any, message: int) -> Any:
    return _start(extents, message + 1) - _start(extents, message)


@device_function
def _share(extents: Any, count: int, step: int, room: int) -> Any:
    """Where this warp's share of the line begins and ends, and the message in which it begins."""
    warps = cuda.gridsize(1) >> 5
    length = max(room, (_start(extents, count) // step + room * count + warps - 1) // warps)
    begin = length * (cuda.grid(1) >> 5)
    low, high = 0, count
    while high - low > 1:
        middle = (low + high) >> 1
        if _start(extents, middle) // step + room * middle <= begin:
            low = middle
        else:
            high = middle
    return begin, begin + length, low


@device_function
def _first_counter(hash_key: Any, nonces: Any, start: int, size: int) -> Any:
    """J0, as in section 7.1, step 2."""
    if size == 12:
        a, b, c, _ = load_bytes(nonces, start, 12)
        return a, b, c, byteswap(1)
    total = ZERO
    for at in range(0, size + 16, 16):
        if at < size:
            block = load_bytes(nonces, start + at, min(size - at, 16))
        else:
            block = lengths_block(0, size)
        total = multiply(xor_each(total, block), hash_key)
    return total


@cached("gcm_begin")
@cuda.jit(launch_bounds=(32 * MULTIPLYING_WARPS, 1))
def begin(
    keys: Any,
    rounds: int,
    secrets: Any,
    count: int,
    nonces: Any,
    nonce_extents: Any,
    associated_extents: Any,
    extents: Any,
    layout: Any,
) -> None:
    """Fill `secrets`. Each sum starts with the two terms that do not depend on the data."""
    tables = cuda.shared.array(0, type(layout))
    fill_tables(tables)
    lane = cuda.threadIdx.x & 31
    hash_key = encrypt_block(tables, lane, keys, rounds, ZERO)
    task = cuda.grid(1)
    if task < POWERS:
        # No run of blocks is followed by more than this many, so higher powers are never read.
        most_blocks = (_start(extents, count) + _start(associated_extents, count)) // 16 + 2
        exponent = task + 2 if task < 32 else 1 << task - 32
        if task < 32 or exponent <= most_blocks:
            store_block(secrets, 16 * task, power(hash_key, exponent))
    if task < FIRST_MESSAGE_TASK:
        task += cuda.gridsize(1)
    message = computed_once(task - FIRST_MESSAGE_TASK)
    while message < count:
        counter = _first_counter(
            hash_key, nonces, _start(nonce_extents, message), _size(nonce_extents, message)
        )
        store_block(secrets, _counter_at(message), counter)
        mask = encrypt_block(tables, lane, keys, rounds, counter)
        lengths = lengths_block(_size(associated_extents, message), _size(extents, message))
        store_block(secrets, _sum_at(message), xor_each(mask, multiply(lengths, hash_key)))
        message = computed_once(message + cuda.gridsize(1))


@cached("gcm_gctr")
@cuda.jit(launch_bounds=1024)
def gctr(
    keys: Any,
    rounds: int,
    secrets: Any,
    count: int,
    extents: Any,
    blocks_before: int,
    source: Any,
    source_gap: int,
    target: Any,
    target_gap: int,
    forged: Any,
    layout: Any,
) -> None:
    """Encrypt or decrypt. If `forged` is not empty, the messages that it marks become zeros."""
    tables = cuda.shared.array(0, type(layout))
    fill_tables(tables)
    share_begin, share_end, first_message = _share(extents, count, GROUP_BYTES, GCTR_ROOM)
    place = _start(extents, first_message) // GROUP_BYTES + GCTR_ROOM * first_message
    # The cipher leaves few registers, and what does not fit there would go to local memory, with
    # the counter. So only two words last from one message to the next: its index, and how many
    # steps there are from its place to the end of the share.
    message, steps = np.uint32(first_message), np.uint32(share_end - place)
    begin = GROUP_BYTES * (share_begin - place)
    while steps and message < count:
        start, stop = _start(extents, message), _start(extents, message + 1)
        size = min(GROUP_BYTES * steps, stop - start) - begin
        length = stop // GROUP_BYTES - start // GROUP_BYTES + GCTR_ROOM
        steps = computed_once(max(steps - length, 0))
        first_counter = load_block(secrets, _counter_at(message))
        counter = counter_of(first_counter, 1 + blocks_before + (begin >> 4))
        keep = 0 if forged.size and forged[message] else KEEP_ALL
        source_at = start + begin + message * source_gap
        target_at = start + begin + message * target_gap
        if size > 0:
            xor_run(
                tables, keys, rounds, counter, 0, True,
                source, source_at, target, target_at, size, keep,
            )  # fmt: skip
        message, begin = computed_once(message + 1), 0


@device_function
def _four_blocks(data: Any, at: int, step: int) -> Any:
    """It takes several loads in flight for each lane to keep the memory busy."""
    if (address_of(data) + at) & 15 == 0:
        return (
            load_block(data, at),
            load_block(data, at + step),
            load_block(data, at + 2 * step),
            load_block(data, at + 3 * step),
        )
    return (
        load_unaligned(data, at, 16),
        load_unaligned(data, at + step, 16),
        load_unaligned(data, at + 2 * step, 16),
        load_unaligned(data, at + 3 * step, 16),
    )


@device_function
def _hash_every(table: Any, data: Any, at: int, end: int, step: int) -> Any:
    """Horner's rule over a block in every `step` bytes. Also says where the last of them is."""
    lane = cuda.threadIdx.x & 31
    total = ZERO
    if at < end:
        total = load_bytes(data, at, min(end - at, 16))
    while at + 4 * step + 16 <= end:
        total = horner(table, lane, total, _four_blocks(data, at + step, step))
        at += 4 * step
    while at + step < end:
        at += step
        total = horner(table, lane, total, (load_bytes(data, at, min(end - at, 16)),))
    return total, at


@device_function
def _add_to_sum(secrets: Any, message: int, total: Any, blocks_after: int) -> None:
    """`total` is what a run would add if only the lengths followed it."""
    square_at = SQUARES_AT
    while blocks_after:
        if blocks_after & 1:
            total = multiply(total, load_block(secrets, square_at))
        blocks_after >>= 1
        square_at += 16
    halves, sum_at = secrets.view(np.uint64), _sum_at(message) // 8
    cuda.atomic.xor(halves, sum_at, join_words(total[1], total[0]))
    cuda.atomic.xor(halves, sum_at + 1, join_words(total[3], total[2]))


@cached("gcm_ghash")
@cuda.jit(launch_bounds=32 * MULTIPLYING_WARPS)
def ghash(
    secrets: Any, count: int, data: Any, extents: Any, gap: int, following: Any, layout: Any
) -> None:
    """Add a string to each message's sum. Each lane of a warp takes every 32nd block of a run.

    `following` has the extents of all that is hashed between that string and the lengths.
    """
    table, lane = cuda.shared.array(0, type(layout)), cuda.threadIdx.x & 31
    fill_table(table, load_block(secrets, H_32_AT))
    share_begin, share_end, first_message = _share(extents, count, 16, GHASH_ROOM)
    for message in range(first_message, count):
        start, size = _start(extents, message), _size(extents, message)
        place = start // 16 + GHASH_ROOM * message
        if place >= share_end:
            break
        begin, end = 16 * max(share_begin - place, 0), min(16 * (share_end - place), size)
        if begin >= end:
            continue
        start += message * gap
        total, last = _hash_every(table, data, start + begin + 16 * lane, start + end, ROW_BYTES)
        blocks_after = max(start + end - 1 - last, 0) >> 4
        total = sum_of_lanes(multiply(total, load_block(secrets, 16 * blocks_after)))
        if lane == 0:
            blocks_after = (size - end + 15) // 16 + (_size(following, message) + 15) // 16
            _add_to_sum(secrets, message, total, blocks_after)


@cached("gcm_ghash_short")
@cuda.jit(launch_bounds=32 * MULTIPLYING_WARPS)
def ghash_short(
    secrets: Any, count: int, data: Any, extents: Any, gap: int, following: Any, layout: Any
) -> None:
    """As `ghash`, with a thread for each string. Adding up lanes would take longer than hashing."""
    table = cuda.shared.array(0, type(layout))
    fill_table(table, load_block(secrets, SQUARES_AT))
    for message in range(cuda.grid(1), count, cuda.gridsize(1)):
        start = _start(extents, message) + message * gap
        total, _ = _hash_every(table, data, start, start + _size(extents, message), 16)
        total = horner(table, cuda.threadIdx.x & 31, total, (ZERO, ZERO))
        _add_to_sum(secrets, message, total, (_size(following, message) + 15) // 16)


@device_function
def _tag_at(extents: Any, message: int) -> Any:
    return _start(extents, message + 1) + message * TAG_BYTES


@cached("gcm_write_tags")
@cuda.jit
def write_tags(secrets: Any, count: int, sealed: Any, extents: Any) -> None:
    message = cuda.grid(1)
    if message < count:
        tag = load_block(secrets, _sum_at(message))
        store_bytes(sealed, _tag_at(extents, message), tag, TAG_BYTES)


@cached("gcm_compare_tags")
@cuda.jit
def compare_tags(secrets: Any, count: int, sealed: Any, extents: Any, forged: Any) -> None:
    """The time that it takes does not depend on where the tags differ."""
    message = cuda.grid(1)
    if message < count:
        given = load_bytes(sealed, _tag_at(extents, message), TAG_BYTES)
        a, b, c, d = xor_each(given, load_block(secrets, _sum_at(message)))
        forged[message] = (a | b | c | d) != 0


@cached("gcm_wipe")
@cuda.jit
def wipe(secrets: Any) -> None:
    at = 16 * cuda.grid(1)
    if at < secrets.size:
        store_block(secrets, at, ZERO)
