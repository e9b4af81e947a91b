"""Running a test on the real CUDA backend, with any cards and on any machine.

    @on_cards(T4, RTX_3090)
    async def test_the_second_card(driver):
        async with trio_gpu.open_gpu_executor("cuda:1") as gpu:
            await gpu.run(kernel, np.zeros(4), threads=4)
        assert driver.launches[-1].architecture == 86

    @on_each(T4, B200)
    async def test_zeros(gpu, card): ...

Such a test runs in a child process whose `libcuda.so.1` is the stand-in of `support.driver`. The
child is another pytest, so fixtures, parameters, skips and assertions work as ever. `gpu` is on the
first card, and `driver` is a `support.driver.Driver`.

The tests of one file that name the same cards and `env` share a child, until one of them fails. A
test that needs a new process, or spoils its own, says `fresh=True`. To see a child's output as it
comes, run pytest with `-s`.
"""

import functools
import os
import signal
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import pytest
from _pytest.runner import runtestprotocol

from . import driver as stand_in
from .common import HANG, environment
from .driver import Card

T4 = Card("T4", (7, 5), 64 << 10)
RTX_3090 = Card("RTX 3090", (8, 6), 99 << 10)
H100 = Card("H100", (9, 0), 227 << 10)
B200 = Card("B200", (10, 0), 227 << 10)
#: The cards that have so little are older than this, but CUDA 13 no longer compiles for them.
SMALL = Card("48 KiB", (7, 5), 48 << 10)

#: In a child, the descriptor of its connection to the parent.
_PARENT = "STAND_IN_PARENT"
#: What the machine's own GPUs, or the way it is tested, must not pass on to a child.
_NOT_INHERITED = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_MAX_", "CUDA_MPS_", "PYTEST_")


def on_cards(*cards, env=None, fresh=False):
    """`env` has more environment variables for the child."""
    return pytest.mark.on_cards(cards=cards, env=tuple((env or {}).items()), fresh=fresh)


def on_each(*cards):
    """Runs the test once with each of the cards alone, which it gets as `card`."""
    cases = [pytest.param(card, marks=on_cards(card), id=card.name) for card in cards]
    return pytest.mark.parametrize("card", cases)


@functools.cache
def driver_folder(config):
    """Where the stand-in is. It is built once in a run of pytest."""
    folder = config._tmp_path_factory.mktemp("libcuda")
    stand_in.build(folder)
    return folder


class _Child:
    def __init__(self, item, cards, env):
        config = item.config
        variables = {k: v for k, v in environment().items() if not k.startswith(_NOT_INHERITED)}
        variables |= stand_in.variables(driver_folder(config), cards) | dict(env)
        self._connection, theirs = Pipe()
        variables[_PARENT] = str(theirs.fileno())
        command = [sys.executable, "-m", "pytest", item.path, "--gpu=cuda", "-qq", "--no-summary"]
        command += ["-p", "no:cacheprovider", "-p", "no:xdist", f"--rootdir={config.rootpath}"]
        command += [f"--basetemp={config._tmp_path_factory.mktemp('child')}"]
        command += [f"--{name}={config.getoption(name)}" for name in ("capture", "color")]
        with theirs:
            self._process = subprocess.Popen(
                command, env=variables, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )

    def run(self, item):
        """Returns the outcome, and what there is to say about it."""
        try:
            self._connection.send(item.nodeid)
            if self._connection.poll(4 * HANG):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            return "failed", f"the child ended with status {self._process.wait()}: see its output"
        self._process.send_signal(signal.SIGABRT)  # faulthandler answers with every thread's stack
        self._process.wait()
        return "failed", "the child hung: its output says where"

    def close(self):
        self._process.kill()
        self._process.wait()
        self._connection.close()


_children = {}


def _close(key):
    if child := _children.pop(key, None):
        child.close()


def run_in_child(item, cards, env=(), fresh=False):
    key = item.nodeid if fresh else (item.path, cards, env)
    if key not in _children:
        _children[key] = _Child(item, cards, env)
        item.getparent(pytest.Module).addfinalizer(functools.partial(_close, key))
    outcome = "failed"
    try:
        outcome, text = _children[key].run(item)
    finally:
        if fresh or outcome == "failed":
            _close(key)
    if outcome == "failed":
        pytest.fail(text, pytrace=False)
    if outcome == "skipped":
        pytest.skip(text)


def _verdict(reports, driver):
    if failures := [report for report in reports if report.failed]:
        parts = [report.longreprtext for report in failures]
        parts += [f"{title}:\n{text}" for title, text in failures[-1].sections]
        parts += [f"The driver refused {each}" for each in dict.fromkeys(driver.refusals)]
        return "failed", "\n".join(parts)
    for report in reports:
        if hasattr(report, "wasxfail") and report.skipped:
            return "failed", report.longreprtext  # the parent has the same mark, and applies it
        if report.skipped:
            return "skipped", report.longrepr[2].removeprefix("Skipped: ")
    return "passed", ""


_driver = functools.cache(stand_in.Driver)


@pytest.fixture
def driver():
    return _driver()


def pytest_configure(config):
    config.addinivalue_line("markers", "on_cards: runs on the stand-in driver; see support.cards")


def pytest_itemcollected(item):
    mark = item.get_closest_marker("on_cards")
    if mark and _PARENT not in os.environ:
        item.setup = lambda: None  # its fixtures are the child's to make
        item.runtest = functools.partial(run_in_child, item, **mark.kwargs)


def pytest_runtestloop(session):
    """A child runs the tests that its parent asks for, until it is killed."""
    if _PARENT not in os.environ:
        return None
    parent = Connection(int(os.environ.pop(_PARENT)))
    items = {item.nodeid: item for item in session.items}
    while True:
        item = items[parent.recv()]
        _driver().clear()
        # Naming the module as what comes next keeps the module's fixtures alive.
        reports = runtestprotocol(item, log=False, nextitem=item.getparent(pytest.Module))
        parent.send(_verdict(reports, _driver()))
