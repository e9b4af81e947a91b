"""The steps that programs are made of. Each acts on the device and on NumPy alike.

A task owns the arrays that it writes, so the results do not depend on how tasks interleave. The
NumPy side changes only after a call returns, which checks that a cancelled call did nothing.
"""

import hashlib
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import trio
import trio.testing
from blake3 import blake3
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from model_world import Context, Held, OnExit, Violation, World, mix, mixed, noise, require

from trio_gpu import GpuMemoryError, crypto
from trio_gpu._core import limits
from trio_gpu._ops import staged
from trio_gpu.testing import hold

SHAPE = {"grid": 2, "block": 32}


@dataclass
class Task:
    world: World
    context: Context
    twins: list = field(default_factory=list)

    @property
    def gpu(self):
        return self.context.gpu

    def pick(self, index, *, writable=False):
        twins = [twin for twin in self.twins if twin.writable or not writable]
        return twins[-1 - index % len(twins)] if twins else None

    def drop(self, twin):
        self.twins[:] = [other for other in self.twins if other.extent is not twin.extent]

    async def perform(self, steps):
        for step in steps:
            self.world.count_step(self.gpu)
            await step(self)
            self.world.check_limit()


async def pause(rounds):
    """For so many scheduler rounds or, with None, until no task can go on."""
    if rounds is None:
        await trio.testing.wait_all_tasks_blocked()
    for _ in range(rounds or 0):
        await trio.lowlevel.checkpoint()


def holding(task):
    held, manager = Held(), hold(task.gpu)
    manager.__enter__()
    task.context.holds.append(held)
    task.world.holds.append(held)

    def end(*error):
        held.active = False
        manager.__exit__(None, None, None)

    return OnExit(end)


def part(twin, cut):
    """All of it, or some of it."""
    return twin[cut % len(twin.values) :]


@dataclass
class New:
    length: int
    how: str
    salt: int

    async def __call__(self, task):
        gpu, twins = task.gpu, []
        values = noise(self.length, self.salt)
        with task.world.allocating(values.nbytes), task.world.queueing(task.context, twins):
            if self.how == "zeros":
                values[:] = 0
                array = await gpu.zeros(self.length, np.int64)
            elif self.how == "pinned":
                host = await gpu.pinned_empty(self.length, np.int64)
                host[:] = values
                array = await gpu.to_device(host)
            else:
                host = values.copy() if self.how == "plain" else values.repeat(2)[::2]
                array = await gpu.to_device(host)
                host[:] = -1
            twins.append(task.world.adopt(array, values))
        task.twins += twins


@dataclass
class Write:
    """An upload into an array that exists, or a fill."""

    index: int
    cut: int
    salt: int
    fill: bool

    async def __call__(self, task):
        if (twin := task.pick(self.index, writable=True)) is None:
            return
        twin = part(twin, self.cut)
        values = self.salt - 1 if self.fill else noise(len(twin.values), self.salt)
        try:
            with task.world.queueing(task.context, [twin]):
                await task.gpu.to_device(values, out=twin.device)
        except trio.Cancelled:
            if not self.fill and values.nbytes > staged.RING:
                task.drop(twin)  # some of its pieces may have been sent
            raise
        twin.values[:] = values


@dataclass
class Copy:
    """Between two arrays, or within one, where the two parts may overlap."""

    target: int
    source: int
    cut: int

    async def __call__(self, task):
        if (target := task.pick(self.target, writable=True)) is None:
            return
        target, source = part(target, self.cut), task.pick(self.source)
        length = min(len(target.values), len(source.values))
        target, source = target[:length], source[:length]
        # A copy onto itself queues nothing, and so keeps no memory in use.
        used = [] if target.device._address == source.device._address else [target]
        with task.world.allocating(8 * length), task.world.queueing(task.context, used):
            await task.gpu.to_device(source.device, out=target.device)
            target.values[:] = source.values.copy()


@dataclass
class Clone:
    index: int

    async def __call__(self, task):
        if (source := task.pick(self.index)) is None:
            return
        world, twins = task.world, [source]
        with world.allocating(source.values.nbytes), world.queueing(task.context, twins):
            twins.append(world.adopt(await task.gpu.to_device(source.device), source.values.copy()))
        task.twins += twins[1:]


@dataclass
class Launch:
    target: int
    source: int
    cut: int
    times: int

    async def __call__(self, task):
        if (target := task.pick(self.target, writable=True)) is None:
            return
        target, source = part(target, self.cut), task.pick(self.source)
        if source.extent is target.extent:
            source = target  # any other overlap would be a race between the kernel's threads
        await self.queue(task, target, source)

    async def queue(self, task, target, source):
        for salt in range(self.times):
            with task.world.queueing(task.context, [target, source]):
                await task.gpu.launch(mix, target.device, source.device, salt, **SHAPE)
            target.values[:] = mixed(target.values, source.values, salt)


class Chain(Launch):
    """Launches with no checkpoint between them, so the background task gets no turn."""

    async def queue(self, task, target, source):
        for salt in range(self.times):
            try:
                task.gpu.launch_nowait(mix, target.device, source.device, salt, **SHAPE)
            except trio.WouldBlock:
                require(task.world.cramped, "launch_nowait refused work below its bound")
                return
            if not salt:
                task.world.note_use(task.context.holds, [target, source])
            target.values[:] = mixed(target.values, source.values, salt)


@dataclass
class Run:
    """The target is on the host, and so is the source if the task has no array."""

    length: int
    source: int
    salt: int

    async def __call__(self, task):
        world, twin = task.world, task.pick(self.source)
        host = noise(self.length, self.salt)
        source, values = (host[:3].copy(),) * 2 if twin is None else (twin.device, twin.values)
        expected = mixed(host, values, self.salt)
        with world.allocating(host.nbytes + (512 if twin is None else 0)), world.lending(host):
            with world.waiting(task.context):
                await task.gpu.run(mix, host, source, self.salt, **SHAPE)
            require(np.array_equal(host, expected), "run gave wrong values")


@dataclass
class Feed:
    """A `run` from the host into an array. If it is cancelled, it ran whole or not at all."""

    index: int
    length: int

    async def __call__(self, task):
        if (twin := task.pick(self.index, writable=True)) is None:
            return
        world, host = task.world, noise(self.length, 9)
        expected = mixed(twin.values, host, 1)
        with world.allocating(host.nbytes), world.lending(host):
            try:
                with world.waiting(task.context):
                    await task.gpu.run(mix, twin.device, host, 1, **SHAPE)
            except trio.Cancelled:
                task.drop(twin)
                if world.memory_limit is None:
                    world.undecided.append((twin, expected))
                raise
            twin.values[:] = expected


@dataclass
class Line:
    """Tasks come one by one to a stream that has no room, and launch on the same array."""

    tasks: int

    async def __call__(self, task):
        twin = task.pick(0, writable=True)
        async with trio.open_nursery() as nursery:
            with holding(task):
                await Chain(0, 0, 0, limits.DEEP)(task)
                for salt in range(self.tasks):
                    launch = partial(task.gpu.launch, mix, twin.device, twin.device, salt, **SHAPE)
                    nursery.start_soon(launch)
                    twin.values[:] = mixed(twin.values, twin.values, salt)
                    await pause(3)


@dataclass
class Digest:
    """This and the next three are small calls, which share their launches with other tasks'."""

    index: int
    cut: int
    name: str = "sha256"

    async def __call__(self, task):
        if (twin := task.pick(self.index)) is None:
            return
        twin, reference = part(twin, self.cut), {"sha256": hashlib.sha256, "blake3": blake3}
        with task.world.waiting(task.context):
            digest = await getattr(crypto, self.name)(task.gpu, twin.device)
        expected = reference[self.name](twin.values.tobytes()).digest()
        require(digest == expected, f"{self.name} gave wrong values")


@dataclass
class Scramble:
    index: int
    cut: int
    salt: int

    async def __call__(self, task):
        if (twin := task.pick(self.index, writable=True)) is None:
            return
        twin, key = part(twin, self.cut), noise(2 + self.salt % 3, self.salt).tobytes()
        try:
            with task.world.waiting(task.context):
                await crypto.aes_ctr(task.gpu, key, bytes(16), twin.device, out=twin.device)
        except trio.Cancelled:
            task.drop(twin)  # it may have been queued
            raise
        cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
        twin.values[:] = np.frombuffer(cipher.update(twin.values.tobytes()), np.int64)


@dataclass
class Seal:
    """From the host to the host."""

    length: int
    salt: int

    async def __call__(self, task):
        world, key, nonce = task.world, noise(2 + self.salt % 3, self.salt).tobytes(), bytes(12)
        if (world.memory_limit or 16384) < 16384:
            return  # it would go in pieces, by kernels that are not loaded
        plain, out = noise(self.length % 128, self.salt), np.zeros(self.length % 128 + 2, np.int64)
        with world.allocating(out.nbytes + 16), world.lending(out):
            try:
                with world.waiting(task.context):
                    await crypto.AESGCM(key).encrypt(task.gpu, nonce, plain, out=out)
            except crypto.InvalidTag:
                raise Violation("encrypt read wrong values as its verdict") from None
            expected = AESGCM(key).encrypt(nonce, plain.tobytes(), None)
            require(out.tobytes() == expected, "encrypt gave wrong values")


@dataclass
class Unseal:
    """From the host to the host or, with an `index`, into the start of an array."""

    length: int
    salt: int
    forged: bool
    index: int | None = None

    async def __call__(self, task):
        world, length = task.world, self.length % 128
        if (world.memory_limit or 16384) < 16384:
            return  # as in `Seal`
        if self.index is None:
            out = noise(length, self.salt + 1)
            with world.allocating(out.nbytes + 32), world.lending(out):
                expected = await self._decrypt(task, out)
                require(np.array_equal(out, expected), "decrypt gave wrong values")
        elif (twin := task.pick(self.index, writable=True)) is not None:
            with world.allocating(8 * length + 32):
                try:
                    twin.values[:length] = await self._decrypt(task, twin.device[:length])
                except trio.Cancelled:
                    task.drop(twin)  # it may have been queued
                    raise

    async def _decrypt(self, task, out):
        """Returns what `out` should now hold."""
        key, nonce = noise(2 + self.salt % 3, self.salt).tobytes(), bytes(12)
        plain, refused = noise(len(out), self.salt), False
        sealed = bytearray(AESGCM(key).encrypt(nonce, plain.tobytes(), None))
        sealed[-1 - self.salt % 16] ^= self.forged
        with task.world.waiting(task.context):
            try:
                await crypto.AESGCM(key).decrypt(task.gpu, nonce, sealed, out=out)
            except crypto.InvalidTag:
                refused = True
        require(refused == self.forged, "decrypt read wrong values as its verdict")
        return np.zeros_like(plain) if self.forged else plain


@dataclass
class Writer:
    """One `run` that writes a host array, or some of it, which it may also pass as the source."""

    cut: int
    twice: bool
    #: Rounds before it begins, and rounds after which it is cancelled, if it is.
    delay: int
    patience: int | None
    forked: bool

    async def __call__(self, task, host, expected, salt):
        await pause(self.delay)
        if start := self.cut % len(host):
            host, expected = host[start:], expected[start:]
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._enter, task, host, expected, salt)
            # A larger array comes back in pieces, of which a cancelled call may have written some.
            if self.patience is not None and host.nbytes <= staged.RING:
                await pause(self.patience)
                nursery.cancel_scope.cancel()

    async def _enter(self, task, *args):
        if not self.forked:
            return await self._run(task.world, task.context, *args)
        async with task.world.idle.fork() as gpu:
            await self._run(task.world, Context(gpu), *args)

    async def _run(self, world, context, host, expected, salt):
        source = host if self.twice else noise(3, salt)
        with world.allocating(host.nbytes + 512):
            with world.waiting(context):
                await context.gpu.run(mix, host, source, salt, **SHAPE)
            # Calls that overlap take turns, so the order in which they return is that of the turns.
            expected[:] = mixed(expected, expected if self.twice else source, salt)
            require(np.array_equal(host, expected), "runs on one host array gave wrong values")


@dataclass
class Contend:
    length: int
    writers: list

    async def __call__(self, task):
        host, expected = noise(self.length, 0), noise(self.length, 0)
        with task.world.lending(host):
            async with trio.open_nursery() as nursery:
                for salt, writer in enumerate(self.writers):
                    nursery.start_soon(writer, task, host, expected, salt)
        require(np.array_equal(host, expected), "runs on one host array left wrong values")


@dataclass
class Read:
    index: int
    how: str

    async def __call__(self, task):
        if (twin := task.pick(self.index)) is None:
            return
        out = np.empty(2 * len(twin.values), np.int64)[::2]
        with task.world.lending(out):
            if self.how == "pinned":
                out = await task.gpu.pinned_empty(len(out), np.int64)
            with task.world.waiting(task.context):
                found = await task.gpu.to_host(twin.device, out=None if self.how == "new" else out)
        require(np.array_equal(found, twin.values), "to_host gave wrong values")


@dataclass
class Narrow:
    """Keep only a view, which must keep the memory."""

    index: int
    cut: int

    async def __call__(self, task):
        if (twin := task.pick(self.index)) is not None:
            task.drop(twin)
            task.twins.append(part(twin, self.cut))


@dataclass
class Drop:
    index: int

    async def __call__(self, task):
        if (twin := task.pick(self.index)) is not None:
            task.drop(twin)


@dataclass
class Wait:
    async def __call__(self, task):
        with task.world.waiting(task.context):
            await task.gpu.synchronize()


async def follow(world, context, mark, how):
    """Each of these but "peek" puts the context's later work after the event."""
    if how == "wait_event":
        context.gpu.wait_event(mark.event)
        context.holds += [held for held in mark.holds if held not in context.holds]
    elif how == "wait":
        await mark.event.wait()
        require(not world.pending(mark.holds), "an event's wait returned before held work was done")
        require(not mark.faulted, "a wait succeeded after a fault")
        require(world.is_set(mark) or world.faulted, "an event was not set after its wait")
    elif how == "poll":
        # Nobody waits here, so a backlog has to start by itself. Sleeping lets holds end.
        while not world.is_set(mark):
            await trio.sleep(1e-4)
    else:
        world.is_set(mark)


@dataclass
class Record:
    timing: bool

    async def __call__(self, task):
        task.world.is_set(task.world.record(task.context, self.timing))


@dataclass
class Follow:
    """Any of the program's events, even one of a fork that has ended."""

    index: int
    how: str

    async def __call__(self, task):
        if marks := task.world.marks:
            await follow(task.world, task.context, marks[-1 - self.index % len(marks)], self.how)


@dataclass
class Overtake:
    """Wait for an event while the work after it is held. If that is waited for too, it hangs."""

    later: Chain
    how: str

    async def __call__(self, task):
        mark = task.world.record(task.context)
        with holding(task):
            await self.later(task)
            await follow(task.world, task.context, mark, self.how)


@dataclass
class RunSync:
    index: int

    async def __call__(self, task):
        # On a GPU it may start PyTorch, which would load modules under a hold.
        if task.gpu.device.kind == "cpu" and (twin := task.pick(self.index)) is not None:
            with task.world.waiting(task.context):
                await task.gpu.run_sync(len, twin.device)


@dataclass
class Pause:
    rounds: int

    async def __call__(self, task):
        await pause(self.rounds)


@dataclass
class LockDriver:
    """For a moment, as loading a module would."""

    async def __call__(self, task):
        task.gpu._stream.resources.workers.start(lambda: None, exclusive=True)


@dataclass
class Hold:
    rounds: int | None
    body: list

    async def __call__(self, task):
        async with trio.open_nursery() as nursery:
            with holding(task):
                nursery.start_soon(task.perform, self.body)
                await pause(self.rounds)


@dataclass
class Cancel:
    rounds: int | None
    body: list

    async def __call__(self, task):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(task.perform, self.body)
            await pause(self.rounds)
            nursery.cancel_scope.cancel()


@dataclass
class Fork:
    """With `how`, it is no fork of the task's context, and only an event puts it after that."""

    abandon: bool
    body: list
    how: str | None = None
    priority: int | None = None
    reserve: int = 0

    async def __call__(self, task):
        with task.world.reserving(self.reserve), task.world.allocating(0):
            await self._visit(task)

    async def _draw(self, gpu):
        try:
            await gpu.empty(self.reserve, np.uint8)
        except GpuMemoryError:
            raise Violation("a fork did not get what it had reserved") from None

    async def _visit(self, task):
        world, holds, context = task.world, [], None
        fork = (world.idle if self.how else task.gpu).fork(
            priority=self.priority, reserve=self.reserve, abandon_on_cancel=self.abandon
        )
        try:
            async with fork as gpu:
                context = Context(gpu, [] if self.how else list(task.context.holds))
                if self.how:
                    await follow(world, context, world.record(task.context), self.how)
                holds += context.holds
                if self.reserve:
                    await self._draw(gpu)
                await Task(world, context, task.twins).perform(self.body)
        except BaseException:
            if self.abandon and context is not None:
                # Nothing orders later work after the fork's, so its arrays are of no more use.
                world.abandoned = True
                task.twins.clear()
                holds.clear()
            raise
        finally:
            require(not world.pending(holds), "a fork was left before held work was done")


@dataclass
class Spawn:
    """Tasks that all read one array, and are dealt the others."""

    bodies: list

    async def __call__(self, task):
        children = [Task(task.world, task.context) for _ in self.bodies]
        for number, child in enumerate(children):
            child.twins += [replace(twin, writable=False) for twin in task.twins[:1]]
            child.twins += task.twins[1 + number :: len(children)]
        task.twins.clear()
        try:
            async with trio.open_nursery() as nursery:
                for child, body in zip(children, self.bodies, strict=True):
                    nursery.start_soon(child.perform, body)
        finally:
            for child in children:
                task.twins += [twin for twin in child.twins if twin.writable]
                child.twins.clear()
