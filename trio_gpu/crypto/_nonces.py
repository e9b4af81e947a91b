"""Checks GCM nonces: their lengths, and that a batch to be encrypted repeats none."""

from __future__ import annotations

import secrets
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from .. import DeviceArray, GpuContext
from .._api import library
from ._batch import Batch, joined
from ._inputs import HostBytes, copy_on_device, host_work
from ._kernels.repeats import find_repeats
from ._launches import launch_over
from ._messages import read_messages

SHORTEST, LONGEST = 8, 128
#: Checking a nonce takes at most about as long as copying this many bytes.
_NONCE_COST = 1024
#: Nonces handled in one step, so that the passes over them hit the cache.
_NONCES_AT_ONCE = 1 << 13
#: For these counts we check on the device. The host would take longer than the encryption does.
_ON_THE_DEVICE = range(1 << 14, 1 << 26)
#: It is odd, so multiplying by it maps different numbers to different numbers.
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def check_length(length: int, name: str = "nonce") -> None:
    if not SHORTEST <= length <= LONGEST:
        raise ValueError(
            f"{name} is {length} bytes long, but must be {SHORTEST} to {LONGEST}: 12 is usual"
        )


async def read_nonces(gpu: GpuContext, given: object, *, distinct: bool) -> Batch:
    nonces = await joined(gpu, await read_messages(gpu, given, name="nonces"))
    if nonces.count == 0:
        return nonces
    if nonces.offsets is None:
        check_length(nonces.longest, "each nonce")
    else:
        lengths = np.diff(nonces.offsets)
        for index in (lengths.argmin(), lengths.argmax()):
            check_length(int(lengths[index]), f"nonces[{index}]")
    if distinct and _is_for_the_device(gpu, nonces):
        # A copy, so that the nonces that are checked are those that are used.
        on_device = await copy_on_device(gpu, nonces.data)
        nonces = Batch.of(on_device, nonces.count)
        if not await _has_repeats(gpu, on_device, nonces.longest):
            return nonces
    if distinct:  # only the host's check can say which nonces are the same
        if not nonces.on_host:
            data = await gpu.to_host(nonces.data)
            nonces = Batch.of(data, nonces.count, nonces.longest, nonces.offsets)
        await host_work(gpu, nonces.count * _NONCE_COST, _refuse_repeats, nonces)
    return nonces


def _is_for_the_device(gpu: GpuContext, nonces: Batch) -> bool:
    """Never under a memory limit, since this check needs all the nonces there at once."""
    many = nonces.count in _ON_THE_DEVICE
    return many and not nonces.is_ragged and library.memory_limit(gpu) is None


async def _has_repeats(gpu: GpuContext, rows: DeviceArray, width: int) -> bool:
    count = rows.size // width
    table = await gpu.zeros((2 << count.bit_length()) + 1, np.int32)
    slots, found, mixer = table[:-1], table[-1:], np.uint64(secrets.randbits(64) | 1)
    call = launch_over(count, find_repeats, rows, width, mixer, slots, found)
    await library.launch_together(gpu, call)
    return bool((await gpu.to_host(found))[0])


def _refuse_repeats(nonces: Batch) -> None:
    seen: dict[bytes, int] = {}
    for index in _suspects(nonces):
        nonce = nonces.data[nonces.start(index) : nonces.start(index + 1)].tobytes()
        if (first := seen.setdefault(nonce, index)) != index:
            raise ValueError(
                f"nonces[{index}] repeats nonces[{first}], which would expose both messages and "
                "allow forgeries: give each message a nonce of its own"
            )


def _suspects(nonces: Batch) -> Iterable[int]:
    """The nonces that share a 64-bit fingerprint. Sorting those is far faster than a set."""
    if nonces.is_ragged:
        return range(nonces.count)
    data, width = nonces.data, nonces.longest
    ordered = _fingerprints(data, width)
    ordered.sort()
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    if repeated.size == 0:
        return ()
    return map(int, np.flatnonzero(np.isin(_fingerprints(data, width), repeated)))


def _fingerprints(data: HostBytes, width: int) -> NDArray[np.uint64]:
    prints = np.zeros(data.size // width, np.uint64)
    for first in range(0, prints.size, _NONCES_AT_ONCE):
        run = prints[first : first + _NONCES_AT_ONCE]
        for start in (*range(0, width - 8, 8), width - 8):
            run ^= run >> 32
            run ^= np.ndarray(run.size, np.uint64, data.data, first * width + start, (width,))
            run *= _MIXER
    return prints
