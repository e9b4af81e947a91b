"""Random programs behave as plain NumPy does. TRIO_GPU_LONG_TESTS=1 runs many more of them."""

import os

from hypothesis import Phase, given, seed, settings
from model_programs import SETTINGS, check, programs

PROGRAMS = 1000 if os.environ.get("TRIO_GPU_LONG_TESTS") == "1" else 100


def test_random_programs_keep_the_promises(gpu_device):
    # Shrinking takes minutes, so it is left to the device that is free.
    phases = [Phase.generate, Phase.shrink] if gpu_device == "cpu" else [Phase.generate]

    @seed(1)
    @settings(SETTINGS, max_examples=PROGRAMS, phases=phases)
    @given(programs(faults=gpu_device == "cpu"))
    def keeps_them(program):
        check(program, gpu_device)

    keeps_them()
