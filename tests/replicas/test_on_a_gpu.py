"""PyTorch's device-side asserts, and a kernel that has to be killed."""

import pytest
import trio
from support.common import run_program

from trio_gpu import LostReplicaError, open_replicas

from .watching import Attempt, is_alive, until

pytestmark = pytest.mark.cuda


@pytest.fixture
def on_torch(torch):
    from . import on_torch

    return on_torch


async def test_an_assert_costs_one_call(gpu_device, torch, on_torch):
    async with open_replicas(on_torch.setup, devices=[gpu_device]) as replicas:
        assert await replicas.call(on_torch.gpus) == 1
        with pytest.raises(torch.OutOfMemoryError):
            await replicas.call(on_torch.run_out_of_memory)
        with pytest.raises(TypeError, match="Tensor is on a device"):
            await replicas.call(on_torch.leave_on_the_device)
        assert replicas.statistics().restarts == 0
        for poison in [(on_torch.look_up, [1000]), (on_torch.fault_and_return,)]:
            async with trio.open_nursery() as nursery:
                guilty = await Attempt.start(nursery, replicas, *poison)
                innocent = await Attempt.start(nursery, replicas, on_torch.look_up, [7, 3])
            error = await guilty.outcome()
            assert isinstance(error, LostReplicaError) and "CUDA_ERROR_ASSERT" in str(error)
            assert (await innocent.outcome()).tolist() == [7, 3]
        assert replicas.statistics().restarts == 2


async def test_a_cancelled_call_s_kernel_is_stopped(gpu_device, on_torch, gate):
    async with (
        open_replicas(on_torch.setup, devices=[gpu_device] * 2, kill_after=0.1) as replicas,
        trio.open_nursery() as nursery,
    ):
        stuck = await Attempt.start(nursery, replicas, on_torch.spin_and_return, gate.path)
        pid = await gate.reached()
        assert (await replicas.call(on_torch.look_up, [5])).tolist() == [5]
        await stuck.cancel()
        await until(lambda: not is_alive(pid) and replicas.statistics().ready == 2)
        for index in range(2):
            assert (await replicas.call(on_torch.look_up, [index])).tolist() == [index]
        assert replicas.statistics().restarts == 1


def test_a_spare_can_still_change_its_gpu(gpu_device, torch):
    run_program("replicas_spare.py")


def test_the_parent_never_starts_cuda(gpu_device):
    run_program("replicas_parent.py", gpu_device)
