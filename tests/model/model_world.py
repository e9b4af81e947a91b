"""What the model knows without asking the runtime, and the checks that follow from it.

Work queued under a hold is known to be pending for as long as the hold lasts. That turns two races
into plain facts: a wait for such work must not return, and its memory must not be handed out.
"""

import contextlib
import weakref
from dataclasses import dataclass, field

import numpy as np
import trio
from numba import cuda

from trio_gpu import GpuMemoryError
from trio_gpu.testing import inject_fault

#: `run` rounds each host array up to this many bytes.
PADDING = 256


class Violation(Exception):
    """The runtime broke a promise."""


def require(condition, complaint):
    if not condition:
        raise Violation(complaint)


@cuda.jit
def mix(target, source, salt):
    for i in range(cuda.grid(1), target.size, cuda.gridsize(1)):
        target[i] = target[i] * 3 + source[i % source.size] + salt


def mixed(target, source, salt):
    """The same in NumPy. Repeating, skipping or reordering calls all change the result."""
    return target * 3 + np.resize(source, target.size) + salt


def noise(length, salt):
    return (np.arange(1, length + 1, dtype=np.int64) + salt) * 0x1E3779B97F4A7C15


class Extent:
    """The addresses of one allocation. It lives for as long as the program has a view of them."""

    def __init__(self, array):
        self.range = range(array._address, array._address + array.nbytes)


@dataclass
class Twin:
    """An array on the device, and what it will hold once the queued work is done."""

    device: object
    values: np.ndarray
    extent: Extent
    writable: bool = True

    def __getitem__(self, part):
        return Twin(self.device[part], self.values[part], self.extent, self.writable)


@dataclass(eq=False)
class Held:
    active: bool = True
    #: The addresses that the held work uses.
    ranges: list = field(default_factory=list)


@dataclass
class Context:
    gpu: object
    holds: list = field(default_factory=list)


@dataclass
class Mark:
    """An event, and what was known of the work before it when it was recorded."""

    event: object
    holds: list
    faulted: bool


class OnExit(contextlib.AbstractContextManager):
    """Since Python 3.12, an exception thrown into a generator can leave its frames in a cycle."""

    def __init__(self, action):
        self._action = action

    def __exit__(self, *error):
        return self._action(*error)


class World:
    def __init__(self, gpu, memory_limit, fault_at, cramped):
        self.gpu, self.memory_limit, self.fault_at = gpu, memory_limit, fault_at
        self.cramped = cramped
        #: A context that is never given work, so that its forks follow nothing.
        self.idle = None
        self.steps = 0
        self.extents = weakref.WeakSet()
        self.holds, self.marks = [], []
        #: The bytes that forks have reserved, or are waiting to.
        self.reserved = 0
        self.faulted = self.abandoned = False
        #: Host arrays of cancelled calls, which were zeroed at once and must stay so.
        self.reused = []
        #: Arrays that a cancelled `run` was to write, each with what it holds if the kernel ran.
        self.undecided = []

    def count_step(self, gpu):
        if self.steps == self.fault_at:
            inject_fault(gpu)
            self.faulted = True
        self.steps += 1

    def pending(self, holds):
        """A fault discards held work, so nothing is known to be pending after one."""
        return [] if self.faulted else [held for held in holds if held.active]

    def adopt(self, array, values):
        extent = Extent(array)
        in_use = [other.range for other in self.extents]
        in_use += [used for held in self.pending(self.holds) for used in held.ranges]
        for other in in_use:
            apart = other.stop <= extent.range.start or extent.range.stop <= other.start
            require(apart, "memory in use was handed out again")
        self.extents.add(extent)
        return Twin(array, values, extent)

    def waiting(self, context):
        holds, faulted = list(context.holds), self.faulted

        def check(kind, error, traceback):
            if kind is None:
                require(not self.pending(holds), "a wait returned before held work was done")
                require(not faulted, "a wait succeeded after a fault")

        return OnExit(check)

    def record(self, context, timing=False):
        mark = Mark(context.gpu.record(timing=timing), list(context.holds), self.faulted)
        self.marks.append(mark)
        return mark

    def is_set(self, mark):
        if not mark.event.is_set():
            return False
        require(not self.pending(mark.holds), "an event was set before held work was done")
        require(not mark.faulted, "an event was set after a fault")
        return True

    def queueing(self, context, twins):
        """The caller may add to `twins` inside the block."""
        holds = list(context.holds)

        def note(kind, error, traceback):
            if kind is None:
                self.note_use(holds, twins)

        return OnExit(note)

    def note_use(self, holds, twins):
        for held in holds:
            held.ranges += [twin.extent.range for twin in twins]

    def allocating(self, nbytes):
        """Skips the rest of the block if memory is short, provided that it really is."""

        def excuse(kind, error, traceback):
            if kind is not GpuMemoryError:
                return False
            live = self.reserved + sum(len(extent.range) for extent in self.extents)
            short = self.memory_limit is not None and live + nbytes + PADDING > self.memory_limit
            require(short, "an allocation failed although waiting would have made room")
            return True

        return OnExit(excuse)

    def reserving(self, nbytes):
        self.reserved += nbytes

        def give_back(kind, error, traceback):
            self.reserved -= nbytes

        return OnExit(give_back)

    def lending(self, host):
        """The caller of a cancelled call may reuse its array at once."""

        def reuse(kind, error, traceback):
            if kind is trio.Cancelled:
                host[:] = 0
                self.reused.append(host)

        return OnExit(reuse)

    async def check_undecided(self):
        while self.undecided and not self.abandoned:
            twin, if_run = self.undecided.pop()
            found = await self.gpu.to_host(twin.device)
            whole = np.array_equal(found, twin.values) or np.array_equal(found, if_run)
            require(whole, "a kernel ran on an array that was not all there")

    def check_limit(self):
        if self.memory_limit is not None:
            used = self.gpu.statistics().device_bytes
            require(used <= self.memory_limit, "memory_limit was exceeded")

    def check_nothing_in_use(self):
        statistics = self.gpu.statistics()
        require(statistics.device_bytes == statistics.pinned_bytes == 0, "memory was left in use")
        require(statistics.tasks_waiting == 0, "a task was left waiting")
