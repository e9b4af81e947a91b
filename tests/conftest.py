"""Fixtures that several folders share."""

import atexit
import gc
import os
import signal

import numpy as np
import pytest
import trio
from support import fork_server
from support.exits import ctrl_c, overdue  # noqa: F401
from support.kernels import add

import trio_gpu
from trio_gpu._pytest_plugin import KeepBusy

pytest_plugins = ["support.cards"]

MAY_FORK = not os.path.exists("/dev/nvidiactl") and "LD_PRELOAD" not in os.environ

# The workers already fill the cores, so PyTorch's and NumPy's own threads would only spin.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A shell's background jobs ignore Ctrl-C, and so would the programs that the tests send it to.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    config.addinivalue_line("markers", "quick_starts: programs are forked; see support.fork_server")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from going through all that the tests import, again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or Triton would report its frozen objects as leaks
        gc.set_threshold(5000)  # numba's compiler makes objects by the million
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    mark = item.get_closest_marker("quick_starts") or item.get_closest_marker("on_cards")
    if mark is None or not MAY_FORK:
        return (yield)
    with fork_server.quick_starts(*mark.args):
        return (yield)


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
