"""The benchmarks run, at tiny sizes, and their own checks of the results pass."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.fork_server import MODELS

from benchmarks import ciphers, sizes, small_jobs
from benchmarks.__main__ import GROUPS
from benchmarks.harness import KIB, Report
from trio_gpu import GpuContext, crypto

ROOT = Path(__file__).parents[2]
#: What a group cannot measure anything without, on the CPU device.
NEEDS = {
    "decoding": ["torch", "transformers", "fastapi"],
    "other_kernels": ["numba_cuda_mlir"],
    "replica_faults": ["torch"],
    "serving": ["torch", "transformers", "fastapi", "prometheus_client"],
}


def with_its_imports(group):
    modules = MODELS if group == "replicas" or "torch" in NEEDS.get(group, ()) else ()
    return pytest.param(group, marks=pytest.mark.quick_starts(*modules))


@pytest.mark.slow
@pytest.mark.parametrize("group", [with_its_imports(group) for group in GROUPS])
def test_a_group_fills_the_table_and_the_file(gpu_device, tmp_path, group):
    if gpu_device != "cpu":
        pytest.skip("on a GPU, run the benchmarks themselves")
    for package in NEEDS.get(group, ()):
        pytest.importorskip(package)
    saved = tmp_path / "figures.json"
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks", group, "--device", "cpu", "--json", saved],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    rows = json.loads(saved.read_text())["rows"]
    assert {row["group"] for row in rows if "value" in row} == {group}
    assert all(row["name"] in done.stdout for row in rows)
    assert f"{group} took " in done.stdout
    if group in ("sizes", "small_jobs"):
        assert "torch" in {row["name"] for row in rows if "skipped" in row}


@pytest.mark.parametrize("name", ["aes_ctr", "encrypt", "decrypt", "encrypt_many", "decrypt_many"])
async def test_a_cipher_that_gives_a_wrong_result_is_noticed(gpu, monkeypatch, name):
    owner = crypto if name == "aes_ctr" else crypto.AESGCM
    real = getattr(owner, name)

    async def spoiled(*args, **options):
        return await gpu.to_device(1, out=await real(*args, **options))

    monkeypatch.setattr(owner, name, spoiled)
    with pytest.raises(AssertionError, match=f"wrong result: ({name}$|AES-128-CTR)"):
        await ciphers.measure(gpu, Report(), quick=True)


@pytest.fixture
def torch_on_the_host(gpu_device, monkeypatch):
    """PyTorch with "cuda" meaning the host, so that the peers' own code runs."""
    if gpu_device != "cpu":
        pytest.skip("on a GPU, run the benchmarks themselves")
    torch = pytest.importorskip("torch")

    def on_the_host(make):
        return lambda *args, device=None, pin_memory=False: make(*args)

    monkeypatch.setattr(torch.Tensor, "cuda", torch.Tensor.clone)
    return SimpleNamespace(
        add=torch.add,
        from_numpy=torch.from_numpy,
        ones_like=torch.ones_like,
        **{name: on_the_host(getattr(torch, name)) for name in ("empty", "full", "zeros")},
        cuda=SimpleNamespace(
            Stream=lambda: SimpleNamespace(synchronize=lambda: None),
            stream=contextlib.nullcontext,
            synchronize=lambda: None,
        ),
    )


def bounds(report):
    return {row["name"]: row["at_least"] for row in report.rows if row["at_least"]}


async def test_each_size_is_held_to_its_peers(gpu, torch_on_the_host):
    report = Report()
    rates = await sizes.at_one_size(gpu, report, torch_on_the_host, 4 * KIB, quick=True)
    sizes.report_ratios(report, {size * KIB: rates for size in (16, 64, 588)})
    assert bounds(report) == {
        "588 KiB, run in place, 1 task / PyTorch, blocking, in place": 1,
        "588 KiB, run in place, 16 tasks / PyTorch, blocking, in place": 2.5,
        "64 KiB, run with an input and an output, 16 tasks / PyTorch, blocking": 1.5,
        "588 KiB, run with an input and an output, 16 tasks / PyTorch, blocking": 1.5,
        "64 KiB, three calls, 16 tasks / PyTorch, pinned and pipelined": 1,
        "588 KiB, three calls, 16 tasks / PyTorch, pinned and pipelined": 1,
    }


async def test_each_chain_is_held_to_its_peer(gpu, torch_on_the_host):
    report = Report()
    await small_jobs.chains(gpu, report, True, torch_on_the_host)
    await small_jobs.chains_of_tensors(gpu, report, True, torch_on_the_host)
    assert bounds(report) == {
        "a chain of 200, launch_nowait / PyTorch": 1.5,
        "a chain of 200 on three tensors, launch_nowait / PyTorch": 1,
    }


@pytest.mark.parametrize(("place", "what"), [(500, "4 KiB, run in place"), (-1, "the end")])
async def test_one_wrong_element_of_a_job_is_noticed(gpu, monkeypatch, place, what):
    real = GpuContext.run

    async def spoiled(self, *args, **options):
        await real(self, *args, **options)
        args[-1][place] = 0

    monkeypatch.setattr(GpuContext, "run", spoiled)
    with pytest.RaisesGroup(
        pytest.RaisesExc(AssertionError, match=f"wrong result: {what}"), allow_unwrapped=True
    ):
        await sizes.at_one_size(gpu, Report(), None, 4 * KIB, quick=True)


@pytest.mark.parametrize("jump", [0.5, 3])
def test_a_cliff_misses_its_bound(jump):
    ways = [f"{kind}, {crowd}" for kind in sizes.KINDS for crowd in sizes.CROWDS]
    rates = {size * KIB: dict.fromkeys(ways, 1e6 / size) for size in (128, 256, 384)}
    rates[384 * KIB]["three calls, 16 tasks"] *= jump
    sizes.report_cliffs(report := Report(), rates)
    (line,) = report.missed
    assert "three calls, 16 tasks" in line
    assert line.endswith("from 256 KiB to 384 KiB")
