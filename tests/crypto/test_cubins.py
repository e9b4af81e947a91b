"""On no card does a kernel use local memory, where keys and plaintext would stay behind.

The assembler puts registers there when it runs out, so the PTX alone would not show it.
"""

import os
import re

import numpy as np
import pytest
from numba import cuda
from support.cards import T4, on_cards

from trio_gpu import NoGpuError
from trio_gpu._backends.cuda import toolkit
from trio_gpu._compilers import cache
from trio_gpu.crypto._kernels import cobblestone, ctr, gcm, shared, tables

from .cubins import ARGUMENTS, compiled, cubin, local_bytes

pytestmark = pytest.mark.slow

OLDEST, NEWEST = T4.capability, (12, 0)
BETWEEN = [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0)]
#: These use most of the registers that they can have. The others have many to spare, and all the
#: cards would take minutes, so they get the oldest and the newest, which are the first to run out.
SHORT_OF_REGISTERS = {ctr.aes_ctr, gcm.gctr, gcm.begin, gcm.ghash, shared.shared_aes_ctr}
LONG = os.environ.get("TRIO_GPU_LONG_TESTS")


def each_of(kernels):
    return pytest.mark.parametrize("kernel", kernels, ids=lambda kernel: kernel.__name__)


@pytest.fixture(scope="module")
def release():
    try:
        return toolkit.version()
    except NoGpuError:
        pytest.skip("needs the CUDA toolkit")


def spills(library, cards, release):
    """The bytes of local memory on each card that gets any, of those that the toolkit knows."""
    known = [card for card in cards if card < (10, 0) or release >= (12, 8)]
    return {card: size for card in known if (size := local_bytes(cubin(library, card)))}


@each_of(ARGUMENTS)
def test_no_local_memory_and_wide_accesses(release, kernel):
    library = compiled(kernel, ARGUMENTS[kernel])
    cards = BETWEEN if LONG or kernel in SHORT_OF_REGISTERS else []
    assert spills(library, [*cards, NEWEST], release) == {}
    if kernel is not cobblestone.fail_together and kernel is not cobblestone.lay_out:
        assert re.search(r"\.global\.(v4\..32|v2\..64)", library.get_asm_str((9, 0, "a")))


@pytest.mark.parametrize(
    ("kernel", "registers"), [(ctr.aes_ctr, 56), (gcm.gctr, 60)], ids=["aes_ctr", "gctr"]
)
def test_counter_mode_has_registers_to_spare(release, kernel, registers):
    """They may have 64. Another release of the toolkit may need a few more than this one does."""
    library = compiled(kernel, ARGUMENTS[kernel], launch_bounds=None, max_registers=registers)
    assert spills(library, [OLDEST, NEWEST], release) == {}


@on_cards(T4)
@each_of(ARGUMENTS)
async def test_no_local_memory_on_the_oldest_card_with_either_tables(gpu, driver, kernel):
    """Through an executor, so that it shares the disk cache with the other tests on this card."""
    ways = [ARGUMENTS[kernel]]
    if ARGUMENTS[kernel][-1] is tables.FULL.argument:
        ways.append((*ARGUMENTS[kernel][:-1], tables.COMPACT.argument))
    for arguments in ways:
        await gpu.prepare(kernel, *arguments)
    assert [local_bytes(load.cubin) for load in driver.calls("load")] == [0] * len(ways)


def test_no_kernel_is_left_out():
    ours = {each for each in cache._names if each.py_func.__module__.startswith("trio_gpu.")}
    assert ours == set(ARGUMENTS)


def test_local_memory_would_be_noticed(release):
    @cuda.jit
    def look_up(values):
        table = cuda.local.array(1024, np.int32)
        for n in range(values.size):
            table[values[n]] = n
        values[0] = table[values[1]]

    library = compiled(look_up, [np.zeros(1, np.int32)])
    assert spills(library, [OLDEST], release)[OLDEST] >= 4096
