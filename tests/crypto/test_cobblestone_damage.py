"""What Cobblestone leaves behind when a message is damaged, or the call is cancelled."""

import contextlib
from functools import partial

import cryptography.exceptions
import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_gpu.crypto import Cobblestone, InvalidTag, _cobblestone, _pieces
from trio_gpu.testing import hold

from .ciphers import HOMES, flip
from .cobblestone import CHUNK, CONTEXT, HEADER, KEY, TAG, chunk_at, seal, unseal
from .hashing import contents, housed, noise, split
from .test_cipher_safety import cancelled_at, steps
from .test_cobblestone import pieces  # noqa: F401

CIPHER = Cobblestone(KEY, CONTEXT)
PLAIN = noise(3 * CHUNK + 100)
SEALED, OTHER = seal(PLAIN), seal(PLAIN)
FULL = seal(PLAIN[: 3 * CHUNK])
FRONT, (A, B, C, LAST) = SEALED[:HEADER], split(SEALED[HEADER:], CHUNK + TAG)
#: Only the last tag is wrong, so the true plaintext of every chunk is at stake.
FORGED = flip(SEALED, 8 * len(SEALED) - 1)

#: Each with what the error must say.
DAMAGE = {
    "the salt": (flip(SEALED, 0), "header was altered"),
    "the commitment": (flip(SEALED, 8 * HEADER - 1), "header was altered"),
    "another message's header": (OTHER[:HEADER] + SEALED[HEADER:], "chunk 0 "),
    "the first byte": (flip(SEALED, 8 * HEADER), "chunk 0 "),
    "a tag in the middle": (flip(SEALED, 8 * chunk_at(2) - 1), "chunk 1 .* 16,456 to 32,856"),
    "the last byte": (flip(SEALED, 8 * (len(SEALED) - TAG) - 1), "chunk 3 "),
    "the last tag": (FORGED, "chunk 3 "),
    "the tag of an empty last chunk": (flip(FULL, 8 * len(FULL) - 1), "chunk 3 "),
    "chunks swapped": (FRONT + A + C + B + LAST, "chunk [12] "),
    "a chunk repeated": (FRONT + A + B + C + C + LAST, "chunk [34] "),
    "a chunk dropped": (FRONT + A + C + LAST, "chunk [12] "),
    "another message's chunk": (FRONT + A + B + OTHER[chunk_at(2) : chunk_at(3)] + LAST, "chunk 2"),
    "a byte less": (SEALED[:-1], "chunk 3 "),
    "a byte more": (SEALED + b"\0", "chunk 3 "),
    "cut a tag's length into a chunk": (SEALED[: chunk_at(2) + TAG], "chunk 2 "),
    "cut a byte before a chunk": (SEALED[: chunk_at(2) - 1], "chunk 1 "),
    "the message twice": (SEALED + SEALED, "chunk [3-6] "),
}
IMPOSSIBLE_LENGTHS = [0, 24, HEADER - 1, HEADER, HEADER + 15, chunk_at(1), chunk_at(3) + 15]


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("home", ["ordinary", "device"])
@pytest.mark.parametrize("kind", DAMAGE)
async def test_damage_releases_nothing(gpu, kind, home):
    damaged, cause = DAMAGE[kind]
    with pytest.raises(cryptography.exceptions.InvalidTag):
        unseal(damaged)
    data = await housed(gpu, home, damaged)
    size = len(damaged) - HEADER - TAG * len(split(damaged[HEADER:], CHUNK + TAG))
    for out_home in None, "ordinary", "device":
        out = out_home and await housed(gpu, out_home, b"\xff" * (size + 4))
        with pytest.raises(InvalidTag, match=cause) as caught:
            await CIPHER.decrypt(gpu, data, out=out)
        assert caught.value.indices == (0,)
        assert out is None or await contents(gpu, out) == bytes(size) + b"\xff" * 4


@pytest.mark.parametrize("length", IMPOSSIBLE_LENGTHS)
async def test_an_impossible_length_fails_whatever_the_range(gpu, length):
    out = bytearray(b"\xff" * len(PLAIN))
    for stop in None, 0, 1:
        with pytest.raises(InvalidTag, match="cut short"):
            await CIPHER.decrypt(gpu, SEALED[:length], stop=stop, out=out)
    assert set(out) == {0xFF}


@pytest.mark.parametrize(
    "args", [(flip(KEY, 0), CONTEXT), (KEY + KEY, CONTEXT), (KEY,), (KEY, CONTEXT + b"\0")]
)
async def test_a_wrong_key_or_context_fails_at_the_commitment(gpu, args):
    before = gpu.statistics().launches
    for stop in None, 0:
        with pytest.raises(InvalidTag, match="the key or the context is wrong"):
            await Cobblestone(*args).decrypt(gpu, SEALED, stop=stop)
    assert gpu.statistics().launches == before


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("home", ["ordinary", "device"])
@pytest.mark.parametrize("bad", range(4))
async def test_a_range_fails_if_and_only_if_it_touches_the_damage(gpu, home, bad):
    data = await housed(gpu, home, flip(SEALED, 8 * (chunk_at(bad) + 50)))
    for start, stop, touched in [
        (0, CHUNK, {0}),
        (CHUNK - 1, CHUNK + 1, {0, 1}),
        (CHUNK, 3 * CHUNK, {1, 2}),
        (100, 3 * CHUNK + 1, {0, 1, 2, 3}),
        (CHUNK + 5, CHUNK + 5, set()),
        (len(PLAIN), len(PLAIN), {3}),
    ]:
        out = await housed(gpu, home, b"\xff" * (stop - start))
        with pytest.raises(InvalidTag) if bad in touched else contextlib.nullcontext():
            await CIPHER.decrypt(gpu, data, start=start, stop=stop, out=out)
        expected = bytes(stop - start) if bad in touched else PLAIN[start:stop]
        assert await contents(gpu, out) == expected


async def test_a_range_that_reaches_the_end_checks_that_it_is_the_end(gpu):
    cut = SEALED[: chunk_at(2) + TAG]  # as long as a message of two whole chunks
    assert await CIPHER.decrypt(gpu, cut, stop=2 * CHUNK - 1) == PLAIN[: 2 * CHUNK - 1]
    with pytest.raises(InvalidTag):
        await CIPHER.decrypt(gpu, cut, stop=2 * CHUNK)


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("home", HOMES)
async def test_a_failure_in_place_leaves_zeros(gpu, home):
    room = await housed(gpu, home, FORGED)
    with pytest.raises(InvalidTag):
        await CIPHER.decrypt(gpu, room, out=room)
    assert await contents(gpu, room) == bytes(len(PLAIN)) + FORGED[len(PLAIN) :]


async def warm_up(gpu):
    assert await CIPHER.decrypt(gpu, await CIPHER.encrypt(gpu, PLAIN)) == PLAIN


@pytest.mark.usefixtures("pieces")
@pytest.mark.parametrize("home", HOMES)
async def test_a_cancelled_failure_releases_nothing(gpu, secrets, home):
    await warm_up(gpu)
    data = await housed(gpu, home, FORGED)
    for step in steps():
        out = await housed(gpu, home, b"\xff" * (len(PLAIN) - 5))
        cancelled = await cancelled_at(step, partial(CIPHER.decrypt, gpu, data, start=5, out=out))
        await gpu.synchronize()
        assert set(await contents(gpu, out)) <= {0, 0xFF}
        while secrets:
            assert not any(await contents(gpu, secrets.pop()))
        if not cancelled:
            break
    assert step > 1  # how many more rounds it takes depends on how soon the device has finished


@pytest.mark.usefixtures("pieces")
async def test_key_material_and_nonces_are_wiped_however_encryption_ends(gpu, secrets):
    await warm_up(gpu)
    made_by_cancelled_calls = 0
    for step in steps():
        before = len(secrets)
        if not await cancelled_at(step, partial(CIPHER.encrypt, gpu, PLAIN)):
            break
        made_by_cancelled_calls += len(secrets) - before
    assert made_by_cancelled_calls
    for array in secrets:
        assert not any(await contents(gpu, array))


@pytest.mark.usefixtures("pieces")
async def test_cancelling_does_not_wait_for_the_device(gpu):
    await warm_up(gpu)
    out = np.zeros(len(PLAIN), np.uint8)
    with hold(gpu):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(CIPHER.decrypt, gpu, SEALED, out=out))
            await wait_all_tasks_blocked()
            assert gpu.statistics().tasks_waiting > 0
            nursery.cancel_scope.cancel()
    await gpu.synchronize()
    assert not out.any()


@pytest.fixture
def changing(monkeypatch):
    """A message whose chunk 2 is changed after the first pass has found it authentic."""
    monkeypatch.setattr(_pieces, "PIECE_BYTES", 2 * CHUNK)
    data, decrypt_piece = bytearray(SEALED), _cobblestone._decrypt_piece

    async def after_a_change(*args):
        data[chunk_at(2)] = SEALED[chunk_at(2)] ^ 1
        return await decrypt_piece(*args)

    monkeypatch.setattr(_cobblestone, "_decrypt_piece", after_a_change)
    return data


@pytest.mark.parametrize("home", HOMES)
async def test_a_message_that_changes_between_the_passes_fails(gpu, changing, home):
    out = await housed(gpu, home, b"\xff" * len(PLAIN))
    with pytest.raises(InvalidTag, match="chunk 2 "):
        await CIPHER.decrypt(gpu, changing, out=out)
    assert await contents(gpu, out) == bytes(len(PLAIN))


@pytest.mark.parametrize("home", HOMES)
async def test_a_changed_piece_is_never_decrypted(gpu, changing, monkeypatch, home):
    async def cancel_instead(*args):
        scope.cancel()
        await trio.lowlevel.checkpoint()

    monkeypatch.setattr(_cobblestone, "clear", cancel_instead)
    out = await housed(gpu, home, b"\xff" * len(PLAIN))
    with trio.CancelScope() as scope:
        await CIPHER.decrypt(gpu, changing, out=out)
    left = await contents(gpu, out)
    assert left[: 2 * CHUNK] in (PLAIN[: 2 * CHUNK], b"\xff" * 2 * CHUNK)
    assert left[2 * CHUNK :] == bytes(CHUNK + 100)


@pytest.mark.parametrize("on_device", [False, True])
async def test_a_wrong_key_in_place_leaves_the_message_to_the_right_one(gpu, on_device):
    right, wrong = Cobblestone(bytes(16)), Cobblestone(bytes([1] * 16))
    sealed = bytearray(await right.encrypt(gpu, b"the only copy"))
    sealed = await gpu.to_device(sealed) if on_device else sealed
    with pytest.raises(InvalidTag):
        await wrong.decrypt(gpu, sealed, out=sealed)
    opened = await right.decrypt(gpu, sealed, out=sealed)
    assert bytes(await gpu.to_host(opened) if on_device else opened) == b"the only copy"
