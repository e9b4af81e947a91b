"""The systems that trio_gpu runs on. Importing this on any other raises ImportError.

The package imports it first. So it uses only the standard library, and any Python 3 can read it.
"""

import platform
import sys
import sysconfig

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


_refuse_others()
