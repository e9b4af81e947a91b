"""Keep model weights encrypted until they are in device memory.

    (umask 077; set -C; head -c 32 /dev/urandom > key)
    python examples/encrypted_checkpoint.py seal key weights.bin weights.sealed
    python examples/encrypted_checkpoint.py load key weights.sealed

A sealed file is a Cobblestone-256 message with no context, which
`cryptography.cobblestone.Cobblestone256Decryptor(key, b"")` opens too. A key file of 32 bytes is
the key itself. Of a longer one, the key is the SHA-256 of every byte, even a final newline.

A sealed file appears whole or not at all, and never replaces another. `load` also opens files of
version 1, this program's earlier format. A file too large for the device is sealed on the CPU.

sealed_model.py loads a sealed safetensors file into a PyTorch model.
"""

import argparse
import codecs
import contextlib
import hashlib
import hmac
import os
import signal
import struct
import sys
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from pathlib import Path

import numpy as np
import trio
from cryptography.cobblestone import Cobblestone256Encryptor
from tqdm import tqdm

import trio_gpu
from trio_gpu import DeviceArray, GpuContext, crypto

#: Cobblestone's sizes, in bytes.
HEADER, CHUNK, TAG = 56, 16384, 16
#: How much of a file is read between two steps of the progress bar.
STEP = 1 << 30
#: How much of it is in host memory at a time, if it is sealed on the CPU.
HOST_STEP = 4 << 20

VERSION_1_HEADER = struct.Struct(">8s32sQQ")  # magic, salt, plaintext size, chunk size
VERSION_1_MAGIC = b"TRIOGPU1"


class DamagedFile(Exception):
    pass


def cipher_key(key: bytes) -> bytes:
    return key if len(key) == 32 else hashlib.sha256(key).digest()


def cipher_for(key: bytes) -> crypto.Cobblestone:
    return crypto.Cobblestone(cipher_key(key))


def refuse_pipe(path: Path) -> None:
    if path.is_fifo():
        raise OSError(f"{path} is a pipe, whose size cannot be known: save it to a file first")


@contextlib.contextmanager
def whole_or_absent(target: Path) -> Iterator[Path]:
    """A path to write to, which becomes `target` only if the block succeeds."""
    if os.path.lexists(target):
        raise FileExistsError(f"{target} exists already: choose another name")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {target.parent}: create it")
    with tempfile.TemporaryDirectory(prefix="unfinished-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        yield draft
        target.touch(exist_ok=False)  # another program may have taken the name meanwhile
        try:
            draft.replace(target)
        except OSError as error:
            target.unlink()
            cause = f"no file can be renamed to {target} ({error.strerror})"
            raise OSError(f"{cause}: seal it in another folder, and copy it there") from None


def progress_bar(total: int) -> tqdm:
    return tqdm(total=total, unit="B", unit_scale=True, desc="reading")


async def read_into(gpu: GpuContext, path: Path, out: DeviceArray, step: int) -> None:
    with progress_bar(out.size) as progress:
        for start in range(0, out.size, step):
            part = out[start : start + step]
            await gpu.read_file(path, offset=start, nbytes=part.size, out=part)
            progress.update(part.size)


@contextlib.contextmanager
def steady_size(path: Path) -> Iterator[int]:
    """The file's size, for a block during which the file must not change."""
    before = path.stat()
    with path.open("rb") as file:
        try:
            yield before.st_size
        except ValueError:  # what read_file raises for a range past the end
            if path.stat().st_size >= before.st_size:
                raise
        after, more = path.stat(), os.pread(file.fileno(), 1, before.st_size)
    if more or after.st_size != before.st_size or not os.path.samestat(before, after):
        raise DamagedFile(f"{path} was replaced or changed its size meanwhile, or is not a file")
    if after.st_mtime_ns != before.st_mtime_ns:
        raise DamagedFile(f"{path} was written to meanwhile: try again when its writer is done")


async def seal(gpu: GpuContext, key: bytes, source: Path, target: Path, step: int = STEP) -> None:
    refuse_pipe(source)
    with whole_or_absent(target) as draft, steady_size(source) as size:
        with contextlib.suppress(trio_gpu.GpuMemoryError):
            room = await gpu.empty(HEADER + size + TAG * (size // CHUNK + 1), np.uint8)
            await read_into(gpu, source, room[:size], step)
            await gpu.write_file(draft, await cipher_for(key).encrypt(gpu, room[:size], out=room))
            return
        await trio.to_thread.run_sync(seal_on_the_cpu, key, source, size, draft)


def seal_on_the_cpu(key: bytes, source: Path, size: int, draft: Path) -> None:
    """The device would need the file mapped, and then SIGBUS would end the process if it shrank."""
    encryptor = Cobblestone256Encryptor(cipher_key(key), b"")
    with source.open("rb") as plain, draft.open("xb") as sealed, progress_bar(size) as progress:
        while piece := plain.read(min(HOST_STEP, size - plain.tell())):
            trio.from_thread.check_cancelled()
            sealed.write(encryptor.update(piece))
            progress.update(len(piece))
        sealed.write(encryptor.finalize())
        sealed.flush()
        os.fsync(sealed.fileno())


def before_editing(key: bytes) -> Iterator[tuple[bytes, str]]:
    """What a key may have been before an editor saved it, and how to get that back."""
    # A random key may itself end in such a byte, so each length is tried.
    for size in range(len(key.rstrip()), len(key))[:64]:
        yield key[:size], f"has gained a newline or spaces. Use a copy of its first {size} bytes"
    if b"\r\n" in key:
        yield key.replace(b"\r\n", b"\n"), "has had its newlines made CRLF. Use a copy with LF"
    if key.startswith(codecs.BOM_UTF8):
        yield key[3:], "has gained a byte order mark. Use a copy without its first 3 bytes"
    yield key + b"\n", "has lost the newline at its end. Use a copy that has one"


async def blame_key(key: bytes, try_key: Callable[[bytes], Awaitable[object]], other: str) -> str:
    """The key file is blamed only if undoing an editor's change really gives a key that works."""
    for earlier, change in before_editing(key):
        with contextlib.suppress(crypto.InvalidTag):
            await try_key(earlier)
            return f"since this file was sealed, the key file {change}."
    return f"the key is wrong (spaces and newlines count), or {other}"


async def load(gpu: GpuContext, key: bytes, path: Path) -> DeviceArray:
    refuse_pipe(path)
    async with await trio.open_file(path, "rb") as file:
        header = await file.read(HEADER)
    if len(header) < HEADER:
        raise DamagedFile("this is not a sealed file: it is too short")
    with steady_size(path) as size:
        loader = load_version_1 if header.startswith(VERSION_1_MAGIC) else load_cobblestone
        return await loader(gpu, key, path, header, size)


async def load_cobblestone(
    gpu: GpuContext, key: bytes, path: Path, header: bytes, file_size: int
) -> DeviceArray:
    async def try_key(key: bytes) -> None:
        # A range of no bytes touches no chunk, so any will do to follow the header.
        await cipher_for(key).decrypt(gpu, header + bytes(1 + TAG), stop=0)

    try:
        await try_key(key)
    except crypto.InvalidTag:
        other = "the header was changed, or this is not a sealed file"
        raise DamagedFile(await blame_key(key, try_key, other)) from None

    sealed = await gpu.empty(file_size, np.uint8)
    await read_into(gpu, path, sealed, STEP)
    try:
        return await cipher_for(key).decrypt(gpu, sealed, out=sealed)
    except crypto.InvalidTag as error:
        raise DamagedFile(*error.__notes__) from None


async def load_version_1(
    gpu: GpuContext, key: bytes, path: Path, header: bytes, file_size: int
) -> DeviceArray:
    """After the header come chunks of AES-GCM, each with its tag, whose nonces are their numbers.

    Their key is the HMAC-SHA-256 of the header. An empty file has one chunk too.
    """
    _, _, size, chunk_size = VERSION_1_HEADER.unpack(header)
    # Nothing has vouched for the header yet, so check it before allocating what it asks for.
    room = file_size - len(header) - size
    if chunk_size == 0 or room != TAG * -(-max(size, 1) // chunk_size):
        raise DamagedFile("the file has the wrong length: a chunk is missing or was added")

    async def open_chunk(key: bytes, number: int = 0) -> int:
        out = weights[number * chunk_size :][:chunk_size]
        offset = len(header) + number * (chunk_size + TAG)
        chunk = await gpu.read_file(path, offset=offset, nbytes=out.size + TAG)
        cipher = crypto.AESGCM(hmac.digest(key, header, "sha256"))
        await cipher.decrypt(gpu, number.to_bytes(12), chunk, out=out)
        return out.size

    weights = await gpu.empty(size, np.uint8)
    with progress_bar(size) as progress:
        for number in range(room // TAG):
            try:
                progress.update(await open_chunk(key, number))
            except crypto.InvalidTag:
                problem = f"chunk {number} was changed or moved"
                if number == 0:
                    problem = await blame_key(key, open_chunk, "the header or chunk 0 was changed")
                raise DamagedFile(problem) from None
    return weights


def read_key(path: Path) -> bytes:
    key = path.read_bytes()
    if len(key) < 32:
        raise DamagedFile(f"the key file must hold at least 32 random bytes, not {len(key)}")
    return key


async def run_command(args: argparse.Namespace, key: bytes) -> None:
    async with trio_gpu.open_gpu_executor() as gpu:
        if args.command == "seal":
            await seal(gpu, key, args.plain, args.sealed)
        else:
            root = await crypto.merkle_root(gpu, await load(gpu, key, args.sealed))
            print("Merkle root:", root.hex())


async def interrupt_on(signals: AsyncIterator[int]) -> None:
    await anext(signals)
    raise KeyboardInterrupt


async def main(args: argparse.Namespace, key: bytes) -> None:
    with contextlib.ExitStack() as receivers:
        async with trio.open_nursery() as nursery:
            # Left to themselves, these would end the process with no chance to remove an unfinished
            # file. One that is ignored, as SIGHUP is under nohup, stays so.
            for number in signal.SIGTERM, signal.SIGHUP:
                if signal.getsignal(number) is not signal.SIG_IGN:
                    signals = receivers.enter_context(trio.open_signal_receiver(number))
                    nursery.start_soon(interrupt_on, signals)
            await run_command(args, key)
            nursery.cancel_scope.cancel()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    sealing = commands.add_parser("seal", help="encrypt a file")
    for name in "key", "plain", "sealed":
        sealing.add_argument(name, type=Path)
    loading = commands.add_parser("load", help="decrypt one on the device, and fingerprint it")
    for name in "key", "sealed":
        loading.add_argument(name, type=Path)
    arguments = parser.parse_args()
    try:
        trio.run(main, arguments, read_key(arguments.key))
    except* KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(130)
    except* (DamagedFile, OSError, trio_gpu.NoGpuError, trio_gpu.GpuMemoryError) as errors:
        sys.exit(f"error: {errors.exceptions[0]}")
