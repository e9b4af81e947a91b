"""What the tests' replicas run. Every replica imports this, so it imports little itself."""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

import numpy as np
import trio
from numba import cuda

import trio_gpu


def run_anything(device):
    """`replicas.call(fn, *args)` then runs `fn(*args)`."""
    global DEVICE
    DEVICE = device
    return lambda fn, *args: fn(*args)


def echo(value):
    return value


def whereabouts():
    variables = (os.environ[name] for name in ("CUDA_VISIBLE_DEVICES", "TRIO_GPU_DEVICE"))
    return str(DEVICE), DEVICE.kind, *variables


def model():
    return DEVICE.name


def record(path, word):
    with open(path, "a") as file:
        file.write(f"{word}\n")
    return word


def wait_at(gate):
    """Says that it has begun, and runs until the gate is opened. See `Gate`."""
    record(f"{gate}.pid", os.getpid())
    Path(gate).read_bytes()
    return os.getpid()


def hang_with_the_gil(gate):
    record(f"{gate}.pid", os.getpid())
    while True:
        ctypes.PyDLL(None).pause()


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def throw(error_type, *args):
    raise error_type(*args)


def unless_told(device, folder):
    """Fails to start for as long as there is a file named `fail`."""
    record(folder / "starts", os.getpid())
    if (folder / "fail").exists():
        raise FileNotFoundError("no weights")
    return run_anything(device)


def gated(device, gate):
    wait_at(gate)
    return run_anything(device)


@cuda.jit
def bump(array, index):
    array[index] += 1


@contextlib.asynccontextmanager
async def with_executor(device, log):
    async with trio_gpu.open_gpu_executor(str(device)) as gpu:
        counts = await gpu.zeros(4, np.int64)

        async def count(index, wait=True):
            await gpu.launch(bump, counts, index, grid=1, block=1)
            return (await gpu.to_host(counts)).tolist() if wait else None

        yield count
        await trio.lowlevel.checkpoint()
        record(log, "left")


@contextlib.asynccontextmanager
async def failing_to_leave(device):
    yield trio.sleep
    raise OSError("the cache was not saved")


@contextlib.asynccontextmanager
async def slow_to_leave(device, gate):
    yield trio.sleep
    wait_at(gate)
