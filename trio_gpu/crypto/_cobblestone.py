"""Cobblestone. A piece of a message is a run of chunks, and one GCM batch.

No plaintext may appear until every chunk of the call is known to be authentic. Within a piece the
device sees to that: if one tag is wrong, it writes zeros for all. Several pieces take two passes,
of which the first only checks. The second checks again what it decrypts, since a mapped file, say,
may have changed in between.

In place, the header and the tags shift every chunk. So each piece is first copied aside, and the
pieces go one at a time, in the order in which none overwrites the input of a later one.
"""

from __future__ import annotations

import hmac
import os
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

import numpy as np

from .. import DeviceArray, GpuContext
from .._api import library
from .._api.library import Call, launch_together
from . import _pieces
from ._batch import Batch
from ._cobblestone_format import (
    HEADER_BYTES,
    LONGEST_PLAINTEXT,
    SALT_BYTES,
    SEALED_CHUNK_BYTES,
    MessageKeys,
    chunks_touched,
    plain_size,
    plain_span,
    sealed_size,
    sealed_span,
)
from ._gcm import InvalidTag
from ._gcm_pieces import BYTES_PER_PIECE, NOTHING, Launches, decrypt_into
from ._inputs import (
    Buffer,
    clear,
    converted,
    copy_on_device,
    deliver,
    fetch,
    flatten,
    host_view,
    on_device,
    output_for,
    overlap,
    public_call,
    read_data_and_out,
    read_key,
    size_of,
)
from ._kernels import cobblestone
from ._kernels.cobblestone import CHUNK_BYTES, NONCE_BYTES
from ._kernels.gcm import TAG_BYTES
from ._launches import launch_over
from ._pieces import UNLIMITED, Plan, spans

#: The most bookkeeping for a chunk: its nonce, offset, secrets and verdict.
_BYTES_PER_CHUNK = 64
#: The size of a piece for work in place on the device. Its kernels take longer than its Python.
_IN_PLACE_BYTES = 256 << 20
#: The size of what `fail_together` reports.
_VERDICT_BYTES = 8


class Cobblestone:
    """Authenticated encryption of large messages, any range of which can be decrypted by itself.

    The format is C2SP's chunked encryption, as `cryptography.cobblestone` reads and writes it. A
    key of 16 bytes gives Cobblestone-128, and one of 32 Cobblestone-256. There is no nonce to
    manage. `context` is not stored, and a message opens only with the one that it was sealed with.
    """

    # With no `__dict__`, whatever logs an object's `vars` does not log the key.
    __slots__ = ("__weakref__", "_context", "_key")

    def __init__(self, key: object, context: object = b"") -> None:
        self._key = read_key(key, "Cobblestone", 16, 32)
        self._context = flatten(host_view(context, "context")).tobytes()

    @public_call
    async def encrypt(self, gpu: GpuContext, data: object, *, out: object = None) -> Any:
        """The sealed message, which for n bytes of `data` has `n + 72 + 16 * (n // 16384)`.

        Returns `bytes` for host data, a `uint8` `DeviceArray` for device data, or `out`, which may
        start where `data` starts. If `out` is longer than the result, the call returns a flat
        `uint8` view of just the result.
        """
        data = await converted(gpu, data, "data")
        size = size_of(gpu, data, "data")
        if size > LONGEST_PLAINTEXT:
            raise ValueError("a Cobblestone message holds less than 4 PiB: cut the data up")
        source, target, result = await read_data_and_out(gpu, data, out, sealed_size(size))
        keys = MessageKeys(self._key, os.urandom(SALT_BYTES), self._context)
        job = _Job(keys, source, target, size, range(size))
        [(chunks, plan)], in_place = _runs(gpu, job), job.in_place
        pieces = spans(len(chunks), plan.most_messages, backwards=in_place)
        await plan.each(gpu, pieces, partial(_encrypt_piece, job, chunks), in_order=in_place)
        return result

    @public_call
    async def decrypt(
        self,
        gpu: GpuContext,
        data: object,
        *,
        start: int = 0,
        stop: int | None = None,
        out: object = None,
    ) -> Any:
        """Bytes `start` to `stop` of the plaintext, returned in the same ways.

        `data` is the whole message, of which only the header and the chunks that the range touches
        are read. Raises `InvalidTag` if any of those is not authentic, and then `out` holds zeros.
        """
        start = _place(start, "start")
        stop = None if stop is None else _place(stop, "stop")
        data = await converted(gpu, data, "data")
        length = size_of(gpu, data, "data")
        if (size := plain_size(length)) is None:
            raise _invalid(f"no Cobblestone message has {length:,} bytes: was it cut short?")
        wanted = _checked_range(start, stop, size)
        source, target, result = await read_data_and_out(gpu, data, out, len(wanted))

        header = await fetch(gpu, source[:HEADER_BYTES])
        keys = MessageKeys(self._key, header[:SALT_BYTES], self._context)
        if not hmac.compare_digest(keys.header, header):
            # In place, zeros would destroy a message that the right key can still open.
            if out is not None and not overlap(source, target):
                await clear(gpu, target)
            raise _invalid("the key or the context is wrong, or the header was altered")
        if (chunk := await _decrypt(gpu, _Job(keys, source, target, size, wanted))) is not None:
            span = sealed_span(range(chunk, chunk + 1), size)
            raise _invalid(
                f"the key and the context are right, but chunk {chunk:,} is damaged: bytes "
                f"{span.start:,} to {span.stop:,} of the message"
            )
        return result


def _place(value: Any, name: str) -> int:
    if (place := library.whole_number(value, f"{name} must be an int")) < 0:
        raise ValueError(f"{name} is {place}, but counts bytes from the plaintext's beginning")
    return place


def _checked_range(start: int, stop: int | None, size: int) -> range:
    if stop is not None and start > stop:
        raise ValueError(f"start is {start:,}, which is after stop, {stop:,}")
    name, last = ("start", start) if stop is None else ("stop", stop)
    if last > size:
        raise ValueError(
            f"{name} is {last:,}, but the plaintext of this message has only {size:,} bytes"
        )
    return range(start, size if stop is None else stop)


def _invalid(cause: str) -> InvalidTag:
    error = InvalidTag()
    error.add_note(cause)
    return error


class _Job(NamedTuple):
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

    def wants_all_of(self, piece: range) -> bool:
        span = plain_span(piece, self.size)
        return bool(self.wanted.start <= span.start and span.stop <= self.wanted.stop)


class _Run(NamedTuple):
    """Some neighbouring chunks, and the plan that cuts them into pieces."""

    chunks: range
    plan: Plan


def _run(gpu: GpuContext, chunks: range, piece_bytes: int | None) -> _Run:
    """With `piece_bytes`, a piece needs room for a copy of its input, and for its output."""
    memory, most = _BYTES_PER_CHUNK, UNLIMITED
    if piece_bytes is not None:
        memory, most = memory + 2 * SEALED_CHUNK_BYTES, piece_bytes // CHUNK_BYTES
    plan = Plan(gpu, len(chunks), per_message=memory, per_piece=BYTES_PER_PIECE, most_messages=most)
    return _Run(chunks, plan)


def _runs(gpu: GpuContext, job: _Job) -> list[_Run]:
    chunks, copied = job.chunks, _pieces.PIECE_BYTES
    if isinstance(job.source, np.ndarray) or isinstance(job.target, np.ndarray):
        return [_run(gpu, chunks, copied)]
    if job.in_place:
        return [_run(gpu, chunks, _IN_PLACE_BYTES)]
    if job.wants_all_of(chunks):
        return [_run(gpu, chunks, None)]
    if len(chunks) <= (whole := _run(gpu, chunks, copied)).plan.most_messages:
        return [whole]
    # A chunk that is wanted only in part goes by itself, so that the rest need no room.
    first = chunks.start + (not job.wants_all_of(chunks[:1]))
    last = chunks.stop - (not job.wants_all_of(chunks[-1:]))
    parts = [range(*pair) for pair in pairwise((chunks.start, first, last, chunks.stop))]
    return [_run(gpu, part, None if job.wants_all_of(part) else copied) for part in parts if part]


async def _decrypt(gpu: GpuContext, job: _Job) -> int | None:
    """Returns None, or a chunk that is not authentic. The target then holds zeros."""
    forged: list[int] = []

    async def until_forged(
        run: _Run, step: Callable[[_Job, GpuContext, range], Awaitable[int]], in_order: bool
    ) -> None:
        async def work(gpu: GpuContext, span: slice) -> None:
            piece = run.chunks[span]
            if (place := await step(job, gpu, piece)) < len(piece):
                forged.append(piece[place])

        pieces = takewhile(lambda span: not forged, run.plan.pieces())
        await run.plan.each(gpu, pieces, work, in_order=in_order)

    if not job.chunks:
        await gpu.synchronize()
        return None
    runs = _runs(gpu, job)
    if several := len(runs) > 1 or len(job.chunks) > runs[0].plan.most_messages:
        # Checking writes nothing, so its pieces need room only if the source is on the host.
        copied = _pieces.PIECE_BYTES if isinstance(job.source, np.ndarray) else None
        await until_forged(_run(gpu, job.chunks, copied), _check_piece, False)
    for run in runs:
        if not forged:
            await until_forged(run, _decrypt_piece, job.in_place)
    if forged and several:
        await clear(gpu, job.target)
    return min(forged, default=None)


async def _begin(gpu: GpuContext, job: _Job, piece: range) -> tuple[Launches, Batch, list[Call]]:
    """A piece as GCM sees it: its launches, its plaintexts' sizes, and what to queue first."""
    count, span = len(piece), plain_span(piece, job.size)
    # The nonces are derived from the key, so they lie with the secrets and are wiped with them.
    nbytes = count * NONCE_BYTES
    spare = nbytes + -nbytes % 16
    launches = await Launches.allocate(gpu, job.keys.key, count, spare)
    room, offsets = launches.memory[-spare:], await library.empty(gpu, count + 1, np.int64)
    plain = Batch(None, count, span.stop - span.start, CHUNK_BYTES, offsets)
    args = job.keys.base_nonce, piece.start, plain.nbytes, room, offsets
    begin = launches.begin(Batch.of(room[:nbytes], count), NOTHING, plain)
    return launches, plain, [launch_over(count + 1, cobblestone.lay_out, *args), begin]


async def _input(gpu: GpuContext, job: _Job, span: slice) -> DeviceArray:
    source = job.source[span]
    return await (copy_on_device(gpu, source) if job.in_place else on_device(gpu, source))


def _fail_together(forged: DeviceArray, verdict: DeviceArray) -> Call:
    return Call(cobblestone.fail_together, (forged, verdict.view(np.int64)), 1, 1024)


async def _encrypt_piece(job: _Job, chunks: range, gpu: GpuContext, within: slice) -> None:
    piece = chunks[within]
    source = await _input(gpu, job, plain_span(piece, job.size))
    span, header = sealed_span(piece, job.size), b"" if piece.start else job.keys.header
    target = job.target[span.start - len(header) : span.stop]
    output = await output_for(gpu, target)
    launches, plain, opening = await _begin(gpu, job, piece)
    if header:
        await gpu.to_device(header, out=output[: len(header)])
    calls = launches.seal(plain, source, output[len(header) :])
    await launch_together(gpu, *opening, *calls, launches.wipe())
    await deliver(gpu, output, target)


async def _check_piece(job: _Job, gpu: GpuContext, piece: range) -> int:
    """Returns how many of its chunks come before the first that is forged."""
    sealed = await on_device(gpu, job.source[sealed_span(piece, job.size)])
    launches, plain, opening = await _begin(gpu, job, piece)
    forged, verdict = await library.empty(gpu, len(piece)), await library.empty(gpu, _VERDICT_BYTES)
    calls = *launches.check(plain, sealed, forged), _fail_together(forged, verdict)
    await launch_together(gpu, *opening, *calls, launches.wipe())
    return int((await gpu.to_host(verdict)).view(np.int64)[0])


async def _decrypt_piece(job: _Job, gpu: GpuContext, piece: range) -> int:
    """As `_check_piece`, and writes the plaintext, or zeros if any chunk is forged."""
    span, wanted = plain_span(piece, job.size), job.wanted
    start, stop = max(span.start, wanted.start), min(span.stop, wanted.stop)
    target = job.target[start - wanted.start : stop - wanted.start]
    sealed = await _input(gpu, job, sealed_span(piece, job.size))
    launches, plain, opening = await _begin(gpu, job, piece)
    forged = await library.empty(gpu, len(piece))

    def calls(output: DeviceArray, verdict: DeviceArray) -> list[Call]:
        checks = *launches.check(plain, sealed, forged), _fail_together(forged, verdict)
        gctr = launches.gctr(plain, sealed, output, (TAG_BYTES, 0), forged)
        return [*opening, *checks, gctr, launches.wipe()]

    found = np.empty(_VERDICT_BYTES, np.uint8)
    await decrypt_into(gpu, target, found, calls, start - span.start, plain.nbytes)
    return int(found.view(np.int64)[0])
