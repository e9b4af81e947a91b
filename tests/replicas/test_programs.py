"""What only a whole program shows: its main module, Ctrl-C, and being killed."""

import os
import signal
import subprocess
import sys

import pytest
import trio
from support.common import HANG, environment

from .watching import children, is_alive, until

PROGRAM = """
import ctypes, dataclasses, multiprocessing, os, subprocess, sys, trio, trio_gpu

@dataclasses.dataclass
class Answer:
    pid: int

def answer(stay):
    if stay:
        print(subprocess.Popen(["sleep", "600"]).pid, flush=True)
        while True:
            ctypes.PyDLL(None).pause()
    return Answer(os.getpid())

def setup(device):
    return answer

async def main():
    async with trio_gpu.open_replicas(setup, devices=["cpu"]) as replicas:
        first = await replicas.call(False)
        assert type(first) is Answer
        multiprocessing.set_start_method("fork")
        try:
            print("ready", flush=True)
            await trio.sleep_forever()
        except KeyboardInterrupt:
            assert await replicas.call(False) == first
        fork = multiprocessing.Process(target=os.read, args=(os.dup(0), 1), daemon=True)
        fork.start()
        print(fork.pid, flush=True)
        await replicas.call(True)
"""
GUARDED = 'if __name__ == "__main__":\n    trio.run(main)'


def start(*arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [sys.executable, *arguments], env=environment(), text=True, process_group=0, **pipes
    )


# One case has replicas that start in the ordinary way.
@pytest.mark.parametrize(
    "ending", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.quick_starts)]
)
def test_ctrl_c_reaches_only_the_parent_and_nothing_outlives_it(tmp_path, ending):
    (tmp_path / "program.py").write_text(PROGRAM + GUARDED)
    with start(tmp_path / "program.py") as program:
        try:
            assert program.stdout.readline() == "ready\n", program.stderr.read()
            os.killpg(program.pid, signal.SIGINT)
            fork, grandchild = (int(program.stdout.readline()) for _ in range(2))
            family = children(program.pid) - {fork} | {grandchild}
            assert len(family) == 3
            program.send_signal(ending)
            assert program.wait(HANG) == -ending
            trio.run(until, lambda: not any(map(is_alive, family)))
        finally:
            program.kill()


@pytest.mark.quick_starts
def test_a_script_with_no_guard_is_told_so(tmp_path):
    ending = "try:\n    trio.run(main)\nexcept RuntimeError as error:\n    print(error)"
    (tmp_path / "program.py").write_text(PROGRAM + ending)
    with start(tmp_path / "program.py") as program:
        (line,) = program.communicate(timeout=HANG)[0].splitlines()
    assert 'if __name__ == "__main__"' in line


def test_a_setup_that_is_in_no_file_is_told_so():
    with start("-") as program:
        errors = program.communicate(PROGRAM + GUARDED, HANG)[1]
    assert "define it at the top level of a file" in errors.splitlines()[-1]
