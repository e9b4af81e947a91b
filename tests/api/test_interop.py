"""The arrays of PyTorch, CuPy, JAX and numba, in both directions."""

import weakref

import numpy as np
import pytest
from numba import cuda
from support.kernels import SLOW, add, add_to, copy, slow_fill

from trio_gpu import crypto
from trio_gpu.testing import hold


class OnlyDlpack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


async def test_dlpack_both_ways_without_a_copy(gpu):
    x = await gpu.to_device(np.arange(6))
    await gpu.launch(add, OnlyDlpack(x[2:]), 10, grid=1, block=4)
    assert (await gpu.to_host(OnlyDlpack(x))).tolist() == [0, 1, 12, 13, 14, 15]


async def test_tensors_are_used_in_place(gpu, torch):
    tensor = torch.arange(6, device=gpu.device.kind)
    await gpu.run(add, tensor[::2], 10, grid=1, block=3)
    await gpu.to_device(7, out=tensor[5:])
    assert (await gpu.to_host(tensor)).tolist() == [10, 1, 12, 3, 14, 7] == tensor.tolist()
    x = await gpu.to_device(tensor)
    shared = torch.from_dlpack(x)
    shared += 1
    assert (await gpu.to_host(shared)).tolist() == (await gpu.to_host(x)).tolist()
    del x
    await gpu.zeros(6, np.int64)
    assert shared.tolist() == [11, 2, 13, 4, 15, 8]


async def test_a_cpu_tensor_may_be_overwritten_straight_after_to_device(gpu, torch):
    tensor = torch.ones(4)
    with hold(gpu):
        x = await gpu.to_device(tensor)
        tensor.zero_()
    assert (await gpu.to_host(x)).all()


async def test_strided_tensors_are_packed(gpu, torch):
    base = torch.arange(120, device=gpu.device.kind, dtype=torch.int16).reshape(4, 5, 6)
    for view in (base.permute(2, 0, 1), base[1:, ::2, 1:4], base[0, 0].expand(3, 6), base[:0].mT):
        assert np.array_equal(await gpu.to_host(view), view.cpu().numpy())


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
async def test_awkward_tensors_work_or_name_the_cure(gpu, torch):
    where = gpu.device.kind
    weights = torch.ones(3, device=where, requires_grad=True)
    assert (await gpu.to_host(weights * 2)).tolist() == [2, 2, 2]
    assert (await gpu.to_host(await gpu.to_device(weights.cpu()))).tolist() == [1, 1, 1]
    for tensor, cure in [
        (torch.empty(3, device=where, dtype=torch.float8_e5m2), "float8_e5m2: convert"),
        (torch.ones(3, device=where, dtype=torch.complex64).conj(), "resolve_conj"),
        (torch.eye(2, device=where).to_sparse(), "to_dense"),
        (torch.eye(2).to_sparse_csr().to(where), "to_dense"),
        (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], device=where), "to_dense"),
        (torch._efficientzerotensor(3, device=where), "no memory of its own"),
    ]:
        with pytest.raises(TypeError, match=cure):
            await gpu.launch(add, tensor, 1, grid=1, block=1)
    with pytest.raises(ValueError, match="C-contiguous"):
        await gpu.to_device(0, out=torch.ones(4, device=where)[::2])
    with pytest.raises(ValueError, match="is on meta"):
        await gpu.to_host(torch.ones(4, device="meta"))


async def test_kernels_take_bfloat16_tensors(gpu, torch):
    source = (torch.arange(12) / 7).to(gpu.device.kind, torch.bfloat16)
    for wrap in (lambda tensor: tensor, OnlyDlpack):
        target = torch.zeros_like(source)
        await gpu.run(copy, wrap(target[::2]), wrap(source[6:]), threads=6)
        assert torch.equal(target[::2], source[6:]) and not target[1::2].any()
    on_host = torch.zeros(12, dtype=torch.bfloat16)
    await gpu.run(copy, on_host, source.cpu(), threads=12)
    assert torch.equal(on_host, source.cpu())


async def test_kernels_compute_with_bfloat16_tensors(gpu, torch):
    @cuda.jit
    def square(a):
        a[cuda.grid(1)] *= a[cuda.grid(1)]

    tensor = (torch.arange(64) / 7).to(gpu.device.kind, torch.bfloat16)
    expected = tensor * tensor
    await gpu.run(square, tensor, grid=1, block=64)
    assert torch.equal(tensor, expected)


async def test_bfloat16_tensors_are_encrypted_as_their_bytes(gpu, torch):
    weights = (torch.arange(60) / 7).to(gpu.device.kind, torch.bfloat16).reshape(6, 10)
    cipher = crypto.AESGCM(bytes(16))
    for number, tensor in enumerate((weights, weights.T, weights.cpu())):
        nonce, raw = bytes([number] * 12), tensor.contiguous().view(torch.uint8).cpu().numpy()
        sealed = await gpu.empty(raw.nbytes + 16, np.uint8)
        await cipher.encrypt(gpu, nonce, tensor, out=sealed)
        assert await cipher.decrypt(gpu, nonce, bytes(await gpu.to_host(sealed))) == raw.tobytes()
        opened = torch.zeros(tensor.shape, dtype=torch.bfloat16, device=tensor.device)
        await cipher.decrypt(gpu, nonce, sealed, out=opened)
        assert await gpu.run_sync(torch.equal, opened, tensor)


async def test_an_import_is_kept_alive_by_queued_work(gpu, torch):
    tensor = torch.zeros(4, dtype=torch.int64, device=gpu.device.kind)
    await gpu.prepare(add, tensor, 1)
    storage = weakref.ref(tensor.untyped_storage())
    with hold(gpu):
        await add_to(gpu, await gpu.to_device(0, out=tensor))
        del tensor
        assert storage() is not None
    await gpu.synchronize()
    assert storage() is None


@pytest.mark.cuda
@pytest.mark.parametrize("side_stream", [False, True])
async def test_imports_follow_a_slow_pytorch_producer(gpu, torch, side_stream):
    tensor, x = torch.zeros(4, dtype=torch.int64, device="cuda"), await gpu.zeros(4, np.int64)
    await gpu.run(copy, x, tensor.add_(0), grid=1, block=4)
    torch.cuda._sleep(1)
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for turn, wrap in enumerate((lambda tensor: tensor, OnlyDlpack), 1):
            torch.cuda._sleep(50_000_000)
            tensor.add_(1)
            await gpu.launch(copy, x, wrap(tensor), grid=1, block=4)
            assert (await gpu.to_host(x) == turn).all()


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*Grid size")
async def test_imports_follow_slow_cupy_and_numba_producers(gpu, cupy):
    theirs = cupy.zeros(4, np.int64)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        slow_fill[1, 1, cuda.external_stream(stream.ptr)](theirs, 1, SLOW)
        assert (await gpu.to_host(theirs) == 1).all()
    assert (await gpu.to_host(cupy.arange(5)[::-1])).tolist() == [4, 3, 2, 1, 0]
    numbas = cuda.to_device(np.zeros(4, np.int64))
    slow_fill[1, 1](numbas, 2, SLOW)
    assert (await gpu.to_host(numbas) == 2).all()


@pytest.mark.cuda
async def test_dropping_numbas_arrays_does_not_wait_for_other_work(gpu):
    arrays = [cuda.to_device(np.zeros(4, np.int64)) for _ in range(30)]
    await gpu.prepare(add, arrays[0], 1)
    async with gpu.fork() as fork:
        with hold(fork):  # it would raise, had a destructor waited for it
            while arrays:
                await add_to(gpu, arrays.pop())
            await gpu.synchronize()
            assert not (await gpu.to_host(await gpu.zeros(1, np.uint8))).any()


async def test_exports_follow_our_slow_work(gpu, torch):
    x = await gpu.zeros(4, np.int64)
    torch.from_dlpack(x).sum().item()
    await gpu.launch(slow_fill, x, 3, SLOW, grid=1, block=1)
    assert torch.from_dlpack(x).sum().item() == 12


@pytest.mark.cuda
async def test_cupy_sees_the_work_of_every_fork(gpu, cupy):
    x = await gpu.zeros(4, np.int64)
    cupy.asarray(x).get()
    async with gpu.fork() as first, gpu.fork() as second:
        await first.launch(slow_fill, x[:2], 1, 2 * SLOW, grid=1, block=1)
        await second.launch(slow_fill, x[2:], 2, SLOW, grid=1, block=1)
        assert cupy.asarray(x).get().tolist() == [1, 1, 2, 2]


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


@pytest.mark.cuda
async def test_imports_follow_a_slow_jax_producer(gpu, jax):
    @jax.jit
    def slowly(value):
        identity = jax.numpy.eye(2048)
        return jax.lax.fori_loop(0, 300, lambda _, m: m @ identity, identity * value).diagonal()

    x = await gpu.zeros(4, np.float32)

    async def launched(theirs):
        await gpu.launch(copy, x, theirs, grid=1, block=4)
        return await gpu.to_host(x)

    async def copied(theirs):
        return await gpu.to_host(await gpu.to_device(theirs))

    # The first round loads kernels, which waits for everything.
    for value, read in enumerate([gpu.to_host, launched, copied] * 2, 1):
        assert (await read(slowly(float(value))) == value).all()


async def test_jax_sees_our_slow_work(gpu, jax):
    x = await gpu.zeros(64, np.int32)
    for value in 1, 2:
        await gpu.launch(slow_fill, x, value, SLOW, grid=1, block=1)
        assert (np.asarray(jax.numpy.from_dlpack(x) + 0) == value).all()


async def test_a_jax_array_on_the_host_is_a_host_array(gpu, jax):
    values = np.arange(6, dtype=np.float32).reshape(2, 3)
    theirs = jax.device_put(values, jax.devices("cpu")[0]) + 1
    x = await gpu.to_device(theirs)
    assert (x.shape, x.dtype) == ((2, 3), np.float32)
    assert np.array_equal(await gpu.to_host(x), values + 1)
    await gpu.run(copy, out := np.zeros(3, np.float32), theirs[1], grid=1, block=3)
    assert out.tolist() == [4, 5, 6]


async def test_a_jax_array_is_never_written(gpu, jax):
    theirs = jax.numpy.zeros(4)
    with pytest.raises(Exception, match=r"readonly|read-only"):
        await gpu.run(add, theirs, 1, grid=1, block=4)
    with pytest.raises((TypeError, ValueError)):
        await gpu.to_device(np.ones(4, np.float32), out=theirs)
    assert not theirs.any()
