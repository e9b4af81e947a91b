"""The Merkle root of every file in a folder, across a Dask cluster, with an executor per worker.

    python examples/dask_fingerprints.py FOLDER                            # workers on this machine
    python examples/dask_fingerprints.py FOLDER --scheduler tcp://HOST:8786

Every worker must see the folder at the same path. To use many GPUs, start a worker for each, with
its own CUDA_VISIBLE_DEVICES or TRIO_GPU_DEVICE. Needs dask[distributed].

Links are followed. Whatever is left out is named on standard error, and the exit code is 1 if that
could have held data. Lines are as sha256sum's: if a name has a backslash or a line break in it,
these are escaped, and the line starts with a backslash.
"""

import argparse
import contextlib
import hashlib
import os
import stat
import sys
import threading
from concurrent.futures import Future
from pathlib import Path

import trio
from dask.distributed import Client, WorkerPlugin, get_worker

import trio_gpu
from trio_gpu import crypto

ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", "\r": r"\r"})
#: Files up to this size are read whole into device memory. Each of a worker's threads may have one.
LARGEST_READ = 256 << 20
#: Others are read in such pieces. Each is a subtree, since it has a power of two of 4 KiB leaves.
PIECE = 4096 << 13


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


async def root_of_file(gpu, path, size):
    if 0 < size <= LARGEST_READ:
        with contextlib.suppress(trio_gpu.GpuMemoryError):
            return await crypto.merkle_root(gpu, await gpu.read_file(path))
    # Mapping the file would be simpler, but then SIGBUS would end the worker if it shrank.
    # One of size 0 is read all the same: those in /proc do have contents.
    async with await trio.open_file(path, "rb") as file:
        before, roots = os.fstat(file.fileno()), []
        while piece := await file.read(PIECE):
            roots.append(await crypto.merkle_root(gpu, piece))
        after = os.fstat(file.fileno())
    if (before.st_size, before.st_mtime_ns) != (after.st_size, after.st_mtime_ns):
        raise OSError("it shrank, grew or was overwritten while it was read")
    return join_subtrees(roots) if roots else await crypto.merkle_root(gpu, b"")


def join_subtrees(roots):
    """As RFC 9162 says: split at the largest power of two that is less than their number."""
    if len(roots) == 1:
        return roots[0]
    half = 1 << (len(roots) - 1).bit_length() - 1
    left, right = join_subtrees(roots[:half]), join_subtrees(roots[half:])
    return hashlib.sha256(b"\x01" + left + right).digest()


def fingerprint(path):
    executor = get_worker().plugins[GpuExecutor.name]
    return executor.call(root_of_file, path, path.stat().st_size).hex()


def escaped(path):
    return str(path).translate(ESCAPES)


def complain(path, problem):
    print(f"{escaped(path)}: {problem}", file=sys.stderr)


def find_files(folder):
    """Returns the files in order, and whether that is all of them. `rglob` skips in silence."""
    files, complete = [], True
    pending = [(folder, ())]  # each path, with the identities of the folders that it is in
    while pending:
        path, parents = pending.pop()
        try:
            status = path.stat()
            identity = status.st_dev, status.st_ino
            if stat.S_ISREG(status.st_mode):
                files.append(path)
            elif not stat.S_ISDIR(status.st_mode):
                complain(path, "left out: it is a pipe, a socket or a device")
            elif identity in parents:
                complain(path, "left out: it leads back to a folder that it is in")
            else:
                pending += [(child, (*parents, identity)) for child in path.iterdir()]
        except OSError as error:
            what = "the link cannot be followed" if os.path.islink(path) else "it cannot be read"
            complain(path, f"left out: {what} ({error.strerror})")
            complete = False
    return sorted(files), complete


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
    paths, complete = find_files(options.folder)
    sys.stdout.reconfigure(errors="surrogateescape")  # a name need not be valid UTF-8

    try:
        client = connect(options.scheduler, options.workers)
    except (OSError, ValueError) as error:
        sys.exit(f"error: no cluster at {options.scheduler or 'this machine'}: {error}")
    with client:
        client.register_plugin(GpuExecutor())
        futures = client.map(fingerprint, [path.absolute() for path in paths], pure=False)
        for path, future in zip(paths, futures, strict=True):
            if error := future.exception():
                complain(path, error)
                complete = False
            else:
                mark = "" if escaped(path) == str(path) else "\\"
                print(f"{mark}{future.result()}  {escaped(path)}")
    return 0 if complete else 1


if __name__ == "__main__":
    sys.exit(main())
