"""What the cipher tests compare with: OpenSSL, through `cryptography`."""

from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from .hashing import noise

KEY, NONCE, COUNTER = noise(16, "key"), noise(12, "nonce"), noise(16, "counter")
HOMES = ["ordinary", "pinned", "device"]

#: Around a block, 1, 2 and 5 rows of 32 blocks, and 1, 2, 8 and 32 groups of 256.
LENGTHS = [0, 2, 7] + [
    edge + step
    for edge in (16, 512, 1024, 2560, 4096, 8192, 32768, 131072)
    for step in (-15, -1, 0, 1)
]


def ctr(data, counter=COUNTER, key=KEY):
    return Cipher(algorithms.AES(key), modes.CTR(counter)).encryptor().update(data)


def seal(data, associated=None, nonce=NONCE, key=KEY):
    return AESGCM(key).encrypt(nonce, data, associated)


def flip(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def encrypt_block(block):
    return ctr(bytes(16), block)


def field_product(x, y):
    """SP 800-38D, algorithm 1, on blocks as big-endian numbers."""
    z = 0
    for bit in reversed(range(128)):
        if x >> bit & 1:
            z ^= y
        y = y >> 1 ^ (0xE1 << 120 if y & 1 else 0)
    return z


def nonce_for(first_counter):
    """The 16-byte nonce whose J0 under `KEY` is the given block."""
    # J0 = (nonce * H + 128) * H, and 1/H = H^2 * H^4 * ... * H^(2^127).
    square, inverse = int.from_bytes(encrypt_block(bytes(16))), 1 << 127
    for _ in range(127):
        square = field_product(square, square)
        inverse = field_product(inverse, square)
    nonce = field_product(field_product(int.from_bytes(first_counter), inverse) ^ 128, inverse)
    return nonce.to_bytes(16)
