"""Uses a replica on a GPU, and checks that the driver has still not started in this process."""

import sys

import trio
from cuda.bindings import driver as cu

import trio_gpu


def setup(device):
    return lambda: device


async def main():
    async with trio_gpu.open_replicas(setup, devices=[sys.argv[1]]) as replicas:
        assert str(await replicas.call()) == "cuda:0"
    assert cu.cuDeviceGetCount()[0] == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED


if __name__ == "__main__":
    trio.run(main)
    print("finished")
