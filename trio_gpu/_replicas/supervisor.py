"""Starting replicas, and replacing those that are lost. One task looks after each `_Place`."""

from __future__ import annotations

import os
from functools import partial

import trio
from trio.lowlevel import enable_ki_protection

from .._errors import logger
from .._runtime.scopes import plain_nursery
from .channel import Kind, Packet
from .devices import Device
from .dispatcher import Dispatcher, Replica
from .packing import describe, pack
from .process import LostReplicaError, Process, preparation

#: The pause before a start doubles from the first of these to the second.
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 30.0
#: The block ends once every replica has failed to start this many times in a row.
ATTEMPTS = 5
#: If a replica dies within this many seconds, before any call, we pause before replacing it.
_SHORT_LIFE = 10.0
#: When the block ends, a cancelled call gets this many more seconds, and so does Python's exit.
_GRACE = 2.0


class _Spares:
    """Processes that have imported `setup`, which is the slow part of a start, and wait there.

    Each starts out seeing one GPU. One spare serves all the GPUs, unless importing `setup` starts
    CUDA, as `torch.cuda.is_available()` does. It cannot then change its GPU, so each needs its own.
    """

    def __init__(self, devices: list[Device], setup: Packet) -> None:
        self._devices, self._setup = devices, setup
        self._environment, self._preparation = dict(os.environ), preparation()
        self._spares: dict[Device, Process] = {}
        #: None until the first process has imported it.
        self._importing_starts_cuda: bool | None = None
        self._lock = trio.Lock()

    async def _start(self, device: Device) -> Process:
        process = await Process.start(self._environment | device.environment())
        try:
            process.send(Kind.START, 0, self._preparation)
            process.send(Kind.START, 0, self._setup)
        except BaseException:
            await process.end()
            raise
        return process

    def _spare_for(self, device: Device, *, own_only: bool) -> Device | None:
        others = (each for each in self._spares if each.visible and device.visible and not own_only)
        return device if device in self._spares else next(others, None)

    async def _replenish(self) -> None:
        async with self._lock:
            for device in self._devices:
                if self._spare_for(device, own_only=bool(self._importing_starts_cuda)) is None:
                    self._spares[device] = await self._start(device)

    async def take(self, device: Device) -> Process:
        """Returns once the process has imported `setup`."""
        born_on = self._spare_for(device, own_only=self._importing_starts_cuda is not False)
        process = await self._start(device) if born_on is None else self._spares.pop(born_on)
        try:
            if born_on is None or not process.ended.is_set():
                await self._replenish()
                has_started_cuda = await process.answer()
                self._importing_starts_cuda = self._importing_starts_cuda or has_started_cuda
                await self._replenish()
                if born_on in (None, device) or not has_started_cuda:
                    return process
        except BaseException:
            await process.end()
            raise
        await process.end()
        return await self.take(device)

    async def end(self) -> None:
        for process in self._spares.values():
            process.kill()
        while self._spares:
            await self._spares.popitem()[1].end()


class _Place:
    """A slot on a device, which holds one replica at a time and gets a new one if that is lost."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.replica: Replica | None = None
        self.scope = trio.CancelScope()
        self.has_started = False
        self.failed_starts = 0
        self.pause = 0.0

    def back_off(self) -> None:
        self.pause = min(max(2 * self.pause, FIRST_PAUSE), LONGEST_PAUSE)


class Supervisor:
    def __init__(
        self, dispatcher: Dispatcher, devices: list[Device], setup: Packet, args: Packet
    ) -> None:
        """`devices` has an entry for each replica."""
        self._dispatcher, self._args = dispatcher, args
        self._spares = _Spares(devices, setup)
        self._places = list(map(_Place, devices))
        self.size, self.restarts = len(devices), 0
        self.all_started, self.ended = trio.Event(), trio.Event()
        #: Whether it has stopped replacing replicas.
        self.stopping = False
        #: What a replica's context manager raised on being left.
        self.exit_error: Exception | None = None
        self._refusal: tuple[type[Exception], str] = (
            trio.ClosedResourceError,
            "the replicas' block was cancelled before this call ended",
        )

    @enable_ki_protection
    async def run(self) -> None:
        try:
            async with plain_nursery() as nursery:
                for place in self._places:
                    nursery.start_soon(self._keep_filled, place, name="trio_gpu replica")
        finally:
            self.stopping = True
            self._dispatcher.fail_waiting(*self._refusal)
            await self._spares.end()
            self.ended.set()

    def leave(self) -> None:
        """Tell every replica to exit. Call this once no task is waiting for an answer."""
        self.stopping = True
        for place in self._places:
            if place.replica is None:
                place.scope.cancel()
                continue
            process = place.replica.process
            process.send(Kind.LEAVE)
            if place.replica.abandoned:
                process.set_deadline(min(process.deadline, trio.current_time() + _GRACE))

    @enable_ki_protection
    async def _keep_filled(self, place: _Place) -> None:
        with place.scope:
            while not self.stopping:
                await trio.sleep(place.pause)
                try:
                    process = await self._start(place.device)
                except Exception as error:
                    self._on_failed_start(place, error)
                    continue
                try:
                    await self._serve(place, process)
                finally:
                    await process.end()

    async def _start(self, device: Device) -> Process:
        try:
            process = await self._spares.take(device)
            try:
                process.send(Kind.START, 0, pack(device, ""))
                process.send(Kind.START, 0, self._args)
                await process.answer()
                await trio.lowlevel.checkpoint_if_cancelled()
            except BaseException:
                await process.end()
                raise
        except LostReplicaError as error:
            raise LostReplicaError(f"a replica on {device.name} did not start: {error}") from None
        return process

    def _on_failed_start(self, place: _Place, error: Exception) -> None:
        place.failed_starts += 1
        if not place.has_started or all(each.failed_starts >= ATTEMPTS for each in self._places):
            self._refusal = LostReplicaError, f"no replica can start: {error!r}"
            raise error
        place.back_off()
        logger.warning(
            "a replica on %s failed to start, and is tried again in %g s",
            *(place.device.name, place.pause),
            exc_info=error,
        )

    async def _serve(self, place: _Place, process: Process) -> None:
        dispatcher, born = self._dispatcher, trio.current_time()
        place.replica = replica = Replica(process)
        place.has_started, place.failed_starts = True, 0
        if all(each.has_started for each in self._places):
            self.all_started.set()
        dispatcher.add_replica(replica)
        verdict: Exception = trio.ClosedResourceError(self._refusal[1])
        try:
            await process.answer(partial(dispatcher.on_answer, replica))
        except Exception as error:
            lost = isinstance(error, LostReplicaError)
            cause = str(error) if lost else f"it raised {describe(error)}"
            message = f"the replica on {place.device.name} (pid {process.pid}) was lost: {cause}"
            verdict = LostReplicaError(message)
            if self.stopping and not lost:
                self.exit_error = error
            elif self.stopping and not replica.abandoned:
                logger.warning("while the block was ending, %s", message)
        else:
            if self.stopping:
                with trio.move_on_after(_GRACE):
                    await process.ended.wait()
            verdict = LostReplicaError("the replica's context manager has ended its own block")
        finally:
            place.replica = None
            dispatcher.remove_replica(replica, verdict)
        if self.stopping:
            return
        dispatcher.dispatch()
        self.restarts += 1
        # If a call killed the replica, the next call may well succeed, so restart at once. Back off
        # only for a replica that died young with no call to blame.
        if replica.has_begun_a_call or trio.current_time() - born > _SHORT_LIFE:
            place.pause = 0.0
        else:
            place.back_off()
        logger.warning("restarting after %g s, because %s", place.pause, verdict)
