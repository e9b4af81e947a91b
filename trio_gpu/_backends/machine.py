"""How much of the machine's memory and how many of its cores this process may use.

In a container the system still reports the whole machine's. The real bounds are those of the
process's control groups, and of every group above them.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_MEMBERSHIPS, _MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def memory_capacity() -> int:
    """Half of the memory: the kernel would grant more, and then kill the process for using it."""
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = (*_limits("memory.max"), *_limits("memory.limit_in_bytes"))
    return min([installed, *(nbytes for (nbytes,) in limits)]) // 2


def cores() -> int:
    quotas = (*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us"))
    shares = (math.ceil(quota / period) for quota, period in quotas)
    return min([len(os.sched_getaffinity(0)), *shares])


@functools.cache
def longest_spin() -> float:
    """For how many seconds a thread that runs a model may spin while it waits for its next call.

    A core that has slept, even for half a millisecond, can run the next call a third more slowly.
    """
    return 2e-3 if cores() > 1 else 0.0


def _limits(*names: str) -> Iterator[list[int]]:
    """The numbers in those files, for each group that has them and sets a limit."""
    for group in _groups():
        with contextlib.suppress(OSError):
            words = [word for name in names for word in (group / name).read_text().split()]
            if words[0].isdigit():  # no limit is "max" in version 2, and -1 in version 1
                yield list(map(int, words))


def _groups() -> Iterator[Path]:
    try:
        memberships = _MEMBERSHIPS.read_text().splitlines()
    except OSError:
        return
    for line in memberships:
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        yield from (_MOUNT / controllers / each for each in (group, *group.parents))
