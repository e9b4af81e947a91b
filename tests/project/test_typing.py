"""What a user's strict type check sees."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.common import environment

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
#: Cython's own names; constants that a module imports, which stubtest takes for its own; and
#: classes that take no arguments, for which Cython writes no signature.
NOT_IN_STUBS = r"""
.*\.__(test|pyx_\w+)__
.*\.(NARROW_FLOATS|NARROW_FLOAT_TYPES|NOTIFY|WAIT_STREAM)
.*\.stream_state\.SHALLOW
.*\.(Claims|HostView|Layout)\.__init__
"""
RESULT_TYPES = """
from typing import assert_type

import trio_gpu


async def number(gpu: trio_gpu.GpuContext) -> int:
    return 1


async def text(gpu: trio_gpu.GpuContext) -> str:
    return ""


async def lengths(items: list[str]) -> list[int | ValueError]:
    return [len(item) for item in items]


async def check(gpu: trio_gpu.GpuContext) -> None:
    assert_type(await gpu.gather(number, lambda gpu: text(gpu)), tuple[int, str])
    assert_type(await gpu.gather(*[number] * 9), tuple[int, ...])
    assert_type(await gpu.run_sync(len, "abc"), int)
    async with trio_gpu.open_batcher(lengths, max_size=8) as batcher:
        assert_type(await batcher.submit("abc"), int)
"""


def test_result_types_and_an_example_from_the_manual(tmp_path):
    pytest.importorskip("mypy")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/crypto.md").read_text(), re.DOTALL)
    (tmp_path / "example.py").write_text(example[1])
    (tmp_path / "result_types.py").write_text(RESULT_TYPES)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "."],
        cwd=tmp_path,
        env=os.environ | {"MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout


def test_each_compiled_module_has_a_stub_that_agrees_with_it(tmp_path):
    pytest.importorskip("mypy")
    sources = [path.relative_to(ROOT) for path in (ROOT / "trio_gpu").rglob("*.pyx")]
    assert [path for path in sources if not (ROOT / path).with_suffix(".pyi").exists()] == []
    modules = [".".join(path.with_suffix("").parts) for path in sources]
    (tmp_path / "allowed.txt").write_text(NOT_IN_STUBS)
    # `make lint` checks the Python that the stubs import, and following that would take a minute.
    (tmp_path / "mypy.ini").write_text("[mypy]\nfollow_imports = skip\n")
    options = ["--concise", "--mypy-config-file=mypy.ini", "--allowlist=allowed.txt"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy.stubtest", *options, "--ignore-unused-allowlist", *modules],
        cwd=tmp_path,
        env=environment(MYPYPATH=str(ROOT)),
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stdout + done.stderr
