"""What pyproject.toml declares is true of the package."""

import ast
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from trio_gpu._backends import systems

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
REQUIRED = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}
#: We import these only once the user has: to take their kernels or arrays, or as pytest's plugin.
THE_USERS = {"cupy", "numba-cuda-mlir", "pytest", "pytest-trio", "torch", "triton"}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def distribution(module):
    """NVIDIA's packages share the namespace `cuda`, and numba-cuda supplies `numba.cuda`."""
    return re.sub("[._]", "-", re.match(r"numba\.cuda\b|cuda\.\w+|\w+", module)[0])


def test_all_that_the_package_imports_is_declared():
    modules = {name for path in (ROOT / "trio_gpu").rglob("*.py") for name in imported(path)}
    others = {name for name in modules if name.split(".")[0] not in sys.stdlib_module_names}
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
