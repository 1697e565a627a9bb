"""The commands that setup.py gives the compiler, under `-j4` and a user's flags. Nothing is compiled: a
stand-in records them, and the real compiler is then asked what they would mean."""

import os
import shutil
import subprocess
import sys

import native_builds
import pytest
from places import ROOT

from freesam.kernels.cpu.native.variants import VARIANTS

NATIVE = "freesam/kernels/cpu/native"
RECORDER = """#!/bin/sh
for argument; do [ "$last" = -o ] && output=$argument; last=$argument; done
printf '%s\\n' "$@" > "$output"
"""
USERS_FLAGS = {
    "none": "",
    "native": "-march=native",
    "explicit": "-mavx512f -mavx512vl -mbmi2 -mfpmath=387",
    "fast-math": "-ffast-math",
    "Ofast": "-Ofast",
    "parts of fast-math": "-funsafe-math-optimizations -ffinite-math-only",
}


@pytest.fixture(scope="module", params=USERS_FLAGS)
def commands(request, tmp_path_factory):
    """For each variant, the arguments of its link, and of the compilations that made the linked objects."""
    native_builds.compiler()
    pytest.importorskip("setuptools")
    folder = tmp_path_factory.mktemp("build")
    shutil.copy(ROOT / "setup.py", folder)
    shutil.copytree(ROOT / NATIVE, folder / NATIVE, ignore=shutil.ignore_patterns("*.so"))
    recorder = folder / "recorder"
    recorder.write_text(RECORDER)
    recorder.chmod(0o755)
    environment = dict.fromkeys(["CC", "CXX"], str(recorder))
    environment |= dict.fromkeys(["LDSHARED", "LDCXXSHARED"], f"{recorder} -shared")
    flags = f"{USERS_FLAGS[request.param]} -DUSERS_OWN"
    environment |= dict.fromkeys(["CFLAGS", "CXXFLAGS", "CPPFLAGS", "LDFLAGS"], flags)
    line = [sys.executable, "setup.py", "build_ext", "-j4", "--build-lib", "lib"]
    subprocess.run(line, cwd=folder, env=os.environ | environment, check=True, capture_output=True)
    found = {}
    for name in VARIANTS:
        link = (folder / "lib" / NATIVE / f"_{name}.abi3.so").read_text().splitlines()
        found[name] = link, [(folder / x).read_text().splitlines() for x in link if x.endswith(".o")]
    return found


def ask_compiler(arguments, *question):
    flags = [x for x in arguments if x.startswith("-") and x not in ("-c", "-o")]
    line = [native_builds.compiler(), *flags, *question, "-x", "c++", os.devnull]
    result = subprocess.run(line, check=True, capture_output=True, text=True)
    return result.stdout + result.stderr


def test_no_object_file_is_shared(commands):
    objects = [x for link, _ in commands.values() for x in link if x.endswith(".o")]
    assert len(set(objects)) == len(VARIANTS) * len(list(ROOT.glob(f"{NATIVE}/src/*.cpp")))


def test_each_library_gets_its_own_instructions_and_exact_arithmetic(commands):
    def macros(arguments):
        """Those that name an instruction set, a variant or a mode of arithmetic."""
        words = ("AVX", "AMX", "BMI", "FMA", "FREESAM", "MATH", "IEC_559", "FLT_EVAL", "USERS_OWN")
        return {x for x in ask_compiler(arguments, "-dM", "-E").splitlines() if any(w in x for w in words)}

    for name, (_, compilations) in commands.items():
        plain = ["-std=c++17", "-march=x86-64", "-fno-math-errno", "-DUSERS_OWN"]
        assert macros(compilations[0]) == macros([*plain, *VARIANTS[name].defines, *VARIANTS[name].flags])


def test_loading_a_library_does_not_flush_denormals(commands):
    for link, _ in commands.values():
        plan = ask_compiler(link, "-###")
        assert "crtend" in plan and "crtfastmath" not in plan
