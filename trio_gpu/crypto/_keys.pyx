"""What the host works out from a key, for kernels that take the result as parameters.

Every `aes_ctr` or HMAC call needs this before its first launch. In Python it would take longer
than the kernel takes for a megabyte.
"""

cimport cython
cimport numpy as np
from libc.stdint cimport uint32_t

import numpy

from ._kernels import aes, sha256


cdef extern from "numpy/arrayobject.h":
    object PyArray_Scalar(void* data, np.dtype dtype, void* base)


np.import_array()

cdef np.dtype WORD = numpy.dtype(numpy.uint32)
cdef bytes sbox = aes.SBOX
cdef int last_round = aes.LAST
cdef uint32_t[64] round_constants = sha256.K


cdef inline uint32_t rotr(uint32_t word, int bits) noexcept:
    return word >> bits | word << 32 - bits


cdef tuple as_parameters(uint32_t* words, int count):
    return tuple([PyArray_Scalar(&words[index], WORD, NULL) for index in range(count)])


cdef uint32_t sub_word(uint32_t word) noexcept:
    cdef const unsigned char* box = sbox
    cdef uint32_t result = 0
    cdef int shift
    for shift in range(0, 32, 8):
        result |= <uint32_t>box[word >> shift & 0xFF] << shift
    return result


@cython.cdivision(True)
def round_keys(bytes key not None):
    """The kernels' `keys` and `rounds`: FIPS 197, section 5.2, laid out as `aes._expand` does."""
    if len(key) not in (16, 24, 32):
        raise ValueError("an AES key is 16, 24 or 32 bytes long")
    cdef const unsigned char* given = key
    cdef int length = len(key) // 4, rounds = length + 6, i
    cdef uint32_t word, constant = 1
    cdef uint32_t[60] w, keys
    for i in range(4 * (rounds + 1)):
        if i < length:
            w[i] = given[4 * i] | given[4 * i + 1] << 8 | given[4 * i + 2] << 16
            w[i] |= <uint32_t>given[4 * i + 3] << 24
            continue
        word = w[i - 1]
        if i % length == 0:
            word = sub_word(rotr(word, 8)) ^ constant
            constant = constant << 1 ^ 0x11B * (constant >> 7)
        elif length == 8 and i % length == 4:
            word = sub_word(word)
        w[i] = w[i - length] ^ word
    for i in range(4, 4 * last_round):
        keys[i] = rotr(w[i], 16) if i < 4 * rounds else 0
    for i in range(4):
        keys[i], keys[4 * last_round + i] = w[i], w[4 * rounds + i]
    return as_parameters(keys, 60), rounds


def state_after(bytes block not None):
    """SHA-256's state after a message's first block: FIPS 180-4, section 6.2.2."""
    if len(block) != 64:
        raise ValueError("a block of SHA-256 is 64 bytes long")
    cdef uint32_t[64] w
    cdef uint32_t[8] state = sha256.INITIAL_STATE
    cdef uint32_t a, b, c, d, e, f, g, h, t1, t2
    cdef int t
    for t in range(16):
        w[t] = int.from_bytes(block[4 * t : 4 * t + 4], "big")
    for t in range(16, 64):
        w[t] = w[t - 16] + (rotr(w[t - 15], 7) ^ rotr(w[t - 15], 18) ^ w[t - 15] >> 3)
        w[t] += w[t - 7] + (rotr(w[t - 2], 17) ^ rotr(w[t - 2], 19) ^ w[t - 2] >> 10)
    a, b, c, d, e, f, g, h = sha256.INITIAL_STATE
    for t in range(64):
        t1 = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + (g ^ e & (f ^ g))
        t1 += round_constants[t] + w[t]
        t2 = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + (a & b | c & (a | b))
        a, b, c, d, e, f, g, h = t1 + t2, a, b, c, d + t1, e, f, g
    cdef uint32_t[8] variables = [a, b, c, d, e, f, g, h]
    for t in range(8):
        state[t] += variables[t]
    return as_parameters(state, 8)
