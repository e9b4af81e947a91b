"""The real CUDA backend, on the stand-in driver."""

import struct

import numpy as np
from numba import cuda
from support.cards import B200, RTX_3090, SMALL, T4, on_each

on_every_card = on_each(T4, RTX_3090, B200, SMALL)


@cuda.jit
def store(array, value):
    array[cuda.grid(1)] = value


@on_every_card
async def test_a_kernel_is_compiled_for_the_card(gpu, driver, card):
    array = await gpu.to_device(np.arange(6))
    await gpu.launch(store, array, 7, grid=2, block=3)
    assert (await gpu.to_host(array)).tolist() == [*range(6)]  # the stand-in runs no kernel
    [launch] = driver.launches
    assert (launch.architecture, launch.grid, launch.block) == (
        card.architecture,
        (2, 1, 1),
        (3, 1, 1),
    )
    assert launch.parameters[-1] == struct.pack("q", 7)
    assert not driver.refusals
