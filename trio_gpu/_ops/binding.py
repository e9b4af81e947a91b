"""`Binding`: all that is the same for launches that look alike, worked out once.

Calls look alike if they have the same kernel, configuration and descriptions. They differ only in
their values, and a binding knows where in the launch record each of those goes.

Small host arrays go into an arena, and so share their copies with other launches.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from .._arrays.layout import Layout, StridedLayout, padded
from .._backends import records
from .._backends.interface import DeviceFault, Refusal
from .._backends.records import LaunchConfig
from .._core.commands import Arena, CommandBuffer
from .._core.plan import ExceptionReport, LaunchPlan
from .._core.pool import Block
from .._errors import GpuMemoryError
from .._runtime.claims import Results
from .._runtime.errors import NotReady
from .._runtime.queueing import OpQueue
from .._runtime.stream import Stream
from . import host_copies
from .arguments import C_CONTIGUOUS, F_CONTIGUOUS, NOT_WRITTEN_BACK, OWNDATA, WRITEABLE
from .config import cannot_run, check_config
from .encoders import Recipe, Role, make_encoder
from .form import Form

#: So many reads and writes across the link take less time than one copy each way.
_FEW_ACCESSES = 4096
_POINTER_BYTES = 8
_CONTIGUOUS = C_CONTIGUOUS | F_CONTIGUOUS

#: A call's values, and a list for a `run`'s results. Whatever happens to the op, the caller must
#: then see to those.
Operand = tuple[Sequence[Any], Results]
Encode = Callable[[Any, CommandBuffer, Operand], None]


class HostArgument(NamedTuple):
    #: Which of the values it is, and how it will lie on the device.
    index_: int
    layout: Layout | StridedLayout
    written: bool


class Binding:
    """For `launch`, or with `awaited` for `run`. Its op is `encode`.

    With `placed`, the caller puts the host arrays on the device, and gives it those instead.
    """

    def __init__(
        self,
        form: Form,
        config: LaunchConfig,
        plan: LaunchPlan,
        awaited: bool,
        placed: bool = False,
    ) -> None:
        check_config(plan, config)
        self.plan, self._form, self._config, self.awaited = plan, form, config, awaited
        self.is_adapted = form.kernel.adapt is not None
        self._roles = [self._role(index, placed) for index in range(len(form.layouts))]
        #: Those that are written come first, so that one copy brings down just them.
        self.hosts = [
            HostArgument(index, layout, role is Role.WRITTEN)
            for role in (Role.WRITTEN, Role.READ, Role.STAGED)
            for index in form.host_flags
            if self._roles[index] is role and (layout := form.layouts[index]) is not None
        ]
        if form.kernel.records_by_value:
            _check_no_lone_record(plan, self.hosts)
        self._host_bytes = sum(padded(host.layout.nbytes) for host in self.hosts)
        threads = math.prod(config.grid) * math.prod(config.block)
        #: Whether the kernel touches its arrays so little that it may do so across the link.
        self._zero_copy = (
            plan.most_accesses is not None and plan.most_accesses * threads <= _FEW_ACCESSES
        )
        self._placed: Binding | None = None
        self._encode = self._write_encoder()
        self.encode: Encode = self._encode if plan.report is None else self._encode_in_turn
        if not threads:
            self.encode = lambda queue, buffer, operand: None

    def _role(self, index: int, placed: bool) -> Role:
        form, written = self._form, self.plan.written
        if (flags := form.host_flags.get(index)) is None:
            if index in form.foreign:
                return Role.FOREIGN
            return Role.SCALAR if form.layouts[index] is None else Role.DEVICE
        if placed or not self.awaited:
            return Role.DEVICE if placed else Role.STAGED
        wanted = flags & WRITEABLE and not flags & NOT_WRITTEN_BACK
        return Role.WRITTEN if wanted and (written is None or index in written) else Role.READ

    def _possible_aliases(self) -> Iterator[tuple[int, int]]:
        """For `Recipe.apart`. A GPU's own memory is no host array's, and so needs no check."""
        form, written = self._form, self.plan.written
        on_cpu = form.kernel.device.info.kind == "cpu"
        for index, layout in enumerate(form.layouts):
            if not self.awaited or layout is None or not layout.size or index in form.host_flags:
                continue
            if not (on_cpu or (isinstance(layout, StridedLayout) and layout.mapped)):
                continue
            is_written = not layout.readonly and (written is None or index in written)
            for host in self.hosts:
                # An array that owns its memory is no view of one of ours.
                may_share = index in form.foreign or not form.host_flags[host.index_] & OWNDATA
                if may_share and (host.written or is_written):
                    yield host.index_, index

    def _write_encoder(self) -> Encode:
        plan = self.plan
        parts = plan.template(self._form.layouts, self._config)
        sources: list[tuple[int | None, bool]] = [(None, False)] * len(parts)
        for index, place, convert in plan.holes:
            sources[place], parts[place] = (index, convert is not None), convert
        variables = {f"part{place}": part for place, part in enumerate(parts) if part is not None}
        variables |= {"pack": plan.pack, "add": self._add_first, "new_arena": self._new_arena}
        offset = result_bytes = 0
        for index, layout, written in self.hosts:
            variables |= {f"layout{index}": layout, f"offset{index}": offset}
            offset += padded(layout.nbytes)
            result_bytes = offset if written else result_bytes
        variables |= {"host_bytes": offset, "result_bytes": result_bytes}
        apart = tuple(self._possible_aliases())
        variables |= {f"layout{index}": self._form.layouts[index] for _, index in apart}
        recipe = Recipe(
            roles=(*self._roles, *[Role.KEPT] * self.is_adapted),
            hosts=tuple(host.index_ for host in self.hosts),
            raw=tuple(host.index_ for host in self.hosts if host.layout.is_record),
            strided=tuple(
                host.index_
                for host in self.hosts
                if host.written and not self._form.host_flags[host.index_] & _CONTIGUOUS
            ),
            apart=apart,
            parts=tuple(sources),
            routine=plan.routine or plan.report is not None,
        )
        return make_encoder(recipe, variables)

    def placed(self) -> Binding:
        if self._placed is None:
            self._placed = Binding(self._form, self._config, self.plan, self.awaited, placed=True)
        return self._placed

    def _new_arena(self, queue: OpQueue, buffer: CommandBuffer) -> Arena:
        size = self._host_bytes
        if size > host_copies.INLINE:
            raise NotReady
        # A limit is to count every array of a kernel. And behind other work, copies cost no time.
        if self._zero_copy and queue.resources.memory_limit is None and queue.is_idle():
            return queue.staging.new_lone_arena(buffer, size)
        return queue.staging.new_mirrored_arena(buffer, size)

    def _add_first(self, queue: OpQueue, buffer: CommandBuffer, record: bytes) -> None:
        """For a plan of which the driver had accepted no launch when this binding was made."""
        plan = self.plan
        if plan.routine:
            self.encode = self._encode = self._write_encoder()
            return buffer.add(record)
        try:
            if queue.add_first_launch(buffer, record):
                plan.mark_accepted()
        except Refusal as refusal:
            if refusal.out_of_memory:
                raise GpuMemoryError(f"the GPU has no memory left to start {plan.name}") from None
            raise cannot_run(plan, self._config, refusal) from None

    def _encode_in_turn(self, stream: Stream, buffer: CommandBuffer, operand: Operand) -> None:
        """For a kernel that reports exceptions: after its last launch, and with its report."""
        plan, report = self.plan, self.plan.report
        assert report is not None
        copy = stream.staging.take_tiny(4 * len(report.fields))  # a capture refuses this
        with plan.report_lock:
            if plan.last_reporter is not None and not plan.last_reporter.done:
                stream.wait_for(plan.last_reporter)
            buffer = stream.state.buffer
            buffer.records.append(records.fill(report.fields[0], bytes(4), 1))
            self._encode(stream, buffer, operand)
            for place, field in enumerate(report.fields):
                target = copy.address + 4 * place
                buffer.records.append(records.download(target, field, 4))
            buffer.checks.append(partial(_check_report, plan.name, report, copy))
            plan.take_turn(stream.record())


def _check_no_lone_record(plan: LaunchPlan, hosts: Sequence[HostArgument]) -> None:
    """CuPy's launch would pass it by value. At any other size, the parameter's size settles it."""
    for index, layout, _ in hosts:
        if layout.is_record and layout.size == 1 and layout.nbytes == _POINTER_BYTES:
            raise TypeError(
                f"argument {index} of {plan.name} is an array of one record, which is as large as "
                "a pointer: pass `array[0]` for a struct, or `array.view(np.uint8)` for a pointer"
            )


def _check_report(name: str, report: ExceptionReport, copy: Block) -> None:
    error = report.read(ctypes.string_at(copy.address, copy.nbytes))
    if error is not None:
        raise DeviceFault(f"{name} raised {error!r}") from error
