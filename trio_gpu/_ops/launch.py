"""Compiling and loading kernels, and launching trio_gpu's own."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from .._runtime import growth
from .._runtime.queueing import OpQueue
from . import binding
from .binding import add_launch, bind
from .first_launches import how_to_prepare


async def warm(queue: OpQueue, call: binding.Call) -> None:
    while call.plan is None:
        await _load(queue, call)
        call.find_plan()


async def _load(queue: OpQueue, call: binding.Call) -> None:
    """However many tasks want a cold kernel, it is compiled once and loaded once."""
    device, workers = queue.device, queue.resources.workers
    kernel, signature, config = call.kernel, call.signature, call.config.as_tuple()
    for stage, done, exclusive in (
        (kernel.compile, kernel.compiled, False),
        (kernel.load, kernel.plans, True),
    ):
        # Loop, because we may have shared another task's compile, and its code may have turned out
        # to suit only that task's launch configuration.
        while not (
            kernel.find(signature, config) or (key := kernel.key(signature, config)) in done
        ):
            if device.would_deadlock():
                raise RuntimeError(
                    f"{kernel.name} is not loaded yet for such arguments, and loading it would "
                    f"wait for the hold for ever: {how_to_prepare(call)} before the hold"
                )
            work = partial(stage, signature, config)
            await growth.make(device, workers, work, exclusive=exclusive, key=(stage, key))
            queue.check()


async def prepare(
    queue: OpQueue, kernel: Any, args: tuple[Any, ...], shape: tuple[Any, Any, Any] = (1, None, 0)
) -> None:
    """`shape` is the grid, the block and the shared bytes. Few kernels' code depends on it."""
    await queue.wait_until_unlocked()
    call = binding.Call(queue, kernel, args, True)
    grid, block, shared_bytes = shape
    call.configure(grid, (call.kernel.default_block or 1) if block is None else block, shared_bytes)
    if call.signature is not None:  # or else its plan has been used before
        await _load(queue, call)


class Call(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    grid: Any
    block: Any
    shared_bytes: int = 0


async def launch_together(queue: OpQueue, calls: Sequence[Call]) -> None:
    """Queue all the launches or none.

    Only for our own kernels, on device arrays, with no reports.
    """
    bound = [bind(queue, *call[:4], None, call.shared_bytes, False) for call in calls]
    for call in bound:
        if call.plan is None:
            await warm(queue, call)
    await queue.enqueue(_add_launches, bound)


def _add_launches(queue: OpQueue, buffer: Any, calls: list[binding.Call]) -> None:
    for call in calls:
        add_launch(queue, buffer, call)
