"""Random kills, hangs, faults and cancellations, during calls, starts and the exit.

Each call must get its own right answer or its own error, and none may run twice. With
TRIO_GPU_LONG_TESTS=1 there are more blocks, and longer ones. On a GPU, the faults are PyTorch's
device-side asserts, and the hangs are kernels.
"""

import collections
import contextlib
import math
import os
import random
import signal
from functools import partial

import numpy as np
import pytest
import trio

from trio_gpu import LostReplicaError, open_replicas

from .setups import die, echo, record
from .watching import children, lines

LONG = os.environ.get("TRIO_GPU_LONG_TESTS") == "1"
# A long run has ten restarts or more, and on a busy GPU machine each can take a minute.
pytestmark = [pytest.mark.quick_starts, *[pytest.mark.timeout(1200)] * LONG]

CALLS, CLIENTS, MISHAPS, KILLS = (2000, 12, 6, 3) if LONG else (600, 12, 3, 2)
SIZES = (1, 1, 1, 1, 20_000, 100_000)


@pytest.fixture
def setup(gpu_device):
    if gpu_device == "cpu":
        return partial(set_up, echo, die, signal.pause)
    pytest.importorskip("torch")
    from . import on_torch

    return partial(set_up, on_torch.setup, on_torch.fault_and_return, on_torch.spin_and_return)


def set_up(prepare, fault, hang, device, log):
    prepare(device)

    def answer(number, deed, array):
        record(log, f"{number}:{os.getpid()}")
        if deed == "raise":
            raise KeyError(number)
        if deed in ("fault", "hang"):
            (fault if deed == "fault" else hang)()
        return array + number

    return answer


class Chaos:
    def __init__(self, seed, log):
        self.rng, self.log = random.Random(seed), log
        self.deeds = self.rng.choices(["answer", "raise"], [9, 1], k=CALLS)
        for count, number in enumerate(self.rng.sample(range(CALLS), MISHAPS)):
            self.deeds[number] = ("fault", "hang")[count % 2]
        self.kill_at = set(self.rng.sample(range(CALLS), KILLS))
        self.numbers, self.outcomes, self.killed = iter(range(CALLS)), {}, set()

    def kill_one(self):
        """A replica, a spare, or one that is starting."""
        if victims := sorted(children()):
            self.killed.add(pid := self.rng.choice(victims))
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def runs(self):
        return [tuple(map(int, line.split(":"))) for line in lines(self.log)]

    async def cancel_once_begun(self, number, scope):
        # Any number of restarts may come first, so only the test's own timeout limits this wait.
        while number not in dict(self.runs()):
            await trio.sleep(0.005)
        scope.cancel()

    async def call(self, replicas, number):
        deed, array = self.deeds[number], np.arange(self.rng.choice(SIZES))
        patience = self.rng.choice([math.inf] * 6 + [0, 1e-4, 1e-3, 1e-2])
        async with trio.open_nursery() as nursery:
            if deed == "hang":
                nursery.start_soon(self.cancel_once_begun, number, nursery.cancel_scope)
            elif deed != "fault":
                nursery.cancel_scope.relative_deadline = patience
            self.outcomes[number] = "cancelled"
            try:
                assert np.array_equal(await replicas.call(number, deed, array), array + number)
                self.outcomes[number] = "answer"
            except KeyError as error:
                assert error.args == (number,)
                self.outcomes[number] = "raise"
            except LostReplicaError as error:
                self.outcomes[number] = error
            except trio.ClosedResourceError:
                self.outcomes[number] = "closed"
            nursery.cancel_scope.cancel()

    async def client(self, replicas):
        for number in self.numbers:
            if number in self.kill_at:
                self.kill_one()
            await self.call(replicas, number)

    def check(self):
        runs = collections.Counter(number for number, _ in self.runs())
        assert set(runs.values()) == {1}
        innocent = 0
        for number, outcome in self.outcomes.items():
            if isinstance(outcome, LostReplicaError):
                if self.deeds[number] != "fault":
                    assert any(f"(pid {pid})" in str(outcome) for pid in self.killed), outcome
                    innocent += 1
            elif outcome not in ("cancelled", "closed"):
                assert outcome == self.deeds[number] and number in runs
        assert innocent <= len(self.killed)
        assert {"answer", "raise", "cancelled"} <= set(map(str, self.outcomes.values()))


@pytest.mark.parametrize("seed", range(4 if LONG else 1))
async def test_each_call_gets_its_own_answer_or_error(gpu_device, setup, log, seed):
    chaos, cancels = Chaos(seed, log), seed % 2 == 1
    # With no grace at all, many cancellations cost a restart, and those are slow on a GPU.
    kill_after = 0 if gpu_device == "cpu" and seed % 3 == 0 else 0.1
    options = {"devices": [gpu_device], "per_device": 2, "kill_after": kill_after}
    async with trio.open_nursery() as outside:
        with trio.CancelScope() as block:
            async with open_replicas(setup, log, **options) as replicas:
                for _ in range(CLIENTS):
                    outside.start_soon(chaos.client, replicas)
                while len(chaos.outcomes) < CALLS - 2 * CLIENTS:
                    await trio.sleep(0.001)
                chaos.kill_one()
                if cancels:
                    block.relative_deadline = chaos.rng.choice([0, 1e-3, 0.1])
    chaos.check()
    statistics = replicas.statistics()
    assert statistics.restarts >= 2 and statistics.waiting == statistics.running == 0


@pytest.mark.parametrize("seed", range(8 if LONG else 2))
async def test_a_start_can_be_cut_short_at_any_moment(gpu_device, setup, log, seed):
    chaos = Chaos(seed, log)

    async def interrupt():
        await trio.sleep(10 ** chaos.rng.uniform(-3, 1 if LONG else 0))
        if seed % 2:
            chaos.kill_one()
        else:
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(interrupt)
        try:
            async with open_replicas(setup, log, devices=[gpu_device]) as replicas:
                assert await replicas.call(1, "answer", 2) == 3
        except LostReplicaError as error:
            assert "SIGKILL" in str(error)
    assert not children()
