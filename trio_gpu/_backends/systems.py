"""The systems that trio_gpu runs on. Importing this on any other raises ImportError.

So does importing it from a checkout whose core has yet to be compiled, or is out of date.

The package imports it first. So it uses only the standard library, and any Python 3 can read it.
"""

import hashlib
import json
import platform
import sys
import sysconfig
from pathlib import Path

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)


def _refuse_others() -> None:
    version = sys.version_info[:2]
    if sys.platform != "linux":
        found, remedy = sys.platform, "Use a Linux machine or container, or WSL 2 on Windows."
    elif platform.machine() not in ("x86_64", "aarch64"):
        found, remedy = platform.machine(), "Use a machine with one of those processors."
    elif platform.python_implementation() != "CPython":
        found, remedy = platform.python_implementation(), "Install it for CPython."
    elif not OLDEST_PYTHON <= version <= NEWEST_PYTHON:
        found, remedy = "Python {}.{}".format(*version), "Install it for one of those versions."
    elif sysconfig.get_config_var("Py_GIL_DISABLED"):
        found, remedy = "free-threaded Python", "Install it for the ordinary build of Python."
    else:
        return
    raise ImportError(
        "trio_gpu does not run on {}. It needs Linux on x86-64 or AArch64, and CPython {}.{} to "
        "{}.{} with the GIL. {}".format(found, *OLDEST_PYTHON, *NEWEST_PYTHON, remedy)
    )


def _refuse_an_unbuilt_core() -> None:
    root, abi = Path(__file__).parents[2], sysconfig.get_config_var("SOABI")
    sources = list(root.glob("trio_gpu/*/*.p[yx][xd]"))
    modules = [each.with_suffix("." + abi + ".so") for each in sources if each.suffix == ".pyx"]
    # setup.py leaves this only where it builds in place, so an installed package has none.
    record = root / "build" / abi / "sources.json"
    if not all(module.exists() for module in modules):
        fault = "has not been compiled for this Python"
    elif record.exists() and json.loads(record.read_text()) != {
        str(each.relative_to(root)): hashlib.sha256(each.read_bytes()).hexdigest()
        for each in sources
    }:
        fault = "has changed since it was compiled"
    else:
        return
    raise ImportError(
        "trio_gpu's core in " + str(root) + " " + fault + ". In that folder, run `make run` or "
        "`pip install --editable .`. To use an installed trio_gpu, start Python in another folder."
    )


_refuse_others()
_refuse_an_unbuilt_core()
