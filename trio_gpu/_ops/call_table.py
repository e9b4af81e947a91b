"""`CallTable`: the calls that one launch serves, in pinned memory that its kernel reads directly.

It starts with the number of calls, as 4 bytes. From `FIRST_ENTRY` on, each call has an entry:

    parameters    64 bytes, of which the kernel replaces the first 32 with its reply
    extra         the address of a second input, on the device
    origin        the address of the input
    source        where the kernel is to work on it; if that is elsewhere, it first copies it there
    target        where the kernel is to put the output
    destination   the address of the output; if that is elsewhere, it finally copies it there
    size          of the message

The two copies are for the caller's pinned memory, which is slow to work on, and which the host
could change while the kernel goes over it twice.
"""

from __future__ import annotations

import struct

from .._arrays.host import ADDRESS_SPACE
from .._core.blocks import Block

PARAMETER_BYTES, REPLY_BYTES, FIRST_ENTRY = 64, 32, 16
_ENTRY, _COUNT = struct.Struct(f"<{PARAMETER_BYTES}s6Q"), struct.Struct("<I")
ENTRY_BYTES = _ENTRY.size

#: The byte at an address is `MEMORY[address - 1]`.
MEMORY = ADDRESS_SPACE.cast("B")


def table_bytes(capacity: int) -> int:
    return FIRST_ENTRY + capacity * ENTRY_BYTES


class CallTable:
    """Parameters may be keys, so it is zeroed before its memory returns to the pool."""

    __slots__ = ("_block", "_bytes", "address", "capacity", "count")

    def __init__(self, block: Block, offset: int, capacity: int) -> None:
        self._block, self.capacity, self.count = block, capacity, 0
        self.address = address = block.address + offset
        self._bytes = MEMORY[address - 1 : address - 1 + table_bytes(capacity)]

    def add(self, entry: tuple[bytes, int, int, int, int, int, int]) -> int:
        """Returns the entry's offset."""
        offset = FIRST_ENTRY + self.count * ENTRY_BYTES
        self.count += 1
        _ENTRY.pack_into(self._bytes, offset, *entry)
        _COUNT.pack_into(self._bytes, 0, self.count)
        return offset

    def reply(self, offset: int) -> bytes:
        return self._bytes[offset : offset + REPLY_BYTES].tobytes()

    def __del__(self) -> None:
        used = table_bytes(self.count)
        self._bytes[:used] = bytes(used)
