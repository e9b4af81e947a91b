"""The host's quick work on keys gives what the kernels' text gives."""

import pytest

from trio_gpu.crypto import _keys
from trio_gpu.crypto._kernels import aes, sha256_rounds

from .hashing import noise


def samples(size):
    return [bytes(size), b"\xff" * size, *(noise(size, seed) for seed in range(100))]


@pytest.mark.parametrize("size", [16, 24, 32])
def test_round_keys(size):
    for key in samples(size):
        assert _keys.round_keys(key) == aes.round_keys(key)


def test_the_state_after_a_padded_key():
    for block in samples(64):
        assert _keys.state_after(block) == sha256_rounds.state_after(block)
