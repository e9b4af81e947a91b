"""A `setup` whose import may start CUDA, as one that calls `torch.cuda.is_available()` does."""

import ctypes
import os

from trio_gpu._replicas.child import _has_started_cuda

from .setups import run_anything

_started_with = []


def _start():
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    _started_with.append(os.environ["CUDA_VISIBLE_DEVICES"])


if choice := os.environ.get("CHOOSE_GPUS_ON_IMPORT"):
    os.environ["CUDA_VISIBLE_DEVICES"] = choice
if os.environ.get("START_CUDA_ON_IMPORT"):
    _start()


def setup(device):
    assert _has_started_cuda() == bool(_started_with)  # we have left that to the program
    _start()
    return run_anything(device)


def choosing_a_gpu(device):
    os.environ["CUDA_VISIBLE_DEVICES"] = str(device.index)
    return setup(device)


def gpu():
    return _started_with[0]


def fault():
    ctypes.CDLL("libcuda.so.1").stand_in_fault(0, 700)
