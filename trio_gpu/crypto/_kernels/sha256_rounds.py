"""SHA-256's constants and compression function (FIPS 180-4, sections 4 to 6)."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

BLOCK_BYTES = 64
DIGEST_BYTES = 32
_MASK = 0xFFFFFFFF


def _cube_root(n: int) -> int:
    """Rounded down, by Newton's method from above."""
    root = 1 << -(-n.bit_length() // 3)
    while (better := (2 * root + n // root**2) // 3) < root:
        root = better
    return root


_PRIMES = [p for p in range(2, 312) if all(p % q for q in range(2, p))]
#: The first 32 fractional bits of the cube roots, and of the square roots, of the first primes.
K = tuple(_cube_root(p << 96) & _MASK for p in _PRIMES)
INITIAL_STATE = tuple(math.isqrt(p << 64) & _MASK for p in _PRIMES[:8])


# The caller says how words rotate and add, since kernels differ in that. In each sum the term that
# is ready last comes last, which shortens the chain of instructions that wait for each other.
Operation = Callable[..., Any]


def schedule(block: Sequence[Any], rotr: Operation, add: Operation) -> Iterator[Any]:
    """What each of the 64 rounds takes from a block of 16 words, with its constant added."""
    w = list(block)
    for t in range(64):
        if t >= 16:
            sigma0 = rotr(w[t - 15], 7) ^ rotr(w[t - 15], 18) ^ (w[t - 15] >> 3)
            sigma1 = rotr(w[t - 2], 17) ^ rotr(w[t - 2], 19) ^ (w[t - 2] >> 10)
            w.append(add(w[t - 16], sigma0, w[t - 7], sigma1))
        yield K[t] + w[t]


def rounds(
    variables: Sequence[Any], terms: Iterable[Any], rotr: Operation, add: Operation
) -> list[Any]:
    """The eight working variables after a round for each of those terms."""
    a, b, c, d, e, f, g, h = variables
    for term in terms:
        choice = g ^ (e & (f ^ g))
        majority = (a & b) | (c & (a | b))
        t1 = add(term, h, choice, rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25))
        t2 = add(majority, rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22))
        a, b, c, d, e, f, g, h = add(t2, t1), a, b, c, add(d, t1), e, f, g
    return [a, b, c, d, e, f, g, h]


def compress(
    state: Sequence[Any], block: Sequence[Any], rotr: Operation, add: Operation
) -> list[Any]:
    """The state after one more block."""
    variables = rounds(state, schedule(block, rotr, add), rotr, add)
    return [add(old, new) for old, new in zip(state, variables, strict=True)]
