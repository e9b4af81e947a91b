"""The launches that need extra steps.

Those are of a kernel that is not loaded yet, one that the driver has never accepted, and a
`debug=True` kernel, which reports exceptions.
"""

from __future__ import annotations

import ctypes
from functools import partial
from typing import Any

from .._backends import records
from .._backends.interface import DeviceFault, Refusal
from .._compilers.parameters import ExceptionReport
from .._core.blocks import Block
from .._core.commands import CommandBuffer
from .._errors import GpuMemoryError
from .._runtime.errors import NotReady
from .._runtime.queueing import OpQueue
from .._runtime.stream import Stream

#: A `binding.Call`, whose module imports this one.
Call = Any


def how_to_prepare(call: Call) -> str:
    grid, block, _ = call.config.as_tuple()
    by_config = call.kernel.depends_on(call.signature) is not None
    advice = f" with this `grid` and `block`, which are {grid} and {block}," * by_config
    return f"`await gpu.prepare(kernel, *args)`{advice}"


def not_prepared(call: Call) -> NotReady:
    return NotReady(
        f"{call.kernel.name} has not been compiled and loaded for such arguments: "
        f"{how_to_prepare(call)} first, or use `await gpu.launch(...)`"
    )


def add_first(queue: OpQueue, buffer: CommandBuffer, call: Call, record: bytes) -> None:
    """Add a plan's first launch, and turn a refusal by the driver into a clear error."""
    plan = call.plan
    try:
        if queue.add_first_launch(buffer, record):
            plan.mark_accepted()
    except Refusal as refusal:
        if refusal.out_of_memory:
            raise GpuMemoryError(
                f"the GPU has no memory left to start {plan.name}: drop some arrays, and "
                "call `await gpu.trim()`"
            ) from None
        raise call.config.cannot_run(plan, refusal) from None


def add_with_report(queue: OpQueue, call: Call) -> None:
    """Launch a kernel that reports exceptions, and fetch its report afterwards.

    All its launches write the report to the same place, so each waits for the one before.
    """
    plan, report = call.plan, call.plan.report
    copy = queue.staging.take_tiny(4 * len(report.fields))
    assert isinstance(queue, Stream)  # a capture would have raised on the line above
    with plan.report_lock:
        if plan.last_reporter is not None and not plan.last_reporter.done:
            queue.enqueuer.wait_for(plan.last_reporter)
        buffer = queue.state.buffer
        buffer.records.append(records.fill(report.fields[0], bytes(4), 1))
        call.encode(queue, buffer)
        for place, field in enumerate(report.fields):
            buffer.records.append(records.download(copy.address + 4 * place, field, 4))
        buffer.checks.append(partial(_check_report, plan.name, report, copy))
        plan.take_turn(queue.enqueuer.record())


def _check_report(name: str, report: ExceptionReport, copy: Block) -> None:
    error = report.read(ctypes.string_at(copy.address, copy.nbytes))
    if error is not None:
        raise DeviceFault(f"{name} raised {error!r}") from error
