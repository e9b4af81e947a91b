"""Which of its pointers a kernel may write through, found from its LLVM IR.

`run` brings an array back only if the kernel may write it. So the answer errs one way: a pointer
counts as written unless all that is ever done with it, and with whatever is computed from it, is
to load.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import llvmlite.binding as llvm

#: The target and the debugging information are NVVM's, in forms that this LLVM would complain of.
_FOREIGN = re.compile(
    r"^(?:target |!|.*@\"?llvm\.dbg\.).*$|,? ![\w.]+ !\d+|\b(?:noinline|optnone)\b", re.MULTILINE
)
NAME = re.compile(r'%(?:"[^"]*"|[\w.$-]+)')
_INSTRUCTION = re.compile(rf"\s+(?:({NAME.pattern}) = )?(?:\w*tail )?(\w+)(.*)")
_COPY_INTRINSIC = re.compile(r"@llvm\.mem(?:cpy|move)[^(]*\([^,]*")
#: These instructions only read, and their results cannot point where their operands do.
_READS = frozenset({"load", "icmp", "br", "switch"})
#: The results of these may point where their operands do. Any other instruction may write.
_DERIVES = frozenset(
    "getelementptr bitcast addrspacecast ptrtoint inttoptr phi select freeze extractvalue "  # noqa: SIM905
    "insertvalue add sub mul shl lshr ashr and or xor zext sext trunc".split()
)


def written_parameters(modules: Sequence[str], kernel: str) -> set[int] | None:
    """The indices of the written parameters, as negative numbers from the end. None if unknown."""
    if (functions := flattened(modules, kernel)) is None:
        return None
    sources: defaultdict[str, list[str]] = defaultdict(list)
    suspects: list[str] = []
    for result, opcode, operands in instructions(functions[0]):
        if opcode in _READS:
            continue
        if opcode in _DERIVES:
            sources[result] += NAME.findall(operands)
        else:
            copy = _COPY_INTRINSIC.search(operands)
            suspects += NAME.findall(operands if copy is None else copy[0])
    written = traced_back(suspects, sources)
    parameters = NAME.findall(functions[0].partition("\n")[0])
    return {index - len(parameters) for index, name in enumerate(parameters) if name in written}


def instructions(function: str) -> Iterator[tuple[str, str, str]]:
    """Yield each instruction's result (or ""), its opcode and its operands."""
    # The cases of a switch, labels and blank lines name no value.
    for instruction in filter(None, map(_INSTRUCTION.match, function.splitlines())):
        yield instruction[1] or "", instruction[2], instruction[3]


def traced_back(suspects: list[str], sources: defaultdict[str, list[str]]) -> set[str]:
    """The suspects, and all that they were computed from."""
    found: set[str] = set()
    while suspects:
        if (name := suspects.pop()) not in found:
            found.add(name)
            suspects += sources[name]
    return found


def flattened(modules: Sequence[str], kernel: str) -> list[str] | None:
    """The kernel with what it calls inlined, and its arrays taken apart into registers.

    The functions that could not be inlined follow it. None if this LLVM cannot read the modules.
    """
    try:
        texts = _optimized(modules, kernel)
    except (RuntimeError, NameError):
        return None
    return ["define " + re.split(r"(?m)^define ", text)[1] for text in texts]


def _optimized(modules: Sequence[str], kernel: str) -> list[str]:
    llvm.initialize_native_target()
    with llvm.create_context() as context, llvm.parse_assembly("", context) as module:
        for source in modules:
            module.link_in(llvm.parse_assembly(_FOREIGN.sub("", source), context))
        module.verify()
        for function in module.functions:
            if not function.is_declaration and function.name != kernel:
                function.linkage = "internal"
                function.add_function_attribute("alwaysinline")
        module.get_function(kernel).linkage = "external"
        with (
            llvm.Target.from_default_triple().create_target_machine() as machine,
            llvm.create_pipeline_tuning_options(speed_level=1) as tuning,
        ):
            tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
            with (
                llvm.create_pass_builder(machine, tuning) as builder,
                builder.getModulePassManager() as passes,
            ):
                passes.run(module, builder)
        defined = [each for each in module.functions if not each.is_declaration]
        return [str(each) for each in sorted(defined, key=lambda each: each.name != kernel)]
