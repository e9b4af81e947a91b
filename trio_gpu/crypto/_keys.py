"""What the host works out from a key, for kernels that take it as a parameter.

Every `aes_ctr` or HMAC call waits for this before its first launch. So it is written for Python's
speed, and the tests compare it with the kernels' own text, which follows the standards.
"""

from __future__ import annotations

import struct
from functools import cached_property

import numpy as np

from ._kernels.aes import LAST, SBOX, RoundKeys
from ._kernels.sha256_rounds import INITIAL_STATE, K

_WORD = 0xFFFFFFFF
#: FIPS 197's round constants.
_CONSTANTS = 0x01, 0x02, 0x04, 0x08, 0x10, 0x20, 0x40, 0x80, 0x1B, 0x36
#: Where the kernels want each half of a word. In the middle rounds the two change places.
_HALVES = np.array([n ^ (8 <= n < 8 * LAST) for n in range(8 * (LAST + 1))])


class Key:
    """An AES key. A shared launch takes it as it is, and any other takes it expanded.

    Pass this about rather than its bytes, which a report of a traceback's locals would show.
    """

    def __init__(self, secret: bytes) -> None:
        self.secret = secret

    @cached_property
    def arguments(self) -> tuple[RoundKeys, int]:
        return round_keys(self.secret)


def round_keys(key: bytes) -> tuple[RoundKeys, int]:
    """The kernels' `keys` and `rounds`. As parameters, they never lie in pooled memory."""
    # A row is the words from one that is substituted up to the next, as one number.
    rounds, width = len(key) // 4 + 6, 24 if len(key) == 24 else 16
    rows = [int.from_bytes(key[at : at + width], "little") for at in range(0, len(key), width)]
    expanded, mask, back = key, (1 << 8 * width) - 1, len(rows)
    for step in range(-((len(key) - 16 * (rounds + 1)) // width)):
        word = int.from_bytes(expanded[-4:].translate(SBOX), "little")
        if not step % back:
            word = (word >> 8 | word << 24 & _WORD) ^ _CONSTANTS[step // back]
        row = rows[step] ^ word
        row ^= row << 32  # each word takes in all those before it
        row ^= row << 64
        rows.append(row := (row ^ row << 128) & mask)
        expanded += row.to_bytes(width, "little")
    # The last round's key has a place of its own, whatever the number of rounds.
    padded = expanded[: 16 * rounds].ljust(16 * LAST, b"\0") + expanded[16 * rounds :][:16]
    return tuple(np.frombuffer(padded, "<u2").take(_HALVES).view("<u4")), rounds


def state_after(block: bytes) -> list[int]:
    """SHA-256's state after a message's first block."""
    # With a second copy of a word above it, a shift rotates the lower one.
    twice, w = 1 << 32 | 1, list(struct.unpack(">16I", block))
    for t in range(48):
        x, y = w[t + 1] * twice, w[t + 14] * twice
        sigmas = (x >> 7 ^ x >> 18 ^ x >> 35) + (y >> 17 ^ y >> 19 ^ y >> 42)
        w.append(w[t] + w[t + 9] + sigmas & _WORD)
    a, b, c, d, e, f, g, h = INITIAL_STATE
    for constant, word in zip(K, w, strict=True):
        x, y = a * twice, e * twice
        t1 = h + (y >> 6 ^ y >> 11 ^ y >> 25) + (g ^ e & (f ^ g)) + constant + word
        t2 = (x >> 2 ^ x >> 13 ^ x >> 22) + (a & b | c & (a | b))
        a, b, c, d, e, f, g, h = t1 + t2 & _WORD, a, b, c, d + t1 & _WORD, e, f, g
    return [x + y & _WORD for x, y in zip(INITIAL_STATE, (a, b, c, d, e, f, g, h), strict=True)]
