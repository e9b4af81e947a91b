"""The pytest plugin: the `gpu` and `gpu_device` fixtures, `--gpu`, and the `cuda` marker."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from typing import Any

import pytest
import trio

from ._api.context import GpuContext
from ._api.executor import open_gpu_executor
from ._backends import discovery


def _installed(plugin: str) -> Any:
    return import_module(plugin) if find_spec(plugin) else None


pytest_trio, pytest_asyncio = _installed("pytest_trio"), _installed("pytest_asyncio")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("trio_gpu").addoption(
        "--gpu",
        choices=("auto", "cuda", "cpu"),
        help="the device for the gpu fixture (default: TRIO_GPU_DEVICE, else auto)",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "cuda: needs a real GPU; skipped without one, and fails under --gpu=cuda"
    )


def _device(config: pytest.Config) -> str:
    kind, index = discovery.parse(config.getoption("--gpu"))
    if kind == "auto":
        return "cuda" if discovery.has_nvidia_gpu() else "cpu"
    return f"cuda:{index}" if index else kind


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("cuda") is None:
        return
    if _device(item.config) == "cpu":
        pytest.skip("needs a CUDA GPU")
    if not discovery.has_nvidia_gpu():
        pytest.fail("CUDA was asked for, but there is no NVIDIA GPU", pytrace=False)


@pytest.fixture(scope="session")
def gpu_device(pytestconfig: pytest.Config) -> str:
    """The name of the device under test, for tests that open an executor of their own."""
    return _device(pytestconfig)


@pytest.fixture
def gpu(request: pytest.FixtureRequest, gpu_device: str) -> object:
    """A GpuContext of a new executor, for a test of pytest-trio or of pytest-asyncio."""
    if request.node.get_closest_marker("asyncio") and pytest_asyncio is not None:
        return request.getfixturevalue("_gpu_under_asyncio")
    if request.node.get_closest_marker("trio") and pytest_trio is not None:
        return request.getfixturevalue("_gpu_under_trio")
    pytest.fail(
        "the gpu fixture is for `async def` tests. Install pytest-trio and set `trio_mode = true` "
        "in pytest's configuration, or pytest-asyncio and `asyncio_mode = auto`",
        pytrace=False,
    )


class KeepBusy(trio.abc.Instrument):
    """Keeps Trio from looking idle while the device or our threads are at work.

    Trio jumps its mock clock, or ends `wait_all_tasks_blocked`, only after a round with no I/O. So
    while work is running, this causes some I/O in every round.
    """

    def __init__(self, gpu: GpuContext) -> None:
        self._executor = gpu._executor
        self._token = trio.lowlevel.current_trio_token()

    def before_io_wait(self, timeout: float) -> None:
        if trio.lowlevel.current_statistics().tasks_runnable:
            return
        if self._executor.is_running():
            time.sleep(2e-4)  # leave the interpreter to the threads that do the work
            self._token.run_sync_soon(lambda: None)


if pytest_trio is not None:

    @pytest_trio.trio_fixture
    async def _gpu_under_trio(gpu_device: str) -> AsyncIterator[GpuContext]:
        """Its running work keeps Trio busy, and its held work does not."""
        async with open_gpu_executor(gpu_device) as context:
            instrument = KeepBusy(context)
            trio.lowlevel.add_instrument(instrument)
            try:
                yield context
            finally:
                trio.lowlevel.remove_instrument(instrument)


if pytest_asyncio is not None:
    # Before 0.24 it has no such option, and needs none. An error here would stop every pytest run.
    _HAS_LOOP_SCOPES = "loop_scope" in signature(pytest_asyncio.fixture).parameters
    _ON_THE_TESTS_LOOP = {"loop_scope": "function"} if _HAS_LOOP_SCOPES else {}

    @pytest_asyncio.fixture(**_ON_THE_TESTS_LOOP)
    async def _gpu_under_asyncio(gpu_device: str) -> AsyncIterator[GpuContext]:
        async with open_gpu_executor(gpu_device) as context:
            yield context
