import threading
from collections.abc import Callable, Iterable, Sequence
from typing import final

from .._backends.interface import Function
from .._backends.records import LaunchConfig
from .._core.commands import Submission
from .parameters import Axes, ExceptionReport, Parameter

@final
class LaunchPlan:
    def __init__(
        self,
        name: str,
        function: Function,
        parameters: Sequence[Parameter],
        *,
        written: Iterable[int] | None = None,
        most_accesses: int | None = None,
        axes: Axes | None = None,
        items_per_block: int | None = None,
        report: ExceptionReport | None = None,
        configure: Callable[[LaunchConfig], LaunchConfig] | None = None,
        is_configured_once: bool = False,
    ) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def function(self) -> Function: ...
    @property
    def parameters(self) -> Sequence[Parameter]: ...
    @property
    def written(self) -> frozenset[int] | None: ...
    @property
    def most_accesses(self) -> int | None: ...
    @property
    def axes(self) -> Axes | None: ...
    @property
    def items_per_block(self) -> int | None: ...
    @property
    def report(self) -> ExceptionReport | None: ...
    @property
    def configure(self) -> Callable[[LaunchConfig], LaunchConfig] | None: ...
    @property
    def report_lock(self) -> threading.Lock: ...
    @property
    def last_reporter(self) -> Submission | None: ...
    @property
    def routine(self) -> bool: ...
    def mark_accepted(self) -> None: ...
    def take_turn(self, submission: Submission) -> None:
        """Note the submission of the latest launch with a report. The next must wait for it."""
