"""Queued work as bytes: the one form in which it reaches a backend or a graph.

Every record starts with its kind and its size in bytes, a multiple of 8. A launch goes on with the
function, the `LaunchConfig`, and the size of the kernel's parameters, which follow as they would
lie in a C struct. Every other kind has four 8-byte operands, named beside it below.

`_native/records.pxd` has the same layout.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

LAUNCH = 0
COOPERATIVE_LAUNCH = 1
UPLOAD = 2  # device target, pinned source, bytes
DOWNLOAD = 3  # pinned target, device source, bytes
COPY = 4  # target, source, bytes; the two do not overlap
FILL = 5  # target, value, repeats, bytes of the value: 1, 2 or 4, which divides the target
GRAPH = 6  # graph
RECORD_EVENT = 7  # event
WAIT_EVENT = 8  # event, whose own record has been submitted
WAIT_STREAM = 9  # another stream, whose present work comes first
WAIT_VALUE = 10  # address of 4 pinned bytes, the least value to wait for
NOTIFY = 11  # eventfd to add 1 to; after a fault, that never happens
# These go no further than the stream's queue.
HOST_UPLOAD = 12  # a `HostCopy`'s state, whether it guards the next launch, bytes
HOST_DOWNLOAD = 13  # likewise
WAIT_QUEUE = 14  # another queue's state, the receipt that it must have submitted
MOVE = 15  # the stream that takes the records from here on

_PREFIX = struct.Struct("<II")
_COMMAND = struct.Struct("<II4Q")
_LAUNCH = struct.Struct("<IIQ8I")
LAUNCH_HEADER_BYTES = _LAUNCH.size


class LaunchConfig(NamedTuple):
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int


class Launch(NamedTuple):
    kind: int
    function: int
    config: LaunchConfig
    parameters: bytes


class Command(NamedTuple):
    kind: int
    operands: tuple[int, ...]


def command(kind: int, first: int, second: int = 0, third: int = 0, fourth: int = 0) -> bytes:
    return _COMMAND.pack(kind, 40, first, second, third, fourth)


#: Each takes a target, a source and a number of bytes.
upload = partial(struct.Struct("<II3Q8x").pack, UPLOAD, 40)
download = partial(struct.Struct("<II3Q8x").pack, DOWNLOAD, 40)


def fill(target: int, pattern: bytes, repeats: int) -> bytes:
    return command(FILL, target, int.from_bytes(pattern, "little"), repeats, len(pattern))


def decode(records: bytes) -> Iterator[Launch | Command]:
    offset = 0
    while offset < len(records):
        kind, size = _PREFIX.unpack_from(records, offset)
        if kind <= COOPERATIVE_LAUNCH:
            fields = _LAUNCH.unpack_from(records, offset)
            config = LaunchConfig(fields[3:6], fields[6:9], fields[9])
            start = offset + LAUNCH_HEADER_BYTES
            yield Launch(kind, fields[2], config, records[start : start + fields[10]])
        else:
            yield Command(kind, _COMMAND.unpack_from(records, offset)[2:])
        offset += size
