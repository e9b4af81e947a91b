"""Keep model weights encrypted until they are in device memory.

    head -c 32 /dev/urandom > key
    python examples/encrypted_checkpoint.py seal key weights.bin weights.sealed
    python examples/encrypted_checkpoint.py load key weights.sealed

A sealed file is a header, then the chunks, each followed by its tag. The file's key is derived
from the header, which has a random salt, so a chunk's number can serve as its nonce. That ties
each chunk to its file and its place, and the header says how many there must be.
"""

import argparse
import hmac
import os
import struct
import sys
from pathlib import Path

import numpy as np
import trio
from tqdm import tqdm

import trio_gpu
from trio_gpu import crypto

HEADER = struct.Struct(">8s32sQQ")  # magic, salt, plaintext size, chunk size
MAGIC = b"TRIOGPU1"
TAG = 16


class DamagedFile(Exception):
    pass


def file_cipher(key: bytes, header: bytes) -> crypto.AESGCM:
    return crypto.AESGCM(hmac.digest(key, header, "sha256"))


def chunk_starts(size: int, chunk_size: int) -> range:
    """An empty file has one chunk too, so that something vouches for its header."""
    return range(0, max(size, 1), chunk_size)


async def seal(
    gpu: trio_gpu.GpuContext, key: bytes, source: Path, target: Path, chunk_size: int
) -> None:
    size = source.stat().st_size
    header = HEADER.pack(MAGIC, os.urandom(32), size, chunk_size)
    cipher = file_cipher(key, header)
    async with (
        await trio.open_file(source, "rb") as plain,
        await trio.open_file(target, "xb") as sealed,
    ):
        await sealed.write(header)
        for number, start in enumerate(chunk_starts(size, chunk_size)):
            chunk = await plain.read(min(chunk_size, size - start))
            await sealed.write(await cipher.encrypt(gpu, number.to_bytes(12), chunk))
        if await plain.read(1) or await plain.tell() != size:
            await trio.Path(target).unlink()
            raise DamagedFile(f"{source} changed its size while it was read, or is not a file")


async def load(gpu: trio_gpu.GpuContext, key: bytes, path: Path) -> trio_gpu.DeviceArray:
    async with await trio.open_file(path, "rb") as file:
        header = await file.read(HEADER.size)
        if len(header) < HEADER.size or not header.startswith(MAGIC):
            raise DamagedFile("this is not a sealed file")
        _, _, size, chunk_size = HEADER.unpack(header)
        # Nothing has vouched for the header yet, so check it before allocating what it asks for.
        room = path.stat().st_size - HEADER.size - size
        if chunk_size == 0 or room < 0 or room != TAG * len(chunk_starts(size, chunk_size)):
            raise DamagedFile("the file has the wrong length: a chunk is missing or was added")

        cipher = file_cipher(key, header)
        weights = await gpu.empty(size, np.uint8)
        staging = await gpu.pinned_empty(min(size, chunk_size) + TAG, np.uint8)
        with tqdm(total=size, unit="B", unit_scale=True, desc="loading") as progress:
            for number, start in enumerate(chunk_starts(size, chunk_size)):
                out = weights[start : start + chunk_size]
                length = await file.readinto(staging[: out.size + TAG])
                chunk = await gpu.to_device(staging[:length])
                try:
                    await cipher.decrypt(gpu, number.to_bytes(12), chunk, out=out)
                except crypto.InvalidTag:
                    raise DamagedFile(
                        f"chunk {number} was changed or moved, or the key is wrong"
                    ) from None
                progress.update(out.size)
    return weights


async def main(args: argparse.Namespace) -> None:
    key = args.key.read_bytes()
    if len(key) < 32:
        sys.exit("the key file must hold at least 32 random bytes")
    async with trio_gpu.open_gpu_executor() as gpu:
        if args.command == "seal":
            await seal(gpu, key, args.plain, args.sealed, args.chunk_size)
        else:
            root = await crypto.merkle_root(gpu, await load(gpu, key, args.sealed))
            print("Merkle root:", root.hex())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    sealing = commands.add_parser("seal", help="encrypt a file")
    for name in "key", "plain", "sealed":
        sealing.add_argument(name, type=Path)
    sealing.add_argument("--chunk-size", type=int, default=64 << 20)
    loading = commands.add_parser("load", help="decrypt one on the device, and fingerprint it")
    for name in "key", "sealed":
        loading.add_argument(name, type=Path)
    arguments = parser.parse_args()
    if arguments.command == "seal" and not 1 <= arguments.chunk_size <= 1 << 32:
        parser.error("--chunk-size must be from 1 byte to 4 GiB")
    try:
        trio.run(main, arguments)
    except (DamagedFile, OSError) as error:
        sys.exit(f"error: {error}")
