"""One child process, as its parent sees it.

`multiprocessing.Process` would leave a resource tracker running after the block, share the
terminal's Ctrl-C, and refuse to start in a server's daemonic worker. So this starts the process
itself, and uses only `multiprocessing`'s way of finding a function by name.
"""

from __future__ import annotations

import contextlib
import fcntl
import io
import math
import multiprocessing.spawn
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import trio

from .._runtime.scopes import plain_nursery
from .channel import Channel, Kind, Message
from .packing import pack, unpack_error, unpack_without_blocking

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    f"from {__package__}.child import main; main(int(sys.argv[1]))"
)
#: Two answers, and then the replica's last word.
_MOST_UNREAD = 3
_lifelines: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


class LostReplicaError(RuntimeError):
    """The replica died during this call, or its device faulted. The call is not run again."""


def _drop_lifelines() -> None:
    """A fork of the parent must not keep the parent's replicas alive."""
    for lifeline in list(_lifelines):
        lifeline.close()


os.register_at_fork(after_in_child=_drop_lifelines)


def preparation() -> Any:
    """What a child needs in order to import as this process does, its main module included."""
    method = multiprocessing.get_start_method(allow_none=True)
    data = multiprocessing.spawn.get_preparation_data("trio_gpu replica")
    # Asking has settled the start method, which is the program's to choose, in both processes.
    multiprocessing.set_start_method(method, force=True)
    data.update(start_method=method, authkey=bytes(data["authkey"]))
    if not os.path.exists(data.get("init_main_from_path", "")):  # as for a program on stdin
        data.pop("init_main_from_path", None)
    return pack(data, "sys.path or sys.argv")


class Process:
    """The leader of a session of its own, so Ctrl-C does not reach it and its children die with it.

    The parent keeps both ends of the socket. By reading the child's end, it takes back the messages
    that the child has not yet read, whether that is alive or dead.
    """

    def __init__(
        self, process: trio.Process, ours: Channel, theirs: Channel, files: contextlib.ExitStack
    ) -> None:
        self._process, self._ours, self._files = process, ours, files
        self.pid, self.send, self.take_back = process.pid, ours.send, theirs.receive_nowait
        self._alarm = trio.CancelScope()
        self.deadline = math.inf

    @classmethod
    async def start(cls, environment: Mapping[str, str]) -> Process:
        with contextlib.ExitStack() as files:
            ours, theirs = (files.enter_context(contextlib.closing(end)) for end in Channel.pair())
            reading, writing = os.pipe()
            _lifelines.add(files.enter_context(io.FileIO(writing, "w")))
            python = multiprocessing.spawn.get_command_line()[:-3]  # with the options that it has
            paths = [path for path in sys.path if isinstance(path, str)]
            with io.FileIO(reading):
                process = await trio.lowlevel.open_process(
                    [*python, "-c", _PROGRAM, str(theirs.fileno()), *paths],
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=(theirs.fileno(), reading),
                    start_new_session=True,
                )
                # When the parent ends, however it does, the pipe closes and the kernel kills the
                # child's whole group. That needs no help from a child that is stuck in native code.
                with contextlib.suppress(ProcessLookupError):
                    fcntl.fcntl(reading, fcntl.F_SETOWN, -process.pid)
                    fcntl.fcntl(reading, fcntl.F_SETSIG, signal.SIGKILL)
                    fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
            return cls(process, ours, theirs, files.pop_all())

    def has_ended(self) -> bool:
        return self._process.returncode is not None

    def set_deadline(self, deadline: float) -> None:
        """`answer` gives the process up for lost at this time."""
        self.deadline = self._alarm.deadline = deadline

    async def answer(self, on_call: Callable[[Message], None] = lambda message: None) -> Any:
        """Its next answer that belongs to no call. Those that do are handed to `on_call`."""
        last = None
        while last is None:
            async with plain_nursery() as nursery:
                self._alarm = alarm = nursery.cancel_scope
                alarm.deadline = self.deadline
                nursery.start_soon(self._cancel_at_exit, alarm, name="trio_gpu replica's exit")
                while last is None:
                    await trio.lowlevel.wait_readable(self._ours)
                    last = self._read(on_call)
                alarm.cancel()
            status = self._process.returncode  # first, so that all that it sent is then read
            last = last or self._read(on_call)
            if last is None and status is not None:
                raise LostReplicaError(_describe_exit(status))
            if last is None and trio.current_time() >= self.deadline:
                raise LostReplicaError("it was killed, since a cancelled call outlasted kill_after")
        if last.kind == Kind.LOST:
            assert isinstance(last.packet, bytes)
            raise LostReplicaError(last.packet.decode())
        if last.kind == Kind.ERROR:
            raise await unpack_error(last.packet)
        return await unpack_without_blocking(last.packet, "")

    def _read(self, on_call: Callable[[Message], None]) -> Message | None:
        for _ in range(_MOST_UNREAD):
            message = self._ours.receive_nowait()
            if message is None or not message.number:
                return message
            on_call(message)
        return None

    async def _cancel_at_exit(self, scope: trio.CancelScope) -> None:
        await self._process.wait()
        scope.cancel()

    async def wait(self) -> None:
        await self._process.wait()

    def kill(self) -> None:
        self._signal_group(signal.SIGKILL)

    async def end(self) -> None:
        """Kill it and its children, and wait until they have given their devices back."""
        with self._files, trio.CancelScope(shield=True):
            self.kill()
            await self._process.wait()
            # Its children are not ours to reap, and in a container perhaps nobody will.
            with trio.move_on_after(0.25):
                while self._signal_group(0):
                    await trio.sleep(0.005)

    def _signal_group(self, number: int) -> bool:
        try:
            os.killpg(self.pid, number)
        except (ProcessLookupError, PermissionError):
            return False
        return True


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"it exited with status {status}"
    try:
        name = signal.Signals(-status).name
    except ValueError:
        name = f"signal {-status}"
    hint = ", as happens when the machine runs out of memory" if name == "SIGKILL" else ""
    return f"it was killed by {name}{hint}"
