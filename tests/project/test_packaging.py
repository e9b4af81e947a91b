"""What pyproject.toml declares is true of the package."""

import ast
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from trio_gpu._backends import systems

from .test_layers import nodes

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}
#: We import these only once the user has: to take their kernels or arrays, or as pytest's plugin.
THE_USERS = {"cupy", "numba-cuda-mlir", "pytest", "pytest-trio", "torch", "triton"}


def imported(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def distribution(module):
    """NVIDIA's packages share the namespace `cuda`, and numba-cuda supplies `numba.cuda`."""
    return re.sub("[._]", "-", re.match(r"numba\.cuda\b|cuda\.\w+|\w+", module)[0])


def test_all_that_the_package_imports_is_declared():
    paths = [*(ROOT / "trio_gpu").rglob("*.py"), *(ROOT / "trio_gpu").rglob("*.pyx")]
    modules = {name for path in paths for name in imported(path)}
    standard = sys.stdlib_module_names | {"cython", "cpython", "libc"}
    others = {name for name in modules if name.split(".")[0] not in standard}
    assert {"trio", "numba.cuda"} < others
    assert set(map(distribution, others)) - THE_USERS - {"trio-gpu"} - REQUIRED.keys() == set()


@pytest.mark.parametrize("name", ["numba", "numba-cuda"])
def test_a_package_whose_private_api_is_used_has_an_upper_bound(name):
    assert "0.999" not in REQUIRED[name]


def test_without_an_extra_nothing_of_cuda_13_is_required():
    """CuPy takes the newest headers that it finds, and CUDA 12's compiler cannot read 13's."""
    nvidias = [name for name in REQUIRED if name.startswith(("nvidia-", "cuda-toolkit"))]
    assert nvidias == ["nvidia-cuda-runtime-cu12"]


def test_pip_and_the_import_accept_the_same_pythons():
    expected = [f"3.{n}" for n in range(systems.OLDEST_PYTHON[1], systems.NEWEST_PYTHON[1] + 1)]
    allowed = SpecifierSet(PROJECT["requires-python"]).filter(f"3.{n}" for n in range(30))
    assert list(allowed) == expected
    assert re.findall(r"Python :: (3\.\d+)", " ".join(PROJECT["classifiers"])) == expected


@pytest.mark.parametrize(
    ("pretence", "named"),
    [
        ("sys.platform = 'win32'", "win32"),
        ("platform.machine = lambda: 'ppc64le'", "ppc64le"),
        ("platform.python_implementation = lambda: 'PyPy'", "PyPy"),
        ("sys.version_info = (3, 10, 9)", "Python 3.10"),
        ("sys.version_info = (3, 15, 0)", "Python 3.15"),
        ("sysconfig.get_config_vars()['Py_GIL_DISABLED'] = 1", "free-threaded Python"),
    ],
)
def test_another_system_is_named_before_any_dependency_is_imported(pretence, named):
    program = f"import platform, sys, sysconfig; {pretence}; import trio_gpu"
    # With -S there is no site-packages, so importing a dependency would fail with another error.
    done = subprocess.run(
        [sys.executable, "-S", "-c", program], cwd=ROOT, capture_output=True, text=True
    )
    assert f"ImportError: trio_gpu does not run on {named}. It needs Linux" in done.stderr


@pytest.fixture
def checkout(tmp_path):
    """Our setup.py and our checks at import, around a core of two tiny modules."""
    pytest.importorskip("Cython")
    files = {
        "__init__.py": "from ._backends import systems",
        "_backends/__init__.py": "",
        "_backends/systems.py": Path(systems.__file__).read_text(),
        "_core/__init__.py": "",
        "_core/sizes.pxd": "cdef enum:\n    SIZE = 1",
        "_core/user.pyx": "from .sizes cimport SIZE\nsize = SIZE",
        "_core/other.pyx": "",
    }
    for name, text in files.items():
        (tmp_path / "trio_gpu" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "trio_gpu" / name).write_text(text)
    shutil.copy(ROOT / "setup.py", tmp_path)
    return tmp_path


def python_in(folder, *arguments, **variables):
    env = os.environ | {"CFLAGS": "-O0"} | variables
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True
    )
    return done.stdout + done.stderr


def test_the_core_is_built_again_where_it_has_changed_and_importing_says_when(checkout):
    def build():
        output = python_in(checkout, "setup.py", "build_ext", "--inplace")
        assert "error" not in output.lower().replace("-werror", ""), output
        return sorted(re.findall(r"building 'trio_gpu._core.(\w+)'", output))

    def use():
        return python_in(checkout, "-c", "from trio_gpu._core import user; print(user.size)")

    core = checkout / "trio_gpu" / "_core"
    assert re.search("ImportError: .* has not been compiled .* `make run`", use())
    assert build() == ["other", "user"]
    (core / "other.pyx").touch()
    assert use() == "1\n"

    (core / "sizes.pxd").write_text("cdef enum:\n    SIZE = 2")
    assert re.search("ImportError: .* has changed since .* `make run`", use())
    assert build() == ["user"]
    assert use() == "2\n"

    (core / "other.pyx").unlink()
    assert build() == []
    assert not list(core.glob("other.*"))


def test_without_a_compiler_the_build_says_what_to_install(checkout):
    output = python_in(checkout, "setup.py", "build_ext", CC=str(checkout / "gcc"))
    assert re.search("error: .* needs a C compiler .* `apt install build-essential`", output)


def test_without_pythons_headers_the_build_says_what_to_install(checkout):
    program = (
        "import runpy, setuptools, distutils.sysconfig as config;"
        "config.get_python_inc = lambda *args, **options: 'nowhere';"
        "runpy.run_path('setup.py', run_name='__main__')"
    )
    output = python_in(checkout, "-c", program, "build_ext")
    assert re.search(r"error: .* needs Python's headers .* `apt install python3\.\d+-dev`", output)
