import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from .ciphers import flip
from .hashing import contents, noise, split, tree_hash

SCRIPT = Path(__file__).parents[2] / "examples" / "encrypted_checkpoint.py"
KEY = noise(32)


@pytest.fixture(scope="module")
def example():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


async def sealed(example, gpu, folder, data, name="sealed"):
    (folder / "plain").write_bytes(data)
    await example.seal(gpu, KEY, folder / "plain", folder / name, 1000)
    return folder / name


@pytest.mark.parametrize("size", [0, 1, 2000, 3500])
async def test_round_trip(example, gpu, tmp_path, size):
    path = await sealed(example, gpu, tmp_path, noise(size))
    assert await contents(gpu, await example.load(gpu, KEY, path)) == noise(size)


async def test_damage_is_caught(example, gpu, tmp_path):
    path = await sealed(example, gpu, tmp_path, noise(3000))
    other = (await sealed(example, gpu, tmp_path, noise(3000), "other")).read_bytes()
    good = path.read_bytes()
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
    assert not (tmp_path / "sealed").exists()


def test_the_command_line(gpu_device, tmp_path):
    def run(*args):
        command = [sys.executable, SCRIPT, *args]
        env = {**os.environ, "TRIO_GPU_DEVICE": gpu_device}
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    (tmp_path / "key").write_bytes(KEY)
    (tmp_path / "plain").write_bytes(noise(10_000))
    assert run("seal", "key", "plain", "sealed", "--chunk-size=3000").returncode == 0
    loaded = run("load", "key", "sealed")
    assert tree_hash(split(noise(10_000), 4096)).hex() in loaded.stdout
    assert "100%" in loaded.stderr
