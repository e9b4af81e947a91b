"""Seeing, from outside, what the tests' replicas do and leave behind."""

import contextlib
import os
from pathlib import Path

import trio
from support.common import HANG
from support.fork_server import is_server


async def until(condition):
    """For what another process brings about. Spinning would take the core that it needs."""
    with trio.fail_after(HANG):
        while not condition():
            await trio.sleep(0.005)


def lines(path):
    return Path(path).read_text().split() if os.path.exists(path) else []


def _status(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return ["Z", "0"]


def is_alive(pid):
    return _status(pid)[0] != "Z"


#: The children that earlier tests have left running, which are none of these tests' business.
strangers = set()


def children(parent=None):
    """Zombies too."""
    pids = (int(name) for name in os.listdir("/proc") if name.isdigit())
    found = (pid for pid in pids if int(_status(pid)[1]) == (parent or os.getpid()))
    return {pid for pid in found if not is_server(pid)} - strangers


def shared_files():
    """How many of them this process holds, open or mapped."""
    links = []
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    return "".join([*links, Path("/proc/self/maps").read_text()]).count("memfd:trio_gpu")


class Gate:
    """A named pipe, at which `setups.wait_at` waits."""

    def __init__(self, path):
        self.path = path
        os.mkfifo(path)

    async def reached(self):
        """Returns the pid of the replica that is there."""
        await until(lambda: lines(f"{self.path}.pid"))
        return int(lines(f"{self.path}.pid")[0])

    def open(self):
        self.path.write_bytes(b"")


class Attempt:
    """A call in a task of its own."""

    @classmethod
    async def start(cls, nursery, replicas, *args):
        self, before = cls(), replicas.statistics().calls
        self.scope, self._done, self._outcome = trio.CancelScope(), trio.Event(), None
        nursery.start_soon(self._run, replicas, args)
        while replicas.statistics().calls == before:
            await trio.lowlevel.checkpoint()
        return self

    async def _run(self, replicas, args):
        with self.scope:
            try:
                self._outcome = await replicas.call(*args)
            except Exception as error:
                self._outcome = error
        self._done.set()

    async def outcome(self):
        """Its result or its error, or None if it was cancelled."""
        with trio.fail_after(HANG):
            await self._done.wait()
        return self._outcome

    async def cancel(self):
        self.scope.cancel()
        assert await self.outcome() is None
