"""The native threads, in a process of their own. The first argument says what to try."""

import faulthandler
import os
import signal
import sys
import time
from pathlib import Path

if sys.argv[1] == "one_core":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import numpy as np
from native.fakes import Device, carry_out, host_copy, until
from support.common import HANG, begin, finish

from trio_gpu._backends.machine import cores
from trio_gpu._native import copies, threads
from trio_gpu._native.views import host_view

SIZE, RING = 8 << 20, 1 << 20


def native_threads():
    """For each, whether it is asleep, and how often it has left its core."""
    found = {}
    for task in Path("/proc/self/task").iterdir():
        try:
            status = dict(
                line.split(":\t", 1) for line in (task / "status").open() if ":\t" in line
            )
        except OSError:
            continue
        if status["Name"].strip() in ("trio_gpu copy", "trio_gpu file", "trio_gpu submit"):
            switches = (
                status.get("voluntary_ctxt_switches"),
                status.get("nonvoluntary_ctxt_switches"),
            )
            found[task.name] = status["State"].startswith("S"), switches
    return found


def round_trip(device):
    stream, source = device.stream(), np.random.default_rng(0).integers(0, 256, SIZE, np.uint8)
    memory, target = np.zeros_like(source), np.zeros_like(source)
    with open(os.memfd_create("file"), "rb") as file:
        place = file.fileno(), 0, SIZE
        carry_out(stream, host_copy(stream, True, host_view(source), memory, RING))
        carry_out(stream, host_copy(stream, False, place, memory, SIZE))
        memory[:] = 0
        carry_out(stream, host_copy(stream, True, place, memory, RING))
        carry_out(stream, host_copy(stream, False, host_view(target), memory, SIZE))
    assert np.array_equal(source, target)


def copy_in_hand(device):
    """An upload of one byte, repeated, which takes the threads far longer than the test lasts."""
    stream, endless = device.stream(), np.broadcast_to(np.uint8(1), 1 << 40)
    device.moves_bytes = False
    copy = host_copy(stream, True, host_view(endless), np.zeros(1, np.uint8), 32 << 20)
    copy.start()
    stream.submit(copy.record(False), False)
    until(lambda: device.log)
    return stream, copy


def sleep(device):
    def have_not_stirred():
        before = native_threads()
        time.sleep(0.1)
        return before == native_threads() and all(asleep for asleep, _ in before.values())

    for _ in range(2):
        round_trip(device)
        assert len(native_threads()) >= 3
        until(have_not_stirred)


def one_core(device):
    assert cores() == 1
    sleep(device)


def stop(device):
    for _ in range(2):
        round_trip(device)
        threads.stop()
        until(lambda: not native_threads())


def stop_at_work(device):
    stream, copy = copy_in_hand(device)
    threads.stop()
    before = len(device.log)
    until(lambda: len(device.log) > before)
    copy.stop()
    until(lambda: copy.done and stream.idle())


def exit(device):
    sys.kept = copy_in_hand(device)


def fork(device):
    stream, copy = copy_in_hand(device)
    faulthandler.cancel_dump_traceback_later()  # a child's exit would wait for its thread
    for _ in range(3):
        if not (child := os.fork()):
            signal.alarm(HANG)
            assert not native_threads()
            del copy  # its pieces in hand are the parent's, and are not waited for
            copies.set_up(cores())
            round_trip(Device())
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    copy.stop()
    until(lambda: copy.done and stream.idle())
    device.moves_bytes = True
    round_trip(device)


begin()
globals()[sys.argv[1]](Device())
finish()
