"""What can be told about a kernel from its PTX."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from . import axes
from .parameters import Axes, Parameter, Part
from .writes import traced_back

_TOKENS = re.compile(
    r"(?:^|[{;])\s*(?P<label>[$\w]+):"
    r"|\bbra(?:\.uni)?\s+(?P<target>[$\w]+)"
    r"|\b(?P<access>ldu?|st)\.(?!param|shared|const|local)"
    r"|\b(?P<opaque>atom|red|call|brx|cp|wmma|multimem)\b",
    re.MULTILINE,
)
_LONGEST = 20_000

#: Comments, line numbers, strings, and the debugging sections at the end.
_NOISE = re.compile(
    r'//[^\n]*|/\*.*?\*/|"[^"\n]*"|^\s*\.loc\s[^\n]*|^\s*\.section\s.*', re.M | re.S
)
_ENTRY = re.compile(r"\.entry\s+[$\w]+\s*\(([^)]*)\)")
_FUNCTION = re.compile(r"\.(?:entry|func)\s+(?:\([^)]*\)\s*)?([$\w]+)")
_NAME = re.compile(r"(?<![\w.$%])[%$A-Za-z_][$\w]*")
#: After any braces and labels: a guard, the opcode, its first operand, and the others.
_INSTRUCTION = re.compile(
    r"(?:[\s{}]|[$\w]+:(?!:))*(?:@!?[%$\w]+\s+)?([\w.:]+)\s*(\{[^}]*\}|[^,]*)(.*)", re.S
)
#: These instructions only read, and their results cannot point where their operands do.
_READS = re.compile(r"(?:ldu?|setp|bra|prefetchu?|cp\.async\.c[ag]\.shared|\.reg)\b")
#: The results of these may point where their operands do. Any other instruction may write.
_DERIVES = re.compile(r"(?:ld\.param|mov|cvta?|selp|addc?|subc?|madc?|mul|sh[lr]|and|x?or)\b")


def facts(ptx: str | None, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """The options for a `LaunchPlan` that can be read from the PTX of a kernel, if there is any."""
    if not ptx:
        return {}
    code = _NOISE.sub("", ptx)
    indices = written_parameters(code)
    written = (
        None
        if indices is None
        else {
            each.source for each in map(parameters.__getitem__, indices) if each.part is Part.VALUE
        }
    )
    return {"written": written, "most_accesses": most_accesses(code)}


def axes_of(ptx: str, entry: str) -> Axes | None:
    """The axes of the kernel `entry` and all that it calls, or None if the module lacks it."""
    _, *parts = _FUNCTION.split(_NOISE.sub("", ptx))
    bodies: defaultdict[str, str] = defaultdict(str)
    for name, body in zip(parts[::2], parts[1::2], strict=True):
        bodies[name] += body  # a declaration may come before the definition
    if entry not in bodies:
        return None
    calls = {name: [*bodies.keys() & _NAME.findall(body)] for name, body in bodies.items()}
    reached = traced_back([entry], defaultdict(list, calls))
    code = [bodies[name] for name in reached]
    return axes.with_positions(axes.of_functions(map(_steps, code)), "\n".join(code))


def _steps(body: str) -> list[axes.Step]:
    steps = []
    for instruction in filter(None, map(_INSTRUCTION.match, body.split(";"))):
        opcode, first, others = instruction.groups()
        # In brackets, the first operand is the address of a store.
        result, read = ("", first + others) if "[" in first else (first.strip(), others[1:])
        operands = [axes.special_registers(each) or _NAME.findall(each) for each in read.split(",")]
        steps.append(axes.Step(opcode, result, operands))
    return steps


def reads_parameter(ptx: str, index: int) -> bool:
    """Whether the module's only kernel reads that parameter.

    A negative index counts from the end.
    """
    code = _NOISE.sub("", ptx)
    [entry] = _ENTRY.finditer(code)
    return _NAME.findall(entry[1].split(",")[index])[-1] in _NAME.findall(code[entry.end() :])


def written_parameters(ptx: str) -> set[int] | None:
    """The indices of the parameters that the kernel may write through, or None if unknown.

    As in `writes.py`, a pointer counts as written unless all that is ever done with it, and with
    whatever is computed from it, is to load. Registers of the same name count as one, which errs
    the same way.
    """
    code = _NOISE.sub("", ptx)
    entries = list(_ENTRY.finditer(code))
    if len(entries) != 1:
        return None
    names = [_NAME.findall(each)[-1] for each in entries[0][1].split(",") if each.strip()]
    parameters = frozenset(names)
    sources: defaultdict[str, list[str]] = defaultdict(list)
    suspects: list[str] = []
    for statement in code[entries[0].end() :].split(";"):
        instruction = _INSTRUCTION.match(statement)
        opcode, first, others = instruction.groups() if instruction else ("", "", statement)
        operands = _NAME.findall(f"{first} {others}")
        if not opcode.startswith("ld.param") and not parameters.isdisjoint(operands):
            return None  # with a parameter's address, any load might fetch any of them
        if _DERIVES.match(opcode):
            for result in _NAME.findall(first):
                sources[result] += _NAME.findall(others)
        elif not _READS.match(opcode):
            suspects += operands
    written = traced_back(suspects, sources)
    return {index for index, name in enumerate(names) if name in written}


def most_accesses(ptx: str) -> int | None:
    """A bound on one thread's reads and writes of global memory.

    None if it has a loop, an atomic operation or a call, or is too long to be a simple kernel.
    """
    if len(ptx) > _LONGEST:
        return None
    labels, accesses = set(), 0
    for token in _TOKENS.finditer(ptx):
        if token["opaque"] or token["target"] in labels:
            return None
        if token["label"]:
            labels.add(token["label"])
        accesses += bool(token["access"])
    return accesses
