"""Takes checked GCM input through the device: at once if it fits, else in pieces."""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import trio
from numpy.typing import NDArray

from .._api import library
from .._api.library import Call, launch_together
from ._aes import Key
from ._gcm_launches import Extents, Launches
from ._inputs import INLINE_BYTES, Buffer
from ._kernels.gcm import TAG_BYTES, secrets_size
from ._messages import Messages
from ._pipeline import (
    LANES,
    clear,
    deliver,
    each_piece,
    host_bytes,
    on_device,
    output_for,
    piece_size,
    spans,
    taking_turns,
)

if TYPE_CHECKING:
    from .. import DeviceArray, GpuContext

#: SP 800-38D, section 5.2.1.1. Beyond it the 32-bit counter would come round again.
_LONGEST_PLAINTEXT = 2**36 - 32
#: A piece needs room for its input, its output, its associated data and its bookkeeping.
_BUFFERS = 4
#: The most bookkeeping for a message: its nonce, tag, offsets and secrets.
_BYTES_PER_MESSAGE = 256


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """Messages to encrypt or decrypt, and where the results go, end to end."""

    key: Key
    nonces: Messages
    associated: Messages
    messages: Messages
    target: Buffer
    #: Where decryption marks the messages that fail. None for encryption.
    forged: NDArray[np.bool] | None = None

    def part(self, span: slice) -> Job:
        if span.stop - span.start == self.messages.count:
            return self
        growth = TAG_BYTES if self.forged is None else -TAG_BYTES
        start, stop = (self.messages.start(n) + n * growth for n in (span.start, span.stop))
        return Job(
            self.key,
            self.nonces.part(span),
            self.associated.part(span),
            self.messages.part(span),
            self.target[start:stop],
            None if self.forged is None else self.forged[span],
        )

    def pieces(self, max_bytes: int, max_count: int) -> Iterator[Job]:
        """Cut it as `Messages.spans` does, by both the messages and their associated data."""
        for span in self.messages.spans(max_bytes, max_count):
            for within in self.associated.part(span).spans(max_bytes, max_count):
                yield self.part(slice(span.start + within.start, span.start + within.stop))

    def fits(self, size: int) -> bool:
        """Whether nothing larger than `size` has to cross the link."""
        buffers = self.messages.data, self.associated.data, self.target
        return all(b.nbytes <= size for b in buffers if isinstance(b, np.ndarray))

    def cost(self) -> int:
        """The device memory that it takes to do all of it at once."""
        copies = host_bytes(self.messages.data, self.associated.data, self.target)
        return copies + secrets_size(0) + self.messages.count * _BYTES_PER_MESSAGE

    def cost_in_pieces(self, size: int) -> int:
        """The device memory that it takes to do one long message in pieces of `size`."""
        longest = max(self.messages.data.nbytes, self.associated.data.nbytes)
        lanes = min(-(-longest // size), LANES)
        return lanes * _BUFFERS * size + secrets_size(1) + _BYTES_PER_MESSAGE


def check_size(size: int, growth: int) -> None:
    if size + min(growth, 0) > _LONGEST_PLAINTEXT:
        raise ValueError(
            f"a GCM message holds at most {_LONGEST_PLAINTEXT} bytes of plaintext: "
            "cut the data into several, each with a nonce of its own"
        )


async def run(gpu: GpuContext, job: Job) -> None:
    """Do the job, and wait for it."""
    size = piece_size(gpu, _BUFFERS)
    most = piece_size(gpu, _BUFFERS, preferred=_BYTES_PER_MESSAGE << 20) // _BYTES_PER_MESSAGE
    count = job.messages.count
    on_host = isinstance(job.messages.data, np.ndarray)
    # Only a memory limit makes it worth cutting up device messages for their associated data.
    if count > 1 and not on_host and job.fits(piece_size(gpu, _BUFFERS, preferred=sys.maxsize)):
        await each_piece(gpu, [job], _at_once, Job.cost)
        return

    short: list[Job] = []
    long: list[Job] = []
    for piece in job.pieces(size, most):
        (long if piece.messages.count == 1 and not piece.fits(size) else short).append(piece)
    if short or count == 0:  # an empty batch is a checkpoint too
        await each_piece(gpu, short, _at_once, Job.cost)
    # Each of these uses all the pipeline's lanes by itself.
    for piece in long:
        async with taking_turns(gpu, partial(piece.cost_in_pieces, size)) as reserved:
            await (_encrypt_long if job.forged is None else _decrypt_long)(reserved, piece, size)


async def _at_once(gpu: GpuContext, job: Job) -> None:
    """Queue all launches as one, so that no cancellation can part them from the wipe."""
    launches = await Launches.allocate(gpu, job.key, job.messages.count)
    extents = await launches.extents(job.messages, less=0 if job.forged is None else TAG_BYTES)
    associated = await launches.extents(job.associated)
    calls = [await launches.begin(job.nonces, associated, extents)]
    if associated.total:
        calls.append(launches.ghash(await on_device(gpu, job.associated.data), associated, extents))
    source = await on_device(gpu, job.messages.data)
    if job.forged is None:
        await _encrypt(gpu, launches, calls, extents, source, job.target)
    else:
        await _decrypt(gpu, launches, calls, extents, source, job.target, job.forged)


async def _encrypt(
    gpu: GpuContext,
    launches: Launches,
    opening: list[Call],
    extents: Extents,
    source: DeviceArray,
    target: Buffer,
) -> None:
    sealed = await output_for(gpu, target)
    await launch_together(
        gpu,
        *opening,
        launches.gctr(extents, source, sealed, target_gap=TAG_BYTES),
        launches.ghash(sealed, extents, launches.each(0), gap=TAG_BYTES),
        launches.write_tags(sealed, extents),
        launches.wipe(),
    )
    await deliver(gpu, sealed, target)


async def _decrypt(
    gpu: GpuContext,
    launches: Launches,
    opening: list[Call],
    extents: Extents,
    sealed: DeviceArray,
    target: Buffer,
    forged: NDArray[np.bool],
) -> None:
    # A small result comes down in the same array as its verdicts, in one wait.
    in_report = isinstance(target, np.ndarray) and target.size <= INLINE_BYTES
    report = await library.empty(gpu, forged.size + (target.size if in_report else 0))
    verdicts = report[report.size - forged.size :]
    plain = report[: target.size] if in_report else await output_for(gpu, target)
    await launch_together(
        gpu,
        *opening,
        launches.ghash(sealed, extents, launches.each(0), gap=TAG_BYTES),
        launches.compare_tags(sealed, extents, verdicts),
        launches.gctr(extents, sealed, plain, source_gap=TAG_BYTES, forged=verdicts),
        launches.wipe(),
    )
    fetched = await gpu.to_host(report)
    forged[:] = fetched[-forged.size :]
    if isinstance(target, np.ndarray):
        if in_report:
            target[:] = fetched[: target.size]
        else:
            await gpu.to_host(plain, out=target)


async def _each_span(
    gpu: GpuContext, length: int, size: int, work: Callable[[GpuContext, slice], Awaitable[None]]
) -> None:
    await each_piece(gpu, spans(length, size), work, lambda span: _BUFFERS * size)


def _add_piece(launches: Launches, piece: DeviceArray, following: int) -> Call:
    """Add a piece to the tag, where `following` bytes of whole blocks come after it."""
    return launches.ghash(piece, launches.each(piece.size), launches.each(following))


@asynccontextmanager
async def _long_message(
    gpu: GpuContext, job: Job, length: int, size: int
) -> AsyncIterator[Launches]:
    """Begin a message of `length` bytes, hash its associated data, and wipe whatever happens."""
    launches = await Launches.allocate(gpu, job.key, 1)
    associated = job.associated.data
    begin = await launches.begin(job.nonces, launches.each(associated.size), launches.each(length))

    async def hash_associated(gpu: GpuContext, span: slice) -> None:
        piece = await on_device(gpu, associated[span])
        whole_blocks = (associated.size - span.stop + 15) // 16 * 16
        await launch_together(gpu, _add_piece(launches, piece, whole_blocks + length))
        await gpu.synchronize()

    # This also loads the wipe, so that a cancelled exit never waits for the compiler.
    await launch_together(gpu, launches.wipe(), begin)
    try:
        if associated.size:
            await _each_span(gpu, associated.size, size, hash_associated)
        yield launches
    finally:
        with trio.CancelScope(shield=True):
            await launch_together(gpu, launches.wipe())


async def _encrypt_long(gpu: GpuContext, job: Job, size: int) -> None:
    length = job.messages.data.size

    async def encrypt(gpu: GpuContext, span: slice) -> None:
        piece, target = await on_device(gpu, job.messages.data[span]), job.target[span]
        output = await output_for(gpu, target)
        gctr = launches.gctr(launches.each(piece.size), piece, output, bytes_before=span.start)
        await launch_together(gpu, gctr, _add_piece(launches, output, length - span.stop))
        await deliver(gpu, output, target)

    async with _long_message(gpu, job, length, size) as launches:
        await _each_span(gpu, length, size, encrypt)
        tag = await library.empty(gpu, TAG_BYTES)
        await launch_together(gpu, launches.write_tags(tag, launches.each(0)))
    await deliver(gpu, tag, job.target[length:])


async def _decrypt_long(gpu: GpuContext, job: Job, size: int) -> None:
    """Go over the message twice, since no plaintext may leave before the tag has been checked.

    A mapped file, say, may change in between. So the first pass also gives each piece a *mark*, a
    tag of its own, and the second decrypts only pieces that still match theirs. Marks are made
    with a key that serves this call alone, so they say nothing about the caller's key.
    """
    assert job.forged is not None
    length, forged = job.target.size, job.forged
    marks = np.empty((length // size + 1, TAG_BYTES), np.uint8)
    marking_key = Key(os.urandom(16))
    # A copy, so that both passes see the same nonce.
    job = replace(job, nonces=replace(job.nonces, data=await library.upload(gpu, job.nonces.data)))

    async def start_mark(gpu: GpuContext, piece: DeviceArray) -> tuple[Launches, list[Call]]:
        marker = await Launches.allocate(gpu, marking_key, 1)
        begin = await marker.begin(job.nonces, marker.each(0), marker.each(piece.size))
        return marker, [begin, _add_piece(marker, piece, 0)]

    async def check(gpu: GpuContext, span: slice) -> None:
        piece = await on_device(gpu, job.messages.data[span])
        marker, marking = await start_mark(gpu, piece)
        mark = await library.empty(gpu, TAG_BYTES)
        await launch_together(
            gpu,
            *marking,
            marker.write_tags(mark, marker.each(0)),
            marker.wipe(),
            _add_piece(launches, piece, length - span.stop),
        )
        await gpu.to_host(mark, out=marks[span.start // size])

    async def decrypt(gpu: GpuContext, span: slice) -> None:
        piece, target = await on_device(gpu, job.messages.data[span]), job.target[span]
        output = await output_for(gpu, target)
        marker, marking = await start_mark(gpu, piece)
        mark = await library.upload(gpu, marks[span.start // size])
        changed, extents = await library.empty(gpu, 1), launches.each(piece.size)
        await launch_together(
            gpu,
            *marking,
            marker.compare_tags(mark, marker.each(0), changed),
            marker.wipe(),
            launches.gctr(extents, piece, output, bytes_before=span.start, forged=changed),
        )
        if isinstance(target, np.ndarray):
            await gpu.to_host(output, out=target)
        if (await gpu.to_host(changed))[0]:
            forged[0] = True

    tag = await on_device(gpu, job.messages.data[length:])
    verdict = await library.empty(gpu, 1)
    async with _long_message(gpu, job, length, size) as launches:
        await _each_span(gpu, length, size, check)
        await launch_together(gpu, launches.compare_tags(tag, launches.each(0), verdict))
        forged[:] = await gpu.to_host(verdict)
        if not forged[0]:
            await _each_span(gpu, length, size, decrypt)
    await (clear(gpu, job.target) if forged[0] else gpu.synchronize())
