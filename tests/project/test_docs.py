"""Every Python block in the README and the manual is a whole program, and runs.

A block that defines `test_` functions runs under pytest. The line before a block may say what it
needs, as in `<!-- needs: cuda, torch -->`: a GPU, or packages.

The tutorial's programs run under asyncio too, with the changes that it tells its readers to make.
"""

import re
import runpy
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import pytest
from support.common import environment

import trio_gpu
import trio_gpu.testing

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?:<!-- needs: ([^\n]*?) -->\n+)?```python\n(.*?)^```$", re.M | re.S)


def blocks():
    for page in PAGES:
        for number, match in enumerate(BLOCK.finditer(page.read_text(encoding="utf-8")), 1):
            needs = re.findall(r"[\w.]+", match[1] or "")
            marks = [pytest.mark.cuda] * ("cuda" in needs)
            packages = [need for need in needs if need != "cuda"]
            name = f"{page.name}-{number}"
            yield pytest.param(match[2], packages, id=name, marks=marks)
            if page.name == "tutorial.md":
                yield pytest.param(for_asyncio(match[2]), packages, id=f"{name}-asyncio")


def for_asyncio(source):
    source = source.replace("import trio\n", "import asyncio\n")
    source = source.replace("trio.run(main)", "asyncio.run(main())")
    return re.sub(r"^( *)\S.*  # or: ", r"\1", source, flags=re.M)


@pytest.mark.parametrize(("source", "packages"), list(blocks()))
@pytest.mark.quick_starts
def test_block(source, packages, gpu_device, tmp_path, monkeypatch):
    for package in packages:
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRIO_GPU_DEVICE", gpu_device)
    program = tmp_path / "block.py"
    program.write_text(source, encoding="utf-8")
    if re.search(r"^(async )?def test_", source, re.M):
        run_pytest(program, source)
    else:
        monkeypatch.setattr(sys, "argv", [program.name])
        runpy.run_path(str(program), run_name="__main__")


def run_pytest(program, source):
    command = [sys.executable, "-m", "pytest", "-q", program.name]
    command += ["-o", "asyncio_mode=auto" if "asyncio" in source else "trio_mode=true"]
    if not entry_points(group="pytest11", name="trio_gpu"):
        command += ["-p", "trio_gpu._pytest_plugin"]
    result = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_no_block_is_missed():
    fences = sum(page.read_text(encoding="utf-8").count("```py") for page in PAGES)
    assert sum(not block.id.endswith("-asyncio") for block in blocks()) == fences > 0


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_relative_link_resolves():
    broken = []
    for page in [*PAGES, ROOT / "examples" / "README.md"]:
        text = re.sub(r"`[^`]*`", "code", prose(page))
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", text):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {link}")
    assert broken == []


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    names = [*trio_gpu.__all__, *trio_gpu.testing.__all__]
    classes = "GpuContext", "GpuEvent", "DeviceArray", "Batcher", "Timeline"
    for cls in (getattr(trio_gpu, name) for name in classes):
        names += [name for name in dir(cls) if not name.startswith("_")]
    names += [*trio_gpu.GpuStatistics.__annotations__, *trio_gpu.DeviceInfo.__annotations__]
    assert [name for name in names if not re.search(rf"`[^`\n]*\b{name}\b", reference)] == []
