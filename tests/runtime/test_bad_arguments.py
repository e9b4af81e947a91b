"""Whatever a launch is given, it runs or raises, and the executor goes on."""

import collections
import contextlib
import enum
import functools
import random

import numpy as np
import pytest
from numba import cuda
from support.cards import H100, on_cards
from support.common import small_job

from trio_gpu import GpuMemoryError
from trio_gpu._compilers import kernel_for

#: What a caller's mistake may raise. Anything else, such as SystemError, is a fault of ours.
MISTAKES = (TypeError, ValueError, OverflowError, RecursionError, BufferError, GpuMemoryError)


class OwnError(Exception):
    """Raised by an argument's own code."""


class Index:
    """It answers with each of these in turn."""

    def __init__(self, *answers):
        self._answers = collections.deque(answers)

    def __index__(self):
        self._answers.rotate(-1)
        if self._answers[-1] is OwnError:
            raise OwnError
        return self._answers[-1]


class Shrinking(list):
    """A shape whose first number empties it when asked for."""

    def __init__(self):
        super().__init__([self, 1, 1])

    def __index__(self):
        self.clear()
        return 1


class LongTuple(tuple):
    def __len__(self):
        return 1000


class OddInt(int):
    def __index__(self):
        return 1 << 70


class LyingArray(np.ndarray):
    shape, strides, nbytes, size = (1 << 40,), (-8,), 1 << 43, 1 << 40


class Impostor:
    __class__ = np.ndarray


class Exporter:
    def __init__(self, interface):
        self.__cuda_array_interface__ = interface


Pair = collections.namedtuple("Pair", "first second")
Colour = enum.Enum("Colour", {"RED": 1, "NONE": None, "HUGE": 1 << 70, "PAIR": (1, 2)})
NUMBERS = [0, 1, -1, 3, 1024, 1025, 65536, 2**31, 2**32 + 1, 2**63, -(2**63) - 1, 2**64, 10**30]


def numbers():
    odd = [True, 1.0, float("nan"), "1", None, np.int8(-1), np.uint64(2**64 - 1), OddInt(1), int]
    lying = [Index(1, 2**40), Index(-1), Index("1"), Index(OwnError), Index(10**30), Shrinking()]
    return [*NUMBERS, *odd, *lying, np.array(1), np.array([1, 1]), np.zeros(0, int)]


def shape(choose):
    items = [choose(numbers()) for _ in range(choose([0, 1, 2, 3, 3, 4, 64]))]
    return choose([choose(numbers()), choose(numbers()), tuple(items), items, LongTuple(items)])


def nested(depth):
    return functools.reduce(lambda inner, _: (inner,), range(depth), 1)


def host_arrays():
    plain, most = np.zeros(8), 64 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 32
    gaps = np.dtype({"names": ["a"], "formats": ["u2"], "offsets": [3], "itemsize": 9})
    dtypes = [">f8", "O", "U3", "S0", "V0", "M8[s]", "g", "?", [], [("a", "O")], "2f4", gaps]
    return [
        *(np.zeros(3, dtype) for dtype in dtypes),
        *(np.zeros(3, dtype)[0] for dtype in dtypes),
        *(np.zeros(shape) for shape in [(), 0, (0, 1 << 50), (1,) * most, (2, 0, 3)]),
        *(np.broadcast_to(np.uint8(0), shape) for shape in [5, 1 << 50, (1 << 31, 1 << 31)]),
        np.broadcast_to(np.uint8(0), 2**63 - 1),
        np.lib.stride_tricks.as_strided(plain, (4, 4), (8, 8)),
        np.lib.stride_tricks.as_strided(plain, (1, 2), (2**62, 8)),
        np.zeros(65, np.uint8)[1:].view(float),
        np.ma.masked_array(plain),
        plain[::-1],
        plain.view(LyingArray),
        plain.reshape(2, 4).T,
        plain,
    ]


def exporter(choose, address):
    """What it claims is never read, since the kernel does nothing."""
    interface = {"shape": (2,), "typestr": "<f8", "data": (address, False), "version": 3}
    key = choose(["shape", "shape", "strides", "strides", "data", "typestr", "descr", "mask"])
    interface[key] = choose(
        [shape(choose), (choose(numbers()),), (choose(numbers()), False), "|V0"]
    )
    return Exporter(choose([interface] * 8 + [None, {}, [interface]]))


def argument(choose, on_device, depth=0):
    others = [b"", bytearray(3), {}, object(), Impostor(), ..., 1j, *Colour, nested(40)]
    kind = choose(["number", "host", "host", "device", "exporter", "other", "tuple"])
    if kind == "tuple" and depth < 3:
        items = [argument(choose, on_device, depth + 1) for _ in range(choose([0, 1, 2, 2]))]
        return Pair(*items) if len(items) == 2 else choose([tuple, LongTuple])(items)
    if kind == "exporter":
        return exporter(choose, on_device[0]._address)
    return choose(
        {"number": numbers(), "host": host_arrays(), "device": on_device}.get(kind, others)
    )


@cuda.jit
def idle(first, second):
    pass


@pytest.fixture
async def any_types(gpu, monkeypatch):
    """A kernel that is warm for whatever it is given, since compiling each would take minutes.

    It has the code for an array and an integer, so its parameters meet values of every other kind.
    """
    function = cuda.jit(idle.py_func)
    await gpu.run(function, np.zeros(1), 0, grid=1, block=1)
    kernel = kernel_for(gpu._stream.device, function)
    [plan] = kernel.plans.values()
    monkeypatch.setattr(kernel, "find", lambda signature, config: plan)
    return function


async def try_odd_arguments(gpu, any_types, seed):
    choose, outcomes = random.Random(seed).choice, collections.Counter()
    array = await gpu.zeros((4, 2), np.float64)
    on_device = [array, array[0], array[:0], await gpu.empty((), np.int8)]
    for _ in range(500):
        first = choose([array[0], argument(choose, on_device), argument(choose, on_device)])
        args = [first, choose([0, argument(choose, on_device)])]
        try:
            await choose([gpu.run, gpu.run, gpu.launch])(any_types, *args, grid=1, block=1)
            outcomes["ran"] += 1
        except (*MISTAKES, OwnError, IndexError):  # an empty tuple leaves the plan a value short
            outcomes["raised"] += 1
    assert min(outcomes["ran"], outcomes["raised"]) > 30


@pytest.mark.parametrize("seed", range(3))
async def test_odd_arguments(gpu, any_types, seed):
    await try_odd_arguments(gpu, any_types, seed)
    await small_job(gpu)


@on_cards(H100)
@pytest.mark.parametrize("seed", range(3))
async def test_odd_arguments_on_a_card(gpu, any_types, seed):
    """Only a GPU takes the CUDA Array Interface."""
    await try_odd_arguments(gpu, any_types, seed)
    await gpu.synchronize()


@pytest.mark.parametrize("seed", range(3))
async def test_odd_configurations(gpu, seed):
    """They are only recorded, since some of the grids that are valid would run for years."""
    choose, outcomes = random.Random(seed).choice, collections.Counter()
    array = await gpu.zeros(2, np.float64)
    await gpu.run(idle, array, 0, grid=1, block=1)

    async def record(recorder):
        for _ in range(1500):
            options = choose([{"grid": 1, "block": 1}, {"threads": 1}])
            options[choose(["grid", "block", "threads", "shared_bytes"])] = shape(choose)
            try:
                recorder.launch_nowait(idle, array, 0, **options)
                outcomes["ran"] += 1
            except (TypeError, ValueError, OwnError):
                outcomes["raised"] += 1
        raise OwnError

    with contextlib.suppress(OwnError):
        await gpu.capture(record)
    assert outcomes.total() == 1500 and min(outcomes["ran"], outcomes["raised"]) > 30
    await small_job(gpu)


async def test_tuples_nested_without_end_are_an_error(gpu):
    with pytest.raises(RecursionError):
        await gpu.launch(idle, nested(200_000), 0, grid=1, block=1)
    await small_job(gpu)


@pytest.mark.parametrize("kind", [list, np.array])
async def test_a_tensor_whose_shape_is_no_tuple(gpu, torch, kind):
    class Odd(torch.Tensor):
        shape = property(lambda self: kind(self.size()))

    tensor = torch.ones(2, 3).as_subclass(Odd)
    assert (await gpu.to_host(await gpu.to_device(tensor))).tolist() == [[1] * 3] * 2


async def test_sizes_whose_sum_is_beyond_64_bits_do_not_pass_for_small(gpu):
    huge = np.broadcast_to(np.uint8(0), 2**63 - 1)
    await gpu.run(idle, huge[:2], huge[:2], grid=1, block=1)
    with pytest.raises(MISTAKES):
        await gpu.run(idle, huge, huge, grid=1, block=1)
