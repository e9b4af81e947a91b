"""AES in counter mode."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import Any

import numpy as np

from .. import DeviceArray, GpuContext
from .._api import library
from . import _small
from ._batch import Batch
from ._inputs import (
    converted,
    deliver,
    on_device,
    output_for,
    public_call,
    read_data_and_out,
    read_key,
    short_bytes,
    size_of,
)
from ._kernels import ctr, shared
from ._keys import round_keys
from ._launches import table_call, table_layout
from ._pieces import Cost, Plan

_SHARED = _small.for_each_layout(shared.shared_aes_ctr)


@public_call
async def aes_ctr(
    gpu: GpuContext, key: object, counter: object, data: object, *, out: object = None
) -> Any:
    """Encrypt or decrypt `data` with AES-CTR. Nothing is authenticated: `AESGCM` does that.

    `key` is 16, 24 or 32 bytes. `counter` is the first block's 16 bytes, and counts up as one
    big-endian number. No counter value may ever be used twice with one key.

    Returns `bytes` for host data, a `uint8` `DeviceArray` for device data, or `out`, which may
    start where `data` starts. If `out` is longer than the result, the call returns a flat `uint8`
    view of just the result.
    """
    secret = read_key(key, "AES", 16, 24, 32)
    block, counter_size = short_bytes(counter, "counter", 16)
    if counter_size != 16:
        raise ValueError(
            f"counter is {counter_size} bytes long, but must be 16: a 12-byte nonce goes first, "
            "as in `nonce + bytes(4)`, which leaves the last four bytes to count the blocks"
        )
    kernel = _SHARED[table_layout(gpu)]
    parameters = _small.parameters(secret, len(secret) // 4 + 6, 0, 0, 0, block)
    if (
        type(data) is bytes
        and out is None
        and (call := _small.share(gpu, kernel, parameters, data, len(data), len(data)))
    ):
        return (await call)[1]
    data = await converted(gpu, data, "data")
    size = size_of(gpu, data, "data")
    source, target, result = await read_data_and_out(gpu, data, out, size)
    if call := _small.share(gpu, kernel, parameters, source, size, target):
        await call
        return result
    keys, first = round_keys(secret), int.from_bytes(block)
    if not (isinstance(source, np.ndarray) or isinstance(target, np.ndarray)):
        await _xor(gpu, keys, first, source, target)  # it takes no memory, so it goes whole
        await gpu.synchronize()
        return result

    async def work(gpu: GpuContext, span: slice) -> None:
        piece, place = await on_device(gpu, source[span]), target[span]
        # On its way back to the host, the result can take the place of our own upload.
        in_place = isinstance(source, np.ndarray) and isinstance(place, np.ndarray)
        output = piece if in_place else await output_for(gpu, place)
        await _xor(gpu, keys, first + span.start // 16, piece, output)
        await deliver(gpu, output, place)

    await Plan(gpu, 1, Cost(Batch.of(source), 1)).each_span(gpu, size, work)
    return result


def _xor(
    gpu: GpuContext, keys: tuple[Any, ...], counter: int, source: DeviceArray, target: DeviceArray
) -> Awaitable[None]:
    high, low = divmod(counter % 2**128, 2**64)
    args = *keys, (np.uint64(high), np.uint64(low)), source, target
    groups = source.size // ctr.GROUP_BYTES + 1
    return library.launch_together(gpu, table_call(gpu, ctr.aes_ctr, groups, *args))
