"""From opening the executor to the first result, in a new process."""

import hashlib
import os
import sys
import tempfile
import time

import trio

import trio_gpu
from trio_gpu import crypto

from .harness import check, device_name


async def child(device):
    start = time.perf_counter()
    async with trio_gpu.open_gpu_executor(device) as gpu:
        digest = await crypto.sha256(gpu, b"abc")
        print(time.perf_counter() - start)
    check(digest == hashlib.sha256(b"abc").digest(), "the first result")


async def measure(gpu, report, quick):
    device = device_name(gpu)
    with tempfile.TemporaryDirectory() as cache:
        for name, bound in (("first process, compiling", None), ("second process", 1.5)):
            done = await trio.run_process(
                [sys.executable, "-m", __name__, device],
                capture_stdout=True,
                env=os.environ | {"TRIO_GPU_CACHE_DIR": cache},
            )
            report.add(f"first SHA-256 digest, {name}", float(done.stdout), "s", at_most=bound)


if __name__ == "__main__":
    trio.run(child, sys.argv[1])
