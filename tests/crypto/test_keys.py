"""The host's quick work on keys gives what the kernels' text gives."""

import struct

import pytest

from trio_gpu.crypto import _keys
from trio_gpu.crypto._kernels import aes
from trio_gpu.crypto._kernels.sha256 import INITIAL_STATE, compress

from .hashing import noise


def samples(size):
    return [bytes(size), b"\xff" * size, *(noise(size, seed) for seed in range(100))]


def rotr(word, bits):
    return (word >> bits | word << 32 - bits) & 0xFFFFFFFF


def sub_word(word):
    return int.from_bytes(word.to_bytes(4).translate(aes.SBOX))


def add(*terms):
    return sum(terms) & 0xFFFFFFFF


@pytest.mark.parametrize("size", [16, 24, 32])
def test_round_keys(size):
    for key in samples(size):
        words = aes._expand(list(struct.unpack(f"<{size // 4}I", key)), sub_word, rotr)
        assert _keys.round_keys(key) == (tuple(words), {16: 10, 24: 12, 32: 14}[size])


def test_the_state_after_a_padded_key():
    for block in samples(64):
        words = struct.unpack(">16I", block)
        assert _keys.state_after(block) == tuple(compress(INITIAL_STATE, words, rotr, add))
