"""AES-GCM on the device: the launches for a piece, and the passes over a long message.

`_kernels/gcm.py` explains the scheme.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import DeviceArray, GpuContext
from .._api import library
from .._api.library import Call, launch_together
from ._batch import Batch, device_data, only_message, uploaded
from ._inputs import (
    INLINE_BYTES,
    Buffer,
    HostBytes,
    Key,
    clear,
    copy_on_device,
    deliver,
    on_device,
    output_for,
)
from ._kernels import gcm
from ._kernels.ctr import GROUP_BYTES
from ._kernels.gcm import TAG_BYTES
from ._launches import launch_over, table_call
from ._pieces import UNLIMITED, Cost, Plan

#: With at least `MANY_STRINGS`, none longer than `SHORT_STRING`, each is hashed by one thread.
MANY_STRINGS, SHORT_STRING = 4096, 2048
#: The memory for a piece's hash key, and for rounding up its small arrays.
BYTES_PER_PIECE = gcm.secrets_size(0) + 1024
#: The most bookkeeping for a message: its nonce, tag, offsets and secrets.
_BYTES_PER_MESSAGE = 256
_MOST_HOST_MESSAGES = 1 << 20
#: Stands for an empty string for each message, however many there are.
NOTHING = Batch.sizes(1, 0)


class Launches:
    """Describes the launches for `count` messages, and queues none.

    The batches that its methods take must have been `uploaded`. `plain` gives only the sizes of the
    plaintexts. Whoever queues `begin` must make sure that `wipe` follows.
    """

    def __init__(self, gpu: GpuContext, key: Key, count: int, memory: DeviceArray) -> None:
        self._gpu, self._key, self._count = gpu, key, count
        #: All that has to be wiped. The kernels' secrets come first.
        self.memory = memory
        self._none_forged = library.no_items(memory, np.uint8)
        self._no_offsets = library.no_items(memory, np.int64)

    @classmethod
    async def allocate(cls, gpu: GpuContext, key: Key, count: int, spare: int = 0) -> Launches:
        """`memory` ends in `spare` bytes for secrets of the caller's, a multiple of 16."""
        return cls(gpu, key, count, await library.empty(gpu, gcm.secrets_size(count) + spare))

    def _extents(self, strings: Batch) -> tuple[DeviceArray, int]:
        if strings.offsets is None:
            return self._no_offsets, strings.longest
        return strings.offsets, 0

    def _multiplying(self, kernel: Any, warps: int, *args: object) -> Call:
        return table_call(self._gpu, kernel, warps, *args, most_per_block=gcm.MULTIPLYING_WARPS)

    def begin(self, nonces: Batch, associated: Batch, plain: Batch) -> Call:
        warps = (gcm.FIRST_MESSAGE_TASK + self._count + 31) // 32
        args = *self._key.arguments, self.memory, self._count, nonces.data
        extents = map(self._extents, (nonces, associated, plain))
        return self._multiplying(gcm.begin, warps, *args, *extents)

    def gctr(
        self,
        plain: Batch,
        source: DeviceArray,
        target: DeviceArray,
        gaps: tuple[int, int] = (0, 0),
        forged: DeviceArray | None = None,
        bytes_before: int = 0,
    ) -> Call:
        """`gaps` are the bytes between two messages in the source and in the target."""
        warps = plain.nbytes // GROUP_BYTES + self._count
        args = *self._key.arguments, self.memory, self._count, self._extents(plain)
        data = bytes_before // 16, source, gaps[0], target, gaps[1]
        forged = self._none_forged if forged is None else forged
        return table_call(self._gpu, gcm.gctr, warps, *args, *data, forged)

    def ghash(self, data: DeviceArray, strings: Batch, following: Batch, gap: int = 0) -> Call:
        """Add each string to its message's tag. `following` is what the tag covers after it."""
        kernel, warps = gcm.ghash, strings.nbytes // 16 // gcm.GHASH_ROOM + self._count
        if self._count >= MANY_STRINGS and strings.longest <= SHORT_STRING:
            kernel, warps = gcm.ghash_short, -(-self._count // 32)
        args = self.memory, self._count, data, self._extents(strings), gap, self._extents(following)
        return self._multiplying(kernel, warps, *args)

    def tags(self, sealed: DeviceArray, plain: Batch, forged: DeviceArray | None = None) -> Call:
        """Write the tags into `sealed`. Given `forged`, compare them instead, and mark failures."""
        args = self.memory, self._count, sealed, self._extents(plain)
        if forged is None:
            return launch_over(self._count, gcm.write_tags, *args)
        return launch_over(self._count, gcm.compare_tags, *args, forged)

    def seal(self, plain: Batch, source: DeviceArray, sealed: DeviceArray) -> list[Call]:
        return [
            self.gctr(plain, source, sealed, (0, TAG_BYTES)),
            self.ghash(sealed, plain, NOTHING, TAG_BYTES),
            self.tags(sealed, plain),
        ]

    def check(self, plain: Batch, sealed: DeviceArray, forged: DeviceArray) -> list[Call]:
        return [self.ghash(sealed, plain, NOTHING, TAG_BYTES), self.tags(sealed, plain, forged)]

    def wipe(self) -> Call:
        return launch_over(self.memory.size // 16, gcm.wipe, self.memory)


async def decrypt_into(
    gpu: GpuContext,
    target: Buffer,
    verdict: HostBytes,
    calls: Callable[[DeviceArray, DeviceArray], list[Call]],
    start: int = 0,
    size: int | None = None,
) -> None:
    """Queue `calls(plaintext, verdict)`, and fill `target` and `verdict` with what they write.

    If the plaintext has a `size` of its own, the target gets the part of it from `start`.
    """
    size = target.size if size is None else size
    if not isinstance(target, np.ndarray) and size == target.size:
        found = await library.empty(gpu, verdict.size)
        await launch_together(gpu, *calls(target, found))
        return await deliver(gpu, found, verdict)
    end, wanted = size + -size % 16, slice(start, start + target.size)
    both = await library.empty(gpu, end + verdict.size)
    await launch_together(gpu, *calls(both[:size], both[end:]))
    if not isinstance(target, np.ndarray):
        await gpu.to_device(both[wanted], out=target)
    elif size > INLINE_BYTES:
        await gpu.to_host(both[wanted], out=target)
    else:  # a small one comes down with its verdict, in one wait
        fetched = await gpu.to_host(both)
        target[:], verdict[:] = fetched[wanted], fetched[end:]
        return
    await deliver(gpu, both[end:], verdict)


class Job(NamedTuple):
    """Messages to encrypt or decrypt, and where the results go, end to end."""

    key: Key
    nonces: Batch
    associated: Batch
    messages: Batch
    target: Buffer
    #: Where decryption puts a 1 for each message that fails. None for encryption.
    forged: HostBytes | None

    def part(self, span: slice) -> Job:
        if span.stop - span.start == self.messages.count:
            return self
        growth = TAG_BYTES if self.forged is None else -TAG_BYTES
        start, stop = (self.messages.start(n) + n * growth for n in (span.start, span.stop))
        nonces, associated = self.nonces.part(span), self.associated.part(span)
        messages, target = self.messages.part(span), self.target[start:stop]
        forged = None if self.forged is None else self.forged[span]
        return Job(self.key, nonces, associated, messages, target, forged)

    def plan(self, gpu: GpuContext) -> Plan:
        messages, associated = self.messages, self.associated
        # Only a memory limit makes it worth cutting up a batch that is on the device.
        most = None if messages.on_host or messages.count == 1 else UNLIMITED
        return Plan(
            gpu,
            messages.count,
            Cost(messages, messages.needs_copying + isinstance(self.target, np.ndarray), most),
            Cost(associated, associated.needs_copying, most),
            per_message=_BYTES_PER_MESSAGE,
            per_piece=BYTES_PER_PIECE,
            most_messages=most or _MOST_HOST_MESSAGES,
        )

    async def run(self, gpu: GpuContext) -> None:
        await self.plan(gpu).run(gpu, partial(_at_once, self), partial(_in_passes, self))


async def _at_once(whole: Job, gpu: GpuContext, span: slice) -> None:
    """One piece. Its launches are queued together, so no cancellation can leave out the wipe."""
    job = whole.part(span)
    launches = await Launches.allocate(gpu, job.key, job.messages.count)
    nonces = await uploaded(gpu, job.nonces)
    associated = await uploaded(gpu, job.associated) if job.associated.nbytes else NOTHING
    plain = await uploaded(gpu, job.messages.shortened(0 if job.forged is None else TAG_BYTES))
    source = await device_data(gpu, job.messages)
    opening = [launches.begin(nonces, associated, plain)]
    if associated.nbytes:
        opening.append(launches.ghash(associated.data, associated, plain))

    def decrypt(output: DeviceArray, forged: DeviceArray) -> list[Call]:
        gctr = launches.gctr(plain, source, output, (TAG_BYTES, 0), forged)
        return [*opening, *launches.check(plain, source, forged), gctr, launches.wipe()]

    if job.forged is None:
        sealed = await output_for(gpu, job.target)
        await launch_together(gpu, *opening, *launches.seal(plain, source, sealed), launches.wipe())
        await deliver(gpu, sealed, job.target)
    else:
        await decrypt_into(gpu, job.target, job.forged, decrypt)


def _add_piece(launches: Launches, piece: DeviceArray, following: int) -> Call:
    """Add a piece to the tag, where `following` bytes of whole blocks come after it."""
    return launches.ghash(piece, Batch.of(piece), Batch.sizes(1, following))


async def _in_passes(whole: Job, gpu: GpuContext, span: slice) -> None:
    """One long message. Its secrets stay on the device from piece to piece."""
    job = whole.part(span)
    data = await only_message(gpu, job.messages)
    associated = await only_message(gpu, job.associated)
    job = job._replace(associated=Batch.of(associated), messages=Batch.of(data))
    plan, length = job.plan(gpu), min(data.size, job.target.size)

    async def hash_associated(gpu: GpuContext, span: slice) -> None:
        piece = await on_device(gpu, associated[span])
        whole_blocks = (associated.size - span.stop + 15) // 16 * 16
        await launch_together(gpu, _add_piece(launches, piece, whole_blocks + length))
        await gpu.synchronize()

    async with plan.taking_turns(gpu) as reserved:
        # A copy, so that every pass sees the same nonce.
        job = job._replace(nonces=Batch.of(await copy_on_device(reserved, job.nonces.data)))
        launches = await Launches.allocate(reserved, job.key, 1)
        async with library.WipedOnError(reserved, launches.memory):
            begin = launches.begin(job.nonces, job.associated, Batch.sizes(1, length))
            await launch_together(reserved, begin)
            if associated.size:
                await plan.each_span(reserved, associated.size, hash_associated)
            finish = _encrypt_long if job.forged is None else _decrypt_long
            await finish(reserved, job, plan, launches)


async def _encrypt_long(gpu: GpuContext, job: Job, plan: Plan, launches: Launches) -> None:
    data, length = job.messages.data, job.messages.nbytes

    async def encrypt(gpu: GpuContext, span: slice) -> None:
        piece, target = await on_device(gpu, data[span]), job.target[span]
        output = await output_for(gpu, target)
        gctr = launches.gctr(Batch.of(piece), piece, output, bytes_before=span.start)
        await launch_together(gpu, gctr, _add_piece(launches, output, length - span.stop))
        await deliver(gpu, output, target)

    await plan.each_span(gpu, length, encrypt)
    tag = await library.empty(gpu, TAG_BYTES)
    await launch_together(gpu, launches.tags(tag, NOTHING), launches.wipe())
    await deliver(gpu, tag, job.target[length:])


async def _decrypt_long(gpu: GpuContext, job: Job, plan: Plan, launches: Launches) -> None:
    """Go over the message twice, since no plaintext may leave before the tag has been checked.

    A mapped file, say, may change in between. So the first pass also gives each piece a *mark*, a
    tag of its own, and the second decrypts only pieces that still match theirs. Marks are made
    with a key that serves this call alone, so they say nothing about the caller's key.
    """
    assert job.forged is not None
    data, length, forged = job.messages.data, job.target.size, job.forged
    marks = np.empty((length // plan.size + 1, TAG_BYTES), np.uint8)
    marking_key = Key(os.urandom(16))

    def marking(
        marker: Launches, piece: DeviceArray, mark: DeviceArray, changed: DeviceArray | None = None
    ) -> list[Call]:
        begin = marker.begin(job.nonces, NOTHING, Batch.of(piece))
        tag = marker.tags(mark, NOTHING, changed)
        return [begin, _add_piece(marker, piece, 0), tag, marker.wipe()]

    async def check(gpu: GpuContext, span: slice) -> None:
        piece, mark = await on_device(gpu, data[span]), await library.empty(gpu, TAG_BYTES)
        calls = marking(await Launches.allocate(gpu, marking_key, 1), piece, mark)
        await launch_together(gpu, *calls, _add_piece(launches, piece, length - span.stop))
        await gpu.to_host(mark, out=marks[span.start // plan.size])

    async def decrypt(gpu: GpuContext, span: slice) -> None:
        piece = await on_device(gpu, data[span])
        mark = await copy_on_device(gpu, marks[span.start // plan.size])
        marker = await Launches.allocate(gpu, marking_key, 1)

        def calls(output: DeviceArray, changed: DeviceArray) -> list[Call]:
            gctr = launches.gctr(Batch.of(piece), piece, output, (0, 0), changed, span.start)
            return [*marking(marker, piece, mark, changed), gctr]

        await decrypt_into(gpu, job.target[span], changed := np.empty(1, np.uint8), calls)
        forged[0] |= changed[0]

    tag, verdict = await on_device(gpu, data[length:]), await library.empty(gpu, 1)
    await plan.each_span(gpu, length, check)
    await launch_together(gpu, launches.tags(tag, NOTHING, verdict))
    forged[:] = await gpu.to_host(verdict)
    if not forged[0]:
        await plan.each_span(gpu, length, decrypt)
    await launch_together(gpu, launches.wipe())
    await (clear(gpu, job.target) if forged[0] else gpu.synchronize())
