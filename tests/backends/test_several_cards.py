"""A process that has several cards, or shares one with other processes."""

import os

import numpy as np
import pytest
from numba import cuda
from support.cards import RTX_3090, T4, on_cards
from support.kernels import cold_add

import trio_gpu
from trio_gpu import crypto
from trio_gpu._api.library import cached
from trio_gpu._backends.cuda import driver as our_driver

CARDS = RTX_3090, T4
on_mixed_cards = on_cards(*CARDS)
in_either_order = pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["up", "down"])


def store_one(array):
    array[0] = 1


store = cuda.jit(store_one)


def assert_each_ran_its_own_code(driver, order):
    found = [(launch.card, launch.architecture) for launch in driver.launches]
    assert found == [(index, CARDS[index].architecture) for index in order]
    assert not driver.refusals


async def run_on_each(kernel, order, *args):
    for index in order:
        async with trio_gpu.open_gpu_executor(index) as gpu:
            await gpu.run(kernel, np.zeros(1), *args, threads=1)


@on_mixed_cards
@in_either_order
@pytest.mark.parametrize("options", [{}, {"lto": True}, {"debug": True, "opt": False}], ids=str)
async def test_a_kernel_is_compiled_for_each_card(driver, order, options):
    await run_on_each(cuda.jit(**options)(store_one), order * 2)
    assert_each_ran_its_own_code(driver, order * 2)


@on_mixed_cards
@in_either_order
async def test_a_kernel_that_was_launched_by_hand_on_another_card(driver, order):
    kernel = cuda.jit(store_one)
    with cuda.gpus[order[0]]:
        kernel[1, 1](cuda.device_array(1))
    await run_on_each(kernel, order[1:])
    assert_each_ran_its_own_code(driver, order)


@on_mixed_cards
@in_either_order
async def test_numbas_disk_cache_keeps_the_cards_apart(driver, order, tmp_path, monkeypatch):
    monkeypatch.setattr(cuda.config, "CACHE_DIR", str(tmp_path))
    await run_on_each(cuda.jit(cache=True)(store_one), order)
    assert list(tmp_path.rglob("*.nbc"))
    await run_on_each(cuda.jit(cache=True)(store_one), order[::-1])
    assert_each_ran_its_own_code(driver, order + order[::-1])


@on_mixed_cards
@in_either_order
async def test_our_disk_cache_keeps_the_cards_apart(driver, order, tmp_path, monkeypatch):
    def as_in_a_new_process():
        return cached("add")(cold_add(lambda: compiles.append(True)))

    compiles = []
    monkeypatch.setenv("TRIO_GPU_CACHE_DIR", str(tmp_path))
    for indices in order, order[::-1]:
        await run_on_each(as_in_a_new_process(), indices, 1)
        assert len(compiles) == 2
    assert_each_ran_its_own_code(driver, order + order[::-1])
    assert len(driver.calls("load")) == 4


class InterfaceOnly:
    def __init__(self, array):
        self._array = array

    @property
    def __cuda_array_interface__(self):
        return self._array.__cuda_array_interface__


class DlpackOnly:
    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def numbas(array):
    with cuda.gpus[array.__dlpack_device__()[1]]:
        return cuda.to_device(np.arange(4.0))


USES = {
    "launch": lambda gpu, array: gpu.launch(store, array, threads=1),
    "run": lambda gpu, array: gpu.run(store, array, threads=1),
    "to_host": lambda gpu, array: gpu.to_host(array),
    "to_device": lambda gpu, array: gpu.to_device(array),
    "copy into": lambda gpu, array: gpu.to_device(np.zeros(4), out=array),
    "fill": lambda gpu, array: gpu.to_device(0, out=array),
    "read_file": lambda gpu, array: gpu.read_file(__file__, nbytes=32, out=array),
    "write_file": lambda gpu, array: gpu.write_file("never written", array),
    "sha256": crypto.sha256,
    "sha256_many": lambda gpu, array: crypto.sha256_many(gpu, [b"data"], out=array),
    "blake3_many": lambda gpu, array: crypto.blake3_many(gpu, [array]),
    "aes_ctr": lambda gpu, array: crypto.aes_ctr(gpu, bytes(16), bytes(16), bytes(32), out=array),
}


@on_mixed_cards
@in_either_order
@pytest.mark.parametrize(
    "wrap", [pytest.param(lambda array: array, id="ours"), InterfaceOnly, DlpackOnly, numbas]
)
async def test_an_array_on_another_card_is_refused(driver, order, wrap, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    async with (
        trio_gpu.open_gpu_executor(order[0]) as home,
        trio_gpu.open_gpu_executor(order[1]) as other,
    ):
        array = wrap(await home.to_device(np.arange(4.0)))
        await USES["launch"](home, array)
        for use in USES.values():
            with pytest.raises(ValueError, match=f"cuda:{order[0]}"):
                await use(other, array)
        with pytest.raises(ValueError, match=f"cuda:{order[0]}"):
            await crypto.sha256_many(other, [wrap(await other.zeros(4, float)), array])
        assert (await home.to_host(array)).tolist() == [0, 1, 2, 3]
    assert_each_ran_its_own_code(driver, order[:1])


@on_mixed_cards
async def test_an_event_or_a_graph_of_another_card_is_refused(driver):
    async with trio_gpu.open_gpu_executor(0) as home, trio_gpu.open_gpu_executor(1) as other:
        graph = await home.capture(lambda recorder: recorder.zeros(4, np.uint8))
        with pytest.raises(ValueError):
            await other.replay(graph)
        here, there = home.record(timing=True), other.record(timing=True)
        with pytest.raises(ValueError):
            other.wait_event(here)
        await here.wait()
        await there.wait()
        with pytest.raises(ValueError):
            there.seconds_since(here)
    assert not driver.refusals


@on_mixed_cards
async def test_one_pinned_array_serves_both_cards(driver):
    async with trio_gpu.open_gpu_executor(0) as home, trio_gpu.open_gpu_executor(1) as other:
        pinned = await home.pinned_empty(4, np.int64)
        await home.to_host(await home.to_device(np.arange(4)), out=pinned)
        assert (await other.to_host(await other.to_device(pinned))).tolist() == [0, 1, 2, 3]
    assert not driver.refusals


@on_cards(*CARDS, fresh=True)
async def test_cuda_means_the_first_card_whichever_is_current(driver):
    cuda.select_device(1)
    async with trio_gpu.open_gpu_executor("cuda") as gpu:
        assert (gpu.device.index, gpu.device.name) == (0, RTX_3090.name)
        await gpu.run(store, np.zeros(1), threads=1)
        assert await gpu.run_sync(lambda: cuda.get_current_device().id) == 0
        assert cuda.get_current_device().id == 1
    assert_each_ran_its_own_code(driver, [0])


@on_cards(T4, T4, T4, T4)
@pytest.mark.parametrize(
    ("index", "variables", "files", "expected"),
    [
        pytest.param(0, {}, [], 32, id="alone"),
        pytest.param(1, {"CUDA_DEVICE_MAX_CONNECTIONS": "4"}, [], 4, id="chosen"),
        pytest.param(2, {"CUDA_MPS_PIPE_DIRECTORY": "pipes"}, [], None, id="MPS by name"),
        pytest.param(3, {}, ["control"], None, id="MPS in its default folder"),
    ],
)
async def test_the_count_of_connections(
    driver, monkeypatch, tmp_path, index, variables, files, expected
):
    """A process opens a card only once, so each case has its own."""
    monkeypatch.setattr(our_driver, "_MPS_CONTROL", str(tmp_path / "control"))
    for name in files:
        (tmp_path / name).touch()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    before = dict(os.environ)
    async with trio_gpu.open_gpu_executor(index):
        assert dict(os.environ) == before
    for call in ("cuInit", "cuDevicePrimaryCtxRetain"):
        assert driver.calls(call)[0].connections == expected
