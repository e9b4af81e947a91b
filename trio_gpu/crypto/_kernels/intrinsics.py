"""What the kernels need and numba lacks: 32-bit words, unrolling, and wide memory accesses.

numba widens `uint32` arithmetic to 64 bits, and compiles nests of device functions slowly. So the
straight-line parts of a cipher or hash are plain Python functions over `Word`s, marked `@unrolled`.
Such a function runs while the kernel is compiled: its loops, lists and helper calls disappear, and
each operation on a `Word` leaves one instruction behind.

All offsets are in bytes from the start of a contiguous array, and none is bounds-checked. A block
is 16 bytes as a tuple of four little-endian words, as they lie in memory.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import intrinsic

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
VECTOR = ir.VectorType(I32, 4)
BLOCK = types.UniTuple(types.uint32, 4)
ZERO = (np.uint32(0),) * 4
_SHARED = 3  # NVVM's number for that address space

#: Marks a function that kernels call. Unlike an `@unrolled` one, it may branch and loop on data.
device_function = cuda.jit(device=True, forceinline=True)


def _operator(instruction: str, *, swapped: bool = False) -> Callable[[Word, Word | int], Word]:
    def apply(self: Word, other: Word | int) -> Word:
        operands = self.value, self.operand(other)
        emit = getattr(self.builder, instruction)
        return Word(self.builder, emit(*(operands[::-1] if swapped else operands)))

    return apply


class Word:
    """An unsigned 32-bit value inside an `@unrolled` function. Arithmetic wraps."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value = value

    def operand(self, other: Word | int) -> Any:
        return other.value if isinstance(other, Word) else I32(int(other) & 0xFFFFFFFF)

    __xor__ = __rxor__ = _operator("xor")
    __and__ = __rand__ = _operator("and_")
    __or__ = __ror__ = _operator("or_")
    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("mul")
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", swapped=True)
    __lshift__ = _operator("shl")
    __rshift__ = _operator("lshr")

    def __invert__(self) -> Word:
        return self ^ 0xFFFFFFFF

    def __bool__(self) -> bool:
        raise TypeError("a Word has no value until the kernel runs: branch in a device function")

    def ptx(self, instruction: str, *others: Word | int) -> Word:
        """One PTX instruction, with this word as its first input."""
        inputs = [self.value, *map(self.operand, others)]
        text = f"{instruction} {','.join(f'${n}' for n in range(len(inputs) + 1))};"
        kind = ir.FunctionType(I32, [I32] * len(inputs))
        assembly = ir.InlineAsm(kind, text, "=r" + ",r" * len(inputs))
        return Word(self.builder, self.builder.call(assembly, inputs))

    def permute(self, high: Word | int, selector: Word | int) -> Word:
        """Pick four bytes, a hex digit of `selector` each: 0-3 are ours, 4-7 those of `high`."""
        return self.ptx("prmt.b32", high, selector)

    def funnel_right(self, high: Word | int, bits: Word | int) -> Word:
        """The low word of `high:self` shifted right by `bits` modulo 32."""
        return self.ptx("shf.r.wrap.b32", high, bits)

    def rotate_right(self, bits: Word | int) -> Word:
        return self.funnel_right(self, bits)

    def byteswap(self) -> Word:
        return self.permute(0, 0x0123)

    def multiply_wide(self, other: Word | int) -> tuple[Word, Word]:
        """The low and high words of the 64-bit product."""
        b = self.builder
        product = b.mul(b.zext(self.value, I64), b.zext(self.operand(other), I64))
        return Word(b, b.trunc(product, I32)), Word(b, b.trunc(b.lshr(product, I64(32)), I32))


class Table:
    """An array inside an `@unrolled` function."""

    def __init__(self, builder: Any, data: Any, dtype: str) -> None:
        self.builder = builder
        self.data = data
        self.dtype = dtype

    def word(self, offset: Word, plus: int = 0) -> Word:
        """The aligned word at `offset + plus`, of an array in shared memory.

        The constant becomes part of the instruction. The address's halves are added apart, because
        a GPU uses only the low one, and drops the rest. Given a 64-bit sum, CUDA 12 would spend a
        pair of registers on each lookup for compute capability 12.0, and run out.
        """
        b = self.builder
        start = b.ptrtoint(b.addrspacecast(self.data, I8.as_pointer(_SHARED)), I64)
        low = offset.ptx("mad.lo.u32", 1, Word(b, b.trunc(start, I32)))  # or NVVM would join them
        high = b.and_(b.add(start, b.zext(offset.value, I64)), I64(-1 << 32))
        at = b.inttoptr(b.or_(high, b.zext(low.value, I64)), I8.as_pointer(_SHARED))
        return Word(b, b.load(b.bitcast(b.gep(at, [I64(plus)]), I32.as_pointer(_SHARED)), align=4))

    def block(self, offset: Word, plus: int = 0) -> list[Word]:
        """The aligned block at `offset + plus`, in one access."""
        words = _load_vector(self.builder, self._at(offset, plus, VECTOR))
        return [Word(self.builder, word) for word in words]

    def set_block(self, offset: Word, plus: int, block: list[Word]) -> None:
        pointer = self._at(offset, plus, VECTOR)
        _store_vector(self.builder, pointer, [word.value for word in block])

    def _at(self, offset: Word, plus: int, kind: Any) -> Any:
        b = self.builder
        return _pointer(b, self.data, b.add(b.zext(offset.value, I64), I64(plus)), kind)


def unrolled(function: Callable[..., Any]) -> Any:
    """Let kernels call a Python function of `Word`s, as straight-line code.

    Integer arguments arrive as `Word`s (their low 32 bits), arrays as `Table`s and tuples as
    lists. The result is a `Word`, or lists and tuples of results, in which an int is a constant.
    Only kernels and device functions can call it; its own helpers are plain functions.
    """

    def typer(typing_context: Any, *kinds: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = zip(signature.args, values, strict=True)
            result = function(*(_traced(context, builder, *pair) for pair in pairs))
            return _lowered(context, builder, result)

        # Only running the function tells the shape of its result, so run it on scrap.
        scrap = ir.Function(ir.Module(), ir.FunctionType(I32, []), "scrap").append_basic_block()
        result = function(*(_placeholder(ir.IRBuilder(scrap), kind) for kind in kinds))
        return _type_of(result)(*map(types.unliteral, kinds)), generate

    # numba matches a call's arguments against the typer's parameters, and would bundle `*kinds`.
    names = ["typing_context", *inspect.signature(function).parameters]
    parameters = [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
    typer.__dict__["__signature__"] = inspect.Signature(parameters)
    typer.__name__ = function.__name__
    return intrinsic(typer)


def _placeholder(builder: Any, kind: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return [_placeholder(builder, item) for item in kind]
    if isinstance(kind, types.Array):
        return Table(builder, I8.as_pointer()(None), kind.dtype.name)
    return Word(builder, I32(0))


def _traced(context: Any, builder: Any, kind: Any, value: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return [
            _traced(context, builder, item, builder.extract_value(value, n))
            for n, item in enumerate(kind)
        ]
    if isinstance(kind, types.Array):
        return Table(builder, _data(context, builder, kind, value), kind.dtype.name)
    return Word(builder, context.cast(builder, value, kind, types.uint32))


def _type_of(result: Any) -> Any:
    if isinstance(result, Sequence):
        return types.BaseTuple.from_types([_type_of(item) for item in result])
    return types.uint32


def _lowered(context: Any, builder: Any, result: Any) -> Any:
    if isinstance(result, Sequence):
        items = [_lowered(context, builder, item) for item in result]
        return context.make_tuple(builder, _type_of(result), items)
    return result.value if isinstance(result, Word) else I32(int(result))


def _data(context: Any, builder: Any, kind: Any, array: Any) -> Any:
    return builder.bitcast(context.make_array(kind)(context, builder, array).data, I8.as_pointer())


def _pointer(builder: Any, data: Any, offset: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), kind.as_pointer())


def _load_vector(builder: Any, pointer: Any) -> list[Any]:
    vector = builder.load(pointer, align=16)
    return [builder.extract_element(vector, I32(n)) for n in range(4)]


def _store_vector(builder: Any, pointer: Any, words: list[Any]) -> None:
    vector = VECTOR(ir.Undefined)
    for n, word in enumerate(words):
        vector = builder.insert_element(vector, word, I32(n))
    builder.store(vector, pointer, align=16)


@intrinsic
def address_of(typing_context: Any, array: Any) -> Any:
    """Where an array starts, as an int64."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.ptrtoint(_data(context, builder, array, values[0]), I64)

    return types.int64(array), generate


@intrinsic
def bytes_at(typing_context: Any, address: Any, size: Any) -> Any:
    """The uint8 array of that size at an address."""
    kind = types.Array(types.uint8, 1, "C")

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(kind)(context, builder)
        data = builder.inttoptr(values[0], I8.as_pointer())
        context.populate_array(
            array, data=data, shape=[values[1]], strides=[I64(1)], itemsize=I64(1), meminfo=None
        )
        return array._getvalue()

    return kind(types.int64, types.int64), generate


@intrinsic
def load_block(typing_context: Any, array: Any, offset: Any) -> Any:
    """The block at an offset whose address is a multiple of 16, in one access."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(builder, _data(context, builder, array, values[0]), values[1], VECTOR)
        return context.make_tuple(builder, BLOCK, _load_vector(builder, pointer))

    return BLOCK(array, types.int64), generate


@intrinsic
def store_block(typing_context: Any, array: Any, offset: Any, block: Any) -> Any:
    """Write a block at an offset whose address is a multiple of 16, in one access."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(builder, _data(context, builder, array, values[0]), values[1], VECTOR)
        _store_vector(builder, pointer, [builder.extract_value(values[2], n) for n in range(4)])
        return context.get_dummy_value()

    return types.void(array, types.int64, BLOCK), generate


@intrinsic
def _store_word(typing_context: Any, array: Any, offset: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        pointer = _pointer(builder, _data(context, builder, array, values[0]), values[1], I32)
        builder.store(values[2], pointer, align=4)
        return context.get_dummy_value()

    return types.void(array, types.int64, types.uint32), generate


@unrolled
def computed_once(word: Word) -> Word:
    """The same word. To save a register, NVVM would otherwise work it out anew inside loops."""
    return word.permute(0, 0x3210)


@unrolled
def byteswap(word: Word) -> Word:
    return word.byteswap()


@unrolled
def byteswap_each(words: list[Word]) -> list[Word]:
    return [word.byteswap() for word in words]


@device_function
def join_words(high: Any, low: Any) -> Any:
    return np.uint64(high) << np.uint64(32) | np.uint32(low)


@device_function
def _word_of_lane(word: Any, lane: int) -> Any:
    return np.uint32(cuda.shfl_sync(0xFFFFFFFF, np.int32(word), np.int32(lane)))


@device_function
def block_of_lane(block: Any, lane: int) -> Any:
    """Another lane's value of `block`. A whole warp calls it."""
    a, b = _word_of_lane(block[0], lane), _word_of_lane(block[1], lane)
    return a, b, _word_of_lane(block[2], lane), _word_of_lane(block[3], lane)


@unrolled
def xor_each(left: list[Word], right: list[Word]) -> list[Word]:
    return [a ^ b for a, b in zip(left, right, strict=True)]


def _select(condition: Word, if_set: Word, if_clear: Word) -> Word:
    b = condition.builder
    chosen = b.select(b.icmp_unsigned("!=", condition.value, I32(0)), if_set.value, if_clear.value)
    return Word(b, chosen)


@unrolled
def straddle(low: list[Word], high: list[Word], skip: Word) -> list[Word]:
    """The block that starts `skip` bytes, 0 to 15, into two consecutive blocks."""
    # Registers cannot be indexed, so move by two words, by one word, then by bytes.
    words = [*low, *high]
    words = [_select(skip & 8, words[n + 2], words[n]) for n in range(6)]
    words = [_select(skip & 4, words[n + 1], words[n]) for n in range(5)]
    return [words[n].funnel_right(words[n + 1], skip << 3) for n in range(4)]


@unrolled
def first_bytes(block: list[Word], count: Word) -> list[Word]:
    """A block with all but its first `count` bytes, 0 to 16, cleared."""
    ones = count | 0xFFFFFFFF
    kept = []
    for n, word in enumerate(block):
        spare = 32 * (n + 1) - (count << 3)
        kept.append(_select(spare >> 31, word, word & ones.ptx("shf.r.clamp.b32", 0, spare)))
    return kept


@device_function
def load_unaligned(array: Any, offset: int, count: int) -> Any:
    """A block that starts with the `count` bytes, 1 to 16, at any alignment.

    It touches only aligned blocks that hold some of those bytes, so it never leaves their pages.
    """
    skip = (address_of(array) + offset) & 15
    low = high = load_block(array, offset - skip)
    if skip + count > 16:
        high = load_block(array, offset - skip + 16)
    return straddle(low, high, skip)


@device_function
def load_bytes(array: Any, offset: int, count: int) -> Any:
    """The same, padded with zeros."""
    return first_bytes(load_unaligned(array, offset, count), count)


def shift_right(number: list[Word], bits: int) -> list[Word]:
    """By less than a word. The number's low word comes first."""
    above: list[Word | int] = [*number[1:], 0]
    return [word.funnel_right(high, bits) for word, high in zip(number, above, strict=True)]


@unrolled
def _drop_byte(block: list[Word]) -> list[Word]:
    return shift_right(block, 8)


@device_function
def store_bytes(array: Any, offset: int, block: Any, count: int) -> None:
    """Write a block's first `count` bytes, 0 to 16, to a uint8 array at any alignment."""
    if count == 16 and (address_of(array) + offset) & 15 == 0:
        store_block(array, offset, block)
        return
    left = np.uint32(count)
    while left:
        if (address_of(array) + offset) & 3 == 0 and left >= 4:
            _store_word(array, offset, block[0])
            block = block[1:] + block[:1]
            offset, left = offset + 4, np.uint32(left - 4)
        else:
            array[np.uint64(offset)] = block[0]  # unsigned, or numba would check for a negative one
            block = _drop_byte(block)
            offset, left = offset + 1, np.uint32(left - 1)
