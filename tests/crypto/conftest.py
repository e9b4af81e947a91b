import pytest

from trio_gpu.crypto import _gcm_pieces, _pieces, _small


@pytest.fixture
def own_launches(monkeypatch):
    """Small calls go the way of large ones."""
    monkeypatch.setattr(_small, "MOST_BYTES", -1)


@pytest.fixture
def secrets(monkeypatch):
    """GCM's arrays of key material, with Cobblestone's nonces, for each piece that got so far."""
    arrays, allocate = [], _gcm_pieces.Launches.allocate

    async def noting(gpu, *args):
        launches = await allocate(gpu, *args)
        # Pooled memory holds old data, which would look like a missing wipe.
        await gpu.to_device(0, out=launches.memory)
        arrays.append(launches.memory)
        return launches

    monkeypatch.setattr(_gcm_pieces.Launches, "allocate", noting)
    return arrays


@pytest.fixture(params=["shared", "own"])
def either_launch(request):
    if request.param == "own":
        request.getfixturevalue("own_launches")
    return request.param


@pytest.fixture(params=["shared", "at once", "in pieces"])
def pieces(request, monkeypatch):
    """Each way that a message of a few KiB can go through GCM."""
    if request.param != "shared":
        request.getfixturevalue("own_launches")
    if request.param == "in pieces":
        monkeypatch.setattr(_pieces, "PIECE_BYTES", 1024)
    return request.param
