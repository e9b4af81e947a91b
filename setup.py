"""Builds the compiled core. All else about the package is in pyproject.toml.

`python setup.py build_ext --inplace` compiles the modules whose sources have changed, on all cores.
It goes by what the files hold and not by their times, which git, pip and copying all disturb.
"""

import hashlib
import json
import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import Cython
import numpy
from Cython.Build.Dependencies import create_dependency_tree, cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import PlatformError

DIRECTIVES = {
    "language_level": 3,
    # Cython's own kind of function, and its code for pickling, would double the time to compile.
    "binding": False,
    "auto_pickle": False,
    # Python's kind then needs these for `inspect.signature`, by which the stubs are checked.
    "embedsignature": True,
    "embedsignature.format": "clinic",
}
#: They come after Python's own flags, and the last of two flags wins.
FLAGS = ["-O2", "-g0", *shlex.split(os.environ.get("CFLAGS", ""))]
ABI = sysconfig.get_config_var("SOABI")


def digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


class BuildCore(build_ext):
    def finalize_options(self):
        super().finalize_options()
        self.parallel = self.parallel or len(os.sched_getaffinity(0))

    def run(self):
        if not self.inplace:
            return super().run()
        # pip would build an editable install in a temporary folder, and so from nothing each time.
        self.build_temp = self.build_lib = os.path.join("build", ABI)
        sources = {str(path): digest(path) for path in Path("trio_gpu").rglob("*.p[yx][xd]")}
        super().run()
        # By this, importing the package can tell whether the sources have changed since.
        Path(self.build_temp, "sources.json").write_text(json.dumps(sources))
        # A module whose source has gone would hide a Python file of the same name.
        for module in Path("trio_gpu").rglob(f"*.{ABI}.so"):
            if not module.with_suffix("").with_suffix(".pyx").exists():
                module.unlink()

    def build_extensions(self):
        every = self.extensions
        inputs = {each.name: self.inputs_of(each) for each in every}
        stale = [each for each in every if self.force or self.built_from(each) != inputs[each.name]]
        if not stale:
            return
        self.check_tools()
        for each in stale:
            self.record_of(each).unlink(missing_ok=True)
        translated = cythonize(
            stale,
            build_dir=self.build_temp,
            compiler_directives=DIRECTIVES,
            force=True,
            nthreads=min(self.parallel, len(stale)),
            quiet=not self.verbose,
        )
        for each, in_c in zip(stale, translated, strict=True):
            each.sources = in_c.sources
        self.extensions, self.force = stale, True
        super().build_extensions()
        self.extensions = every
        for each in stale:
            self.record_of(each).write_text(inputs[each.name])

    def inputs_of(self, extension):
        """What decides the module's code. NumPy does not: one built with any 2.x works with all."""
        files = create_dependency_tree().all_dependencies(extension.sources[0])
        sources = sorted(digest(path) for path in files if path.startswith("trio_gpu"))
        return repr([Cython.__version__, DIRECTIVES, self.compiler.compiler_so, FLAGS, sources])

    def record_of(self, extension):
        return Path(self.build_temp, f"{extension.name}.inputs")

    def built_from(self, extension):
        record, module = self.record_of(extension), Path(self.get_ext_fullpath(extension.name))
        return record.read_text() if record.exists() and module.exists() else None

    def check_tools(self):
        compiler, python = self.compiler.compiler_so[0], "python{}.{}".format(*sys.version_info)
        missing = []
        if not shutil.which(compiler):
            missing.append((f"a C compiler (`{compiler}` was not found)", "build-essential", "gcc"))
        if not any(Path(folder, "Python.h").exists() for folder in self.include_dirs):
            missing.append(("Python's headers (Python.h)", f"{python}-dev", f"{python}-devel"))
        if missing:
            things, debian, fedora = zip(*missing, strict=True)
            raise PlatformError(
                f"building trio_gpu needs {' and '.join(things)}. On Debian or Ubuntu, run "
                f"`apt install {' '.join(debian)}`; on Fedora or RHEL, `dnf install "
                f"{' '.join(fedora)}`. Or install a wheel that was built on another machine."
            )


def extension(source):
    return Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        include_dirs=[numpy.get_include()],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
        extra_compile_args=FLAGS,
    )


# Cython's worker processes may import this file.
if __name__ == "__main__":
    if sys.platform != "linux":
        sys.exit("trio_gpu needs Linux: use a Linux machine or container, or WSL 2 on Windows.")
    setup(
        ext_modules=[extension(source) for source in sorted(Path("trio_gpu").rglob("*.pyx"))],
        cmdclass={"build_ext": BuildCore},
    )
