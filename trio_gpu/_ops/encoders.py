"""Writing the op for one form of launch, as Python with no loop over its arguments.

A small job has time for a few hundred bytecodes, and interpreting a list of parameters at every
call would take a third of them. So, as `dataclasses` does, we write the source once and compile it.
For `run(kernel, out, x, 3)`, where `out` is on the host and is written, and `x` is on the device,
it is:

    def encode(queue, buffer, operand):
        (value0, value1, value2), results = operand
        arena = buffer.run_arena
        if arena is None or arena.used + host_bytes > arena.size:
            arena = new_arena(queue, buffer)
        at0 = arena.used
        staged = staged_array(layout0, arena.address + at0)
        queue.claims.take_nowait(value0, True)
        results.append((value0, staged, arena))
        staged[...] = value0
        arena.advance(host_bytes, result_bytes)
        buffer.retained.add(value1._block)
        buffer.add(pack(part0, arena.mirror + at0, part2, value1._address, part4, value2))
        queue.counters.launches += 1

The source depends only on the roles of the values. Sizes and shapes come in as free variables, so
a new shape needs no compiling.
"""

from __future__ import annotations

import enum
import functools
import linecache
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._arrays.host import (
    HostArray,
    array_at,
    as_raw,
    check_items_apart,
    share_memory,
    staged_array,
)
from .._arrays.layout import StridedLayout


class Role(enum.Enum):
    """How a value gets into the launch record."""

    SCALAR = enum.auto()
    #: One of our arrays, or another library's.
    DEVICE = enum.auto()
    FOREIGN = enum.auto()
    #: A host array: of a `launch`, or of a `run` whose kernel only reads it or may write it.
    STAGED = enum.auto()
    READ = enum.auto()
    WRITTEN = enum.auto()
    #: No parameter: just something to keep alive.
    KEPT = enum.auto()


class Recipe(NamedTuple):
    """All that the source depends on."""

    roles: tuple[Role, ...]
    #: The values that are host arrays, in their order in the arena; and those with record dtypes.
    hosts: tuple[int, ...]
    raw: tuple[int, ...]
    #: Those that are written and are not contiguous, so that their items may share memory.
    strided: tuple[int, ...]
    #: Pairs of a host array and an array that is used in place, which must not share memory.
    apart: tuple[tuple[int, int], ...]
    #: For each part of the record: which value goes there, if any, and whether it is converted.
    parts: tuple[tuple[int | None, bool], ...]
    #: Whether the record is simply added, or needs the `add` that the caller supplies.
    routine: bool


def check_arrays_apart(copied: HostArray, address: int, layout: StridedLayout) -> None:
    """The kernel would see them as two, and copying one back would undo the other's writes."""
    if share_memory(copied, array_at(address, layout.shape, layout.dtype, layout.strides)):
        raise ValueError(
            "a NumPy array, which is copied to the device, shares memory with an array that the "
            "device uses in place, and one of them is written: pass both as the same kind of "
            "array, or pass a `.copy()`"
        )


def make_encoder(recipe: Recipe, variables: dict[str, Any]) -> Callable[..., None]:
    """`variables` has the free variables of the source, under the names that it uses."""
    encoder: Callable[..., None] = _factory(recipe, tuple(variables))(*variables.values())
    return encoder


@functools.lru_cache(maxsize=1024)
def _factory(recipe: Recipe, names: Sequence[str]) -> Any:
    lines = [
        f"def make({', '.join(names)}):",
        "    def encode(queue, buffer, operand):",
        *(f"        {line}" for line in _body(recipe)),
        "    return encode",
    ]
    source, filename = "\n".join(lines) + "\n", f"<trio_gpu encoder {hash(recipe):x}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename  # tracebacks
    helpers = as_raw, check_arrays_apart, check_items_apart, staged_array
    namespace: dict[str, Any] = {"__package__": __package__, **{f.__name__: f for f in helpers}}
    exec(compile(source, filename, "exec"), namespace)
    return namespace["make"]


def _body(recipe: Recipe) -> Iterator[str]:
    roles = recipe.roles
    yield f"[{', '.join(f'value{index}' for index in range(len(roles)))}], results = operand"
    # Whatever can fail comes before anything is added.
    yield from (f"check_items_apart(value{index})" for index in recipe.strided)
    for host, other in recipe.apart:
        address = _PASSED[roles[other]].format(other)
        yield f"check_arrays_apart(value{host}, {address}, layout{other})"
    parts = []
    for place, (index, converted) in enumerate(recipe.parts):
        if converted:
            yield f"converted{place} = part{place}(value{index})"
            parts.append(f"converted{place}")
        else:
            parts.append(f"part{place}" if index is None else _PASSED[roles[index]].format(index))
    if recipe.hosts:
        yield from _staging(recipe)
    for index, role in enumerate(roles):
        if role in _RETAINED:
            yield f"buffer.retained.add({_RETAINED[role].format(index)})"
    foreign = [f"value{index}.stream" for index, role in enumerate(roles) if role is Role.FOREIGN]
    if len(foreign) == 1:
        yield f"queue.add_stream_wait(buffer, {foreign[0]})"
    elif foreign:
        yield f"for producer in {{{', '.join(foreign)}}}:"
        yield "    queue.add_stream_wait(buffer, producer)"
    record = f"pack({', '.join(parts)})"
    yield f"buffer.add({record})" if recipe.routine else f"add(queue, buffer, {record})"
    yield "queue.counters.launches += 1"


_PASSED = {
    Role.SCALAR: "value{}",
    Role.DEVICE: "value{}._address",
    Role.FOREIGN: "value{}.address",
    **dict.fromkeys((Role.STAGED, Role.READ, Role.WRITTEN), "arena.mirror + at{}"),
}
_RETAINED = {Role.DEVICE: "value{}._block", Role.FOREIGN: "value{}", Role.KEPT: "value{}"}


def _staging(recipe: Recipe) -> Iterator[str]:
    yield "arena = buffer.run_arena"
    yield "if arena is None or arena.used + host_bytes > arena.size:"
    yield "    arena = new_arena(queue, buffer)"
    for index in recipe.hosts:
        value, role = f"value{index}", recipe.roles[index]
        is_record = index in recipe.raw
        if is_record and role is Role.WRITTEN:
            # What lies in its gaps is not its own, so then only its fields are copied back.
            yield f"{value} = {value} if layout{index}.has_gaps else as_raw({value})"
        yield f"at{index} = arena.used" + ("" if index == recipe.hosts[0] else f" + offset{index}")
        yield f"staged = staged_array(layout{index}, arena.address + at{index})"
        if role is not Role.STAGED:
            yield f"queue.claims.take_nowait({value}, {role is Role.WRITTEN})"
        if role is Role.WRITTEN:
            result = f"staged.view({value}.dtype)" if is_record else "staged"
            yield f"results.append(({value}, {result}, arena))"
        yield f"staged[...] = as_raw({value})" if is_record else f"staged[...] = {value}"
    yield "arena.advance(host_bytes, result_bytes)"
