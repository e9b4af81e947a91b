"""Counter mode (SP 800-38A, section 6.5).

Counters that differ only in the last byte share most of their first two rounds. A warp takes a
*group* of 256 blocks at a time, eight for each lane. The last byte wraps somewhere within it, so a
block picks one of two shared beginnings, and the second one serves the next group too. GCM's
counter can be secret, so where it wraps decides no branch and no address.

A counter is two uint64s, the high and low halves of a big-endian number.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from ..._api.library import cached
from .aes import begin_blocks, fill_tables, finish_block
from .intrinsics import (
    ZERO,
    Word,
    address_of,
    block_of_lane,
    byteswap_each,
    computed_once,
    device_function,
    join_words,
    load_block,
    store_block,
    store_bytes,
    straddle,
    unrolled,
)

#: A row is a block for each lane.
ROW_BYTES = 32 * 16
GROUP_BYTES = 256 * 16
KEEP_ALL = 0xFFFFFFFF
#: The most groups in a warp's share, so that the size of a run fits one register.
MOST_GROUPS = 1 << 19


@device_function
def counter_of(block: Any, steps: int) -> Any:
    """A block as a counter, with `steps` added to its last word alone."""
    a, b, c, d = byteswap_each(block)
    return join_words(a, b), join_words(c, d + steps)


@device_function
def _counter_block(counter: Any, steps: int, last_word_only: bool) -> Any:
    high, low = counter
    moved = low + np.uint64(steps)
    if not last_word_only:
        high, low = high + np.uint64(moved < low), moved
    return byteswap_each((high >> 32, high, low >> 32, moved))


@unrolled
def _pick(before: list[Word], after: list[Word], last_byte: Word) -> list[Word]:
    """`after` if the last byte has passed 255, else `before`."""
    selector = (last_byte >> 8) * 0x4444 + 0x3210
    return [a.permute(b, selector) for a, b in zip(before, after, strict=True)]


@unrolled
def _combine(data: list[Word], stream: list[Word], keep: Word) -> list[Word]:
    return [(a ^ b) & keep for a, b in zip(data, stream, strict=True)]


@device_function
def _reduced(number: int, by: int) -> Any:
    """`max(number - by, 0)`, which numba would work out in pairs of registers."""
    return np.uint32(max(np.uint32(number), np.uint32(by)) - by)


@device_function
def _is_last_lane(at: int) -> bool:
    """A place in a group tells whose it is, so the lane's number needs no register of its own."""
    return at & ROW_BYTES - 16 == ROW_BYTES - 16


@device_function
def _shifted(previous: Any, block: Any, skip: int, at: int) -> Any:
    """The aligned block in which this lane's begins, `skip` bytes in. A whole warp calls it.

    Storing byte by byte would take half as long again as the cipher. So each lane gets the start of
    its aligned block from the lane before it, and lane 0 gets it from the `previous` row.
    """
    earlier = block_of_lane(previous if _is_last_lane(at) else block, (at >> 4) - 1 & 31)
    return straddle(earlier, block, 16 - skip)


@device_function
def xor_run(
    tables: Any,
    keys: Any,
    rounds: int,
    counter: Any,
    steps: int,
    last_word_only: bool,
    source: Any,
    source_at: int,
    target: Any,
    target_at: int,
    size: int,
    keep: int,
) -> None:
    """XOR a run of `size` bytes with its key stream. A whole warp calls it.

    The run starts at `source_at` and `target_at`, with `counter` plus `steps`, which is a multiple
    of 256. `keep` masks each word of the result.

    A block of 32 warps has 64 registers for each thread, and this takes nearly all. What did not
    fit would go to local memory, which is never wiped. So values are advanced in place, and are
    single words wherever they can be. `tests/crypto/test_cubins.py` checks that they still fit.
    """
    lane = cuda.threadIdx.x & 31
    source_skip = computed_once(address_of(source) + source_at & 15)
    skip = computed_once(address_of(target) + target_at & 15)
    first_byte = computed_once(counter[1] & np.uint64(255))
    after = begin_blocks(tables, lane, keys, _counter_block(counter, steps, last_word_only))
    # From here on, these are the aligned blocks in which the group begins.
    source_at, target_at = source_at - source_skip, target_at - skip
    # What lies before the run's first block is another warp's, or not the message's at all.
    whole_start = computed_once(16 if skip else 0)
    data, size, at = ZERO, computed_once(size), computed_once(16 * lane)
    while size:
        # One word of `steps` is enough if there is no carry.
        steps = computed_once(steps + 256) if last_word_only else steps + 256
        before, after = (
            after,
            begin_blocks(tables, lane, keys, _counter_block(counter, steps, last_word_only)),
        )
        # The rounds keep the integer pipe nearly full, so all that can be is worked out here. Below
        # these places a lane has a block; has one that reaches into a second aligned block of the
        # source; and has a whole aligned block of the target.
        stop = computed_once(min(size, GROUP_BYTES))
        straddling_stop = computed_once(_reduced(stop + source_skip, 16) if source_skip else 0)
        whole_stop = computed_once(_reduced(stop + skip, 15))
        size = computed_once(size - stop)
        at = computed_once(at & ROW_BYTES - 1)
        # Every lane goes through every row, even past the end, so that they can shuffle.
        while at & ~(ROW_BYTES - 1) < stop:
            previous, data, high = data, ZERO, ZERO
            # The loads come first, so that the rounds hide their latency.
            if at < stop:
                data = load_block(source, source_at + at)
            if at < straddling_stop:
                high = load_block(source, source_at + at + 16)
            last_byte = first_byte + (at >> 4)
            begun = _pick(before, after, last_byte)
            stream = finish_block(tables, lane, keys, rounds, begun, last_byte)
            data = _combine(
                straddle(data, high, source_skip) if source_skip else data, stream, keep
            )
            block = _shifted(previous, data, skip, at) if skip else data
            if whole_start <= at < whole_stop:
                store_block(target, target_at + at, block)
            elif at < np.uint32(stop + skip):
                # All of this depends on `at`. Else it would be worked out before the loop, and
                # take up registers throughout.
                is_first = at < whole_start
                start = computed_once(skip if is_first else at)
                count = computed_once(min(np.uint32(stop + skip), np.uint32(at + 16)) - start)
                part = data if is_first else block
                store_bytes(target, target_at + start, part, count)
            at = np.uint32(at + ROW_BYTES)
        # The last lane of the last row may have bytes left for one more aligned block.
        start = computed_once(at - 16 * 31)
        if not size and _is_last_lane(at) and start < np.uint32(stop + skip):
            count = computed_once(stop + skip - start)
            part = straddle(data, data, stop - start - count & 15)
            store_bytes(target, target_at + start, part, count)
        source_at, target_at = source_at + GROUP_BYTES, target_at + GROUP_BYTES
        whole_start = np.uint32(0)


@cached("aes_ctr")
@cuda.jit(launch_bounds=1024)
def aes_ctr(keys: Any, rounds: int, counter: Any, source: Any, target: Any, layout: Any) -> None:
    tables = cuda.shared.array(0, type(layout))
    fill_tables(tables)
    # In 32 bits. A wider division is a subroutine, after which the assembler no longer keeps the
    # tables' address in a uniform register, and spends an addition on every lookup.
    groups, warps = (source.size + GROUP_BYTES - 1) // GROUP_BYTES, cuda.gridsize(1) >> 5
    share = np.int64(np.uint32(groups + warps - 1) // np.uint32(warps)) * GROUP_BYTES
    begin = (cuda.grid(1) >> 5) * share
    size = min(share, source.size - begin)
    if size > 0:
        xor_run(
            tables, keys, rounds, counter, begin >> 4, False,
            source, begin, target, begin, size, KEEP_ALL,
        )  # fmt: skip
