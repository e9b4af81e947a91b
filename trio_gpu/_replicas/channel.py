"""The messages between a parent and a replica, and the socket and shared memory that carry them.

Neither the socket nor the memory has a name. So no other user can reach them, they take no room in
/dev/shm, and they vanish with the last process that holds them, however it ends.
"""

from __future__ import annotations

import enum
import errno
import io
import os
import pickle
import select
import socket
import struct
from time import perf_counter
from typing import Any, NamedTuple

import trio

#: The most that is pickled, unpickled or copied on the loop for one message.
SMALL = 256 << 10
#: The most that travels in the socket itself. Its buffer holds three of these, and there are never
#: more than two unread, so sending never blocks.
_IN_SOCKET = 64 << 10
#: Freeing more than this takes milliseconds.
_SLOW_TO_FREE = 16 << 20
_HEADER, _DESCRIPTOR = struct.Struct("BQ"), struct.Struct("i")
_DESCRIPTOR_SPACE = socket.CMSG_SPACE(_DESCRIPTOR.size)
_CLOSE_ON_EXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)


class Kind(enum.IntEnum):
    # From the parent.
    LIST_GPUS = 0
    START = 1
    CALL = 2
    LEAVE = 3
    # From the replica. After `LOST`, which holds the cause as text, it reads no more messages.
    RESULT = 4
    ERROR = 5
    LOST = 6


class SharedFile(io.RawIOBase):
    """A file in shared memory. It is written once, and whoever receives it copies it out.

    Nothing is mapped, so a result holds no descriptor and no later call can change it. Each object
    reads from a position of its own, since every replica is sent the same file of `setup`'s `args`.
    """

    def __init__(self, descriptor: int | None) -> None:
        """None stands for a file that was sent to a process with no descriptor to spare."""
        self._descriptor, self._position = descriptor, 0

    @classmethod
    def create(cls) -> SharedFile:
        return cls(os.memfd_create("trio_gpu"))

    def fileno(self) -> int:
        if self._descriptor is None:
            raise OSError(errno.EMFILE, "too many open files to receive shared memory")
        return self._descriptor

    def size(self) -> int:
        return 0 if self._descriptor is None else os.fstat(self._descriptor).st_size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self.fileno(), [buffer], self._position)
        self._position += count
        return count

    def write(self, data: Any) -> int:
        rest = whole = pickle.PickleBuffer(data).raw()
        while rest:
            rest = rest[os.write(self.fileno(), rest) :]
        return len(whole)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)
        super().close()

    def __del__(self) -> None:
        """Close a large file in a thread, since a cancelled call drops its file on the loop."""
        if self.size() > _SLOW_TO_FREE:
            descriptor, self._descriptor = self.fileno(), None
            trio.lowlevel.start_thread_soon(lambda: os.close(descriptor), lambda result: None)
        self.close()


#: A pickle.
Packet = bytes | SharedFile


class Message(NamedTuple):
    kind: int
    #: The call that it belongs to, or 0.
    number: int
    packet: Packet


class Channel:
    """One end of a message socket. If two processes read this end, only one gets each message."""

    def __init__(self, end: socket.socket) -> None:
        end.setblocking(False)
        self._socket = end
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)

    @classmethod
    def pair(cls) -> tuple[Channel, Channel]:
        first, second = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return cls(first), cls(second)

    def fileno(self) -> int:
        return self._socket.fileno()

    def close(self) -> None:
        self._socket.close()

    def send(self, kind: Kind, number: int = 0, packet: Packet = b"") -> None:
        header = _HEADER.pack(kind, number)
        if not isinstance(packet, bytes):
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _DESCRIPTOR.pack(packet.fileno())
            self._socket.sendmsg([header], [rights])
        elif len(packet) <= _IN_SOCKET:
            self._socket.send(header + packet)
        else:
            with SharedFile.create() as file:
                file.write(packet)
                self.send(kind, number, file)

    def receive_nowait(self) -> Message | None:
        try:
            data, rights, flags, _ = self._socket.recvmsg(
                _HEADER.size + _IN_SOCKET, _DESCRIPTOR_SPACE, _CLOSE_ON_EXEC
            )
        except BlockingIOError:
            return None
        if not data:
            raise EOFError("the parent has ended")
        kind, number = _HEADER.unpack_from(data)
        if flags & _TRUNCATED:
            return Message(kind, number, SharedFile(None))
        if not rights:
            return Message(kind, number, data[_HEADER.size :])
        file = SharedFile(*_DESCRIPTOR.unpack(rights[0][2]))
        if (size := file.size()) > SMALL:
            return Message(kind, number, file)
        with file:
            return Message(kind, number, os.pread(file.fileno(), size, 0))

    def receive(self, spin: float = 0.0) -> Message:
        """For the first `spin` seconds it keeps looking, and then it sleeps."""
        until = perf_counter() + spin
        while perf_counter() < until and not self._poll.poll(0):
            os.sched_yield()
        # We poll instead of blocking in a read. A process that is killed during a blocking read
        # could still take a message with it.
        while (message := self.receive_nowait()) is None:
            self._poll.poll()
        return message
