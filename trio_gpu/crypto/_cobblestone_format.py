"""The layout and the key derivation of C2SP's chunked encryption (c2sp.org/chunked-encryption).

    salt | commitment | chunk 0, its tag | chunk 1, its tag | ... | a short chunk, its tag

Only the last chunk is short, so a message that has lost whole chunks has an impossible length, and
one that has lost part of a chunk ends in a wrong tag.
"""

from __future__ import annotations

import hmac
import struct

import numpy as np

from ._inputs import Key
from ._kernels.cobblestone import CHUNK_BYTES, NONCE_BYTES
from ._kernels.gcm import TAG_BYTES

SALT_BYTES = 24
COMMITMENT_BYTES = 32
HEADER_BYTES = SALT_BYTES + COMMITMENT_BYTES
SEALED_CHUNK_BYTES = CHUNK_BYTES + TAG_BYTES
LONGEST_PLAINTEXT = 2**38 * CHUNK_BYTES - 1


def chunk_count(size: int) -> int:
    """For a plaintext of `size` bytes. If that fills its chunks, an empty one follows."""
    return size // CHUNK_BYTES + 1


def sealed_size(size: int) -> int:
    return HEADER_BYTES + size + TAG_BYTES * chunk_count(size)


def plain_size(sealed: int) -> int | None:
    """None if no plaintext gives a message of that size."""
    whole, rest = divmod(sealed - HEADER_BYTES - TAG_BYTES, SEALED_CHUNK_BYTES)
    size = whole * CHUNK_BYTES + rest
    return size if rest < CHUNK_BYTES and 0 <= size <= LONGEST_PLAINTEXT else None


def chunks_touched(wanted: range, size: int) -> range:
    """A range that reaches the end includes the last chunk, which alone proves it to be the end."""
    first = wanted.start // CHUNK_BYTES
    if wanted.stop == size:
        return range(first, chunk_count(size))
    return range(first, -(-wanted.stop // CHUNK_BYTES) if wanted else first)


def plain_span(chunks: range, size: int) -> slice:
    return slice(chunks.start * CHUNK_BYTES, min(chunks.stop * CHUNK_BYTES, size))


def sealed_span(chunks: range, size: int) -> slice:
    """Where the chunks lie with their tags, in the message of a plaintext of `size` bytes."""
    start, stop = (HEADER_BYTES + n * SEALED_CHUNK_BYTES for n in (chunks.start, chunks.stop))
    return slice(start, min(stop, sealed_size(size)))


class MessageKeys:
    """What is derived for one message. Like the key, the base nonce is a kernel parameter."""

    def __init__(self, key: bytes, salt: bytes, context: bytes) -> None:
        aead = f"AEAD_AES_{8 * len(key)}_GCM".encode()
        info = b"c2sp.org/chunked-encryption@v1+" + aead + b"\0" + salt + context
        # HKDF-Expand (RFC 5869, section 2.3). Two blocks are enough for either size of key.
        first = hmac.digest(key, info + b"\1", "sha512")
        derived = first + hmac.digest(key, first + info + b"\2", "sha512")
        aes_key, *nonce, commitment = struct.unpack_from(
            f">{len(key)}s{NONCE_BYTES // 4}I{COMMITMENT_BYTES}s", derived
        )
        self.key = Key(aes_key)
        self.base_nonce = tuple(map(np.uint32, nonce))
        self.header: bytes = salt + commitment
