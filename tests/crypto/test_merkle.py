"""`merkle_root` against the recursive definition in RFC 9162."""

import pytest

from trio_gpu import crypto
from trio_gpu.crypto import _sha256

from .hashing import contents, housed, misaligned, noise, split, tree_hash


async def test_every_shape_of_small_tree(gpu):
    for count in [*range(35), 255, 256, 257, 511, 513, 1000]:
        data = noise(count * 5)
        assert await crypto.merkle_root(gpu, data, 5) == tree_hash(split(data, 5)), count


@pytest.mark.parametrize("shift", range(16))
async def test_the_leaf_tag_at_every_alignment(gpu, shift):
    data = await misaligned(gpu, noise(700), shift)
    for chunk_size in 1, 15, 16, 54, 55, 62, 63, 64, 65, 118, 119, 127, 128, 699, 701:
        expected = tree_hash(split(noise(700), chunk_size))
        assert await crypto.merkle_root(gpu, data, chunk_size) == expected, chunk_size


@pytest.mark.parametrize("home", ["ordinary", "pinned", "device"])
async def test_the_default_chunk_size_and_that_the_data_is_left_alone(gpu, home):
    raw = noise(9 * 4096 + 1)
    data = await housed(gpu, home, raw)
    assert await crypto.merkle_root(gpu, data) == tree_hash(split(raw, 4096))
    assert await contents(gpu, data) == raw


@pytest.mark.parametrize("home", ["ordinary", "pinned", "device"])
@pytest.mark.parametrize("chunk_size", [7, 100, 400, 512, 513, 2000])
async def test_pieces_build_the_same_tree(gpu, monkeypatch, home, chunk_size):
    monkeypatch.setattr(_sha256, "MAX_PIECE_BYTES", 512)
    monkeypatch.setattr(_sha256, "SLICE_BYTES", 512)
    data = await housed(gpu, home, noise(5001))
    expected = tree_hash(split(noise(5001), chunk_size))
    assert await crypto.merkle_root(gpu, data, chunk_size) == expected
