import functools

import pytest

from .fakes import Device

#: A device's thread lasts as long as the process, so the tests share one.
_device = functools.cache(Device)


@pytest.fixture
def device():
    _device().reset()
    yield _device()
    _device().resume()
