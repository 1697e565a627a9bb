"""The builds of the native library that tests run on: those installed for this CPU, and emulated ones."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from filelock import FileLock

from freesam.kernels.cpu.native import library
from freesam.kernels.cpu.native.variants import FLAGS, VARIANTS

SOURCES = sorted((Path(library.__file__).parent / "src").iterdir())
SANITIZING = "FREESAM_TEST_SANITIZERS"
_SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
_WIDEST = next(iter(VARIANTS))
_INT8_ONLY = "avx512"  # its attention has assembly, which cannot be emulated


def compiler():
    if not library.runnable() or not shutil.which("g++"):
        pytest.skip("needs AVX2, Linux and g++")
    return "g++"


def compiled(name, sanitized):
    """The path of a build made for the tests. Instructions that this CPU lacks are emulated."""
    variant = VARIANTS[name]
    flags = variant.flags if name in library.runnable() else VARIANTS["avx2"].flags
    options = [*FLAGS, *variant.defines, *flags, *(_SANITIZERS if sanitized else ["-O1"]), "-Wno-psabi"]
    newest = max(file.stat().st_mtime_ns for file in SOURCES)
    folder = Path(tempfile.gettempdir()) / f"freesam-builds-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{name}-{len(options)}-{newest}.so"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            pattern = "int8.cpp" if name == _INT8_ONLY and flags != variant.flags else "*.cpp"
            sources = [file for file in SOURCES if file.match(pattern)]
            subprocess.run(
                [compiler(), *options, "-shared", "-fPIC", *sources, "-o", f"{path}.new"], check=True
            )
            os.replace(f"{path}.new", path)
    return path


def _names(sanitized):
    if sanitized:
        return ["avx2", "avx512_bf16", _WIDEST]  # between them they have all of the code
    return list(dict.fromkeys([*library.runnable(), "avx512_bf16", _WIDEST]))


@pytest.fixture(scope="session", params=_names(os.environ.get(SANITIZING)))
def build(request):
    return library.Library(request.param, _path(request.param, bool(os.environ.get(SANITIZING))))


@pytest.fixture(scope="session", params=dict.fromkeys([*_names(os.environ.get(SANITIZING)), _INT8_ONLY]))
def int8_build(request):
    return library.Library(request.param, _path(request.param, bool(os.environ.get(SANITIZING))))


def _path(name, sanitized):
    is_installed = name in library.runnable() and library.path_of(name).exists() and not sanitized
    return library.path_of(name) if is_installed else compiler() and compiled(name, sanitized)


if __name__ == "__main__":  # builds them ahead of the tests
    for sanitized in (True, False):
        for name in [*_names(sanitized), _INT8_ONLY]:
            _path(name, sanitized)
