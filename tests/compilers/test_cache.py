"""Our kernels are compiled once per machine, and a bad cache costs only a compile."""

import functools
import os
import threading

import numba
import numpy as np
import pytest
from numba import cuda
from numba.cuda import compiler
from support.kernels import add

import trio_gpu
from trio_gpu._api.library import cached
from trio_gpu._compilers import cache
from trio_gpu._ops import launch


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIO_GPU_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiles(gpu, monkeypatch):
    """Runs the kernel as a new process would, and says whether that needed the compiler."""
    calls, compile_extra = [], compiler.compile_extra

    def spy(*args, **options):
        calls.append(args)
        return compile_extra(*args, **options)

    monkeypatch.setattr(compiler, "compile_extra", spy)

    async def run(**options):
        calls.clear()
        values = np.arange(4)
        await gpu.run(cached("add")(cuda.jit(add.py_func, **options)), values, 1, grid=1, block=4)
        assert values.tolist() == [1, 2, 3, 4]
        return bool(calls)

    return run


async def test_the_second_use_compiles_nothing(folder, compiles):
    assert [await compiles() for _ in range(2)] == [True, False]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], bytes.swapcase])
async def test_a_damaged_entry_is_replaced(folder, compiles, damage):
    await compiles()
    [entry] = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [await compiles() for _ in range(2)] == [True, False]


@pytest.fixture
def package(tmp_path, monkeypatch):
    """A folder that the cache takes for the package, and a function that imports it anew."""

    def restart():
        monkeypatch.setattr(cache, "_files_at_import", cache._files())
        monkeypatch.setattr(cache, "_fingerprint", functools.cache(cache._fingerprint.__wrapped__))

    (root := tmp_path / "package" / "_ops").mkdir(parents=True)
    (root / "constants.py").write_text("SIZE = 1")
    monkeypatch.setattr(cache, "_PACKAGE", root.parent)
    restart()
    return root, restart


def test_the_key_covers_the_whole_package():
    covered = {path for path, _, _ in cache._files_at_import}
    assert {launch.__file__, trio_gpu.__file__} <= covered
    assert {".ll", ".pyx", ".pxd"} <= {os.path.splitext(path)[1] for path in covered}


@pytest.mark.parametrize("name", ["constants.py", "new.ll"])
async def test_a_change_to_any_file_misses(folder, compiles, package, name):
    root, restart = package
    await compiles()
    (root / name).write_text("SIZE = 2")
    restart()
    assert [await compiles() for _ in range(2)] == [True, False]


async def test_build_products_and_the_times_of_files_do_not_matter(folder, compiles, package):
    root, restart = package
    await compiles()
    (root / "__pycache__").mkdir()
    (root / "__pycache__" / "constants.pyc").write_text("compiled")
    (root / "binding.cpython-311-x86_64-linux-gnu.so").write_text("compiled")
    os.utime(root / "constants.py", (0, 0))
    restart()
    assert not await compiles()


async def test_old_code_is_not_saved_as_that_of_an_upgrade(folder, compiles, package):
    root, restart = package
    (root / "constants.py").write_text("SIZE = 22")
    await compiles()
    restart()
    assert await compiles()


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [(cuda.config, "LOOP_VECTORIZE", 0), (numba, "__version__", "99"), (np, "__version__", "99")],
)
async def test_another_setting_or_version_misses(
    folder, compiles, monkeypatch, module, name, value
):
    await compiles()
    monkeypatch.setattr(module, name, value)
    assert await compiles()


async def test_another_processor_misses(gpu, folder, compiles, monkeypatch):
    await compiles()
    if gpu.device.kind == "cpu":
        monkeypatch.setattr("trio_gpu._backends.cpu.native.target_id", lambda: "another")
    else:
        monkeypatch.setattr(gpu._stream.device.backend, "target", "another")
    assert await compiles()


async def test_numbas_debugging_settings_neither_use_nor_spoil_an_entry(folder, compiles):
    """NUMBA_OPT=0 and NUMBA_CUDA_DEBUGINFO=1 give our kernels these options."""
    assert [await compiles(opt=False) for _ in range(2)] == [True, False]
    assert await compiles()
    assert [await compiles(debug=True, opt=False) for _ in range(2)] == [True, True]
    assert not await compiles()


async def test_a_cache_that_cannot_be_written_is_done_without(folder, compiles):
    folder.write_text("a file, where the folder should be")
    assert [await compiles() for _ in range(2)] == [True, True]


def test_readers_see_only_whole_entries_while_several_write(folder):
    codes, seen = [bytes([byte]) * 100_000 for byte in range(4)], set()

    def fill(code):
        entry = cache.Entry(b"key")
        for _ in range(30):
            entry.write(code)
            seen.add(entry.read())

    threads = [threading.Thread(target=fill, args=(code,)) for code in codes]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen <= set(codes)
    assert len(list(folder.iterdir())) == 1
