import gc

import pytest

from .watching import Gate, children, shared_files


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    before = children()
    yield
    assert children() <= before
    if shared_files():
        gc.collect()
    assert not shared_files()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"
