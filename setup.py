"""Builds the CPU kernels. Without a compiler, or off Linux on x86-64, the install goes on without them."""

import platform
import runpy
import sys
from glob import glob

from setuptools import Extension, setup

FOLDER = "freesam/kernels/cpu/native"
variants = runpy.run_path(f"{FOLDER}/variants.py")
libraries = [
    Extension(
        f"{FOLDER.replace('/', '.')}._{name}",
        sorted(glob(f"{FOLDER}/src/*.cpp")),
        depends=sorted(glob(f"{FOLDER}/src/*.h")),
        extra_compile_args=[*variants["FLAGS"], *variant.defines, *variant.flags],
        extra_link_args=["-fopenmp"],
        optional=True,
        py_limited_api=True,  # they use nothing of Python's, and are opened with ctypes
    )
    for name, variant in variants["VARIANTS"].items()
    if sys.platform == "linux" and platform.machine() == "x86_64"
]
setup(ext_modules=libraries, options={"bdist_wheel": {"py_limited_api": "cp311"}})
