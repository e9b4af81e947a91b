"""The lives of the native threads. Each case is a function of `programs/native_threads.py`."""

import pytest
from support.common import run_program


@pytest.mark.parametrize("case", ["sleep", "one_core", "stop", "stop_at_work", "exit", "fork"])
@pytest.mark.quick_starts
def test_the_threads(case):
    run_program("native_threads.py", case)
