"""Importing `trio_gpu.crypto`."""

import os
import subprocess
import sys


def test_the_simulator_is_refused_by_name():
    done = subprocess.run(
        [sys.executable, "-c", "import trio_gpu.crypto"],
        env={**os.environ, "NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "NoGpuError: NUMBA_ENABLE_CUDASIM=1" in done.stderr
