"""Small calls share their launches, and nothing else."""

import hashlib
import random
import threading
from functools import partial

import numpy as np
import outcome
import pytest
import trio
import trio.testing
from blake3 import blake3
from support.common import limit_staging
from support.kernels import add

import trio_gpu
from trio_gpu import crypto
from trio_gpu._api import library
from trio_gpu._arrays.host import array_at
from trio_gpu.crypto import _small
from trio_gpu.testing import hold, inject_fault

from .ciphers import COUNTER, HOMES, KEY, NONCE, ctr, flip, seal
from .hashing import contents, housed, noise

KINDS = ["sha256", "blake3", "aes_ctr", "encrypt", "decrypt"]
LENGTHS = [0, 1, 15, 16, 17, 55, 56, 64, 240, 241, 256, 496, 512, 1024, 1025, 4097, 16384]


async def make_call(gpu, seed, kind=None, home="ordinary", out_home=None, lengths=LENGTHS):
    """A call with a key and a message of its own, and the bytes that it should give."""
    choice = random.Random(seed).choice
    kind = kind or choice(KINDS)
    key, data = noise(choice([16, 24, 32]), f"key {seed}"), noise(choice(lengths), seed)
    nonce, header = noise(choice([12, 12, 8, 33]), seed), noise(choice([0, 5, 16, 600]), seed)
    if kind == "sha256":
        call = partial(crypto.sha256, gpu, await housed(gpu, home, data))
        return call, hashlib.sha256(data).digest()
    if kind == "blake3":
        key = choice([None, noise(32, f"key {seed}")])
        call = partial(crypto.blake3, gpu, await housed(gpu, home, data), key=key)
        return call, blake3(data, key=key).digest()
    if kind == "aes_ctr":
        expected = ctr(data, COUNTER, key)
        call = partial(crypto.aes_ctr, gpu, key, COUNTER, await housed(gpu, home, data))
    else:
        expected = seal(data, header, nonce, key)
        if kind == "decrypt":
            data, expected = expected, data
        method = getattr(crypto.AESGCM(key), kind)
        call = partial(method, gpu, nonce, await housed(gpu, home, data), header)
    if out_home is not None:
        call = partial(call, out=await housed(gpu, out_home, b"\xff" * len(expected)))
    return call, expected


async def together(calls):
    results = [None] * len(calls)

    async def one(index):
        results[index] = await outcome.acapture(calls[index])

    async with trio.open_nursery() as nursery:
        for index in range(len(calls)):
            nursery.start_soon(one, index)
    return results


async def as_bytes(gpu, result):
    return result if isinstance(result, bytes) else await contents(gpu, result)


async def check_together(gpu, cases):
    """Returns how many launches and syncs they took."""
    before = gpu.statistics()
    results = await together([call for call, _ in cases])
    after = gpu.statistics()
    assert after.checkpoints - before.checkpoints == len(cases)
    for result, (_, expected) in zip(results, cases, strict=True):
        assert await as_bytes(gpu, result.unwrap()) == expected
    return after.launches - before.launches, after.syncs - before.syncs


@pytest.fixture
async def warm(gpu):
    await check_together(gpu, [await make_call(gpu, 0, kind) for kind in KINDS])
    return gpu


async def start_in_order(nursery, *calls):
    for call in calls:
        nursery.start_soon(call)
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()


async def lend(gpu):
    await gpu.run_sync(len, "")
    gpu._stream.external.share()  # as that call does on a GPU


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("lent", [False, True])
async def test_a_crowd_takes_a_few_launches_and_one_sync(warm, home, lent):
    if lent:
        await lend(warm)
    cases = [await make_call(warm, seed, home=home) for seed in range(200)]
    await check_together(warm, cases)  # the pools grow
    launches, syncs = await check_together(warm, cases)
    assert launches <= 3 * len(KINDS)  # an empty message is never pinned, and so goes separately
    assert syncs == 1


async def test_every_mix_of_homes(warm):
    homes = [(home, out_home) for home in HOMES for out_home in [None, *HOMES]]
    cases = [await make_call(warm, n, None, *homes[n % len(homes)]) for n in range(240)]
    await check_together(warm, cases)


async def test_the_longest_messages_that_share(warm):
    sizes = [_small.MOST_BYTES - 1, _small.MOST_BYTES]
    cases = [await make_call(warm, n, kind, lengths=sizes) for n, kind in enumerate(KINDS * 3)]
    await check_together(warm, cases)
    assert (await check_together(warm, cases))[0] <= len(KINDS) + 1


async def test_more_calls_than_a_table_or_the_staging_holds(gpu_device, monkeypatch):
    monkeypatch.setattr(_small, "CAPACITY", 16)
    limit_staging(monkeypatch, 32 << 10)
    async with trio_gpu.open_gpu_executor(gpu_device) as gpu:
        await check_together(gpu, [await make_call(gpu, seed) for seed in range(300)])


async def test_a_crowd_under_a_memory_limit(gpu_device):
    async with trio_gpu.open_gpu_executor(gpu_device, memory_limit=16 << 10) as gpu:
        cases = [await make_call(gpu, seed, lengths=[1000]) for seed in range(150)]
        await check_together(gpu, cases)
        assert gpu.statistics().device_bytes == gpu.statistics().pinned_bytes == 0


async def test_other_work_does_not_part_calls_on_host_data(warm):
    """Nor does a stream that has been lent."""
    await lend(warm)
    scrap = await warm.empty(1, np.uint8)
    cases = [await make_call(warm, seed, "sha256") for seed in range(100)]
    calls = [call for call, _ in cases] + [partial(warm.to_device, 1, out=scrap)] * 100
    await together(calls)
    before = warm.statistics().launches
    results = await together(calls)
    assert warm.statistics().launches - before <= 3
    assert [result.unwrap() for result in results[:100]] == [digest for _, digest in cases]


async def test_calls_share_although_each_task_first_uploads_its_data(warm):
    async def job(message):
        return await crypto.sha256(warm, await warm.to_device(message))

    messages = [noise(1000, seed) for seed in range(40)]
    cases = [(partial(job, message), hashlib.sha256(message).digest()) for message in messages]
    await check_together(warm, cases)  # The pools grow to hold all of them at once.
    launches, _ = await check_together(warm, cases)
    assert launches <= 4


async def test_a_bad_tag_or_a_bad_argument_reaches_only_its_caller(warm):
    cipher, out = crypto.AESGCM(KEY), bytearray(b"\xff" * 100)
    cases = [await make_call(warm, seed, "decrypt") for seed in range(20)]
    bad = [
        partial(cipher.decrypt, warm, NONCE, flip(seal(noise(100)), 807), out=out),
        partial(cipher.decrypt, warm, b"short", seal(b"")),
        partial(crypto.aes_ctr, warm, KEY, COUNTER, bytes(10), out=bytearray(9)),
    ]
    results = await together([call for call, _ in cases] + bad)
    assert [result.unwrap() for result in results[:20]] == [plain for _, plain in cases]
    errors = [type(result.error) for result in results[20:]]
    assert errors == [crypto.InvalidTag, ValueError, ValueError]
    assert not any(out)


@pytest.mark.parametrize("home", ["pinned", "device"])
@pytest.mark.parametrize("lent", [False, True])
async def test_calls_keep_their_places_in_the_order(warm, home, lent):
    """Each reads what the one before wrote, or overwrites what it read."""
    if lent:
        await lend(warm)
    plain, other = noise(3000), noise(16, "other")
    data, copy = await housed(warm, home, plain), await housed(warm, home, bytes(3000))
    digests = {}

    async def digest(name, array):
        digests[name] = await crypto.sha256(warm, array)

    async with trio.open_nursery() as nursery:
        with hold(warm):
            await start_in_order(
                nursery,
                warm.synchronize,
                partial(digest, "plain", data),
                partial(crypto.aes_ctr, warm, KEY, COUNTER, data, out=data),
                partial(digest, "once", data[5:]),
                partial(crypto.aes_ctr, warm, other, COUNTER, data, out=copy),
                partial(crypto.aes_ctr, warm, KEY, COUNTER, plain[:7], out=copy[2993:]),
                partial(digest, "twice", copy),
            )
            await trio.testing.wait_all_tasks_blocked()
            assert not digests
    twice = ctr(ctr(plain), key=other)[:2993] + ctr(plain[:7])
    messages = {"plain": plain, "once": ctr(plain)[5:], "twice": twice}
    assert digests == {name: hashlib.sha256(each).digest() for name, each in messages.items()}


@pytest.mark.parametrize("seed", range(8))
async def test_calls_of_one_round_act_in_the_order_that_they_were_queued(warm, seed, monkeypatch):
    """They all use parts of one array, and other ops come between them."""
    # A call's first checkpoint would shuffle them, and the test could not know that order.
    monkeypatch.setattr(library, "checkpoint", trio.lowlevel.checkpoint_if_cancelled)
    rng, expected = random.Random(seed), bytearray(noise(2048))
    data = await warm.to_device(bytes(expected))

    async def act(number):
        start, size = 128 * rng.randrange(14), rng.choice([1, 128, 256])
        span, kind = (
            slice(start, start + size),
            rng.choice(["hash", "hash", "xor", "xor", "launch"]),
        )
        if kind == "hash":
            digest = hashlib.sha256(expected[span]).digest()
            assert await crypto.sha256(warm, data[span]) == digest
        elif kind == "xor":
            key = noise(16, number)
            expected[span] = ctr(bytes(expected[span]), key=key)
            await crypto.aes_ctr(warm, key, COUNTER, data[span], out=data[span])
        else:
            expected[span] = bytes((byte + 1) % 256 for byte in expected[span])
            warm.launch_nowait(add, data[span], np.uint8(1), grid=1, block=256)

    await warm.prepare(add, data, np.uint8(1))
    for result in await together([partial(act, number) for number in range(60)]):
        result.unwrap()
    assert await contents(warm, data) == expected


async def test_host_data_is_read_when_the_call_is_made(warm):
    data = bytearray(noise(500))
    async with trio.open_nursery() as nursery:
        with hold(warm):
            results = []

            async def call():
                results.append(await crypto.aes_ctr(warm, KEY, COUNTER, data))

            nursery.start_soon(call)
            nursery.start_soon(call)
            await trio.testing.wait_all_tasks_blocked()
            data[:] = bytes(500)
    assert results == [ctr(noise(500))] * 2


@pytest.mark.parametrize("home", ["ordinary", "device"])
@pytest.mark.parametrize("kind", KINDS)
async def test_cancelling_some_at_any_step_disturbs_no_other(warm, kind, home):
    """Half of the others are of the same kind, and so share a launch with the cancelled ones."""
    for rounds in range(12):
        kept = [await make_call(warm, n, kind if n % 2 else None, home) for n in range(12)]
        doomed = [await make_call(warm, n, kind, home, "ordinary") for n in range(20, 26)]
        outs = [(call.keywords["out"], good) for call, good in doomed if "out" in call.keywords]

        async def finish_or_be_cancelled(call, expected):
            assert await as_bytes(warm, await call()) == expected

        async def cancel_them(doomed=doomed, outs=outs, rounds=rounds):
            async with trio.open_nursery() as nursery:
                for case in doomed:
                    nursery.start_soon(finish_or_be_cancelled, *case)
                for _ in range(rounds):
                    await trio.lowlevel.checkpoint()
                nursery.cancel_scope.cancel()
            return [bytes(out) for out, _ in outs]

        *results, left = await together([call for call, _ in kept] + [cancel_them])
        for result, (_, expected) in zip(results, kept, strict=True):
            assert await as_bytes(warm, result.unwrap()) == expected
        await warm.synchronize()
        for seen, (out, expected) in zip(left.unwrap(), outs, strict=True):
            assert seen == out
            assert seen in (expected, b"\xff" * len(expected))


@pytest.fixture
def tables(monkeypatch):
    """Views of each table's memory, which do not keep it in use."""
    views = []

    class Noted(_small.CallTable):
        def __init__(self, owner, address, nbytes):
            super().__init__(owner, address, nbytes)
            views.append(array_at(address, (nbytes,), np.uint8))
            views[-1][:] = 0  # whatever the pool held before

    monkeypatch.setattr(_small, "CallTable", Noted)
    return views


@pytest.mark.parametrize("kind", ["encrypt", "blake3"])
@pytest.mark.parametrize("ending", ["result", "cancellation", "fault"])
async def test_no_key_is_left_in_pooled_memory(gpu_device, tables, ending, kind):
    if ending == "fault" and gpu_device != "cpu":
        pytest.skip("a fault would end CUDA for the process")
    key, errors = noise(32, "key"), []

    async def call(gpu):
        try:
            if kind == "blake3":
                await crypto.blake3(gpu, b"message", key=key)
            else:
                await crypto.AESGCM(key).encrypt(gpu, NONCE, b"message")
        except BaseException as error:
            errors.append(error)  # with its frames
            raise

    async def crowd():
        async with trio_gpu.open_gpu_executor(gpu_device) as gpu, trio.open_nursery() as nursery:
            await call(gpu)
            tables.clear()
            with hold(gpu):
                for _ in range(5):
                    nursery.start_soon(call, gpu)
                await trio.testing.wait_all_tasks_blocked()
                assert sum(view.tobytes().count(key) for view in tables) == 5
                if ending == "cancellation":
                    nursery.cancel_scope.cancel()
                elif ending == "fault":
                    inject_fault(gpu)

    result = await outcome.acapture(crowd)
    assert isinstance(result, outcome.Error) == (ending == "fault")
    assert len(errors) == (0 if ending == "result" else 5)
    assert not any(key in view.tobytes() for view in tables)


async def test_a_launch_that_another_thread_is_submitting_is_not_joined(warm, monkeypatch):
    """As when an array is exported there. The call must then have a launch of its own."""
    state, data = warm._stream.state, await warm.to_device(noise(100))

    class ExportedFirst(_small.CallTable):
        def add(self, *args):
            thread = threading.Thread(target=state.submit)
            thread.start()
            thread.join()
            if self.count:
                assert state.buffer.taken < len(state.buffer.records)
            super().add(*args)

    monkeypatch.setattr(_small, "CallTable", ExportedFirst)
    results = await together([partial(crypto.sha256, warm, data)] * 20)
    assert {result.unwrap() for result in results} == {hashlib.sha256(noise(100)).digest()}


async def test_a_timeline_shows_the_shared_launch(gpu_device):
    timeline = trio_gpu.Timeline()
    async with trio_gpu.open_gpu_executor(gpu_device, timeline=timeline) as gpu:
        cases = [await make_call(gpu, seed, "sha256") for seed in range(20)]
        await check_together(gpu, cases)
        timeline._recording.take()
        launches, _ = await check_together(gpu, cases)
    kernels = [span.label for span in timeline._recording.take().spans if span.kind == "kernel"]
    assert kernels == ["shared_sha256"] * launches


async def test_a_capture_refuses_them(warm):
    data = await warm.to_device(noise(100))
    with pytest.raises(RuntimeError, match="cannot be captured"):
        await warm.capture(crypto.sha256, data)
