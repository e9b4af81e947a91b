"""A `setup` whose import may start CUDA, as one that calls `torch.cuda.is_available()` does."""

import ctypes
import os

from .setups import run_anything

_started_with = []


def _start():
    ctypes.CDLL("libcuda.so.1").cuInit(0)
    _started_with.append(os.environ["CUDA_VISIBLE_DEVICES"])


if os.environ.get("START_CUDA_ON_IMPORT"):
    _start()


def setup(device):
    _start()
    return run_anything(device)


def gpu():
    return _started_with[0]


def fault():
    ctypes.CDLL("libcuda.so.1").stand_in_fault(0, 700)
