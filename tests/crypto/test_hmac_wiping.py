"""The running state of an HMAC that goes in slices stays on the device, and does not stay there."""

import hmac
from contextlib import suppress
from functools import partial

import pytest
import trio
import trio.testing
from support.common import ONE, bump, warm_counter

from trio_gpu import GpuContext, crypto
from trio_gpu._api.library import WipedOnError
from trio_gpu._core import limits
from trio_gpu.crypto import _sha256
from trio_gpu.testing import hold

from .hashing import contents, noise
from .wiping import at_every_step, leftovers  # noqa: F401

MESSAGE = noise(3500)
TAG = hmac.digest(b"key", MESSAGE, "sha256")


@pytest.fixture
def call(gpu, monkeypatch):
    monkeypatch.setattr(_sha256, "MAX_PIECE_BYTES", 1024)
    monkeypatch.setattr(_sha256, "SLICE_BYTES", 1024)
    return partial(crypto.hmac_sha256_many, gpu, b"key", [MESSAGE])


async def test_only_the_tag_is_left_however_it_ends(call, leftovers):  # noqa: F811
    async for _ in at_every_step(call):
        found = await leftovers()
        assert found <= {TAG}
    assert found == {TAG}


async def test_only_the_tag_passes_through_staging(call, monkeypatch):
    downloads, to_host = set(), GpuContext.to_host

    async def noting(*args, **options):
        result = await to_host(*args, **options)
        downloads.add(result.tobytes())
        return result

    monkeypatch.setattr(GpuContext, "to_host", noting)
    await call()
    assert downloads == {TAG}


@pytest.mark.parametrize("backlog_is_full", [False, True])
async def test_a_wipe_waits_only_for_a_full_backlog(gpu, monkeypatch, backlog_is_full):
    monkeypatch.setattr(limits, "BACKLOG", 4 if backlog_is_full else 10_000)
    secret, count, left = await gpu.to_device(TAG), await warm_counter(gpu), trio.Event()

    async def cancelled():
        with trio.CancelScope() as scope:
            async with WipedOnError(gpu, secret):
                scope.cancel()
                await trio.lowlevel.checkpoint()
        left.set()

    async with trio.open_nursery() as nursery:
        with hold(gpu):
            with suppress(trio.WouldBlock):
                for _ in range(1000):
                    gpu.launch_nowait(bump, count, 0, **ONE)
            nursery.start_soon(cancelled)
            await trio.testing.wait_all_tasks_blocked()
            assert left.is_set() != backlog_is_full
    assert await contents(gpu, secret) == bytes(32)
