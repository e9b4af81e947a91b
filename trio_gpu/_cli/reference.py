"""AES-128 on one block, straight from FIPS 197: slow, and shares nothing with the kernels."""

from __future__ import annotations


def _double(byte: int) -> int:
    return byte << 1 ^ (0x11B if byte & 0x80 else 0)


def _sbox() -> list[int]:
    powers = [1]  # of 3, which generates the field, so that 3**-i is powers[-i]
    while len(powers) < 255:
        powers.append(powers[-1] ^ _double(powers[-1]))
    box = [0x63] * 256
    for i, power in enumerate(powers):
        x = powers[-i]
        spread = x ^ x << 1 ^ x << 2 ^ x << 3 ^ x << 4
        box[power] ^= (spread ^ spread >> 8) & 0xFF
    return box


_SBOX = _sbox()


def _next_round_key(key: bytes, constant: int) -> bytes:
    words = [_SBOX[key[13]] ^ constant, _SBOX[key[14]], _SBOX[key[15]], _SBOX[key[12]]]
    for byte in key:
        words.append(byte ^ words[-4])
    return bytes(words[4:])


def _mix_columns(state: bytes) -> bytes:
    mixed = bytearray()
    for start in range(0, 16, 4):
        column = state[start : start + 4] * 2
        for row in range(4):
            a, b, c, d = column[row : row + 4]
            mixed.append(_double(a ^ b) ^ b ^ c ^ d)
    return bytes(mixed)


def xor(a: bytes, b: bytes) -> bytes:
    return bytes(x ^ y for x, y in zip(a, b, strict=True))


def encrypt_block(key: bytes, block: bytes) -> bytes:
    state, constant = xor(block, key), 1
    for number in range(1, 11):
        key, constant = _next_round_key(key, constant), _double(constant)
        state = bytes(_SBOX[state[5 * i % 16]] for i in range(16))  # SubBytes and ShiftRows
        state = xor(_mix_columns(state) if number < 10 else state, key)
    return state
