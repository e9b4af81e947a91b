"""Reference hashes, written from the standards, and inputs for the hash tests."""

import hashlib
import random
from itertools import accumulate

import numpy as np


def noise(size, seed=0):
    return random.Random(seed).randbytes(size)


def digests(messages):
    return b"".join(hashlib.sha256(message).digest() for message in messages)


def split(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


def ragged(lengths, seed=0):
    """Messages of these lengths, then the same as one buffer and its offsets."""
    offsets = [0, *accumulate(lengths)]
    flat = noise(offsets[-1], seed)
    messages = [flat[start : start + n] for start, n in zip(offsets, lengths, strict=False)]
    return messages, flat, np.array(offsets)


def tree_hash(leaves):
    """RFC 9162, section 2.1.1."""
    if not leaves:
        return hashlib.sha256(b"").digest()
    if len(leaves) == 1:
        return hashlib.sha256(b"\x00" + leaves[0]).digest()
    k = 1
    while 2 * k < len(leaves):
        k *= 2
    return hashlib.sha256(b"\x01" + tree_hash(leaves[:k]) + tree_hash(leaves[k:])).digest()


async def misaligned(gpu, data, shift):
    """`data` on the device, `shift` bytes past an aligned address, between bytes of 0xFF."""
    return (await gpu.to_device(b"\xff" * shift + data + b"\xff" * 80))[shift : shift + len(data)]


async def housed(gpu, home, data):
    if home == "device":
        return await gpu.to_device(data)
    if home == "pinned":
        array = await gpu.pinned_empty(len(data), np.uint8)
        array[:] = np.frombuffer(data, np.uint8)
        return array
    return bytearray(data)


async def contents(gpu, array):
    return bytes(array if isinstance(array, np.ndarray | bytearray) else await gpu.to_host(array))
