"""Finds what a hash leaves in pooled memory, wherever it is cancelled."""

import numpy as np
import pytest

from trio_gpu._api import library

from .hashing import contents, split
from .test_cipher_safety import cancelled_at, steps


@pytest.fixture
def leftovers(gpu, monkeypatch):
    """Gives the 32-byte values, other than zeros, in what `empty` made since the last look.

    Uploads are left out, since they hold the call's input.
    """
    arrays, upload = [], library.upload

    async def noting(context, count, dtype=np.uint8):
        # Pooled memory holds old data, which would look like a missing wipe.
        arrays.append(await context.zeros(count, dtype))
        return arrays[-1]

    async def uploading(context, data, out):
        arrays[:] = [array for array in arrays if array is not out]
        await upload(context, data, out)

    async def collect():
        values = set()
        while arrays:
            values.update(split(await contents(gpu, arrays.pop().view(np.uint8)), 32))
        return values - {bytes(32)}

    monkeypatch.setattr(library, "empty", noting)
    monkeypatch.setattr(library, "upload", uploading)
    return collect


async def at_every_step(call):
    """Cancel the call after ever more scheduler steps, until it ends first. Yields after each."""
    await call()
    for step in steps():
        cancelled = await cancelled_at(step, call)
        yield
        if not cancelled:
            break
    assert step > 1
