"""`LaunchPlan`: a loaded kernel, and how a call's values become its launch record."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from .._backends import records
from .._backends.interface import Function
from .._backends.records import LaunchConfig
from .submission import Submission


class Parameter(NamedTuple):
    """One parameter of the machine code."""

    offset: int
    #: As `struct` spells it, which also gives its size.
    format: str
    #: Where it comes from: an index into the call's values followed by the plan's constants.
    #: None makes it 0.
    source: int | None
    convert: Callable[[Any], Any] | None = None

    @property
    def size(self) -> int:
        return struct.calcsize(f"<{self.format}")


class ExceptionReport(NamedTuple):
    """Where a kernel leaves its first exception, in globals that all its launches share."""

    #: The addresses of 4-byte fields. The first is 0 unless there was an exception.
    fields: Sequence[int]
    #: From the fields' bytes.
    read: Callable[[bytes], BaseException | None]


class Axes(NamedTuple):
    """Which of "x", "y" and "z" a kernel's code deals with. See `_compilers.axes`."""

    #: Those along which it gives different threads different work.
    indexed: frozenset[str]
    #: Those whose position or size it may read at all.
    seen: frozenset[str]


class LaunchPlan:
    """A kernel compiled for one signature. It says nothing of which compiler made it.

    A call has *values*: its scalars and the addresses of its arrays, in order. The shapes of its
    arrays give *constants*, which are worked out once for calls that look alike.
    """

    def __init__(
        self,
        name: str,
        function: Function,
        parameters: Sequence[Parameter],
        values: int,
        constants: Callable[[Sequence[Any]], list[Any]] = lambda layouts: [],
        *,
        written: Collection[int] | None = None,
        most_accesses: int | None = None,
        axes: Axes | None = None,
        items_per_block: int | None = None,
        report: ExceptionReport | None = None,
        configure: Callable[[LaunchConfig], LaunchConfig] | None = None,
    ) -> None:
        self.name, self.function, self.parameters = name, function, parameters
        #: Given what is known of each value: the layout of an array, else None.
        self._constants = constants
        #: The values that are addresses of arrays which it may write. None means any.
        self.written = written
        #: At most how often a thread reads or writes its arrays, if that is known.
        self.most_accesses = most_accesses
        #: None if its code cannot be read.
        self.axes = axes
        #: For code that is written for a block and not a thread: how many items it takes at once.
        self.items_per_block = items_per_block
        self.report = report
        #: For code that has its own demands: it completes a call's configuration, or refuses it.
        self.configure = configure
        #: Whether a launch needs nothing but its record: the driver has accepted one before, and
        #: there is no report to fetch.
        self.routine = False
        #: Launches that leave a report take turns, on whichever streams they are.
        self.report_lock = threading.Lock()
        self.last_reporter: Submission | None = None

        self._lay_out(values)

    def _lay_out(self, values: int) -> None:
        """Cut the record into runs of constants, with a hole between each two for a value."""
        #: For each hole: which value goes there, its place among the parts, and any conversion.
        self.holes: list[tuple[int, int, Callable[[Any], Any] | None]] = []
        #: For each run: its place among the parts, how to pack it, and from which constants.
        self._runs: list[tuple[int, Callable[..., bytes], list[int]]] = []
        formats: list[str] = []
        run, sources, end = f"<{records.LAUNCH_HEADER_BYTES}s", [-1], 0

        def end_run() -> None:
            packer = struct.Struct(run)
            if sources:
                self._runs.append((len(formats), packer.pack, sources))
                formats.append(f"{packer.size}s")
            else:
                formats[-1] += f"{packer.size}x"

        for parameter in self.parameters:
            if parameter.source is None:
                continue
            run += f"{parameter.offset - end}x"
            end = parameter.offset + parameter.size
            if parameter.source >= values:
                run += parameter.format
                sources.append(parameter.source - values)
                continue
            end_run()
            self.holes.append((parameter.source, len(formats), parameter.convert))
            formats.append(parameter.format)
            run, sources = "<", []
        last = self.parameters[-1] if self.parameters else None
        self._parameter_bytes = 0 if last is None else last.offset + last.size
        run += f"{self._parameter_bytes - end + -self._parameter_bytes % 8}x"
        end_run()
        self._parts = len(formats)
        #: Makes the record from a `template` whose holes have been filled.
        self.pack = struct.Struct("<" + "".join(formats)).pack

    def template(self, layouts: Sequence[Any], config: LaunchConfig) -> list[Any]:
        """The parts of the record, for calls whose values have these layouts."""
        function = self.function
        kind = records.COOPERATIVE_LAUNCH if function.cooperative else records.LAUNCH
        header = records.launch_header(kind, function.handle, config, self._parameter_bytes)
        constants = [*self._constants(layouts), header]
        parts: list[Any] = [0] * self._parts
        for place, pack, sources in self._runs:
            parts[place] = pack(*[constants[source] for source in sources])
        return parts

    def mark_accepted(self) -> None:
        self.routine = self.report is None

    def take_turn(self, submission: Submission) -> None:
        self.last_reporter = submission
