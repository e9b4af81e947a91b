"""One child process, as its parent sees it.

`multiprocessing.Process` would leave a resource tracker running after the block, share the
terminal's Ctrl-C, and refuse to start in a server's daemonic worker. So this starts the process
itself, and uses only `multiprocessing`'s way of finding a function by name. Trio's `open_process`
waits for a turn among the program's threads, and those may all be waiting for a replica.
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
from functools import partial
from typing import Any

import trio

from .channel import Channel, Kind, Message
from .packing import pack, unpack_error, unpack_without_blocking

_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    f"from {__package__}.child import main; main(int(sys.argv[1]))"
)
#: The most messages that can be unread: two answers, and the one that a dying replica sends.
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
    # That call fixed the start method as a side effect. Undo that in both processes, since the
    # choice is the program's.
    multiprocessing.set_start_method(method, force=True)
    data.update(start_method=method, authkey=bytes(data["authkey"]))
    if not os.path.exists(data.get("init_main_from_path", "")):  # as for a program on stdin
        data.pop("init_main_from_path", None)
    return pack(data, "sys.path or sys.argv")


class Process:
    """A child process. It leads its own session, so Ctrl-C misses it and its children die with it.

    The parent keeps both ends of the socket. By reading the child's end, it takes back the messages
    that the child has not yet read, whether that is alive or dead.
    """

    def __init__(
        self,
        process: subprocess.Popen[Any],
        ours: Channel,
        theirs: Channel,
        files: contextlib.ExitStack,
    ) -> None:
        self._process, self._ours, self._files = process, ours, files
        self.pid, self.send, self.take_back = process.pid, ours.send, theirs.receive_nowait
        self._alarm = trio.CancelScope()
        self.deadline = math.inf
        self.ended, loop = trio.Event(), trio.lowlevel.current_trio_token()

        def report(_: object) -> None:
            with contextlib.suppress(trio.RunFinishedError):
                loop.run_sync_soon(self._on_exit)

        # It is left as a zombie, so that no other process gets its number before `end` signals it.
        wait = partial(os.waitid, os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        trio.lowlevel.start_thread_soon(wait, report, name="trio_gpu replica's exit")

    def _on_exit(self) -> None:
        self.ended.set()
        self._alarm.cancel()

    @classmethod
    async def start(cls, environment: Mapping[str, str]) -> Process:
        with contextlib.ExitStack() as files:
            ours, theirs = (files.enter_context(contextlib.closing(end)) for end in Channel.pair())
            reading, writing = os.pipe()
            _lifelines.add(files.enter_context(io.FileIO(writing, "w")))
            python = multiprocessing.spawn.get_command_line()[:-3]  # with the options that it has
            paths = [path for path in sys.path if isinstance(path, str)]
            with io.FileIO(reading):
                spawn = partial(
                    subprocess.Popen,
                    [*python, "-c", _PROGRAM, str(theirs.fileno()), *paths],
                    stdin=subprocess.DEVNULL,
                    env=environment,
                    pass_fds=(theirs.fileno(), reading),
                    start_new_session=True,
                )
                process = await trio.to_thread.run_sync(spawn, limiter=trio.CapacityLimiter(1))
                # When the parent ends, however it does, the pipe closes and the kernel kills the
                # child's whole group. That needs no help from a child that is stuck in native code.
                with contextlib.suppress(ProcessLookupError):
                    fcntl.fcntl(reading, fcntl.F_SETOWN, -process.pid)
                    fcntl.fcntl(reading, fcntl.F_SETSIG, signal.SIGKILL)
                    fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC)
            return cls(process, ours, theirs, files.pop_all())

    def set_deadline(self, deadline: float) -> None:
        """`answer` gives the process up for lost at this time."""
        self.deadline = self._alarm.deadline = deadline

    async def answer(self, on_call: Callable[[Message], None] = lambda message: None) -> Any:
        """Wait for the child's next message that answers no call, passing answers to `on_call`."""
        last = None
        while last is None:
            with trio.CancelScope(deadline=self.deadline) as self._alarm:
                while last is None and not self.ended.is_set():
                    await trio.lowlevel.wait_readable(self._ours)
                    last = self._read(on_call)
            last = last or self._read(on_call)
            if last is None and self.ended.is_set():
                raise LostReplicaError(_describe_exit(self._process.wait()))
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

    def kill(self) -> None:
        self._signal_group(signal.SIGKILL)

    async def end(self) -> None:
        """Kill it and its children, and wait until they have given their devices back."""
        with self._files, trio.CancelScope(shield=True):
            self.kill()
            await self.ended.wait()
            self._process.poll()
            # Wait only briefly for its children. We cannot reap them, and in a container they may
            # stay zombies for ever.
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
