"""From a call's `grid`, `block`, `threads` and `shared_bytes` to its `LaunchConfig`."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._arrays.mistakes import check_awaited
from .._backends.records import LaunchConfig
from .._compilers.interface import Kernel
from .._core.plan import LaunchPlan

_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = (1024, 1024, 64)
#: The threads in a block for `threads`, on every device. Such blocks can fill any multiprocessor.
_USUAL_BLOCK = 256
#: In place of a block, this says that the grid counts threads.
_BY_THREADS: Any = object()
_ONLY_INTS = frozenset({int}).issuperset


class Request(NamedTuple):
    """What a call asks for. The compiler sees `config`, and `fit` gives the one to launch."""

    config: LaunchConfig
    #: One count for each axis that the call gave.
    threads: tuple[int, ...] | None


def by_threads(threads: Any, grid: Any, block: Any) -> tuple[Any, Any]:
    """The grid and the block that stand for `threads`, as far as `parse_request`."""
    if grid is not None or block is not None:
        raise TypeError("give either `threads`, or `grid` and `block`, but not both")
    try:
        return operator.index(threads), _BY_THREADS
    except TypeError:
        return _numbers("threads", threads), _BY_THREADS


def as_key(grid: Any, block: Any, shared_bytes: Any) -> tuple[Any, Any, int]:
    """The same, made of plain ints. A float must not find the binding of the int that it equals."""
    if not (type(grid) is int or (type(grid) is tuple and _ONLY_INTS(map(type, grid)))):
        grid = None if grid is None else _extent("grid", grid, 0, _MOST_BLOCKS)
    if not (
        block is None
        or block is _BY_THREADS
        or (type(block) is tuple and _ONLY_INTS(map(type, block)))
    ):
        block = block if type(block) is int else _extent("block", block, 1, _MOST_THREADS)
    return grid, block, shared_bytes if type(shared_bytes) is int else _count_of_bytes(shared_bytes)


def parse_request(kernel: Kernel, grid: Any, block: Any, shared_bytes: Any) -> Request:
    """What can be checked before the kernel is compiled."""
    threads = None
    if block is _BY_THREADS:
        threads = grid if type(grid) is tuple else (grid,)
        block = (kernel.default_block, 1, 1) if kernel.default_block else _block_for(threads)
        grid = _blocks_for(threads, block)
    elif block is None:
        block = kernel.default_block
    if grid is None or block is None:
        raise TypeError(f"to launch {kernel.name}, give `grid` and `block`, or `threads`")
    extents = _extent("grid", grid, 0, _MOST_BLOCKS), _extent("block", block, 1, _MOST_THREADS)
    config = LaunchConfig(*extents, _count_of_bytes(shared_bytes))
    kernel.check_request(config)
    return Request(config, threads)


def _block_for(threads: tuple[int, ...], most: int = _MOST_THREADS[0]) -> tuple[int, ...]:
    """As near to a square or a cube as the counts allow, for a kernel that can have `most`."""
    counts, usual = (*threads, 1, 1)[:3], min(most, _USUAL_BLOCK)
    if max(counts[1:]) <= 1:
        return usual, 1, 1
    block = [1, 1, 1]

    def can_double(axis: int, size: int) -> bool:
        return block[axis] < min(counts[axis], _MOST_THREADS[axis]) and 2 * math.prod(block) <= size

    # A grid has few blocks along y and z, so many threads there need a long block.
    for axis in range(3):
        while block[axis] * _MOST_BLOCKS[axis] < counts[axis] and can_double(axis, most):
            block[axis] *= 2
    while growing := [axis for axis in range(3) if can_double(axis, usual)]:
        block[min(growing, key=block.__getitem__)] *= 2
    return tuple(block)


def _blocks_for(threads: tuple[int, ...], block: tuple[int, ...]) -> tuple[int, ...]:
    for axis, count, length, blocks in zip("xyz", threads, block, _MOST_BLOCKS, strict=False):
        most = blocks * length
        if not 0 <= count <= most:
            along = f" along {axis}" if len(threads) > 1 else ""
            raise ValueError(f"threads{along} must be from 0 to {most}, not {count}")
    return tuple(-(-count // length) for count, length in zip(threads, block, strict=False))


def _count_of_bytes(shared_bytes: Any) -> int:
    try:
        return operator.index(shared_bytes)
    except TypeError:
        check_awaited(shared_bytes, "shared_bytes")
        raise TypeError(f"shared_bytes is an int, not {shared_bytes!r}") from None


def _numbers(name: str, value: Any) -> tuple[int, ...]:
    given = value if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(given) <= 3:
        raise ValueError(f"{name} has one to three dimensions, not {len(given)}")
    try:
        return tuple(map(operator.index, given))
    except TypeError:
        check_awaited(value, name)
        if callable(value):
            raise TypeError(f"{name} is a function: pass the numbers that it gives") from None
        raise TypeError(f"{name} is an int or a tuple of up to three, not {value!r}") from None


def _extent(name: str, value: Any, least: int, most: tuple[int, ...]) -> tuple[int, int, int]:
    x, y, z, *_ = *_numbers(name, value), 1, 1
    for axis, length, limit in zip("xyz", (x, y, z), most, strict=True):
        if not least <= length <= limit:
            raise ValueError(f"{name} {axis} must be from {least} to {limit}, not {length}")
    return x, y, z


def fit(
    request: Request, plan: LaunchPlan, layouts: Sequence[Any], compiled_for_it: bool
) -> LaunchConfig:
    """For `threads`, a kernel that cannot have the usual block gets a smaller one."""
    (config, threads), most = request, plan.function.max_threads
    if threads is not None:
        if math.prod(config.block) > most and not compiled_for_it:
            block = _block_for(threads, most)
            config = config._replace(
                grid=_extent("grid", _blocks_for(threads, block), 0, _MOST_BLOCKS),
                block=_extent("block", block, 1, _MOST_THREADS),
            )
        _check_axes(plan, threads)
        _check_items(plan, threads, config, layouts)
    return config if plan.configure is None else plan.configure(config)


def _check_axes(plan: LaunchPlan, threads: tuple[int, ...]) -> None:
    """Too few counts would leave most items out, and too many would do each item many times."""
    if plan.axes is None:
        return
    indexed, seen = plan.axes
    given = threads[0] if len(threads) == 1 else threads
    if missing := sorted(indexed - set("xyz"[: len(threads)])):
        dimensions = "xyz".index(missing[-1]) + 1
        raise ValueError(
            f"{plan.name} indexes in {dimensions} dimensions, and threads={given} has no count for "
            f"{' or '.join(missing)}: give one for each, such as `threads=array.shape`. If one "
            f"thread along {' and '.join(missing)} is enough, as for a kernel that loops over the "
            f"rest, pass `threads={(*threads, 1, 1)[:dimensions]}`"
        )
    for axis, count in zip("yz", threads[1:], strict=False):
        if count > 1 and indexed and axis not in seen:
            raise ValueError(
                f"{plan.name} does not index along {axis}, so with threads={given} it would do "
                f"the same work {count} times: give counts only for the dimensions that it has, "
                "such as `threads=array.size` for one"
            )


def _check_items(
    plan: LaunchPlan, threads: tuple[int, ...], config: LaunchConfig, layouts: Sequence[Any]
) -> None:
    """Where a block takes fewer items than it has threads, a count of items would leave some."""
    if plan.items_per_block is None:
        return
    largest = max((layout.size for layout in layouts if layout is not None), default=0)
    if math.prod(config.grid) * plan.items_per_block < min(math.prod(threads), largest):
        raise ValueError(
            f"each program of {plan.name} has {config.block[0]} threads but takes only "
            f"{plan.items_per_block} item(s) at once, so `threads` cannot count its items: give "
            f"`grid`, the number of programs. These threads would be `grid={config.grid}`"
        )


def check_config(plan: LaunchPlan, config: LaunchConfig) -> None:
    """What depends on the kernel's machine code."""
    function, threads = plan.function, math.prod(config.block)
    if threads > function.max_threads:
        raise ValueError(
            f"{plan.name} can run at most {function.max_threads} threads a block, not "
            f"{threads}: use a smaller block and a larger grid"
        )
    if not 0 <= config.shared_bytes <= function.max_shared_bytes:
        raise ValueError(
            f"shared_bytes for {plan.name} is from 0 to {function.max_shared_bytes}, not "
            f"{config.shared_bytes}"
        )
    if not function.fits(config):
        raise cannot_run(plan, config, "its blocks must all be on the GPU at once")


def cannot_run(plan: LaunchPlan, config: LaunchConfig, reason: object) -> ValueError:
    return ValueError(
        f"the GPU cannot run {plan.name} with grid {config.grid} and block {config.block} "
        f"({reason}): use fewer blocks or threads"
    )
