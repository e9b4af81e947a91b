"""What BLAKE3 refuses, how it waits, and what it leaves behind when it ends or is cancelled."""

from functools import partial

import numpy as np
import pytest
import trio
import trio.testing

from trio_gpu import crypto
from trio_gpu.crypto import _batch
from trio_gpu.testing import hold

from .hashing import housed, noise
from .test_blake3 import KEY, digests, small_pieces  # noqa: F401
from .wiping import at_every_step, leftovers  # noqa: F401

ROWS = np.zeros((2, 40), np.uint8)


def refusals():
    def many(messages=ROWS, **options):
        return lambda gpu: crypto.blake3_many(gpu, messages, **options)

    def one(data=b"a", **options):
        return lambda gpu: crypto.blake3(gpu, data, **options)

    for call in one, many:
        yield TypeError, "encode", call("text")
        yield TypeError, "key is a str", call(key="hunter2".ljust(32))
        yield TypeError, "key must", call(key=32)
        for size in 0, 16, 31, 33, 64:
            yield ValueError, f"key is {size} bytes", call(key=(b"hunter2" * 10)[:size])
    yield TypeError, "GpuContext", lambda gpu: crypto.blake3(b"a", gpu)
    yield TypeError, "GpuContext", lambda gpu: crypto.blake3_many([b"a"], gpu)
    yield TypeError, "bytes-like", one([b"a"])
    yield TypeError, r"messages\[1\] is a str", many([b"a", "b"])
    yield ValueError, "1-D", many(b"flat")
    yield TypeError, "sequence", many([b"a"], offsets=[0, 1])
    yield ValueError, r"offsets\[2\]", many(bytes(10), offsets=[0, 5, 4, 10])
    yield ValueError, "needs 64", many(out=bytearray(63))
    yield ValueError, "read-only", many(out=bytes(64))
    yield ValueError, "rows of 64", many(out=np.zeros((2, 64), np.uint8))
    yield ValueError, "overlaps", many(out=ROWS.reshape(-1)[8:])
    large = np.zeros(_batch.ALONE_BYTES, np.uint8)
    yield ValueError, "overlaps", many([large], out=large[-32:])


@pytest.mark.parametrize(("error", "words", "call"), list(refusals()))
async def test_bad_input(gpu, error, words, call):
    before = gpu.statistics()
    with pytest.raises(error, match=words) as caught:
        await call(gpu)
    assert "hunter2" not in str(caught.value)
    assert gpu.statistics() == before
    assert await crypto.blake3(gpu, b"on") == digests([b"on"])


async def test_bad_input_on_the_device(gpu):
    memory = await gpu.zeros(256, np.uint8)
    items, before = [memory[:64], b"host", memory[100:100], memory[192:]], gpu.statistics()
    for error, words, messages, options in [
        (ValueError, "overlaps", items, {"out": memory[63:]}),
        (ValueError, "overlaps", items, {"out": memory[65:]}),
        (ValueError, "needs 128", items, {"out": memory[64:191]}),
        (TypeError, r"messages\[4\]", [*items, None], {}),
        (TypeError, "on the host", items, {"key": memory[:32]}),
    ]:
        with pytest.raises(error, match=words):
            await crypto.blake3_many(gpu, messages, **options)
        assert gpu.statistics() == before
    await crypto.blake3_many(gpu, items, out=memory[64:])
    expected = digests([bytes(64), b"host", b"", bytes(64)])
    assert (await gpu.to_host(memory[64:192])).tobytes() == expected


async def test_a_call_in_one_piece_is_a_checkpoint_and_shares_its_sync(gpu):
    arrays = [await gpu.to_device(noise(size)) for size in range(0, 30_000, 100)]
    calls = [
        lambda gpu: crypto.blake3(gpu, b""),
        lambda gpu: crypto.blake3(gpu, noise(300_000), key=KEY),
        lambda gpu: crypto.blake3(gpu, arrays[-1]),
        lambda gpu: crypto.blake3_many(gpu, []),
        lambda gpu: crypto.blake3_many(gpu, [b"a", noise(5000)]),
        lambda gpu: crypto.blake3_many(gpu, arrays),
    ]
    for call in calls:
        before = gpu.statistics()
        await call(gpu)
        assert gpu.statistics().checkpoints - before.checkpoints == 1
    await gpu.gather(*calls)  # The pools grow to hold all of them at once.
    before = gpu.statistics()
    await gpu.gather(*calls)
    assert gpu.statistics().syncs - before.syncs == 1


@pytest.mark.parametrize("home", ["ordinary", "device"])
async def test_cancelling_does_not_wait_for_the_device(gpu, small_pieces, home):  # noqa: F811
    rows, out = await housed(gpu, home, noise(20_000)), np.zeros((1, 32), np.uint8)
    call = partial(crypto.blake3_many, gpu, rows, key=KEY, offsets=[0, 20_000])
    await call()
    with hold(gpu):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(call, out=out))
            await trio.testing.wait_all_tasks_blocked()
            assert gpu.statistics().tasks_waiting > 0
            nursery.cancel_scope.cancel()
    await gpu.synchronize()
    assert not out.any()


@pytest.mark.parametrize("size", [8000, 20_000, 40_000])
async def test_a_keyed_hash_leaves_no_nodes(gpu, small_pieces, leftovers, size):  # noqa: F811
    """At once, in pieces, and in parts that are cut into pieces."""
    data, tag = await gpu.to_device(noise(size)), digests([noise(size)], KEY)
    async for _ in at_every_step(partial(crypto.blake3_many, gpu, data.reshape(1, -1), key=KEY)):
        assert await leftovers() <= {tag}


async def test_a_keyed_batch_leaves_no_nodes(gpu, leftovers):  # noqa: F811
    messages = [noise(size) for size in (10, 1025, 17_000, 300_000)]
    arrays = [await gpu.to_device(message) for message in messages]
    tags = {digests([message], KEY) for message in messages}
    await crypto.blake3_many(gpu, arrays, key=KEY)
    assert await leftovers() == tags
    # The nodes of a plain hash are no secret. That they are found shows that the search works.
    await crypto.blake3_many(gpu, arrays)
    assert len(await leftovers()) > 100
