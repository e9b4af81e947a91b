import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import trio
from support.common import environment

import trio_gpu
from trio_gpu.testing import inject_fault

from ..crypto.hashing import noise, split, tree_hash

EXAMPLES = Path(__file__).parents[2] / "examples"


@functools.cache
def load(name):
    spec = importlib.util.spec_from_file_location(name, EXAMPLES / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(autouse=True)
def device_under_test(gpu_device, monkeypatch):
    monkeypatch.setenv("TRIO_GPU_DEVICE", gpu_device)


def run_script(name, *arguments, **changes):
    env = environment(**changes)
    command = [sys.executable, EXAMPLES / f"{name}.py", *arguments]
    return subprocess.run(
        command, env=env, capture_output=True, errors="surrogateescape", timeout=200
    )


def test_each_is_listed():
    listing = (EXAMPLES / "README.md").read_text()
    assert [path for path in EXAMPLES.glob("*.py") if f"({path.name})" not in listing] == []


@pytest.mark.cuda
def test_two_tasks(capsys):
    load("two_tasks").main()
    assert "checkpoints: 2\nreal syncs: 1\nBoth programs" in capsys.readouterr().out


@pytest.mark.quick_starts
def test_two_tasks_says_that_it_needs_a_gpu():
    result = run_script("two_tasks", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert result.stderr.startswith("This example needs a GPU")


@pytest.mark.parametrize("count", [0, 1, 5])
async def test_frames_come_out_right_and_in_order(gpu, count):
    example = load("frame_pipeline")
    frames = np.random.default_rng(0).integers(256, size=(count, *example.SHAPE), dtype=np.uint8)

    async def source():
        for frame in frames:
            yield frame

    shown = []
    await example.process(gpu, source(), lambda edges: shown.append(edges.copy()))
    for frame, edges in zip(frames.astype(int), shown, strict=True):
        across = np.diff(frame, axis=1, prepend=frame[:, :1])
        down = np.diff(frame, axis=0, prepend=frame[:1])
        np.testing.assert_array_equal(edges, np.minimum(abs(across) + abs(down), 255))


def test_frame_pipeline(capsys):
    trio.run(load("frame_pipeline").main)
    lines = capsys.readouterr().out.splitlines()
    assert lines == [f"edges from x = {x} to {x + 100}" for x in range(0, 240, 20)]


@pytest.mark.parametrize(("shape", "dtype"), [((360, 640), np.uint16), ((1, 640), np.uint8)])
async def test_a_frame_of_another_kind_is_refused(gpu, shape, dtype):
    async def source():
        yield np.zeros(shape, dtype)

    with pytest.raises(ValueError, match="a frame must be"):
        await load("frame_pipeline").process(gpu, source(), print)


def test_a_blank_frame_is_reported(capsys):
    load("frame_pipeline").report(np.zeros((4, 4), np.uint8))
    assert capsys.readouterr().out == "no edges\n"


async def test_the_solver_refuses_a_plate_that_would_only_seem_to_converge(gpu):
    solve = load("graph_solver").solve
    with pytest.raises(TypeError, match="floats"):
        await solve(gpu, np.eye(8, dtype=int))
    with pytest.raises(ValueError, match="NaN"):
        await solve(gpu, np.full((8, 8), np.nan))


def test_graph_solver(capsys):
    trio.run(load("graph_solver").main)
    first, second = capsys.readouterr().out.splitlines()
    sweeps, launches = (int(word) for word in first.split() if word.isdigit())
    assert sweeps == 100 * launches
    assert second == "the centre is at 25.00 degrees"


async def test_the_solver_finds_a_known_solution_or_gives_up(gpu):
    y, x = np.mgrid[:12, :20]
    harmonic = (x * x - y * y).astype(float)
    plate = harmonic.copy()
    plate[1:-1, 1:-1] = 0
    solve = load("graph_solver").solve
    np.testing.assert_allclose((await solve(gpu, plate))[0], harmonic, atol=1e-4)
    with pytest.raises(ArithmeticError):
        await solve(gpu, plate, most_replays=1)


@pytest.mark.quick_starts
@pytest.mark.slow
def test_dask_fingerprints(tmp_path):
    pytest.importorskip("dask.distributed")
    (tmp_path / "inner").mkdir()
    files = {"a": noise(10_000), "b": noise(4096), "empty": b"", "inner/c": noise(1)}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    result = run_script("dask_fingerprints", tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.splitlines() == [
        f"{tree_hash(split(data, 4096)).hex()}  {tmp_path / name}" for name, data in files.items()
    ]


@pytest.mark.quick_starts
@pytest.mark.slow
def test_dask_fingerprints_of_awkward_names_and_links(tmp_path):
    pytest.importorskip("dask.distributed")
    folder, elsewhere = tmp_path / "folder", tmp_path / "elsewhere"
    folder.mkdir()
    elsewhere.mkdir()
    for name in "a\nb", "a\\nb", "caf\udce9", "../elsewhere/inner":
        (folder / name).write_bytes(b"data")
    (folder / "linked").symlink_to(elsewhere)
    (folder / "broken").symlink_to("absent")
    (folder / "sizeless").symlink_to("/proc/version")
    # This is how Python writes under most UTF-8 locales.
    result = run_script("dask_fingerprints", folder, PYTHONIOENCODING="utf-8:strict")
    root = tree_hash([b"data"]).hex()
    assert result.stdout.splitlines() == [
        rf"\{root}  {folder}/a\nb",
        rf"\{root}  {folder}/a\\nb",
        f"{root}  {folder}/caf\udce9",
        f"{root}  {folder}/linked/inner",
        f"{tree_hash([Path('/proc/version').read_bytes()]).hex()}  {folder}/sizeless",
    ]
    assert f"{folder}/broken: left out: the link cannot be followed" in result.stderr
    assert result.returncode == 1


@pytest.mark.parametrize(("largest", "limit"), [(10**6, None), (1000, None), (10**6, 1 << 16)])
async def test_a_file_has_one_root_whether_it_is_read_whole_or_in_pieces(
    gpu_device, tmp_path, monkeypatch, largest, limit
):
    pytest.importorskip("dask.distributed")
    example, data = load("dask_fingerprints"), noise(100_000)
    monkeypatch.setattr(example, "LARGEST_READ", largest)
    monkeypatch.setattr(example, "PIECE", 4 * 4096)
    (tmp_path / "file").write_bytes(data)
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=limit) as gpu:
        root = await example.root_of_file(gpu, tmp_path / "file", len(data))
    assert root == tree_hash(split(data, 4096))


async def test_a_file_that_shrinks_between_its_pieces_has_no_root(gpu, tmp_path, monkeypatch):
    async def shrink_and_hash(gpu, piece, real=trio_gpu.crypto.merkle_root):
        os.truncate(tmp_path / "file", 10)
        return await real(gpu, piece)

    pytest.importorskip("dask.distributed")
    example = load("dask_fingerprints")
    monkeypatch.setattr(example, "LARGEST_READ", 0)
    monkeypatch.setattr(example, "PIECE", 4 * 4096)
    monkeypatch.setattr(trio_gpu.crypto, "merkle_root", shrink_and_hash)
    (tmp_path / "file").write_bytes(noise(100_000))
    with pytest.raises(OSError, match="shrank"):
        await example.root_of_file(gpu, tmp_path / "file", 100_000)


@pytest.fixture
def find_files():
    pytest.importorskip("dask.distributed")
    return load("dask_fingerprints").find_files


def test_what_holds_no_data_is_named_but_is_no_failure(find_files, tmp_path, capsys):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to(".")
    os.mkfifo(tmp_path / "pipe")
    assert find_files(tmp_path) == ([tmp_path / "file"], True)
    named = sorted(line.partition(": left out")[0] for line in capsys.readouterr().err.splitlines())
    assert named == [str(tmp_path / "loop"), str(tmp_path / "pipe")]


def test_a_folder_that_cannot_be_read_is_a_failure(find_files, tmp_path, monkeypatch, capsys):
    def iterdir(path, real=Path.iterdir):
        if path.name == "locked":  # no mode would stop root
            raise PermissionError(13, "Permission denied")
        return real(path)

    (tmp_path / "locked").mkdir()
    (tmp_path / "file").touch()
    monkeypatch.setattr(Path, "iterdir", iterdir)
    assert find_files(tmp_path) == ([tmp_path / "file"], False)
    assert "locked: left out: it cannot be read (Permission denied)" in capsys.readouterr().err


@pytest.fixture
def plugin():
    pytest.importorskip("dask.distributed")
    return load("dask_fingerprints").GpuExecutor()


def test_a_dask_worker_whose_gpu_will_not_open_says_why(plugin, monkeypatch):
    def broken():
        raise trio_gpu.BrokenGpuError("an earlier fault")

    monkeypatch.setattr(trio_gpu, "open_gpu_executor", broken)
    plugin.setup(None)
    plugin.thread.join()
    assert plugin.opened.done(), "its tasks would wait for ever"
    with pytest.raises(trio_gpu.BrokenGpuError, match="earlier"):
        plugin.call(trio_gpu.GpuContext.synchronize)
    plugin.teardown(None)


def test_a_dask_worker_whose_gpu_has_failed_says_why(plugin, monkeypatch):
    async def fail(gpu):
        inject_fault(gpu)
        await gpu.synchronize()

    monkeypatch.setenv("TRIO_GPU_DEVICE", "cpu")
    plugin.setup(None)
    for async_fn in fail, trio_gpu.GpuContext.synchronize:
        with pytest.raises(trio_gpu.BrokenGpuError, match="illegal address"):
            plugin.call(async_fn)
        plugin.thread.join()
    plugin.teardown(None)
