"""The Merkle root of every file in a folder, across a Dask cluster, with an executor per worker.

    python examples/dask_fingerprints.py FOLDER                            # workers on this machine
    python examples/dask_fingerprints.py FOLDER --scheduler tcp://HOST:8786

Every worker must see the folder at the same path. To use many GPUs, start a worker for each, with
its own CUDA_VISIBLE_DEVICES or TRIO_GPU_DEVICE. Needs dask[distributed].
"""

import argparse
import contextlib
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import trio
from dask.distributed import Client, WorkerPlugin, get_worker

import trio_gpu
from trio_gpu import crypto


class GpuExecutor(WorkerPlugin):
    """Runs Trio in a thread for the worker's life. The worker's own threads all call into it."""

    name = "trio_gpu"

    def setup(self, worker):
        self.opened, self.failure = Future(), None
        self.thread = threading.Thread(target=trio.run, args=[self.serve], daemon=True)
        self.thread.start()

    async def serve(self):
        self.token, self.stop = trio.lowlevel.current_trio_token(), trio.Event()
        try:
            async with trio_gpu.open_gpu_executor() as gpu:
                self.opened.set_result(gpu)
                await self.stop.wait()
        except Exception as error:
            self.failure = error
            if not self.opened.done():
                self.opened.set_exception(error)

    def call(self, async_fn, *args):
        gpu = self.opened.result()
        try:
            return trio.from_thread.run(async_fn, gpu, *args, trio_token=self.token)
        except (trio.RunFinishedError, trio.Cancelled) as error:
            # A device fault has ended the executor, and Trio with it.
            raise self.failure or error from None

    def teardown(self, worker):
        self.opened.exception()  # waits for `serve` to get going
        with contextlib.suppress(trio.RunFinishedError):
            self.token.run_sync_soon(self.stop.set)
        self.thread.join()


def fingerprint(path):
    # A mapped file goes through the device in pieces, so it may be larger than its memory.
    data = np.memmap(path, mode="r") if path.stat().st_size else b""
    return get_worker().plugins[GpuExecutor.name].call(crypto.merkle_root, data).hex()


def connect(scheduler, workers):
    if scheduler:
        return Client(scheduler)
    return Client(
        n_workers=workers,
        threads_per_worker=4,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--scheduler", metavar="ADDRESS", help="use a running cluster")
    parser.add_argument("--workers", type=int, default=2, help="otherwise, how many to start")
    options = parser.parse_args()
    if not options.folder.is_dir():
        parser.error(f"{options.folder} is not a folder")
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    paths = sorted(path for path in options.folder.rglob("*") if path.is_file())

    failed = False
    with connect(options.scheduler, options.workers) as client:
        client.register_plugin(GpuExecutor())
        futures = client.map(fingerprint, [path.absolute() for path in paths], pure=False)
        for path, future in zip(paths, futures, strict=True):
            if error := future.exception():
                print(f"{path}: {error}", file=sys.stderr)
                failed = True
            else:
                print(f"{future.result()}  {path}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
