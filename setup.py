"""Builds the compiled core. All else about the package is in pyproject.toml."""

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

core = Extension(
    "*",
    ["trio_gpu/**/*.pyx"],
    include_dirs=[numpy.get_include()],
    define_macros=[("NPY_NO_DEPRECATED_API", "NPY_2_0_API_VERSION")],
    extra_compile_args=["-O2", "-g0"],
)
setup(ext_modules=cythonize(core, build_dir="build", compiler_directives={"language_level": 3}))
