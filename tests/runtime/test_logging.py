"""What goes wrong where no caller can be told is logged."""

import threading

import numpy as np
import pytest
import trio
from numba import cuda
from support.common import HANG, ONE, until

from trio_gpu import BrokenGpuError, open_gpu_executor
from trio_gpu._core import trimmer
from trio_gpu.testing import inject_fault


def logged(caplog):
    return [record for record in caplog.records if record.name == "trio_gpu"]


async def test_a_fault_is_logged_once_with_its_cause(caplog):
    with pytest.raises(BrokenGpuError) as caught:
        async with open_gpu_executor("cpu") as gpu:
            inject_fault(gpu)
            await gpu.gather(*[lambda gpu: gpu.synchronize()] * 3, overlap=True)
    (record,) = logged(caplog)
    assert record.levelname == "ERROR" and str(caught.value) in record.getMessage()


async def test_an_error_that_a_caller_gets_is_not_logged(gpu, caplog):
    @cuda.jit
    def wrong(a):
        a[0] = a.missing

    with pytest.raises(Exception, match="missing"):
        await gpu.run(wrong, np.zeros(1), **ONE)
    with pytest.raises(ZeroDivisionError):
        await gpu.run_sync(divmod, 1, 0)
    assert not logged(caplog)


async def test_work_that_fails_after_its_caller_has_left_is_logged(gpu, caplog, monkeypatch):
    def fail():
        started.set()
        left.wait(HANG)
        raise OSError("too late")

    started, left = threading.Event(), threading.Event()
    with monkeypatch.context() as patch:
        patch.setattr(gpu._stream.device.backend, "tidy", fail)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(gpu.trim)
            await until(started.is_set)
            nursery.cancel_scope.cancel()
    left.set()
    await until(lambda: logged(caplog))
    assert logged(caplog)[0].exc_info[1].args == ("too late",)


def test_a_failure_to_give_memory_back_is_logged(caplog):
    trimmer.Trimmer(device=None)._run()
    (record,) = logged(caplog)
    assert "given back" in record.getMessage() and record.exc_info[0] is AttributeError
