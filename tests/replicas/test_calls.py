"""What crosses to a replica and back. Starting one takes seconds, so these tests share one."""

import dataclasses
import datetime
import gc
import json
import os
import signal
import sys
import threading
import traceback
import weakref
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import trio

import trio_gpu
from trio_gpu._replicas import packing
from trio_gpu._replicas.channel import SMALL

from .setups import echo, record, run_anything, throw, wait_at, whereabouts
from .watching import Attempt, lines, shared_files, until

pytestmark = pytest.mark.quick_starts


class Quota(Exception):
    def __init__(self, user, *, limit):
        super().__init__(f"{user} is over {limit}")
        self.limit = limit


class Prefixed(Exception):
    def __init__(self, name):
        super().__init__(f"no {name}")


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    code: int


class LoadsOnlyIn:
    def __init__(self, pid):
        self.pid = pid

    def __reduce__(self):
        return load_only_in, (self.pid,)


def load_only_in(pid):
    if os.getpid() != pid:
        raise LookupError("not here")
    return LoadsOnlyIn(pid)


def over_quota():
    raise Quota("ann", limit=3)


def raise_what_cannot_be_pickled():
    raise ValueError("the real cause", threading.Lock())


def raise_what_cannot_be_unpickled():
    raise ValueError("the real cause", LoadsOnlyIn(os.getpid()))


def make_what_cannot_be_unpickled():
    return LoadsOnlyIn(os.getpid())


def fail_while_holding_memory():
    global held
    gc.disable()
    activations = np.ones(4)
    held = weakref.ref(activations)
    raise MemoryError


def is_held():
    return held() is not None


def named_sockets():
    """Those of this process that another could connect to."""
    links = {os.path.realpath(path).rpartition("/")[2] for path in Path("/proc/self/fd").iterdir()}
    ours = [link[len("socket:[") : -1] for link in links if link.startswith("socket:[")]
    rows = [line.split() for line in Path("/proc/net/unix").read_text().splitlines()]
    return set(ours) - {row[6] for row in rows if len(row) == 7}


def negate_in_place(array):
    array *= -1
    return array


class OnAGpu:
    def __dlpack_device__(self):
        return 2, 0


def use_a_pool_of_processes():
    import multiprocessing

    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(os.getppid)


def open_replica():
    return trio_gpu.open_replicas(run_anything, devices=["cpu"])


async def test_arguments_and_results():
    async with open_replica() as replicas:
        pid = await replicas.call(os.getpid)
        assert pid != os.getpid() and replicas.capacity == 2
        assert await replicas.call(whereabouts) == ("cpu", "cpu", "", "cpu")
        assert await replicas.call(use_a_pool_of_processes) == pid
        assert not await replicas.call(named_sockets)
        assert replicas.statistics() == trio_gpu.ReplicaStatistics(1, 0, 0, 0, 4, 0)

        # These are the sizes at which the way of crossing changes.
        rng = np.random.default_rng(0)
        for size in (0, *range(65_490, 65_540, 7), *range(SMALL - 60, SMALL + 10, 7), 20 << 20):
            data = rng.bytes(size)
            assert await replicas.call(echo, data) == data
        many = [{"text": str(number)} for number in range(100_000)]
        assert await replicas.call(echo, many) == many
        assert (await replicas.call(list, [Spy()]))[0][0] != threading.get_ident()

        # A result is the caller's own, and holds nothing of ours.
        kept = [await replicas.call(np.full, 40_000, number) for number in range(100)]
        assert not shared_files()
        assert [set(array.tolist()) for array in kept] == [{number} for number in range(100)]
        assert (await replicas.call(negate_in_place, kept[1]) == -1).all() and (kept[1] == 1).all()
    with pytest.raises(trio.ClosedResourceError, match="closed"):
        await replicas.call(echo, 1)


async def test_errors_come_back_and_restart_nothing():
    async with open_replica() as replicas:
        pid = await replicas.call(os.getpid)
        with pytest.raises(Quota, match=r"^ann is over 3$") as caught:
            await replicas.call(over_quota)
        assert caught.value.limit == 3
        assert 'raise Quota("ann", limit=3)' in "".join(traceback.format_exception(caught.value))
        for args, kind, message in [
            ((throw, Prefixed, "model"), Prefixed, "^no model$"),
            ((throw, Frozen, 7), Frozen, "7"),
            ((throw, ValueError, "x" * 2 * SMALL), ValueError, "xxx"),
            ((open, "/no/such"), FileNotFoundError, "/no/such"),
            ((json.loads, "{"), json.JSONDecodeError, "line 1 column 2"),
            ((np.empty, 1 << 50), MemoryError, "Unable to allocate"),
            ((raise_what_cannot_be_pickled,), RuntimeError, "the real cause.*cannot be pickled"),
            ((raise_what_cannot_be_unpickled,), RuntimeError, "the real cause.*not here"),
            ((echo, threading.Lock()), TypeError, "the arguments cannot be pickled.*lock"),
            ((echo, [bytes(SMALL), lambda: 0]), TypeError, "the arguments cannot be pickled"),
            ((echo, LoadsOnlyIn(os.getpid())), TypeError, "arguments cannot be unpickled.*not h"),
            ((threading.Lock,), TypeError, "the result cannot be pickled.*lock"),
            ((make_what_cannot_be_unpickled,), TypeError, "result cannot be unpickled.*not here"),
            ((OnAGpu,), TypeError, "the result.*OnAGpu is on a device"),
        ]:
            with pytest.raises(kind, match=message):
                await replicas.call(*args)
        with pytest.raises(RuntimeError, match="another thread"):
            await trio.to_thread.run_sync(trio.run, replicas.call, echo, 1)
        with pytest.raises(MemoryError):
            await replicas.call(fail_while_holding_memory)
        assert not await replicas.call(is_held)
        assert await replicas.call(os.getpid) == pid
        assert replicas.statistics().restarts == replicas.statistics().waiting == 0


async def test_calls_wait_in_order_and_cancelled_ones_never_run(gate, log):
    async with open_replica() as replicas, trio.open_nursery() as nursery:
        first = await Attempt.start(nursery, replicas, wait_at, gate.path)
        pid = await gate.reached()
        calls = []
        for number in range(12):
            # The path's slashes make every third call a large one.
            path = "/" * (number % 3 == 0) * SMALL + str(log)
            calls.append(await Attempt.start(nursery, replicas, record_at, path, number))
        await until(shared_files)
        assert replicas.statistics() == trio_gpu.ReplicaStatistics(1, 0, 12, 1, 13, 0)
        assert shared_files() <= replicas.capacity
        for number in (0, 1, 7, 9):  # each of the first two has been sent ahead by then
            await calls[number].cancel()
        await first.cancel()
        assert replicas.statistics().running == 1
        gate.open()
        assert await calls[-1].outcome() == 11
        assert lines(log) == ["2", "3", "4", "5", "6", "8", "10", "11"]
        assert await replicas.call(os.getpid) == pid


def record_at(path, word):
    return record("/" + path.lstrip("/"), word)


def arrays(size):
    plain = np.arange(size * 6, dtype=np.float32).reshape(size, 3, 2)
    read_only = plain.copy()
    read_only.flags.writeable = False
    yield from (plain, plain.T, plain[::-2, 1], plain.transpose(1, 0, 2), plain[:0], read_only)
    yield from (np.array(1.5), np.broadcast_to(plain[0], plain.shape), plain.astype(object))
    for dtype in (ml_dtypes.bfloat16, ">i4", "M8[s]", "U3", "i2,f8", bool, complex):
        yield plain.astype(np.int32).astype(dtype)


@pytest.mark.parametrize("size", [4, 20_000])
def test_arrays_of_any_layout_and_dtype_arrive_whole_and_writable(size):
    for array in arrays(size):
        copy, again = packing.unpack(packing.pack([array, array], ""), "")
        assert copy is again and copy.dtype == array.dtype and np.array_equal(copy, array)
        assert copy.flags.writeable and copy.flags.aligned and not np.shares_memory(copy, array)
    masked = np.ma.masked_less(np.arange(size), 2)
    assert packing.unpack(packing.pack(masked, ""), "").mask.sum() == 2


@pytest.mark.parametrize("size", [4, 100_000])
def test_tensors_of_any_layout_and_dtype_arrive_whole(torch, size):
    plain = torch.arange(size * 2.0).reshape(size, 2)
    tensors = [plain, plain.T, plain[1:2, 1], plain[1, 1], plain[:0], plain > 2, plain.bfloat16()]
    tensors += [plain.bfloat16().T[1], plain.bfloat16()[1, 1], plain.clone().requires_grad_()]
    tensors += [plain[:1].expand(3, 2), plain.bfloat16()[:0], (plain * 1j).conj().imag]
    tensors += [(plain * 1j).conj(), torch.nn.Parameter(plain), plain.to_sparse()]
    for tensor in tensors:
        copy = packing.unpack(packing.pack(tensor, ""), "")
        for name in ("__class__", "dtype", "layout", "requires_grad"):
            assert getattr(copy, name) == getattr(tensor, name)
        assert torch.equal(copy.to_dense(), tensor.to_dense())
    assert len(packing.pack(plain[1], "")) < 1000


def test_an_array_that_will_not_name_its_device_still_crosses():
    words = pytest.importorskip("pyarrow").array(["a", None])
    assert packing.unpack(packing.pack(words, ""), "") == words


class Spy:
    """Has its own way of being pickled. It arrives as the threads that pickled and unpickled it."""

    def __reduce__(self):
        return add_this_thread, (threading.get_ident(),)


def add_this_thread(thread):
    return thread, threading.get_ident()


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytes(2 * SMALL),
        lambda: list(range(SMALL)),
        lambda: np.ones((SMALL, 2))[:, 0],
        lambda: [np.ones(100) for _ in range(1000)],
    ],
    ids=["bytes", "list", "strided", "many arrays"],
)
async def test_the_loop_gives_up_on_what_is_large(make):
    assert packing.pack_if_small(make(), "") is None
    packet = packing.pack_large([make(), Spy()], "")
    assert (await packing.unpack_without_blocking(packet, ""))[1][1] != threading.get_ident()


def test_the_loop_pickles_plain_data_and_runs_nobody_s_pickling_code():
    plain = [Path("a"), datetime.date.min, np.float32(1), signal.SIGINT, Counter("aab"), Point(1)]
    assert packing.unpack(packing.pack_if_small(plain, ""), "") == plain
    assert packing.pack_if_small([*plain, Spy()], "") is None


@dataclasses.dataclass
class Point:
    x: int


async def test_a_result_s_module_is_not_imported_on_the_loop(tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text("import threading\nthread = threading.get_ident()")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert (
            await packing.unpack_without_blocking(b"cheavy\nthread\n.", "") != threading.get_ident()
        )
    finally:
        del sys.modules["heavy"]
