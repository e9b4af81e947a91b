"""Takes a Cobblestone message through the device. A piece is a run of chunks, and one GCM batch.

No plaintext may appear until every chunk of the call is known to be authentic. Within a piece the
device sees to that: if one tag is wrong, it writes zeros for all. Several pieces take two passes,
of which the first only checks. The second checks again what it decrypts, since a mapped file, say,
may have changed in between.

In place, the header and the tags shift every chunk. So each piece is first copied aside, and the
pieces go one at a time, in the order in which none overwrites the input of a later one.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise, takewhile
from typing import TYPE_CHECKING

import numpy as np

from .._api import library
from .._api.library import Call, launch_together
from ._cobblestone_format import (
    HEADER_BYTES,
    SEALED_CHUNK_BYTES,
    MessageKeys,
    chunks_touched,
    plain_span,
    sealed_span,
)
from ._gcm_launches import Extents, Launches
from ._inputs import INLINE_BYTES, Buffer, HostBytes, overlap
from ._kernels import cobblestone, gcm
from ._kernels.cobblestone import CHUNK_BYTES, NONCE_BYTES
from ._kernels.gcm import TAG_BYTES
from ._launches import launch_over
from ._messages import Messages
from ._pipeline import clear, deliver, each_piece, output_for, piece_size

if TYPE_CHECKING:
    from .. import DeviceArray, GpuContext

#: A piece may need room for a copy of its input, and for its output.
_BUFFERS = 2
#: The most bookkeeping for a chunk: its nonce, offset, secrets and verdict.
_BYTES_PER_CHUNK = 64
#: A piece in place on the device is this long, so that its kernels outlast its Python.
_IN_PLACE_BYTES = 256 << 20
#: The size of what `fail_together` reports.
_VERDICT_BYTES = 8


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """A whole plaintext or message, and where its result goes."""

    keys: MessageKeys
    source: Buffer
    target: Buffer
    #: The size of the whole plaintext, and the part of it that the call is about.
    size: int
    wanted: range

    @property
    def chunks(self) -> range:
        return chunks_touched(self.wanted, self.size)

    @property
    def in_place(self) -> bool:
        return overlap(self.source, self.target)

    @property
    def on_device(self) -> bool:
        return not (isinstance(self.source, np.ndarray) or isinstance(self.target, np.ndarray))

    def wants_all_of(self, piece: range) -> bool:
        span = plain_span(piece, self.size)
        return bool(self.wanted.start <= span.start and span.stop <= self.wanted.stop)

    def cost(self, piece: range) -> int:
        """The device memory that the work on a piece needs."""
        direct = self.on_device and not self.in_place and self.wants_all_of(piece)
        return _cost(piece, direct=direct)


async def encrypt(gpu: GpuContext, job: Job) -> None:
    pieces = _pieces(gpu, job, backwards=job.in_place)
    await _each(gpu, pieces, partial(_encrypt_piece, job), job.cost, in_order=job.in_place)


async def decrypt(gpu: GpuContext, job: Job) -> int | None:
    """Returns None, or a chunk that is not authentic. The target then holds zeros."""
    forged: list[int] = []

    def until_forged(pieces: Iterator[range]) -> Iterator[range]:
        return takewhile(lambda piece: not forged, pieces)

    async def noting(
        step: Callable[[Job, GpuContext, range], Awaitable[int]], gpu: GpuContext, piece: range
    ) -> None:
        if (place := await step(job, gpu, piece)) < len(piece):
            forged.append(piece[place])

    if not job.chunks:
        await gpu.synchronize()
        return None
    several = next(_pieces(gpu, job)) != job.chunks
    if several:
        # Checking writes nothing, so only the source's home limits these pieces.
        direct = not isinstance(job.source, np.ndarray)
        pieces = until_forged(_cut(job.chunks, _most_chunks(gpu, direct=direct)))
        await _each(gpu, pieces, partial(noting, _check_piece), partial(_cost, direct=direct))
    if not forged:
        pieces = until_forged(_pieces(gpu, job))
        await _each(gpu, pieces, partial(noting, _decrypt_piece), job.cost, in_order=job.in_place)
    if forged and several:
        await clear(gpu, job.target)
    return min(forged, default=None)


# Cutting a job into pieces. A *direct* one needs no room for its input or its output.


def _cost(piece: range, *, direct: bool) -> int:
    copies = 0 if direct else _BUFFERS * SEALED_CHUNK_BYTES
    return len(piece) * (copies + _BYTES_PER_CHUNK) + gcm.secrets_size(0) + HEADER_BYTES


def _most_chunks(gpu: GpuContext, *, direct: bool, preferred: int | None = None) -> int:
    if direct:
        return piece_size(gpu, preferred=sys.maxsize) // _BYTES_PER_CHUNK
    return max(piece_size(gpu, _BUFFERS, preferred) // CHUNK_BYTES, 1)


def _cut(chunks: range, most: int, *, backwards: bool = False) -> Iterator[range]:
    firsts = range(0, len(chunks), most)
    return (chunks[first : first + most] for first in (firsts[::-1] if backwards else firsts))


def _pieces(gpu: GpuContext, job: Job, *, backwards: bool = False) -> Iterator[range]:
    chunks = job.chunks
    preferred = _IN_PLACE_BYTES if job.on_device and job.in_place else None
    most = _most_chunks(gpu, direct=False, preferred=preferred)
    if not job.on_device or job.in_place or len(chunks) <= most:
        return _cut(chunks, most, backwards=backwards)
    # A chunk that is wanted only in part goes by itself, so that the rest are direct.
    first = chunks.start + (not job.wants_all_of(chunks[:1]))
    last = chunks.stop - (not job.wants_all_of(chunks[-1:]))
    most = _most_chunks(gpu, direct=True)
    bounds = pairwise((chunks.start, first, last, chunks.stop))
    return chain.from_iterable(_cut(range(*pair), most) for pair in bounds)


async def _each(
    gpu: GpuContext,
    pieces: Iterator[range],
    work: Callable[[GpuContext, range], Awaitable[None]],
    cost: Callable[[range], int],
    *,
    in_order: bool = False,
) -> None:
    limit = library.memory_limit(gpu)
    # `each_piece` reserves half of the limit at most, and no piece is smaller than a chunk.
    if not in_order and (limit is None or _cost(range(1), direct=False) <= limit // 2):
        await each_piece(gpu, pieces, work, cost)
        return
    for piece in pieces:
        turn = nullcontext(gpu) if limit is None else library.Reserving(gpu, cost(piece))
        async with turn as reserved:
            await work(reserved, piece)


# The work on a piece.


@dataclass(frozen=True, eq=False, repr=False)
class _Batch:
    """A piece as GCM sees it, and the launches that begin and end the work on it."""

    launches: Launches
    extents: Extents
    opening: list[Call]
    closing: list[Call]

    @classmethod
    async def allocate(cls, gpu: GpuContext, job: Job, piece: range) -> _Batch:
        count, span = len(piece), plain_span(piece, job.size)
        launches = await Launches.allocate(gpu, job.keys.key, count)
        offsets = await library.empty(gpu, count + 1, np.int64)
        extents = Extents(offsets, 0, span.stop - span.start, CHUNK_BYTES)
        # The nonces are derived from the key, so they are wiped too. That takes whole blocks.
        blocks = -(-count * NONCE_BYTES // 16)
        room = await library.empty(gpu, 16 * blocks)
        nonces = Messages(room[: count * NONCE_BYTES], count, NONCE_BYTES)
        args = job.keys.base_nonce, piece.start, extents.total, room, extents.offsets
        opening = [
            launch_over(count + 1, cobblestone.lay_out, *args),
            await launches.begin(nonces, launches.each(0), extents),
        ]
        return cls(
            launches, extents, opening, [launch_over(blocks, gcm.wipe, room), launches.wipe()]
        )

    async def queue(self, gpu: GpuContext, calls: Iterable[Call]) -> None:
        """All as one, so that no cancellation can part them from the wipes."""
        await launch_together(gpu, *self.opening, *calls, *self.closing)

    def hash(self, sealed: DeviceArray) -> Call:
        return self.launches.ghash(sealed, self.extents, self.launches.each(0), gap=TAG_BYTES)

    def check(self, sealed: DeviceArray, forged: DeviceArray, verdict: DeviceArray) -> list[Call]:
        return [
            self.hash(sealed),
            self.launches.compare_tags(sealed, self.extents, forged),
            Call(cobblestone.fail_together, (forged, verdict.view(np.int64)), 1, 1024),
        ]


async def _input(gpu: GpuContext, job: Job, span: slice, *, aside: bool) -> DeviceArray:
    source = job.source[span]
    return await library.upload(gpu, source) if aside or isinstance(source, np.ndarray) else source


def _read_verdict(report: HostBytes) -> int:
    return int(report[:_VERDICT_BYTES].view(np.int64)[0])


async def _encrypt_piece(job: Job, gpu: GpuContext, piece: range) -> None:
    plain = await _input(gpu, job, plain_span(piece, job.size), aside=job.in_place)
    span, header = sealed_span(piece, job.size), b"" if piece.start else job.keys.header
    target = job.target[span.start - len(header) : span.stop]
    output = await output_for(gpu, target)
    sealed, batch = output[len(header) :], await _Batch.allocate(gpu, job, piece)
    if header:
        await gpu.to_device(header, out=output[: len(header)])
    await batch.queue(
        gpu,
        [
            batch.launches.gctr(batch.extents, plain, sealed, target_gap=TAG_BYTES),
            batch.hash(sealed),
            batch.launches.write_tags(sealed, batch.extents),
        ],
    )
    await deliver(gpu, output, target)


async def _check_piece(job: Job, gpu: GpuContext, piece: range) -> int:
    """Returns how many of its chunks come before the first that is forged."""
    sealed = await _input(gpu, job, sealed_span(piece, job.size), aside=False)
    batch = await _Batch.allocate(gpu, job, piece)
    forged = await library.empty(gpu, len(piece))
    verdict = await library.empty(gpu, _VERDICT_BYTES)
    await batch.queue(gpu, batch.check(sealed, forged, verdict))
    return _read_verdict(await gpu.to_host(verdict))


async def _decrypt_piece(job: Job, gpu: GpuContext, piece: range) -> int:
    """As `_check_piece`, and writes the plaintext, or zeros if any chunk is forged."""
    span, wanted = plain_span(piece, job.size), job.wanted
    start, stop = max(span.start, wanted.start), min(span.stop, wanted.stop)
    target = job.target[start - wanted.start : stop - wanted.start]
    sealed = await _input(gpu, job, sealed_span(piece, job.size), aside=job.in_place)
    batch = await _Batch.allocate(gpu, job, piece)
    forged = await library.empty(gpu, len(piece))

    # A plaintext that cannot go straight to the target follows the verdict, a block further on.
    if not isinstance(target, np.ndarray) and job.wants_all_of(piece):
        report, plain = await library.empty(gpu, _VERDICT_BYTES), target
        part = plain
    else:
        report = await library.empty(gpu, 16 + batch.extents.total)
        plain = report[16:]
        part = plain[start - span.start : stop - span.start]
    verdict = report[:_VERDICT_BYTES]
    gctr = batch.launches.gctr(batch.extents, sealed, plain, source_gap=TAG_BYTES, forged=forged)
    await batch.queue(gpu, [*batch.check(sealed, forged, verdict), gctr])

    if not isinstance(target, np.ndarray):
        if part is not target:
            await gpu.to_device(part, out=target)
    elif plain.size > INLINE_BYTES:
        await gpu.to_host(part, out=target)
    else:  # a small one comes down with its verdict, in one wait
        fetched = await gpu.to_host(report)
        target[:] = fetched[16 + start - span.start :][: target.size]
        return _read_verdict(fetched)
    return _read_verdict(await gpu.to_host(verdict))
