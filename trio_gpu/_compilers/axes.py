"""Along which of x, y and z a kernel tells its threads apart, found from its code.

A kernel *indexes* along an axis if its position there is used for something, such as an address or
a bounds check. Two uses do not count, since they are how a kernel that works with any shape of
block numbers its threads in one dimension:

- multiplying by the width along x, as in `threadIdx.y * blockDim.x + threadIdx.x`;
- testing for equality with anything but another position, as when the first thread of a block is
  chosen to act for all.
"""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from . import writes
from .parameters import Axes

#: PTX's special registers. With an "n", one is a size and not a position.
_SPECIAL = re.compile(r"(?:%|\.sreg\.)(n?)(?:tid|ctaid|clusterid)\.([xyz])\b")
_THREAD = re.compile(r"(?:%|\.sreg\.)tid\.([xyz])\b")
_BLOCK = re.compile(r"(?:%|\.sreg\.)(?:ctaid|clusterid)\.([xyz])\b")
_IN_C = re.compile(r"\b(?:threadIdx|blockIdx)\s*\.\s*([xyz])\b")
#: With any of these, C++ may use an axis without naming its index.
_HIDDEN_IN_C = re.compile(r'\.\s*[yz]\b|#\s*include\s*(?:"|<(?:coop|cub/))')
_ARITHMETIC = re.compile(
    r"(?:mov|cvt|add|sub|neg|mul|mad|shl|and|or|[sz]ext|trunc|freeze|(?:insert|extract)value)\b"
)


class Step(NamedTuple):
    """An instruction of PTX or of LLVM IR."""

    opcode: str
    result: str
    #: For each operand, the registers that it names.
    operands: list[list[str]]


def of_functions(functions: Iterable[Sequence[Step]]) -> Axes:
    """The axes of a kernel, given its instructions and those of every function that it calls."""
    return combined(map(_of_function, functions))


def combined(parts: Iterable[Axes]) -> Axes:
    whole = Axes(frozenset(), frozenset(), frozenset(), frozenset())
    for part in parts:
        whole = Axes(*map(frozenset.union, whole, part))
    return whole


def with_positions(axes: Axes, code: str) -> Axes:
    """Note which positions a kernel reads, given all of its PTX or LLVM IR."""
    by_thread, by_block = frozenset(_THREAD.findall(code)), frozenset(_BLOCK.findall(code))
    return axes._replace(by_thread=by_thread, by_block=by_block)


def of_text(text: str) -> Axes:
    """A guess for C++, or for code that we cannot follow: it indexes by all that it names."""
    special = _SPECIAL.findall(text)
    indexed = frozenset([axis for size, axis in special if not size] + _IN_C.findall(text))
    hidden = "xyz" if _HIDDEN_IN_C.search(_SPECIAL.sub("", text)) else ""
    return Axes(indexed, indexed.union(hidden, (axis for _, axis in special)))


def of_linked(file: object) -> Axes:
    """The axes of a file that is linked to a numba kernel: a path, or an object with `data`."""
    if isinstance(file, str | os.PathLike) and Path(file).suffix in (".cu", ".ptx"):
        return of_text(Path(file).read_text("latin-1"))
    if isinstance(text := getattr(file, "data", None), str):
        return of_text(text)
    return Axes(indexed=frozenset(), seen=frozenset("xyz"))


def of_llvm(modules: Sequence[str], kernel: str) -> Axes:
    special = [each for module in modules for each in _SPECIAL.findall(module)]
    named = Axes(
        frozenset(axis for size, axis in special if not size),
        frozenset(axis for _, axis in special),
    )
    named = with_positions(named, "\n".join(modules))
    if named.indexed <= {"x"}:  # as for most kernels, which are spared the optimizer
        return named
    functions = writes.flattened(modules, kernel)
    if functions is None:
        return named
    return with_positions(of_functions(map(_llvm_steps, functions)), "\n".join(functions))


def _llvm_steps(function: str) -> list[Step]:
    steps = []
    for result, opcode, rest in writes.instructions(function):
        operands = [writes.NAME.findall(each) for each in rest.split(",")]
        if special := special_registers(rest):
            opcode, operands = "mov", [special]
        elif rest.startswith((" eq ", " ne ")):
            opcode = "setp.eq"
        steps.append(Step(opcode, result, operands))
    return steps


def special_registers(text: str) -> list[str]:
    """The special registers in the text. A block's position gets the same name as a thread's."""
    return [f"%{size}tid.{axis}" for size, axis in _SPECIAL.findall(text)]


def _of_function(steps: Sequence[Step]) -> Axes:
    made_from: defaultdict[str, list[str]] = defaultdict(list)
    for step in steps:
        if _ARITHMETIC.match(step.opcode):
            made_from[step.result] += _names(step.operands)

    def is_width(names: list[str]) -> bool:
        origins = {name for name in writes.traced_back([*names], made_from) if not made_from[name]}
        return "%ntid.x" in origins and all(name.startswith("%ntid.") for name in origins)

    sources: defaultdict[str, list[str]] = defaultdict(list)
    used: list[str] = []
    compared: list[list[list[str]]] = []
    for opcode, result, operands in steps:
        if opcode.startswith(("mul", "mad")) and any(map(is_width, operands[:2])):
            sources[result] += _names(operands[2:])
        elif _ARITHMETIC.match(opcode):
            sources[result] += _names(operands)
        elif opcode.startswith(("setp.eq", "setp.ne")):
            compared.append(operands)
        else:
            used += _names(operands)

    def is_position(names: list[str]) -> bool:
        return any(name.startswith("%tid.") for name in writes.traced_back([*names], sources))

    # Comparing two positions counts as using both. After `if i == j` the optimizer replaces `j`
    # with `i`, so the comparison may be the only use of `j` that is left.
    for operands in compared:
        if sum(map(is_position, operands)) > 1:
            used += _names(operands)
    reached = writes.traced_back(used, sources)
    read = {name for step in steps for name in _names(step.operands)}
    return Axes(
        frozenset(axis for axis in "xyz" if f"%tid.{axis}" in reached),
        frozenset(axis for axis in "xyz" if {f"%tid.{axis}", f"%ntid.{axis}"} & read),
    )


def _names(operands: Iterable[list[str]]) -> Iterator[str]:
    return (name for operand in operands for name in operand)
