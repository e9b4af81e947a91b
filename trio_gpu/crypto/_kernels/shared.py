"""Kernels that serve many small calls in one launch, with a warp for each.

Their first argument is the address of a table, whose layout `_call_table.pyx` gives. A call's
key is in the first 32 bytes of its entry. The reply takes its place, so the key is gone from there
as soon as the call has been served. Round keys and hash keys are only ever in registers.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda

from ..._api.library import cached
from .._call_table import ENTRY_BYTES, FIRST_ENTRY, PARAMETER_BYTES
from .aes import encrypt_block, expand_key, fill_tables
from .blake3 import hash_in_warp
from .ctr import KEEP_ALL, counter_of, xor_run
from .gcm import TAG_BYTES
from .ghash import hash_in_lanes, powers_in_lanes
from .intrinsics import (
    ZERO,
    address_of,
    bytes_at,
    byteswap,
    byteswap_each,
    device_function,
    join_words,
    load_block,
    load_bytes,
    store_block,
    store_bytes,
    xor_each,
)
from .sha256 import SCHEDULE_BYTES, hash_message

#: The warps in a block. For SHA-256 each has shared memory of its own, and four fit every card.
WARPS, SHA256_WARPS = 8, 4
#: A multiprocessor need hold only one block. Aiming for more, the assembler would save registers by
#: keeping secrets in local memory.
_ONE_BLOCK = (32 * WARPS, 1)
#: The parameters after the key: four words of options, and then a counter.
_OPTIONS_AT, _COUNTER_AT = 32, 48


@device_function
def _count(table: int) -> Any:
    return load_block(bytes_at(table, FIRST_ENTRY), 0)[0]


@device_function
def _entry_address(table: int) -> Any:
    """The address of this warp's entry."""
    return table + FIRST_ENTRY + (cuda.grid(1) >> 5) * ENTRY_BYTES


@device_function
def _pair(entry: Any, number: int) -> Any:
    a, b, c, d = load_block(entry, PARAMETER_BYTES + 16 * number)
    return np.int64(join_words(b, a)), np.int64(join_words(d, c))


@device_function
def _fields(entry: Any) -> Any:
    """Extra, origin, source, target, destination and size."""
    return _pair(entry, 0) + _pair(entry, 1) + _pair(entry, 2)


@device_function
def _key(entry: Any) -> Any:
    return load_block(entry, 0) + load_block(entry, 16)


@device_function
def _move(source: Any, target: Any) -> None:
    """Copy bytes, unless they are there already. A whole warp calls it."""
    size = source.size
    if address_of(source) != address_of(target):
        for at in range(16 * (cuda.threadIdx.x & 31), size, 16 * 32):
            count = min(size - at, 16)
            store_bytes(target, at, load_bytes(source, at, count), count)
    cuda.syncwarp()


@device_function
def _reply(entry: Any, words: Any) -> None:
    cuda.syncwarp()  # every lane has read the key by now
    if cuda.threadIdx.x & 31 == 0:
        store_block(entry, 0, words[:4])
        store_block(entry, 16, words[4:])


@cached("shared-sha256")
@cuda.jit(launch_bounds=32 * SHA256_WARPS)
def shared_sha256(table: int) -> None:
    """In place of a key it takes the initial state, and it replies with the digest."""
    schedules = cuda.shared.array(0, np.uint8)
    if cuda.grid(1) >> 5 >= _count(table):
        return
    entry = bytes_at(_entry_address(table), ENTRY_BYTES)
    state = _key(entry)
    _, origin, source, _, _, size = _fields(entry)
    data = bytes_at(source, size)
    _move(bytes_at(origin, size), data)
    state = hash_message(schedules, (cuda.threadIdx.x >> 5) * SCHEDULE_BYTES, data, state)
    _reply(entry, byteswap_each(state))


@cached("shared-blake3")
@cuda.jit(launch_bounds=32 * WARPS)
def shared_blake3(table: int) -> None:
    """Its one option is the flags, and it replies with the digest."""
    if cuda.grid(1) >> 5 >= _count(table):
        return
    entry = bytes_at(_entry_address(table), ENTRY_BYTES)
    key, flags = _key(entry), load_block(entry, _OPTIONS_AT)[0]
    _, origin, source, _, _, size = _fields(entry)
    data = bytes_at(source, size)
    _move(bytes_at(origin, size), data)
    _reply(entry, hash_in_warp(data, 0, size, key, flags))


@device_function
def _tables_if_needed(tables: Any, table: int) -> bool:
    """Says whether this warp has a call. Every thread of the block must call it."""
    count = _count(table)
    if cuda.blockIdx.x * WARPS < count:
        fill_tables(tables)
    return bool(cuda.grid(1) >> 5 < count)


@cached("shared-aes-ctr")
@cuda.jit(launch_bounds=_ONE_BLOCK)
def shared_aes_ctr(table: int, layout: Any) -> None:
    """Its one option is the number of rounds."""
    tables = cuda.shared.array(0, type(layout))
    if not _tables_if_needed(tables, table):
        return
    entry = bytes_at(_entry_address(table), ENTRY_BYTES)
    key, rounds = _key(entry), load_block(entry, _OPTIONS_AT)[0]
    counter = counter_of(load_block(entry, _COUNTER_AT), 0)
    _, origin, source, target, destination, size = _fields(entry)
    keys = expand_key(tables, cuda.threadIdx.x & 31, key, rounds)
    data, output = bytes_at(source, size), bytes_at(target, size)
    _move(bytes_at(origin, size), data)
    xor_run(tables, keys, rounds, counter, 0, False, data, 0, output, 0, size, KEEP_ALL)
    _reply(entry, ZERO + ZERO)
    _move(output, bytes_at(destination, size))


@cached("shared-aes-gcm")
@cuda.jit(launch_bounds=_ONE_BLOCK)
def shared_aes_gcm(table: int, layout: Any) -> None:
    """Its options are the rounds, whether to decrypt, and the sizes of the two parts of `extra`.

    Those are the nonce, padded to whole blocks, and the associated data. `size` is that of the
    plaintext. The reply is zeros, unless the message is forged: then the plaintext is.
    """
    tables = cuda.shared.array(0, type(layout))
    if not _tables_if_needed(tables, table):
        return
    lane, entry = cuda.threadIdx.x & 31, bytes_at(_entry_address(table), ENTRY_BYTES)
    key = _key(entry)
    rounds, decrypts, nonce_size, associated_size = load_block(entry, _OPTIONS_AT)
    extra, origin, source, target, destination, size = _fields(entry)
    nonce = bytes_at(extra, nonce_size)
    associated = bytes_at(extra + (nonce_size + 15) // 16 * 16, associated_size)
    data = bytes_at(source, size + (TAG_BYTES if decrypts else 0))
    output = bytes_at(target, size + (0 if decrypts else TAG_BYTES))
    _move(bytes_at(origin, data.size), data)

    keys = expand_key(tables, lane, key, rounds)
    powers = powers_in_lanes(encrypt_block(tables, lane, keys, rounds, ZERO))
    if nonce_size == 12:
        first_counter = load_block(nonce, 0)[:3] + (byteswap(1),)  # noqa: RUF005
    else:
        first_counter = hash_in_lanes(powers, nonce[:0], nonce)
    mask = encrypt_block(tables, lane, keys, rounds, first_counter)

    forged = False
    if decrypts:
        expected = xor_each(mask, hash_in_lanes(powers, associated, data[:size]))
        a, b, c, d = xor_each(expected, load_bytes(data, size, TAG_BYTES))
        forged = (a | b | c | d) != 0
        cuda.syncwarp()  # the plaintext may take the ciphertext's place
    counter, keep = counter_of(first_counter, 1), 0 if forged else KEEP_ALL
    xor_run(tables, keys, rounds, counter, 0, True, data, 0, output, 0, size, keep)
    if not decrypts:
        cuda.syncwarp()  # lanes hash what others have written
        tag = xor_each(mask, hash_in_lanes(powers, associated, output[:size]))
        if lane == 0:
            store_bytes(output, size, tag, TAG_BYTES)
    _reply(entry, (np.uint32(forged),) + ZERO[1:] + ZERO)  # noqa: RUF005
    _move(output, bytes_at(destination, output.size))
