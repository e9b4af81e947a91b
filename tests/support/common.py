"""Shared by the tests of faults, exits and processes, and by the programs that they start."""

import faulthandler
import os
import subprocess
import sys
import threading
from pathlib import Path
from traceback import walk_stack

import numpy as np
import trio
from numba import cuda

import trio_gpu
from trio_gpu._runtime import staging

#: Seconds after which something counts as hung. No test depends on how long anything takes.
HANG = 60
ONE = {"grid": 1, "block": 1}
#: As an index, this is outside every array, and outside all that a GPU has mapped.
FAR = 1 << 37


@cuda.jit
def bump(array, index):
    array[index] += 1


#: The sizes in docs/guarantees.md above which a copy uses threads, and goes in pieces.
INLINE, AT_ONCE = 128 << 10, 32 << 20


def counter():
    return np.zeros(1, np.int64)


async def warm_counter(gpu):
    """An array on the device with which `bump` can be launched under a hold."""
    array = await gpu.to_device(counter())
    await gpu.prepare(bump, array, 0)
    await gpu.synchronize()
    return array


async def small_job(gpu, start=0):
    array = await gpu.to_device(counter() + start)
    await gpu.launch(bump, array, 0, **ONE)
    host = await gpu.to_host(array)
    await gpu.run(bump, host, 0, **ONE)
    assert host[0] == start + 2


async def use_once(device):
    async with trio_gpu.open_gpu_executor(device) as gpu:
        await small_job(gpu)


async def until(condition):
    """For what another thread brings about without telling Trio."""
    with trio.fail_after(HANG):
        while not condition():
            await trio.lowlevel.checkpoint()


async def until_waiting(gpu, tasks):
    await until(lambda: gpu.statistics().tasks_waiting == tasks)


def busy_threads():
    """The threads, other than this one, that are running the package's code."""
    package = str(Path(trio_gpu.__file__).parent) + os.sep
    return [
        thread
        for thread, top in sys._current_frames().items()
        if thread != threading.get_ident()
        and any(frame.f_code.co_filename.startswith(package) for frame, _ in walk_stack(top))
    ]


def environment(**changes):
    """For a child process, which is to import this same package and the tests' own modules."""
    roots = [str(Path(file).parents[1]) for file in (trio_gpu.__file__, __file__)]
    paths = [*roots, os.environ.get("PYTHONPATH")]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths)), **changes}


def run_program(name, *args):
    """Run a program of `tests/programs`, which must end with `finish`."""
    result = subprocess.run(
        [sys.executable, str(Path(__file__).parents[1] / "programs" / name), *args],
        env=environment(),
        capture_output=True,
        text=True,
        timeout=2 * HANG,
    )
    report = f"{name} {args} ended with {result.returncode}:\n{result.stdout}{result.stderr}"
    assert result.returncode == 0 and result.stdout.endswith("finished\n"), report
    assert "Traceback" not in result.stderr, report


def limit_staging(patch, nbytes):
    """Give each stream that share, however little the others use."""
    patch.setattr(staging, "SHARE", nbytes)
    patch.setattr(staging, "SCARCE", 0)


def begin():
    faulthandler.enable()
    faulthandler.dump_traceback_later(HANG, exit=True)


def finish():
    print("finished", flush=True)


def notification_is_queued(gpu):
    """Whether the stream will wake the poller when the awaited work ends."""
    return any(sync.notifies for sync in gpu._stream.waits._syncs.values())
