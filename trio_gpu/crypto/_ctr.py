"""AES in counter mode."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from .._api import library
from . import _shared
from ._aes import Key, read_data_and_out, table_call
from ._inputs import Buffer, check_context, converted, short_bytes, size_of
from ._kernels import ctr
from ._pipeline import deliver, each_piece, on_device, output_for, piece_size, spans

if TYPE_CHECKING:
    from .. import GpuContext


@library.from_either_library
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
    checked = Key(key)
    block, counter_size = short_bytes(counter, "counter", 16)
    if counter_size != 16:
        raise ValueError(
            f"counter is {counter_size} bytes long, but must be 16: a 12-byte nonce goes first, "
            "as in `nonce + bytes(4)`, which leaves the last four bytes to count the blocks"
        )
    check_context(gpu)
    if type(data) is bytes and out is None:
        answer = await _shared.aes_ctr(gpu, checked, block, data, len(data))
        if answer is not None:
            return answer[1]
    data = await converted(gpu, data, "data")
    size = size_of(gpu, data, "data")
    source, target, result = await read_data_and_out(gpu, data, out, size)
    if await _shared.aes_ctr(gpu, checked, block, source, target) is None:
        await _in_pieces(gpu, checked, int.from_bytes(block), source, target)
    return result


async def _in_pieces(gpu: GpuContext, key: Key, first: int, source: Buffer, target: Buffer) -> None:
    size = source.size

    async def work(gpu: GpuContext, span: slice) -> None:
        piece, destination = await on_device(gpu, source[span]), target[span]
        if isinstance(source, np.ndarray) and isinstance(destination, np.ndarray):
            output = piece  # our own upload
        else:
            output = await output_for(gpu, destination)
        halves = tuple(map(np.uint64, divmod((first + span.start // 16) % 2**128, 2**64)))
        groups = piece.size // ctr.GROUP_BYTES + 1
        call = table_call(gpu, ctr.aes_ctr, groups, *key.arguments, halves, piece, output)
        await library.launch_together(gpu, call)
        await deliver(gpu, output, destination)

    on_host = isinstance(source, np.ndarray) or isinstance(target, np.ndarray)
    pieces = spans(size, piece_size(gpu)) if on_host else [slice(0, size)]
    await each_piece(gpu, pieces, work, lambda span: span.stop - span.start if on_host else 0)
