"""The kernels that the runtime's benchmarks share."""

import time

import numpy as np
from numba import cuda

from trio_gpu import GpuContext


@cuda.jit
def square(a):
    i = cuda.grid(1)
    if i < a.size:
        a[i] *= a[i]


@cuda.jit
def square_into(a, out):
    i = cuda.grid(1)
    if i < a.size:
        out[i] = a[i] * a[i]


@cuda.jit
def add(a, b, out):
    i = cuda.grid(1)
    if i < a.size:
        out[i] = a[i] + b[i]


@cuda.jit
def increment(a):
    i = cuda.grid(1)
    if i < a.size:
        a[i] += 1


@cuda.jit
def spin(a, steps):
    x = a[0]
    for _ in range(steps):
        x = x * 0.999 + 0.001
    a[0] = x


@cuda.jit
def spin_everywhere(a, steps):
    """Every thread works, so that a large grid fills the GPU."""
    x = a[0] + cuda.threadIdx.x
    for _ in range(steps):
        x = x * 0.999 + 0.001
    if x < 0:
        a[0] = x


async def steps_per_second(gpu: GpuContext) -> float:
    """How to make `spin` last a given time."""
    cell, steps = await gpu.zeros(1, np.float64), 2_000_000
    await gpu.run(spin, cell, steps, grid=1, block=1)
    start = time.perf_counter()
    await gpu.run(spin, cell, steps, grid=1, block=1)
    return steps / (time.perf_counter() - start)
