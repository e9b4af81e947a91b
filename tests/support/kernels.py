"""Kernels that several test files share, so that each is compiled once."""

from numba import cuda
from numba.cuda.extending import intrinsic

#: So many steps of `slow_fill` take some tens of milliseconds on a GPU.
SLOW = 5_000_000


@cuda.jit
def add(a, amount):
    i = cuda.grid(1)
    if i < a.size:
        a[i] += amount


@cuda.jit
def copy(target, source):
    i = cuda.grid(1)
    if i < target.size:
        target[i] = source[i]


@cuda.jit
def spread(first, second, source):
    """Copies to two outputs. The second may be shorter."""
    for i in range(cuda.grid(1), source.size, cuda.gridsize(1)):
        first[i] = second[i % second.size] = source[i]


@cuda.jit
def slow_fill(a, value, steps):
    """For races with other libraries' streams, which a hold would not let us see."""
    x = 0.0
    for _ in range(steps):
        x = x * 0.999 + 0.001
    for i in range(a.size):
        a[i] = value if x < 2 else 0


def cold_add(on_compiling):
    """A new `add`. The compiler calls `on_compiling()` once for each signature."""

    @intrinsic
    def tell(typing_context):
        def lower(context, builder, signature, arguments):
            on_compiling()
            return context.get_dummy_value()

        return cuda.types.none(), lower

    @cuda.jit
    def cold(a, amount):
        tell()
        i = cuda.grid(1)
        if i < a.size:
            a[i] += amount

    return cold


async def add_to(gpu, array, amount=1):
    await gpu.launch(add, array, amount, grid=-(-array.size // 256), block=256)
