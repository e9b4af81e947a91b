"""`read_file` and `write_file`. How a file is cut into pieces is in test_file_pieces.py."""

import contextlib
import errno
import functools
import os
import random
import resource
import stat
import tempfile
import threading
from pathlib import Path

import numpy as np
import pytest
import trio
from support.common import AT_ONCE, HANG, small_job, until, until_waiting
from support.kernels import add, add_to
from trio.testing import assert_checkpoints, wait_all_tasks_blocked

import trio_gpu
from trio_gpu._ops.disk import Draft, Source
from trio_gpu.testing import hold, inject_fault

LARGE = AT_ONCE + 4099
both_sizes = pytest.mark.parametrize("size", [5000, LARGE])


@functools.lru_cache(maxsize=4)
def noise(size):
    return random.Random(size).randbytes(size)


async def contents(gpu, array):
    return (await gpu.to_host(array)).tobytes()


def open_in(folder):
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return [link for link in links if link.startswith(str(folder))]


@pytest.fixture
def path(tmp_path):
    """After the test, nothing in its folder may still be open, and no draft may be left."""
    yield tmp_path / "file"
    assert open_in(tmp_path) == []
    assert list(tmp_path.rglob(".*")) == []
    (tmp_path / "file").unlink(missing_ok=True)


def once_open(monkeypatch, kind, action):
    """It is called with the descriptor, just before native threads move the file's bytes."""

    def begin(*args, real=kind.begin):
        action(descriptor := real(*args))
        return descriptor

    monkeypatch.setattr(kind, "begin", begin)


def divert(descriptor, name, flags):
    os.dup2(other := os.open(name, flags), descriptor)
    os.close(other)


class Stall:
    """Stops threads, as a slow disk would, until its block ends.

    `where` is the name of a system call, or the kind of file that they have just opened.
    """

    def __init__(self, monkeypatch, where):
        self.entered, self.released = threading.Event(), threading.Event()
        self.threads = set()
        if not isinstance(where, str):
            once_open(monkeypatch, where, lambda descriptor: self._wait())
            return
        real = getattr(os, where)

        def stalled(*args, **options):
            self._wait()
            return real(*args, **options)

        monkeypatch.setattr(os, where, stalled)

    def _wait(self):
        self.threads.add(threading.get_ident())
        self.entered.set()
        assert self.released.wait(HANG)

    async def __aenter__(self):
        await until(self.entered.is_set)

    async def __aexit__(self, *error):
        self.released.set()


@pytest.mark.parametrize("size", [0, 1, 5000, (4 << 20) + 1, AT_ONCE, LARGE])
async def test_a_file_goes_up_and_comes_back(gpu, path, size):
    path.write_bytes(noise(size))
    with assert_checkpoints():
        array = await gpu.read_file(path)
    assert (array.shape, array.dtype) == ((size,), np.uint8)
    assert await contents(gpu, array) == noise(size)
    path.unlink()
    before = gpu.statistics().checkpoints
    await gpu.write_file(path, array)
    assert path.read_bytes() == noise(size)
    assert gpu.statistics().checkpoints == before + 1


async def test_a_file_that_is_read_by_the_most_threads(gpu, path):
    values = np.arange((160 << 20) // 8 + 3)
    values.tofile(path)
    array = await gpu.read_file(path, offset=8)
    assert np.array_equal(await gpu.to_host(array.view(values.dtype)), values[1:])


@pytest.mark.parametrize(
    ("offset", "nbytes"), [(0, 0), (7, None), (7, 1), (np.int64(1), 99), (100, None), (100, 0)]
)
async def test_a_range(gpu, path, offset, nbytes):
    path.write_bytes(noise(100))
    array = await gpu.read_file(path, offset=offset, nbytes=nbytes)
    assert await contents(gpu, array) == noise(100)[offset:][:nbytes]


async def test_a_range_beyond_4_gib(gpu, path):
    with path.open("wb") as file:
        file.seek(5 << 30)
        file.write(b"far away")
    assert await contents(gpu, await gpu.read_file(path, offset=(5 << 30) + 4)) == b"away"


@pytest.mark.parametrize(("offset", "nbytes"), [(0, 101), (100, 1), (101, None), (2**70, 0)])
async def test_a_range_past_the_end_is_refused(gpu, path, offset, nbytes):
    path.write_bytes(noise(100))
    with pytest.raises(ValueError, match=r"past the end of .*file', which has 100 bytes"):
        await gpu.read_file(path, offset=offset, nbytes=nbytes)


async def test_out_keeps_its_shape_and_its_neighbours(gpu, path):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    path.write_bytes(b"head" + values.tobytes() + b"tail")
    whole = await gpu.zeros((4, 3), np.float32)
    out = whole[1:3]
    assert await gpu.read_file(path, offset=4, nbytes=24, out=out) is out
    assert np.array_equal(await gpu.to_host(whole), np.pad(values, ((1, 1), (0, 0))))


async def test_tensors_are_read_into_and_written_in_c_order(gpu, path, torch):
    values = np.arange(6, dtype=np.int16).reshape(2, 3)
    path.write_bytes(values.tobytes())
    tensor = torch.zeros((2, 3), dtype=torch.int16, device=str(gpu.device))
    result = await gpu.read_file(path, out=tensor)
    assert (result.shape, result.dtype) == ((2, 3), np.int16)
    await gpu.write_file(path, tensor.T)
    assert path.read_bytes() == values.T.tobytes()


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
async def test_tensors_of_narrow_floats_are_read_into(gpu, path, torch, name):
    path.write_bytes(noise(24))
    raw = torch.zeros((2, 12), dtype=torch.uint8, device=str(gpu.device))
    tensor = raw.view(getattr(torch, name))
    with pytest.raises(ValueError, match="C-contiguous"):
        await gpu.read_file(path, out=tensor.T)
    with pytest.raises(ValueError, match="`out` has 12 bytes, but 24"):
        await gpu.read_file(path, out=tensor[0])
    result = await gpu.read_file(path, out=tensor)
    assert (result.shape, result.dtype.name) == (tensor.shape, name)
    assert await contents(gpu, result) == await contents(gpu, raw) == noise(24)


@pytest.mark.parametrize("size", [99, 101])
async def test_an_out_of_another_size_is_refused_and_left_alone(gpu, path, size):
    path.write_bytes(noise(100))
    out = await gpu.zeros(size, np.uint8)
    with pytest.raises(ValueError, match=f"`out` has {size} bytes, but 100 are to be read"):
        await gpu.read_file(path, out=out)
    assert await contents(gpu, out) == bytes(size)


async def test_bad_arguments(gpu, path):
    path.write_bytes(b"earlier")
    array = await gpu.zeros(7, np.uint8)
    for options, kind, message in [
        ({"offset": -1}, ValueError, "offset is a number of bytes, 0 or more"),
        ({"nbytes": -1}, ValueError, "nbytes is a number of bytes, 0 or more"),
        ({"offset": 1.0}, TypeError, "offset is a whole number"),
        ({"nbytes": True}, TypeError, "nbytes is a whole number"),
        ({"out": np.zeros(7, np.uint8)}, TypeError, "on the device"),
    ]:
        with pytest.raises(kind, match=message):
            await gpu.read_file(path, **options)
    with path.open("rb") as file:
        for wrong in file, file.fileno(), None, array:
            with pytest.raises(TypeError, match="the file's path"):
                await gpu.read_file(wrong)
            with pytest.raises(TypeError, match="the file's path"):
                await gpu.write_file(wrong, array)
    with pytest.raises(TypeError, match="on the device"):
        await gpu.write_file(path, b"on the host")
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize("name", ["caf\udce9", "a\nb", "n" * 255], ids=["latin", "lines", "long"])
async def test_any_name_will_do_however_it_is_given(gpu, path, monkeypatch, name):
    monkeypatch.chdir(path.parent)
    for number, given in enumerate([name, os.fsencode(name), Path(name)]):
        await gpu.write_file(given, await gpu.to_device(bytes([number])))
        assert await contents(gpu, await gpu.read_file(given)) == bytes([number])
    assert os.listdir() == [name]


async def test_what_is_no_file_is_named_and_left_alone(gpu, path):
    array = await gpu.zeros(7, np.uint8)
    os.mkfifo(pipe := path.with_name("pipe"))
    os.mknod(socket := path.with_name("socket"), stat.S_IFSOCK | 0o600)
    os.mkdir(folder := path.with_name("folder"))
    os.symlink("loop", loop := path.with_name("loop"))
    path.write_bytes(b"earlier")
    for wrong, kind, cause in [
        (pipe, OSError, "is a pipe"),
        (socket, OSError, "is a socket"),
        (folder, IsADirectoryError, "directory"),
        (loop, OSError, "symbolic links"),
        (folder / "absent" / "file", FileNotFoundError, "No such file"),
        (folder / "absent" / ".." / "file", FileNotFoundError, "No such file"),
        (f"{folder}/absent/", FileNotFoundError, "No such file"),
        (f"{path}/", NotADirectoryError, "Not a directory"),
        ("", FileNotFoundError, "No such file"),
    ]:
        for call in gpu.read_file, lambda name: gpu.write_file(name, array):
            with pytest.raises(kind, match=cause) as caught:
                await call(wrong)
            assert repr(str(wrong)) in str(caught.value)
    assert pipe.is_fifo() and loop.is_symlink() and not os.listdir(folder)
    assert path.read_bytes() == b"earlier"


async def test_a_pipe_that_takes_the_name_at_the_last_moment(gpu, path, monkeypatch):
    def swapping(name, *args, real=os.open):
        path.unlink()
        os.mkfifo(path)
        return real(name, *args)

    path.write_bytes(b"data")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="is a pipe"):
        patch.setattr(os, "open", swapping)
        await gpu.read_file(path)


async def test_what_has_no_true_size_is_not_taken_for_empty(gpu):
    with pytest.raises(OSError, match="has contents but a size of 0"):
        await gpu.read_file("/proc/self/status")
    with pytest.raises(OSError, match="is a device"):
        await gpu.read_file("/dev/zero")


async def test_a_file_larger_than_the_limit(small, path):
    path.write_bytes(noise(5000))
    with pytest.raises(trio_gpu.GpuMemoryError):
        await small.read_file(path)
    assert await contents(small, await small.read_file(path, offset=4000)) == noise(5000)[4000:]


@both_sizes
async def test_a_file_that_shrinks(gpu, path, monkeypatch, size):
    path.write_bytes(noise(size))
    once_open(monkeypatch, Source, lambda descriptor: os.truncate(path, size - 1))
    with pytest.raises(OSError, match="shrank") as caught:
        await gpu.read_file(path)
    assert str(path) in str(caught.value)
    await gpu.synchronize()
    assert (gpu.statistics().device_bytes, gpu.statistics().pinned_bytes) == (0, 0)
    await small_job(gpu)


async def test_a_file_that_is_replaced_is_read_as_it_was(gpu, path, monkeypatch):
    async def read():
        assert await contents(gpu, await gpu.read_file(path)) == b"the first"

    path.write_bytes(b"the first")
    stall = Stall(monkeypatch, Source)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(read)
        async with stall:
            await gpu.write_file(path, await gpu.to_device(b"another"))


@pytest.mark.parametrize("later", [b"same size", b"a much longer one"])
async def test_a_file_that_is_overwritten_during_a_read_is_refused(gpu, path, monkeypatch, later):
    path.write_bytes(b"the first")
    os.utime(path, (0, 0))  # or both writes could fall in one tick of the clock
    once_open(monkeypatch, Source, lambda descriptor: path.write_bytes(later))
    with pytest.raises(OSError, match="overwritten while it was read"):
        await gpu.read_file(path)


@both_sizes
async def test_a_file_that_keeps_growing_is_read(gpu, path, monkeypatch, size):
    def growing(descriptor, real=os.fstat):
        with path.open("ab") as file:
            file.write(b"+")
        return real(descriptor)

    path.write_bytes(noise(size))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fstat", growing)
        array = await gpu.read_file(path)
    assert await contents(gpu, array) == noise(size).ljust(array.size, b"+")


@both_sizes
@pytest.mark.parametrize("change", [-9, 0, 9])
async def test_a_file_that_is_replaced_before_its_turn_is_read_whole(
    gpu, path, monkeypatch, size, change
):
    def replacing(descriptor, real=os.close):
        real(descriptor)
        with contextlib.suppress(FileNotFoundError):
            other.replace(path)

    path.write_bytes(bytes(size))
    (other := path.with_name("other")).write_bytes(noise(size + change))
    with monkeypatch.context() as patch:
        patch.setattr(os, "close", replacing)
        array = await gpu.read_file(path)
    assert await contents(gpu, array) == noise(size + change)
    del array
    await gpu.synchronize()
    assert (gpu.statistics().device_bytes, gpu.statistics().pinned_bytes) == (0, 0)


async def test_short_reads_are_continued(gpu, path, monkeypatch):
    """Linux gives this file a page at a time."""
    name, expected = "/proc/kallsyms", b""
    with contextlib.suppress(OSError), open(name, "rb") as file:
        expected = file.read(20_000)
    if len(expected) < 20_000:
        pytest.skip(f"needs {name}")
    path.write_bytes(bytes(20_000))
    once_open(monkeypatch, Source, lambda descriptor: divert(descriptor, name, os.O_RDONLY))
    monkeypatch.setattr(Source, "end", Source.close)  # it would see that the file is another
    assert await contents(gpu, await gpu.read_file(path)) == expected


@both_sizes
async def test_a_write_that_the_system_cuts_short(gpu, path, size):
    """The last write is only short. The error comes of trying to continue it."""
    path.write_bytes(b"earlier")
    array, limits = await gpu.zeros(size, np.uint8), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size - 1, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as caught:
            await gpu.write_file(path, array)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.filename, path.read_bytes()) == (str(path), b"earlier")
    await small_job(gpu)


@pytest.mark.parametrize("call", ["open", "fsync", "replace"])
async def test_a_full_disk(gpu, path, monkeypatch, call):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    array = await gpu.zeros(5000, np.uint8)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space") as caught:
        patch.setattr(os, call, full)
        await gpu.write_file(path, array)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
    assert not os.listdir(path.parent)


@both_sizes
async def test_a_disk_that_fills_while_the_bytes_are_written(gpu, path, monkeypatch, size):
    array = await gpu.zeros(size, np.uint8)
    once_open(monkeypatch, Draft, lambda descriptor: divert(descriptor, "/dev/full", os.O_WRONLY))
    with pytest.raises(OSError, match="No space") as caught:
        await gpu.write_file(path, array)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
    assert not os.listdir(path.parent)
    await small_job(gpu)


@pytest.mark.parametrize(
    ("call", "code", "cause"),
    [
        *(
            ("replace", code, "renamed")
            for code in ["EBUSY", "ENOSYS", "EPERM", "ENOTSUP", "EXDEV"]
        ),
        ("open", "EROFS", "no new file"),
    ],
)
async def test_a_mount_that_cannot_rename_is_named(gpu, path, monkeypatch, call, code, cause):
    def refuse(*args):
        raise OSError(getattr(errno, code), "Refused")

    path.write_bytes(b"earlier")
    array = await gpu.zeros(5000, np.uint8)
    with (
        monkeypatch.context() as patch,
        pytest.raises(OSError, match=f"{cause}.*to_host") as caught,
    ):
        patch.setattr(os, call, refuse)
        await gpu.write_file(path, array)
    assert (caught.value.errno, caught.value.filename) == (getattr(errno, code), str(path))
    assert path.read_bytes() == b"earlier"


async def test_permissions_are_those_that_open_would_leave(gpu, path, monkeypatch):
    array, other = await gpu.to_device(b"new"), path.with_name("other")
    other.write_bytes(b"")
    await gpu.write_file(path, array)
    assert path.stat().st_mode == other.stat().st_mode
    path.chmod(0o640)
    await gpu.write_file(path, array)
    assert stat.S_IMODE(path.stat().st_mode) == 0o640

    other.chmod(0o444)
    if os.geteuid() == 0:  # no mode stops root
        monkeypatch.setattr(os, "access", lambda name, mode, **options: name != str(other))
    with pytest.raises(PermissionError):
        await gpu.write_file(other, array)
    assert other.read_bytes() == b""


@pytest.mark.parametrize("dangling", [False, True])
async def test_a_link_is_written_through(gpu, path, dangling):
    (link := path.with_name("link")).symlink_to(path.name)
    if not dangling:
        path.write_bytes(b"earlier")
    await gpu.write_file(link, await gpu.to_device(b"new"))
    assert link.is_symlink() and path.read_bytes() == b"new"


async def test_no_file_is_made_where_the_path_does_not_lead(gpu, tmp_path):
    array = await gpu.to_device(b"secret")
    with tempfile.TemporaryFile(dir=tmp_path) as file, pytest.raises(OSError, match="no name"):
        await gpu.write_file(f"/dev/fd/{file.fileno()}", array)
    (link := tmp_path / "link").symlink_to("missing/")
    with pytest.raises(FileNotFoundError):
        await gpu.write_file(link, array)
    assert os.listdir(tmp_path) == ["link"]


@pytest.mark.parametrize(("call", "size"), [(Draft, 5000), (Draft, LARGE), ("fsync", 5000)])
async def test_a_cancelled_write_leaves_the_earlier_file(gpu, path, monkeypatch, call, size):
    path.write_bytes(b"earlier")
    array, stall = await gpu.zeros(size, np.uint8), Stall(monkeypatch, call)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(gpu.write_file, path, array)
        async with stall:
            assert path.read_bytes() == b"earlier"
            nursery.cancel_scope.cancel()
    assert path.read_bytes() == b"earlier"
    await small_job(gpu)


@both_sizes
async def test_cancelling_does_not_wait_for_the_device(gpu, path, size):
    array = await gpu.zeros(size, np.uint8)
    await gpu.to_host(array)  # the pools grow, which a hold would not let them
    with hold(gpu):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(gpu.write_file, path, array)
            await wait_all_tasks_blocked()
            assert gpu.statistics().tasks_waiting
            nursery.cancel_scope.cancel()
    assert not os.listdir(path.parent)


@both_sizes
async def test_a_stalled_read_holds_up_no_fork_and_can_be_cancelled(gpu, path, monkeypatch, size):
    path.write_bytes(noise(size))
    stall = Stall(monkeypatch, Source)
    async with gpu.fork() as fork, trio.open_nursery() as nursery:
        nursery.start_soon(fork.read_file, path)
        async with stall:
            assert await contents(gpu, await gpu.to_device(noise(2 << 20))) == noise(2 << 20)
            nursery.cancel_scope.cancel()
    await gpu.synchronize()
    assert (gpu.statistics().device_bytes, gpu.statistics().pinned_bytes) == (0, 0)


@contextlib.asynccontextmanager
async def halfway(gpu, call):
    """In the block, a large read has filled its staging, and waits for the held device."""
    await gpu.to_host(await call())  # the pools cannot grow under a hold
    await gpu.synchronize()
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            nursery.start_soon(call)
            await until_waiting(gpu, 1)
            await wait_all_tasks_blocked()
            yield nursery


@pytest.mark.parametrize("cause", ["shrank", "overwritten"])
async def test_a_file_that_changes_halfway_is_refused(gpu, path, cause):
    path.write_bytes(noise(LARGE))
    os.utime(path, (0, 0))
    with pytest.RaisesGroup(pytest.RaisesExc(OSError, match=cause)):
        async with halfway(gpu, lambda: gpu.read_file(path)):
            path.write_bytes(bytes(LARGE - (cause == "shrank")))
    await small_job(gpu)


async def test_a_file_that_is_replaced_halfway_is_read_as_it_was(gpu, path):
    path.write_bytes(noise(LARGE))
    (other := path.with_name("other")).write_bytes(bytes(LARGE))
    out = await gpu.empty(LARGE, np.uint8)
    async with halfway(gpu, lambda: gpu.read_file(path, out=out)):
        other.replace(path)
    assert await contents(gpu, out) == noise(LARGE)


async def test_a_read_is_cancelled_halfway_without_the_device(gpu, path):
    async def read():
        try:
            return await gpu.read_file(path)
        except trio.Cancelled:
            ended.set()
            raise

    path.write_bytes(noise(LARGE))
    ended = trio.Event()
    async with halfway(gpu, read) as nursery:
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            await ended.wait()
    await gpu.synchronize()
    assert (gpu.statistics().device_bytes, gpu.statistics().pinned_bytes) == (0, 0)


async def test_a_fault_halfway_through_a_read(path):
    path.write_bytes(noise(LARGE))
    with pytest.raises(trio_gpu.BrokenGpuError):
        async with (
            trio_gpu.open_gpu_executor("cpu") as gpu,
            halfway(gpu, lambda: gpu.read_file(path)),
        ):
            inject_fault(gpu)


@pytest.mark.parametrize("size", [5000, AT_ONCE + 8])
async def test_each_takes_its_place_in_the_context(gpu, path, size):
    """Both are called behind held work, and work follows them before they can have ended."""
    values = np.arange(size // 8)
    values.tofile(path)
    array = await gpu.to_device(0 * values)
    await gpu.prepare(add, array, 1)
    await gpu.synchronize()
    for call in (lambda: gpu.read_file(path, out=array)), (lambda: gpu.write_file(path, array)):
        async with trio.open_nursery() as nursery:
            with hold(gpu):
                await add_to(gpu, array, 100)
                nursery.start_soon(call)
                await wait_all_tasks_blocked()
                nursery.start_soon(add_to, gpu, array, 1)
                await wait_all_tasks_blocked()
        await gpu.synchronize()
    assert np.array_equal(np.fromfile(path, values.dtype), values + 101)
    assert np.array_equal(await gpu.to_host(array), values + 102)


@pytest.mark.parametrize("size", [0, 5000, LARGE])
async def test_no_file_appears_after_a_fault(path, size):
    with pytest.raises(trio_gpu.BrokenGpuError):
        async with trio_gpu.open_gpu_executor("cpu") as gpu:
            array = await gpu.zeros(size, np.uint8)
            inject_fault(gpu)
            await gpu.write_file(path, array)
    assert not os.listdir(path.parent)


@both_sizes
async def test_a_fault_during_a_read(path, monkeypatch, size):
    path.write_bytes(noise(size))
    stall = Stall(monkeypatch, Source)
    with pytest.raises(trio_gpu.BrokenGpuError):
        async with trio_gpu.open_gpu_executor("cpu") as gpu, trio.open_nursery() as nursery:
            nursery.start_soon(gpu.read_file, path)
            async with stall:
                inject_fault(gpu)


@both_sizes
async def test_a_context_that_closes_during_a_call(gpu, path, monkeypatch, size):
    async def refused(call, *args):
        with pytest.raises(trio.ClosedResourceError):
            await call(*args)

    path.write_bytes(noise(size))
    array, stall = await gpu.zeros(size, np.uint8), Stall(monkeypatch, "stat")
    async with trio.open_nursery() as nursery:
        async with gpu.fork() as fork:
            nursery.start_soon(refused, fork.read_file, path)
            nursery.start_soon(refused, fork.write_file, path, array)
            await until(stall.entered.is_set)
        stall.released.set()
    assert path.read_bytes() == noise(size)


async def test_neither_can_be_captured(gpu, path):
    array = await gpu.zeros(1, np.uint8)
    for call in (lambda r: r.read_file(path)), (lambda r: r.write_file(path, array)):
        with pytest.raises(RuntimeError, match="captur"):
            await gpu.capture(call)


async def test_many_tasks_at_once(gpu, path):
    async def job(number):
        name, data = path.with_name(str(number)), bytes([number]) * (1000 + number)
        await gpu.write_file(name, await gpu.to_device(data))
        assert await contents(gpu, await gpu.read_file(name)) == data

    async with trio.open_nursery() as nursery:
        for number in range(50):
            nursery.start_soon(job, number)


@contextlib.contextmanager
def spare_descriptors(count):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_calls_on_two_executors_need_few_descriptors(gpu, gpu_device, path, monkeypatch):
    async def copy(gpu, number):
        await gpu.write_file(path.with_name(str(number)), await gpu.read_file(path))

    path.write_bytes(b"data")
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    async with trio_gpu.open_gpu_executor(gpu_device) as other:
        for each in gpu, other:
            await copy(each, 0)
        with spare_descriptors(100):
            async with trio.open_nursery() as nursery:
                for number in range(600):
                    nursery.start_soon(copy, (gpu, other)[number % 2], number)
    assert [each.read_bytes() for each in path.parent.iterdir()] == [b"data"] * 601


async def test_calls_that_wait_for_a_held_context_hold_up_no_others(path, monkeypatch):
    """The writes wait for the device, and the reads for memory that the held work is using."""

    async def read():
        await gpu.read_file(path)  # a task's result would keep its memory

    path.write_bytes(noise(1 << 19))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    async with (
        trio_gpu.open_gpu_executor("cpu", memory_limit=1 << 20) as gpu,
        trio_gpu.open_gpu_executor("cpu") as other,
    ):
        array = await gpu.to_device(b"data")
        for each in gpu, other:
            await contents(each, await each.read_file(path))  # the pools cannot grow under a hold
        async with trio.open_nursery() as nursery:
            with spare_descriptors(60), hold(gpu):
                await gpu.zeros(3 << 18, np.uint8)
                for _ in range(80):
                    nursery.start_soon(read)
                    nursery.start_soon(gpu.write_file, path.with_name("held"), array)
                await until_waiting(gpu, 160)
                await other.write_file(path.with_name("free"), await other.read_file(path))
                assert sorted(os.listdir(path.parent)) == ["file", "free"]
    assert path.with_name("held").read_bytes() == b"data"


@pytest.mark.parametrize("reading", [True, False])
async def test_large_calls_behind_held_work_need_few_descriptors(path, reading):
    """Each is open while it waits for the device, but only once it has its staging."""

    def call(fork):
        return fork.read_file(path, out=array) if reading else fork.write_file(path, array)

    path.write_bytes(bytes(LARGE))
    async with trio_gpu.open_gpu_executor("cpu") as gpu, contextlib.AsyncExitStack() as stack:
        array = await gpu.zeros(LARGE, np.uint8)
        forks = [await stack.enter_async_context(gpu.fork()) for _ in range(40)]
        # The pool cannot grow under a hold, so it is given room for all of an executor's staging.
        pinned = [await gpu.pinned_empty(AT_ONCE, np.uint8) for _ in range(8)]
        del pinned
        async with trio.open_nursery() as nursery:
            with contextlib.ExitStack() as holds:
                for fork in forks:
                    holds.enter_context(hold(fork))
                    nursery.start_soon(call, fork)
                    nursery.start_soon(call, fork)
                await until_waiting(gpu, 80)
                await wait_all_tasks_blocked()
                assert 0 < len(open_in(path.parent)) <= 8
                nursery.cancel_scope.cancel()


@pytest.mark.parametrize("begun", [False, True])
async def test_a_cancelled_call_waits_for_no_other_calls_thread(gpu, path, monkeypatch, begun):
    """If it has begun, its file is open and must be closed while every thread is taken."""

    async def read():
        with scope:
            await reader.read_file(path)
        ended.set()

    path.write_bytes(bytes(LARGE))
    array, scope, ended = await gpu.zeros(1, np.uint8), trio.CancelScope(), trio.Event()
    await gpu.to_host(await gpu.read_file(path))  # the pools cannot grow under a hold
    async with gpu.fork() as reader, trio.open_nursery() as nursery:
        stall = Stall(monkeypatch, "fsync")
        with hold(reader):
            if begun:
                nursery.start_soon(read)
                await until(lambda: gpu.statistics().tasks_waiting)
            for _ in range(40):
                nursery.start_soon(gpu.write_file, path.with_name("other"), array)
            async with stall:
                await until(lambda: len(stall.threads) == 32)
                if not begun:
                    nursery.start_soon(read)
                    for _ in range(10):  # enough rounds for it to get in line for a thread
                        await trio.lowlevel.checkpoint()
                scope.cancel()
                await ended.wait()
    assert scope.cancelled_caught
