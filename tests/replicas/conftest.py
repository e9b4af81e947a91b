import gc

import pytest

from .watching import Gate, children, shared_files, strangers


@pytest.fixture(autouse=True)
def nothing_is_left():
    strangers.update(children())
    yield
    assert not children()
    if shared_files():
        gc.collect()
    assert not shared_files()


@pytest.fixture
def gate(tmp_path):
    return Gate(tmp_path / "gate")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"
