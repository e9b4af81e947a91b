import errno
import hmac
import os
import runpy
import struct
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import trio
from support.common import environment

from trio_gpu import crypto, open_gpu_executor

from . import ciphers, cobblestone
from .ciphers import flip
from .cobblestone import CHUNK, chunk_at
from .hashing import contents, noise, split, tree_hash

SCRIPT = Path(__file__).parents[2] / "examples" / "encrypted_checkpoint.py"
KEY = noise(32)
#: Sealed by release 0.1.0 in chunks of 16 bytes, with the key that follows.
VERSION_1 = bytes.fromhex(
    "5452494f4750553147be2c7fb3063627344132a275dce0a83594f5480757ebd6845cae313cf80b45"
    "000000000000001b000000000000001084281f6ed39af71a4dd5bf0ad9cfaeda41242ce01272d882"
    "1a3900a818e5d8c407359aaae12f360050bad84851a995dad461d46255543f7c2d6626"
)
#: Sealed by the example as it was at commit 09be647, with the same key.
VERSION_2 = bytes.fromhex(
    "107bb357617228cab4cd73fa22863f938e04f38771df39d632bef5aa2c54e384efcbf0741e73f90b"
    "c56974b753fcb50cd82028a28f07c8885ec8e806822d5ba850ee879579241dc6c51984837ed19af5"
    "e52f777faa12769eee962f2d6a"
)
TEXT_KEY = b"a key for tests, with its newline\n"


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


async def sealed(example, gpu, folder, data, name="sealed"):
    (folder / "plain").write_bytes(data)
    await example.seal(gpu, KEY, folder / "plain", folder / name, 10_000)
    return folder / name


def sealed_as_version_1(data, chunk_size=1000):
    header = struct.pack(">8s32sQQ", b"TRIOGPU1", os.urandom(32), len(data), chunk_size)
    key, chunks = hmac.digest(KEY, header, "sha256"), split(data, chunk_size) or [b""]
    return header + b"".join(
        ciphers.seal(chunk, nonce=number.to_bytes(12), key=key)
        for number, chunk in enumerate(chunks)
    )


@pytest.mark.parametrize("size", [0, 1, CHUNK - 1, CHUNK, 2 * CHUNK + 5])
async def test_cryptography_opens_its_files_and_it_opens_theirs(example, gpu, tmp_path, size):
    path = await sealed(example, gpu, tmp_path, noise(size))
    assert cobblestone.unseal(path.read_bytes(), KEY, b"") == noise(size)
    path.write_bytes(cobblestone.seal(noise(size), KEY, b""))
    assert await contents(gpu, await example.load(gpu, KEY, path)) == noise(size)


async def test_a_file_larger_than_the_device_is_sealed(example, gpu_device, tmp_path):
    async with open_gpu_executor(gpu_device, memory_limit=1 << 17) as gpu:
        # The first leaves no room to work in, and the second does not fit at all.
        for size in 120_000, 300_000:
            path = await sealed(example, gpu, tmp_path, noise(size), f"sealed {size}")
            assert cobblestone.unseal(path.read_bytes(), KEY, b"") == noise(size)


async def test_damage_is_caught(example, gpu, tmp_path):
    path = await sealed(example, gpu, tmp_path, noise(2 * CHUNK + 5))
    good = path.read_bytes()
    for damaged, message in [
        (flip(good, 0), "the header was changed"),
        (flip(good, 8 * chunk_at(1)), "chunk 1 is damaged"),
        (good[: chunk_at(2)], "cut short"),
        (good[: chunk_at(0)], "cut short"),
        (good + b"\n", "chunk 2 is damaged"),
        (good[:20], "not a sealed file"),
        (noise(1000), "not a sealed file"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(example.DamagedFile, match=message):
            await example.load(gpu, KEY, path)


@pytest.mark.parametrize("size", [0, 1, 2000, 3500])
async def test_version_1_files_of_any_size_open(example, gpu, tmp_path, size):
    (tmp_path / "sealed").write_bytes(sealed_as_version_1(noise(size)))
    assert await contents(gpu, await example.load(gpu, KEY, tmp_path / "sealed")) == noise(size)


async def test_damage_to_a_version_1_file_is_caught(example, gpu, tmp_path):
    path, other = tmp_path / "sealed", sealed_as_version_1(noise(3000))
    good = sealed_as_version_1(noise(3000))
    header, (a, b, c) = good[:56], split(good[56:], 1016)
    shortened = header[:40] + (2000).to_bytes(8) + header[48:]
    for parts, message in [
        ([header, a, flip(b, 99), c], "chunk 1"),
        ([header, a, c, b], "chunk 1"),
        ([header, a, b, other[-1016:]], "chunk 2"),
        ([header, a, c], "missing"),
        ([header, a, b], "missing"),
        ([good, c], "added"),
        ([shortened, a, b], "chunk 0"),
        ([header[:40], b"\xff" * 8, (1).to_bytes(8)], "wrong length"),
        ([header[:48], bytes(8), a, b, c], "wrong length"),
        ([header[:20]], "not a sealed file"),
    ]:
        path.write_bytes(b"".join(parts))
        with pytest.raises(example.DamagedFile, match=message):
            await example.load(gpu, KEY, path)


async def test_a_source_whose_size_is_not_true_is_refused(example, gpu, tmp_path):
    with pytest.raises(example.DamagedFile, match="size"):
        await example.seal(gpu, KEY, Path("/dev/zero"), tmp_path / "sealed", 1000)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("file", "plain"),
    [(VERSION_1, b"sealed by the first release"), (VERSION_2, b"sealed as Cobblestone")],
    ids=["version 1", "version 2"],
)
async def test_a_file_that_was_sealed_earlier_opens(example, gpu, tmp_path, file, plain):
    (tmp_path / "sealed").write_bytes(file)
    assert await contents(gpu, await example.load(gpu, TEXT_KEY, tmp_path / "sealed")) == plain


@pytest.mark.parametrize(
    ("key", "message"),
    [
        (TEXT_KEY + b"\n", "gained a newline .* first 34 bytes"),
        (TEXT_KEY + b" \r\n", "gained a newline .* first 34 bytes"),
        (TEXT_KEY[:-1], "lost the newline"),
        (TEXT_KEY[:-1] + b"\r\n", "CRLF"),
        (b"\xef\xbb\xbf" + TEXT_KEY, "byte order mark"),
        (KEY + b"\n", "the key is wrong"),
    ],
)
@pytest.mark.parametrize("version", [1, 2])
async def test_an_editors_change_to_the_key_is_named(example, gpu, tmp_path, key, message, version):
    (tmp_path / "sealed").write_bytes(VERSION_1 if version == 1 else VERSION_2)
    with pytest.raises(example.DamagedFile, match=message):
        await example.load(gpu, key, tmp_path / "sealed")


def before_encrypting(monkeypatch, action):
    encrypt = crypto.Cobblestone.encrypt

    async def interposed(*args, **options):
        action()
        return await encrypt(*args, **options)

    monkeypatch.setattr(crypto.Cobblestone, "encrypt", interposed)


@pytest.mark.parametrize("change", ["grows", "shrinks", "is replaced"])
async def test_a_source_that_changes_is_refused(example, gpu, tmp_path, monkeypatch, change):
    plain, read_file = tmp_path / "plain", type(gpu).read_file

    async def read_and_change(*args, **options):
        await read_file(*args, **options)
        if change == "is replaced":
            plain.unlink()
        plain.write_bytes(
            bytes({"grows": 30_001, "shrinks": 15_000, "is replaced": 30_000}[change])
        )

    monkeypatch.setattr(type(gpu), "read_file", read_and_change)
    with pytest.raises(example.DamagedFile, match="was replaced or changed its size"):
        await sealed(example, gpu, tmp_path, noise(30_000))
    assert os.listdir(tmp_path) == ["plain"]


@pytest.mark.parametrize(("size", "message"), [(10, "changed its size"), (300_000, "written to")])
async def test_a_source_too_large_for_the_device_that_changes_is_refused(
    example, gpu_device, tmp_path, monkeypatch, size, message
):
    def rewrite(bar, count):
        (tmp_path / "plain").write_bytes(bytes(size))
        os.utime(tmp_path / "plain", (0, 0))  # or both writes could fall in one tick of the clock

    monkeypatch.setitem(example.seal.__globals__, "HOST_STEP", 100_000)
    monkeypatch.setattr(example.tqdm, "update", rewrite)
    async with open_gpu_executor(gpu_device, memory_limit=1 << 17) as gpu:
        with pytest.raises(example.DamagedFile, match=message):
            await sealed(example, gpu, tmp_path, noise(300_000))
    assert os.listdir(tmp_path) == ["plain"]


async def test_a_mount_that_cannot_rename_leaves_no_file(example, gpu, tmp_path, monkeypatch):
    def refuse(draft, target):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(Path, "replace", refuse)
    with pytest.raises(OSError, match="no file can be renamed"):
        await sealed(example, gpu, tmp_path, noise(3000))
    assert os.listdir(tmp_path) == ["plain"]


async def test_a_failure_leaves_no_file(example, gpu, tmp_path, monkeypatch):
    def fail():
        assert not (tmp_path / "sealed").exists(), "SIGKILL would leave it there"
        raise OSError("the disk is full")

    before_encrypting(monkeypatch, fail)
    with pytest.raises(OSError, match="full"):
        await sealed(example, gpu, tmp_path, noise(3000))
    assert os.listdir(tmp_path) == ["plain"]


async def test_cancellation_leaves_no_file(example, gpu, tmp_path, monkeypatch):
    with trio.CancelScope() as scope:
        before_encrypting(monkeypatch, scope.cancel)
        await sealed(example, gpu, tmp_path, noise(3000))
    assert os.listdir(tmp_path) == ["plain"]


@pytest.mark.parametrize("meanwhile", [False, True])
async def test_another_file_is_never_replaced(example, gpu, tmp_path, monkeypatch, meanwhile):
    other = tmp_path / "sealed"
    if meanwhile:
        before_encrypting(monkeypatch, lambda: other.write_bytes(b"precious"))
    else:
        other.write_bytes(b"precious")
    with pytest.raises(FileExistsError):
        await sealed(example, gpu, tmp_path, noise(3000))
    assert other.read_bytes() == b"precious"
    assert sorted(os.listdir(tmp_path)) == ["plain", "sealed"]


async def test_a_pipe_is_refused_rather_than_waited_for(example, gpu, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="is a pipe"):
        await example.seal(gpu, KEY, pipe, tmp_path / "sealed", 1000)
    with pytest.raises(OSError, match="is a pipe"):
        await example.load(gpu, KEY, pipe)


SIGNALLED = """
import runpy, signal, sys, trio
from trio_gpu import crypto

async def encrypt(*args, **options):
    signal.raise_signal(signal.{name})
    if not {ignored}:
        await trio.sleep_forever()
    assert signal.getsignal(signal.{name}) is signal.SIG_IGN
    return await really_encrypt(*args, **options)

# A test run that was started in the background, or by nohup, would hand down "ignore".
usual = signal.default_int_handler if signal.{name} == signal.SIGINT else signal.SIG_DFL
signal.signal(signal.{name}, signal.SIG_IGN if {ignored} else usual)
really_encrypt, crypto.Cobblestone.encrypt = crypto.Cobblestone.encrypt, encrypt
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def seal_with_signal(device, folder, name, ignored):
    (folder / "key").write_bytes(KEY)
    program = SIGNALLED.format(name=name, ignored=ignored)
    return subprocess.run(
        [sys.executable, "-c", program, SCRIPT, "seal", "key", "key", "sealed"],
        cwd=folder,
        env=environment(TRIO_GPU_DEVICE=device),
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
@pytest.mark.quick_starts
def test_a_signal_leaves_no_file(gpu_device, tmp_path, name):
    result = seal_with_signal(gpu_device, tmp_path, name, ignored=False)
    assert (result.returncode, result.stderr.splitlines()[-1:]) == (130, ["interrupted"])
    assert os.listdir(tmp_path) == ["key"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
@pytest.mark.quick_starts
def test_an_ignored_signal_stays_ignored(gpu_device, tmp_path, name):
    result = seal_with_signal(gpu_device, tmp_path, name, ignored=True)
    assert result.returncode == 0, result.stderr
    assert cobblestone.unseal((tmp_path / "sealed").read_bytes(), KEY, b"") == KEY


@pytest.mark.quick_starts
def test_the_command_line(gpu_device, tmp_path):
    def run(*args):
        command = [sys.executable, SCRIPT, *args]
        env = environment(TRIO_GPU_DEVICE=gpu_device)
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    (tmp_path / "key").write_bytes(KEY)
    (tmp_path / "plain").write_bytes(noise(10_000))
    assert run("seal", "key", "plain", "sealed").returncode == 0
    loaded = run("load", "key", "sealed")
    assert tree_hash(split(noise(10_000), 4096)).hex() in loaded.stdout
    assert "100%" in loaded.stderr

    (tmp_path / "key").write_bytes(TEXT_KEY)
    (tmp_path / "sealed").write_bytes(VERSION_1)
    assert tree_hash([b"sealed by the first release"]).hex() in run("load", "key", "sealed").stdout
