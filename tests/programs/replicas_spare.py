"""Does what a spare process does, and then changes its GPU. With only one, it changes to none."""

import os

import torch
from cuda.bindings import driver as cu

from trio_gpu._replicas.child import _has_started_cuda

assert not _has_started_cuda()
os.environ["CUDA_VISIBLE_DEVICES"] = ""
assert cu.cuInit(0)[0] == cu.CUresult.CUDA_ERROR_NO_DEVICE
assert torch.cuda.device_count() == 0
print("finished")
