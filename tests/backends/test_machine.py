"""The bounds of a container, in made-up trees of control groups."""

import os

import numpy as np
import pytest
from support.cards import T4, on_cards

from trio_gpu import GpuMemoryError, open_gpu_executor
from trio_gpu._backends import machine

GIB = 1 << 30


@pytest.fixture
def container(tmp_path, monkeypatch):
    """A machine with 64 cores and 64 GiB."""

    def make(memberships, files):
        (tmp_path / "cgroup").write_text(memberships)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return machine.cores(), machine.memory_capacity()

    monkeypatch.setattr(machine, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(machine, "_MOUNT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64, "SC_PAGE_SIZE": GIB}.get)
    return make


def test_with_no_limit_the_machines_own_bounds_hold(container):
    assert container("0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}) == (64, 32 * GIB)


def test_the_tightest_limit_of_a_group_and_those_above_it_holds(container):
    files = {
        "pod/cpu.max": "250000 100000",
        "pod/app/cpu.max": "800000 100000",
        "pod/memory.max": 8 * GIB,
        "pod/app/memory.max": 2 * GIB,
        "other/memory.max": GIB,
    }
    assert container("0::/pod/app\n", files) == (3, GIB)


def test_version_1_is_read_where_the_container_sees_its_own_group_as_the_root(container):
    memberships = "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n1:name=systemd:/docker/abc\n"
    files = {
        "memory/memory.limit_in_bytes": 4 * GIB,
        "cpu,cpuacct/cpu.cfs_quota_us": 50_000,
        "cpu,cpuacct/cpu.cfs_period_us": 100_000,
    }
    assert container(memberships, files) == (1, 2 * GIB)
    files |= {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu,cpuacct/cpu.cfs_quota_us": -1}
    assert container(memberships, files) == (64, 32 * GIB)


def test_a_system_without_control_groups_has_no_limit(container):
    assert (machine.cores(), machine.memory_capacity()) == (64, 32 * GIB)


@on_cards(T4, fresh=True)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_a_device_keeps_to_the_containers_bounds(monkeypatch, device):
    monkeypatch.setattr(machine, "memory_capacity", lambda: 180 << 20)
    monkeypatch.setattr(machine, "cores", lambda: 1)
    async with open_gpu_executor(device) as gpu:
        assert gpu._stream.device.backend.cores == 1
        for make in [gpu.pinned_empty] + [gpu.empty] * (device == "cpu"):
            kept = await make(100 << 20, np.uint8)
            with pytest.raises(GpuMemoryError):
                await make(kept.shape, np.uint8)
