"""Which GPU each replica gets, on the stand-in driver.

The stand-in shows every process all its cards. So these tests look at what CUDA_VISIBLE_DEVICES
held when a replica started the driver, which is all that NVIDIA's driver goes by.
"""

import os

import pytest
import trio
from support.cards import H100, T4, on_cards

import trio_gpu
from trio_gpu import LostReplicaError, open_replicas

from . import on_stand_in
from .setups import die, echo, model, run_anything, wait_at, whereabouts
from .watching import Attempt, Gate, children, until

pytestmark = pytest.mark.quick_starts

UUIDS = ["GPU-8932f937-d72c-4106-c12f-20bd9faed9f6", "MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87eb3f"]


async def in_each(replicas, folder, fn):
    """Keeps each replica at a gate until all have a call."""
    await until(lambda: not replicas.statistics().starting)
    folder.mkdir()
    gates = [Gate(folder / str(number)) for number in range(replicas.statistics().ready)]
    async with trio.open_nursery() as nursery:
        calls = [await Attempt.start(nursery, replicas, after, gate.path, fn) for gate in gates]
        for gate in gates:
            await gate.reached()
        for gate in gates:
            gate.open()
    return [await call.outcome() for call in calls]


def after(gate, fn):
    wait_at(gate)
    return fn()


@pytest.mark.parametrize("imports_start_cuda", [False, True])
@on_cards(T4, H100, env={"CUDA_VISIBLE_DEVICES": ", ".join(UUIDS)})
async def test_each_gpu_gets_a_replica_also_after_restarts(
    driver, tmp_path, monkeypatch, imports_start_cuda
):
    monkeypatch.delenv("TRIO_GPU_DEVICE", raising=False)
    monkeypatch.setenv("START_CUDA_ON_IMPORT", "1" * imports_start_cuda)
    async with open_replicas(on_stand_in.setup) as replicas:
        assert len(children()) == 2 + (2 if imports_start_cuda else 1)
        assert sorted(await in_each(replicas, tmp_path / "a", on_stand_in.gpu)) == UUIDS
        assert {type(each) for each in await in_each(replicas, tmp_path / "b", die)} == {
            LostReplicaError
        }
        assert sorted(await in_each(replicas, tmp_path / "c", on_stand_in.gpu)) == UUIDS
    assert "cuInit" not in {entry.call for entry in driver.history}


@pytest.mark.parametrize("on_import", [False, True])
@on_cards(T4, H100)
async def test_a_program_that_would_put_all_replicas_on_one_gpu_is_refused(monkeypatch, on_import):
    monkeypatch.setenv("CHOOSE_GPUS_ON_IMPORT", "0,1")
    monkeypatch.setenv("START_CUDA_ON_IMPORT", "1" * on_import)
    setup = on_stand_in.setup if on_import else on_stand_in.choosing_a_gpu
    with pytest.raises(RuntimeError, match="changed CUDA_VISIBLE_DEVICES"):
        async with open_replicas(setup, devices=[1]):
            pass


@on_cards(T4, H100)
async def test_named_devices(driver, tmp_path):
    async with open_replicas(run_anything, devices=[1, "cpu"]) as replicas:
        assert sorted(await in_each(replicas, tmp_path / "a", whereabouts)) == [
            ("cpu", "cpu", "", "cpu"),
            ("cuda:0", "cuda", "1", "cuda:0"),
        ]
    with pytest.raises(trio_gpu.NoGpuError, match=r"no cuda:2.*sees 2 GPU"):
        async with open_replicas(run_anything, devices=["cuda:0", "cuda:2"]):
            pass
    assert "cuInit" not in {entry.call for entry in driver.history}


@on_cards(T4, H100)
async def test_a_fault_is_blamed_on_the_call_that_had_returned(monkeypatch):
    monkeypatch.setenv("TRIO_GPU_DEVICE", "cuda:1")
    async with open_replicas(run_anything) as replicas, trio.open_nursery() as nursery:
        assert replicas.capacity == 2 and await replicas.call(model) == H100.name
        guilty = await Attempt.start(nursery, replicas, on_stand_in.fault)
        innocent = await Attempt.start(nursery, replicas, echo, 1)
        error = await guilty.outcome()
        assert isinstance(error, LostReplicaError)
        assert "on cuda:1" in str(error) and "CUDA_ERROR_ILLEGAL_ADDRESS" in str(error)
        assert await innocent.outcome() == 1


async def test_with_no_gpu_the_cpu_device_is_used_with_a_warning(monkeypatch):
    monkeypatch.delenv("TRIO_GPU_DEVICE", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.warns(RuntimeWarning, match="no NVIDIA GPU") as caught:
        async with open_replicas(run_anything) as replicas:
            assert (await replicas.call(whereabouts))[0] == "cpu"
    assert os.path.samefile(caught[0].filename, __file__)
