"""Fixtures that several folders share."""

import signal

import numpy as np
import pytest
import trio
from support.exits import ctrl_c, overdue  # noqa: F401
from support.kernels import add

import trio_gpu
from trio_gpu._pytest_plugin import KeepBusy

pytest_plugins = ["support.cards"]

# A shell's background jobs ignore Ctrl-C, and so would the programs that the tests send it to.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
async def small(gpu_device):
    """An executor with room for four arrays of 1 KiB."""
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=4096) as gpu:
        trio.lowlevel.add_instrument(KeepBusy(gpu))
        await gpu.prepare(add, np.zeros(1, np.int64), 1)
        yield gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")
