"""Cobblestone against `cryptography`, both ways."""

import os
import random
from functools import partial

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_gpu import DeviceArray, open_gpu_executor
from trio_gpu.crypto import Cobblestone, InvalidTag, _cobblestone, _pieces
from trio_gpu.crypto._kernels import cobblestone as kernels
from trio_gpu.testing import hold

from .ciphers import HOMES
from .cobblestone import CHUNK, CONTEXT, KEY, seal, unseal
from .hashing import contents, housed, misaligned, noise

CIPHER = Cobblestone(KEY, CONTEXT)
PLAIN = noise(5 * CHUNK + 1234)
SEALED = seal(PLAIN)
BASE_NONCE = tuple(np.array([0x01020304, 0x85868788, 0xF9FAFBFC], np.uint32))


@pytest.fixture(params=["at once", "in pieces"])
def pieces(request, monkeypatch):
    if request.param == "in pieces":
        monkeypatch.setattr(_pieces, "PIECE_BYTES", 2 * CHUNK)
        monkeypatch.setattr(_cobblestone, "_IN_PLACE_BYTES", 2 * CHUNK)


@pytest.fixture
def same_salt(monkeypatch):
    """Given one of `cryptography`'s messages, makes ours use its salt."""
    return lambda sealed: monkeypatch.setattr(os, "urandom", lambda size: sealed[:size])


@pytest.mark.parametrize("key_size", [16, 32])
@pytest.mark.parametrize("edge", [1, 16, 512, 4096, CHUNK - 16, CHUNK, 2 * CHUNK, 4 * CHUNK])
async def test_byte_for_byte_around_every_boundary(gpu, pieces, same_salt, key_size, edge):
    key, context = noise(key_size, edge), noise(edge % 131)
    cipher = Cobblestone(key, context)
    for size in edge - 1, edge, edge + 1:
        plain = noise(size, size)
        same_salt(theirs := seal(plain, key, context))
        assert await cipher.encrypt(gpu, plain) == theirs
        assert await cipher.decrypt(gpu, theirs) == plain
        assert len(theirs) == size + 72 + 16 * (size // CHUNK)


async def test_each_message_has_a_salt_of_its_own_and_the_context_is_empty_by_default(gpu):
    first, second = [await Cobblestone(KEY).encrypt(gpu, b"same") for _ in range(2)]
    assert first[:24] != second[:24]
    assert unseal(first, context=b"") == unseal(second, context=b"") == b"same"


async def test_more_chunks_than_a_byte_or_a_block_of_threads_counts(gpu):
    plain = noise(1030 * CHUNK)
    ours = await CIPHER.encrypt(gpu, await gpu.to_device(plain))
    assert unseal(await contents(gpu, ours)) == plain
    assert (
        await CIPHER.decrypt(gpu, ours, start=1020 * CHUNK, out=bytearray(10 * CHUNK))
        == (plain[1020 * CHUNK :])
    )


@pytest.mark.parametrize("first", [0, 2**32 - 2, 2**38 - 4])
async def test_the_nonces_of_chunks_that_no_test_could_reach(gpu, first):
    nonces, offsets = await gpu.zeros(48, np.uint8), await gpu.zeros(5, np.int64)
    args = BASE_NONCE, first, 3 * CHUNK + 5, nonces, offsets
    await gpu.launch(kernels.lay_out, *args, grid=1, block=32)
    base = 0x0102030485868788F9FAFBFC
    expected = b"".join((base ^ first + n).to_bytes(12) for n in range(4))
    assert await contents(gpu, nonces) == expected
    assert list(await gpu.to_host(offsets)) == [0, CHUNK, 2 * CHUNK, 3 * CHUNK, 3 * CHUNK + 5]


@pytest.mark.parametrize("out_home", [None, *HOMES])
@pytest.mark.parametrize("home", HOMES)
async def test_every_home_of_data_and_out(gpu, pieces, same_salt, home, out_home):
    same_salt(SEALED)
    for call, given, expected in [
        (CIPHER.encrypt, PLAIN, SEALED),
        (CIPHER.decrypt, SEALED, PLAIN),
        (partial(CIPHER.decrypt, start=77, stop=4 * CHUNK + 9), SEALED, PLAIN[77 : 4 * CHUNK + 9]),
    ]:
        data = await housed(gpu, home, given)
        out = out_home and await housed(gpu, out_home, b"\xff" * (len(expected) + 20))
        result = await call(gpu, data, out=out)
        if out is not None:
            assert await contents(gpu, result) == expected
            assert await contents(gpu, out) == expected + b"\xff" * 20
        elif home == "device":
            assert isinstance(result, DeviceArray) and result.dtype == np.uint8
            assert await contents(gpu, result) == expected
        else:
            assert type(result) is bytes and result == expected
        assert await contents(gpu, data) == given


@pytest.mark.parametrize("shift", range(16))
async def test_every_alignment(gpu, same_salt, shift):
    plain, other = noise(CHUNK + 600 + shift), shift * 7 % 16
    same_salt(sealed := seal(plain))
    for call, given, expected in (CIPHER.encrypt, plain, sealed), (CIPHER.decrypt, sealed, plain):
        room = await gpu.to_device(b"\xff" * (len(expected) + 32))
        await call(gpu, await misaligned(gpu, given, shift), out=room[other:])
        assert await contents(gpu, room) == b"\xff" * other + expected + b"\xff" * (32 - other)


@pytest.mark.parametrize("size", [0, 100, 4 * CHUNK, len(PLAIN)])
@pytest.mark.parametrize("home", HOMES)
async def test_in_place(gpu, pieces, home, size):
    plain = PLAIN[:size]
    for start in 0, size // 3:
        room = await housed(gpu, home, plain.ljust(len(seal(plain))))
        room = np.frombuffer(room, np.uint8) if home == "ordinary" else room
        await CIPHER.encrypt(gpu, room[:size], out=room)
        assert unseal(await contents(gpu, room)) == plain
        await CIPHER.decrypt(gpu, room, start=start, out=room)
        assert await contents(gpu, room[: size - start]) == plain[start:]


@pytest.mark.parametrize("size", [4 * CHUNK, 4 * CHUNK + 50])
@pytest.mark.parametrize("home", ["ordinary", "device"])
async def test_ranges(gpu, pieces, home, size):
    plain, rng = PLAIN[:size], random.Random(size)
    sealed = await housed(gpu, home, seal(plain))
    places = [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK, rng.randrange(size), size - 1, size]
    for start in places:
        for stop in [None, *(place for place in places if place >= start)]:
            part = await CIPHER.decrypt(gpu, sealed, start=start, stop=stop)
            assert (await contents(gpu, part) if home == "device" else part) == plain[start:stop]


async def test_arrays_are_their_bytes_in_c_order(gpu):
    values = np.arange(12_000, dtype=np.float32).reshape(100, 120)
    assert unseal(await CIPHER.encrypt(gpu, values.T)) == values.T.tobytes()
    sealed = await CIPHER.encrypt(gpu, await gpu.to_device(values))
    out = await CIPHER.decrypt(gpu, sealed, out=await gpu.empty(values.shape, values.dtype))
    assert np.array_equal(await gpu.to_host(out), values)


@pytest.mark.parametrize("limit", [40_000, 1 << 17, 1 << 20])
async def test_mapped_files_larger_than_the_limit_from_several_tasks(gpu_device, tmp_path, limit):
    plain = noise(limit + 3 * CHUNK + 5)

    async def job(name, gpu):
        sealed = np.memmap(tmp_path / name, mode="w+", shape=len(seal(plain)))
        await CIPHER.encrypt(gpu, plain, out=sealed)
        assert unseal(sealed.tobytes()) == plain
        assert await CIPHER.decrypt(gpu, np.memmap(tmp_path / name, mode="r")) == plain

    async with open_gpu_executor(gpu_device, memory_limit=limit) as gpu:
        await gpu.gather(*(partial(job, name) for name in "abc"))
        assert gpu.statistics().device_bytes == 0


async def test_device_data_needs_little_room_beside_its_out(gpu_device):
    plain = noise(40 * CHUNK)
    async with open_gpu_executor(gpu_device, memory_limit=2 * len(plain) + 3 * CHUNK) as gpu:
        data = await gpu.to_device(plain)
        sealed = await CIPHER.encrypt(gpu, data)
        await CIPHER.decrypt(gpu, sealed, start=5, out=data)
        assert await contents(gpu, data[:-5]) == plain[5:]


async def test_the_work_of_the_host_does_not_grow_with_device_data(gpu):
    async def cost(call, data):
        before = gpu.statistics()
        result = await call(gpu, data)
        after = gpu.statistics()
        return result, (after.launches - before.launches, after.checkpoints - before.checkpoints)

    costs = set()
    for size in 10, _pieces.PIECE_BYTES + CHUNK:
        sealed, sealing = await cost(CIPHER.encrypt, await gpu.zeros(size, np.uint8))
        costs.add((sealing, (await cost(CIPHER.decrypt, sealed))[1]))
    (((_, waits_to_seal), (_, waits_to_open)),) = costs
    assert (waits_to_seal, waits_to_open) == (1, 2)  # the header has to come down first


async def test_small_calls_on_the_host_are_a_checkpoint_each_and_share_one_sync(gpu):
    calls = [
        lambda gpu: CIPHER.encrypt(gpu, b""),
        lambda gpu: CIPHER.encrypt(gpu, PLAIN),
        lambda gpu: CIPHER.decrypt(gpu, SEALED),
        lambda gpu: CIPHER.decrypt(gpu, SEALED, start=5, stop=9),
        lambda gpu: CIPHER.decrypt(gpu, SEALED, start=5, stop=5),
    ]
    for call in calls:
        before = gpu.statistics()
        await call(gpu)
        assert gpu.statistics().checkpoints - before.checkpoints == 1
    await gpu.gather(*calls)  # The pools grow to hold all of them at once.
    before = gpu.statistics()
    await gpu.gather(*calls)
    assert gpu.statistics().syncs - before.syncs == 1


@pytest.mark.parametrize(
    ("args", "kind", "message"),
    [
        ((bytes(24),), ValueError, "key is 24 bytes long, but Cobblestone takes 16 or 32"),
        ((b"",), ValueError, "key is 0 bytes long"),
        (("00" * 16,), TypeError, "key is a str"),
        ((None,), TypeError, "key must be bytes-like"),
        ((KEY, "text"), TypeError, "context is a str"),
        ((KEY, None), TypeError, "context must be bytes-like"),
    ],
)
def test_a_bad_key_or_context(args, kind, message):
    with pytest.raises(kind, match=message):
        Cobblestone(*args)


async def test_the_key_and_the_context_are_copied_and_not_shown(gpu):
    key, context = bytearray(KEY), bytearray(CONTEXT)
    cipher = Cobblestone(key, context)
    key[0] ^= 1
    context.clear()
    assert await cipher.decrypt(gpu, SEALED) == PLAIN
    assert repr(KEY) not in repr(cipher) + repr(getattr(cipher, "__dict__", None))


@pytest.mark.parametrize("home", ["ordinary", "device"])
async def test_bad_arguments_are_refused_before_anything_is_queued(gpu, home):
    sealed, size = await housed(gpu, home, SEALED), len(PLAIN)
    sealed = np.frombuffer(sealed, np.uint8) if home == "ordinary" else sealed
    decrypt, encrypt = partial(CIPHER.decrypt, gpu, sealed), partial(CIPHER.encrypt, gpu)
    before = gpu.statistics()
    for call, kind, message in [
        (partial(decrypt, start=-1), ValueError, "start is -1"),
        (partial(decrypt, stop=-1), ValueError, "stop is -1"),
        (partial(decrypt, start=size + 1), ValueError, f"start is .* only {size:,} bytes"),
        (partial(decrypt, stop=size + 1), ValueError, f"stop is .* only {size:,} bytes"),
        (partial(decrypt, start=5, stop=4), ValueError, "after stop"),
        (partial(decrypt, start=1.0), TypeError, "start must be an int"),
        (partial(decrypt, stop=True), TypeError, "stop must be an int"),
        (partial(decrypt, out=bytearray(size - 1)), ValueError, f"needs {size}"),
        (partial(decrypt, out=bytes(size)), ValueError, "read-only"),
        (partial(decrypt, out=sealed[56:]), ValueError, "partly overlaps"),
        (partial(encrypt, PLAIN, out=sealed[:-1]), ValueError, f"needs {len(SEALED)}"),
        (partial(encrypt, "text"), TypeError, "data is a str"),
        (partial(encrypt, np.broadcast_to(np.uint8(0), 2**52)), ValueError, "4 PiB"),
        (partial(CIPHER.encrypt, PLAIN, PLAIN), TypeError, "must be a GpuContext"),
    ]:
        with pytest.raises(kind, match=message):
            await call()
    after = gpu.statistics()
    assert (after.launches, after.checkpoints) == (before.launches, before.checkpoints)
    assert await contents(gpu, sealed) == SEALED


async def test_a_closed_context_is_refused(gpu):
    async with gpu.fork() as fork:
        pass
    for call in partial(CIPHER.encrypt, fork, b""), partial(CIPHER.decrypt, fork, SEALED, stop=0):
        with pytest.raises(trio.ClosedResourceError):
            await call()


async def test_pinned_memory_is_read_and_cleared_in_the_contexts_order(gpu):
    sealed, pinned = await gpu.to_device(SEALED), await housed(gpu, "pinned", bytes(len(SEALED)))
    out = await housed(gpu, "pinned", PLAIN)
    await CIPHER.decrypt(gpu, SEALED)  # no kernel can be loaded under a hold

    async def succeed():
        assert await CIPHER.decrypt(gpu, pinned) == PLAIN

    async def fail():
        with pytest.raises(InvalidTag):
            await Cobblestone(KEY, b"another").decrypt(gpu, SEALED, out=out)

    async with trio.open_nursery() as nursery:
        with hold(gpu):
            uploaded = await gpu.to_device(out)
            for call in partial(gpu.to_host, sealed, out=pinned), succeed, fail:
                nursery.start_soon(call)
                await wait_all_tasks_blocked()
    assert await contents(gpu, uploaded) == PLAIN and not out.any()
