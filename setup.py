"""Builds the CPU kernels. Without a compiler, or off Linux on x86-64, the install goes on without them."""

import copy
import os
import platform
import re
import runpy
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDER = "freesam/kernels/cpu/native"
# Flags from CFLAGS and the like that choose instructions or change arithmetic. A later flag cannot undo them
# all: an explicit -mavx512f outlives -march, and -Ofast at the link makes loading the library flush denormals
# to zero in the whole process.
UNSAFE_FLAG = re.compile(
    r"-m(?!llvm$|64$|shstk$|(no-)?omit-leaf-frame-pointer$).+|-Ofast|-ffp-(model|contract)=.*"
    r"|-f(fast-math|unsafe-math-optimizations|associative-math|reciprocal-math|finite-math-only|approx-func)"
    r"|-f(no-signed-zeros|no-trapping-math|no-honor-.*|denormal-fp-math.*|single-precision-constant)"
)


class BuildVariants(build_ext):
    def build_extensions(self) -> None:
        for name in self.compiler.executables:
            if command := getattr(self.compiler, name, None):
                self.compiler.set_executable(name, [x for x in command if not UNSAFE_FLAG.fullmatch(x)])
        super().build_extensions()

    def build_extension(self, ext: Extension) -> None:
        """The variants share their sources and may be built at once, so each gets its own object folder."""
        own = copy.copy(self)
        own.build_temp = os.path.join(self.build_temp, ext.name)
        build_ext.build_extension(own, ext)


variants = runpy.run_path(f"{FOLDER}/variants.py")
libraries = [
    Extension(
        f"{FOLDER.replace('/', '.')}._{name}",
        sorted(glob(f"{FOLDER}/src/*.cpp")),
        depends=[*sorted(glob(f"{FOLDER}/src/*.h")), f"{FOLDER}/variants.py"],
        extra_compile_args=[*variants["FLAGS"], *variant.defines, *variant.flags],
        extra_link_args=["-fopenmp"],
        optional=True,
        py_limited_api=True,  # they use nothing of Python's, and are opened with ctypes
    )
    for name, variant in variants["VARIANTS"].items()
    if sys.platform == "linux" and platform.machine() == "x86_64"
]
setup(
    ext_modules=libraries,
    cmdclass={"build_ext": BuildVariants},
    options={"bdist_wheel": {"py_limited_api": "cp311"}, "build_ext": {"parallel": os.cpu_count()}},
)
