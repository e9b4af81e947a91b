"""What the ciphers leave behind when they fail or are cancelled, and how they wait."""

from functools import partial
from itertools import count

import numpy as np
import pytest
import trio
import trio.testing

from trio_gpu import crypto, open_gpu_executor
from trio_gpu.crypto import AESGCM, InvalidTag, _gcm_pieces, _pieces
from trio_gpu.testing import hold

from .ciphers import COUNTER, HOMES, KEY, NONCE, flip, seal
from .hashing import contents, housed, noise

CIPHER = AESGCM(KEY)
PLAIN = noise(1500)
SEALED = seal(PLAIN, b"header")
FORGED = flip(SEALED, 8 * 1500)  # Only the tag is wrong, so the true plaintext is at stake.


class CancelAtStep(trio.abc.Instrument):
    def __init__(self, scope, steps):
        self.scope, self.steps = scope, steps

    def after_task_step(self, task):
        self.steps -= 1
        if self.steps < 0:
            self.scope.cancel()


async def cancelled_at(step, call):
    """Whether the call was still running after that many scheduler steps."""
    with trio.CancelScope() as scope:
        instrument = CancelAtStep(scope, step)
        trio.lowlevel.add_instrument(instrument)
        try:
            await call()
        except InvalidTag:
            pass
        finally:
            trio.lowlevel.remove_instrument(instrument)
    return scope.cancel_called


def steps():
    """Every early step, then ever fewer: polling makes the number of steps in a wait unbounded."""
    yield from range(40)
    yield from (int(40 * 1.3**n) for n in count())


async def warm_up(gpu):
    assert await CIPHER.decrypt(gpu, NONCE, await CIPHER.encrypt(gpu, NONCE, PLAIN)) == PLAIN


@pytest.mark.parametrize("out_home", HOMES)
@pytest.mark.parametrize("home", ["ordinary", "device"])
async def test_a_failed_tag_zeroes_out(gpu, pieces, home, out_home):
    out = await housed(gpu, out_home, b"\xff" * 1504)
    with pytest.raises(InvalidTag):
        await CIPHER.decrypt(gpu, NONCE, await housed(gpu, home, FORGED), b"header", out=out)
    assert await contents(gpu, out) == bytes(1500) + b"\xff" * 4


@pytest.mark.parametrize("home", HOMES)
async def test_a_cancelled_failure_releases_nothing(gpu, pieces, secrets, home):
    await warm_up(gpu)
    for step in steps():
        out = await housed(gpu, home, b"\xff" * 1500)
        call = partial(CIPHER.decrypt, gpu, NONCE, FORGED, b"header", out=out)
        cancelled = await cancelled_at(step, call)
        await gpu.synchronize()
        assert set(await contents(gpu, out)) <= {0, 0xFF}
        while secrets:
            assert not any(await contents(gpu, secrets.pop()))
        if not cancelled:
            break
    assert step > (0 if pieces == "shared" else 1)


@pytest.mark.parametrize("pieces", ["at once", "in pieces"], indirect=True)
async def test_key_material_is_wiped_however_encryption_ends(gpu, pieces, secrets):
    await warm_up(gpu)
    for step in steps():
        if not await cancelled_at(step, partial(CIPHER.encrypt, gpu, NONCE, PLAIN, b"header")):
            break
    assert len(secrets) > 3
    for array in secrets:
        assert not any(await contents(gpu, array))


@pytest.fixture
def between_passes(monkeypatch, own_launches):
    """A list of things to do once the tag of a message in pieces has been checked."""
    monkeypatch.setattr(_pieces, "PIECE_BYTES", 1024)
    actions, each_span = [], _pieces.Plan.each_span

    async def interrupted(plan, gpu, nbytes, work):
        while actions and work.__name__ == "decrypt":
            actions.pop()()
        await each_span(plan, gpu, nbytes, work)

    monkeypatch.setattr(_pieces.Plan, "each_span", interrupted)
    return actions


async def test_a_message_that_changes_between_the_passes_fails(gpu, between_passes):
    data, out = bytearray(SEALED), bytearray(1500)
    between_passes.append(partial(data.__setitem__, 0, data[0] ^ 1))
    with pytest.raises(InvalidTag):
        await CIPHER.decrypt(gpu, NONCE, data, b"header", out=out)
    assert not any(out)


@pytest.mark.parametrize("home", HOMES)
async def test_a_changed_piece_is_never_decrypted(gpu, between_passes, monkeypatch, home):
    async def cancel_instead(*args):
        scope.cancel()
        await trio.lowlevel.checkpoint()

    monkeypatch.setattr(_gcm_pieces, "clear", cancel_instead)
    data, out = bytearray(SEALED), await housed(gpu, home, b"\xff" * 1500)
    between_passes.append(partial(data.__setitem__, 1100, data[1100] ^ 1))
    with trio.CancelScope() as scope:
        await CIPHER.decrypt(gpu, NONCE, data, b"header", out=out)
    assert await contents(gpu, out) == PLAIN[:1024] + bytes(476)


async def test_both_passes_use_the_nonce_that_was_checked(gpu, between_passes):
    nonce = bytearray(NONCE)
    between_passes.append(nonce.reverse)
    assert await CIPHER.decrypt(gpu, nonce, SEALED, b"header") == PLAIN
    assert nonce != NONCE


async def test_associated_data_over_the_limit_goes_in_pieces(gpu_device):
    nonces, associated = [NONCE, COUNTER], [noise(70_000), b""]
    async with open_gpu_executor(gpu_device, memory_limit=1 << 16) as gpu:
        rows = await gpu.zeros((2, 5), np.uint8)
        sealed = await CIPHER.encrypt_many(gpu, nonces, rows, associated)
        expected = b"".join(map(seal, [bytes(5)] * 2, associated, nonces))
        assert await contents(gpu, sealed) == expected
        opened = await CIPHER.decrypt_many(gpu, nonces, sealed, associated)
        assert await contents(gpu, opened) == bytes(10)


async def test_cancelling_does_not_wait_for_the_device(gpu, pieces):
    await warm_up(gpu)
    out = np.zeros(1500, np.uint8)
    with hold(gpu):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(CIPHER.decrypt, gpu, NONCE, SEALED, b"header", out=out))
            await trio.testing.wait_all_tasks_blocked()
            assert gpu.statistics().tasks_waiting > 0
            nursery.cancel_scope.cancel()
    await gpu.synchronize()
    assert not out.any()


async def test_small_calls_are_a_checkpoint_each_and_share_one_sync(gpu):
    plain, sealed = await gpu.to_device(PLAIN), await gpu.to_device(SEALED)
    calls = [
        lambda gpu: crypto.aes_ctr(gpu, KEY, COUNTER, b""),
        lambda gpu: crypto.aes_ctr(gpu, KEY, COUNTER, PLAIN),
        lambda gpu: crypto.aes_ctr(gpu, KEY, COUNTER, plain),
        lambda gpu: CIPHER.encrypt(gpu, NONCE, PLAIN, b"header"),
        lambda gpu: CIPHER.encrypt(gpu, NONCE, plain),
        lambda gpu: CIPHER.decrypt(gpu, NONCE, SEALED, b"header"),
        lambda gpu: CIPHER.decrypt(gpu, NONCE, sealed, b"header"),
        lambda gpu: CIPHER.decrypt(gpu, NONCE, sealed, b"header", out=bytearray(1500)),
        lambda gpu: CIPHER.encrypt_many(gpu, [], []),
        lambda gpu: CIPHER.encrypt_many(gpu, [NONCE, COUNTER], [b"a", b"bc"], [b"", b"d"]),
        lambda gpu: CIPHER.decrypt_many(gpu, [NONCE] * 2, [SEALED, seal(b"")], [b"header", None]),
    ]
    for call in calls:
        before = gpu.statistics()
        await call(gpu)
        assert gpu.statistics().checkpoints - before.checkpoints == 1
    await gpu.gather(*calls)  # The pools grow to hold all of them at once.
    before = gpu.statistics()
    await gpu.gather(*calls)
    assert gpu.statistics().syncs - before.syncs == 1
