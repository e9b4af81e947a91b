"""The demo's two jobs, with checks of their results.

`Job` is an AES-CTR task and a SHA-256 task, which can be run in three `WAYS`. `SmallCalls` is many
tasks that each encrypt or hash a small message, and so share their launches.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import numpy as np

from .. import DeviceArray, GpuContext
from . import reference

# The key, the counter and the first block of example F.5.1 in NIST SP 800-38A.
KEY = bytes.fromhex("2b7e151628aed2a6abf7158809cf4f3c")
COUNTER = bytes.fromhex("f0f1f2f3f4f5f6f7f8f9fafbfcfdfeff")
PLAIN_BLOCK = bytes.fromhex("6bc1bee22e409f96e93d7e117393172a")
CIPHER_BLOCK = bytes.fromhex("874d6191b620e3261bef6864990db6ce")

#: Bytes to encrypt and to hash, so that the two kernels take about as long. One message's SHA-256
#: keeps a single thread busy, and AES the whole device. The message must be small enough for the
#: loop to copy it. If a thread did, its task could miss the sync that the demo is there to show.
_SIZES = {"cuda": (512 << 20, 32 << 10), "cpu": (64 << 10, 128 << 10)}
_SAMPLES = 32

TASKS, MESSAGE_BYTES = 256, 1024


class WrongResult(Exception):
    """The device's answer is not the known one."""


@dataclass
class Job:
    plaintext: DeviceArray
    ciphertext: DeviceArray
    message: bytes
    digest: bytes = b""

    @classmethod
    async def create(cls, gpu: GpuContext) -> Job:
        to_encrypt, to_hash = _SIZES[gpu.device.kind]
        plaintext = await gpu.empty(to_encrypt, np.uint8)
        await gpu.to_device(PLAIN_BLOCK, out=plaintext[:16])
        filled = 16
        while filled < to_encrypt:
            await gpu.to_device(plaintext[:filled], out=plaintext[filled : 2 * filled])
            filled *= 2
        ciphertext = await gpu.empty(to_encrypt, np.uint8)
        return cls(plaintext, ciphertext, np.random.default_rng(0).bytes(to_hash))

    async def aes_task(self, gpu: GpuContext) -> None:
        await load_crypto().aes_ctr(gpu, KEY, COUNTER, self.plaintext, out=self.ciphertext)

    async def sha256_task(self, gpu: GpuContext) -> None:
        self.digest = await load_crypto().sha256(gpu, self.message)

    async def forget(self, gpu: GpuContext) -> None:
        """Clear the results, so that the next check cannot pass on those of an earlier run."""
        self.digest = b""
        await gpu.to_device(0, out=self.ciphertext)
        await gpu.synchronize()

    async def check(self, gpu: GpuContext) -> None:
        if self.digest != hashlib.sha256(self.message).digest():
            raise WrongResult(f"SHA-256 on {gpu.device.name} differs from hashlib's")
        blocks = self.ciphertext.reshape(-1, 16)
        for index in np.linspace(0, len(blocks) - 1, _SAMPLES, dtype=int).tolist():
            if (await gpu.to_host(blocks[index])).tobytes() != _expected_block(index):
                raise WrongResult(f"AES-CTR on {gpu.device.name} is wrong in block {index:,}")


@functools.cache
def load_crypto() -> ModuleType:
    """Import `crypto` late. Under numba's simulator that fails, and opening the device says why."""
    from .. import crypto

    return crypto


def _expected_block(index: int) -> bytes:
    if index == 0:
        return CIPHER_BLOCK
    counter = (int.from_bytes(COUNTER) + index).to_bytes(16)
    return reference.xor(PLAIN_BLOCK, reference.encrypt_block(KEY, counter))


async def _in_turn(gpu: GpuContext, job: Job) -> None:
    # `gather` of one is a plain call, but in a task of that name, as in the other two ways.
    await gpu.gather(job.aes_task)
    await gpu.gather(job.sha256_task)


async def _coalesced(gpu: GpuContext, job: Job) -> None:
    await gpu.gather(job.aes_task, job.sha256_task)


async def _overlapped(gpu: GpuContext, job: Job) -> None:
    await gpu.gather(job.aes_task, job.sha256_task, overlap=True)


Way = Callable[[GpuContext, Job], Awaitable[None]]

WAYS: dict[str, Way] = {
    "One after the other": _in_turn,
    "Coalesced: gather(a, b)": _coalesced,
    "Overlapped: gather(a, b, overlap=True)": _overlapped,
}


class SmallCalls:
    """Half of the tasks encrypt, each under a key of its own, and the others hash."""

    def __init__(self) -> None:
        random = np.random.default_rng(0)
        self._keys = [random.bytes(16) for _ in range(TASKS // 2)]
        self._messages = [random.bytes(MESSAGE_BYTES) for _ in range(TASKS // 2)]
        crypto, pairs = load_crypto(), zip(self._keys, self._messages, strict=True)
        self._calls: list[Callable[[GpuContext], Awaitable[bytes]]] = [
            *(partial(crypto.aes_ctr, key=k, counter=bytes(16), data=m) for k, m in pairs),
            *(partial(crypto.sha256, data=message) for message in self._messages),
        ]
        self._results: tuple[bytes, ...] = ()

    async def run(self, gpu: GpuContext) -> None:
        self._results = await gpu.gather(*self._calls)

    def check(self) -> None:
        ciphertexts, digests = self._results[: TASKS // 2], self._results[TASKS // 2 :]
        if list(digests) != [hashlib.sha256(message).digest() for message in self._messages]:
            raise WrongResult("SHA-256 in a shared launch differs from hashlib's")
        last_counter = (MESSAGE_BYTES // 16 - 1).to_bytes(16)
        for key, message, ciphertext in zip(self._keys, self._messages, ciphertexts, strict=True):
            stream = reference.encrypt_block(key, last_counter)
            if ciphertext[-16:] != reference.xor(message[-16:], stream):
                raise WrongResult("AES-CTR in a shared launch is wrong")
