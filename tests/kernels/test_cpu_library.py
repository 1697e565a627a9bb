"""Which build of the native library a machine gets, how it shares torch's threads, and the sanitizers."""

import os
import platform
import subprocess
import sys
import warnings

import native_builds
import pytest
import torch
from cpu_cases import cpu
from places import ROOT

from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels.cpu.native import library
from freesam.kernels.cpu.native.variants import VARIANTS

needs_avx2 = pytest.mark.skipif(not library.runnable(), reason="needs AVX2 and Linux")


@pytest.fixture
def machine(monkeypatch):
    monkeypatch.delenv(library.SETTING, raising=False)
    for cached in (library.choose, library._chosen):
        cached.cache_clear()
    yield monkeypatch
    for cached in (library.choose, library._chosen):
        cached.cache_clear()


def test_the_install_built_the_best_one_for_this_cpu(machine):
    native_builds.compiler()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert library.current().name == library.runnable()[0]
    assert library.runnable()[0] in dict(cpu.describe(torch.device("cpu")))["CPU kernels"]


@pytest.mark.parametrize("name", VARIANTS)
def test_a_cpu_gets_only_instructions_that_it_has(machine, name):
    needs = VARIANTS[name].needs
    machine.setattr(library, "cpu_flags", lambda: frozenset(needs))
    assert library.runnable()[0] == name
    for missing in needs:
        machine.setattr(library, "cpu_flags", lambda missing=missing: frozenset(needs) - {missing})
        assert name not in library.runnable()


@needs_avx2
@pytest.mark.parametrize(
    ("owner", "name", "replacement", "reason"),
    [
        (platform, "machine", lambda: "aarch64", "aarch64"),
        (library, "cpu_flags", frozenset, "no AVX2"),
        (library, "path_of", lambda name: ROOT / "absent.so", "no C++ compiler"),
        (library, "path_of", lambda name: ROOT / "README.md", "install freesam again"),
        (library, "INTERFACE", 0, "install freesam again"),
    ],
)
def test_without_it_torch_runs_and_says_so_once(machine, owner, name, replacement, reason):
    machine.setattr(owner, name, replacement)
    a = torch.tensor([[127, -128, 5, 1]], dtype=torch.int8)
    with pytest.warns(FallbackWarning) as caught:
        assert cpu.int8_matmul(a, a).item() == cpu.int8_matmul(a, a).item() == 32539
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert reason in dict(cpu.describe(torch.device("cpu")))["CPU kernels"]


@needs_avx2
def test_a_build_that_linux_refuses_gives_way_to_the_next(machine):
    """As with AMX in some sandboxes."""
    call, path = library.Library.call, library.path_of("avx2")
    machine.setattr(library, "runnable", lambda: ["amx", "avx2"])
    machine.setattr(library, "path_of", lambda name: path)
    machine.setattr(
        library.Library,
        "call",
        lambda self, name: (self.name, name) != ("amx", "permitted") and call(self, name),
    )
    with pytest.warns(FallbackWarning, match="amx build cannot be used .Linux does not let"):
        assert library.current().name == "avx2"


def test_the_setting_chooses_and_a_wrong_one_is_named(machine):
    machine.setenv(library.SETTING, "avx1024")
    with pytest.raises(FreesamError, match=r"avx1024.*can run.*torch"):
        library.current()
    machine.setenv(library.SETTING, "torch")
    assert library.current() is None


def run_python(*arguments, **environment):
    result = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def test_large_memory_is_reused_only_when_its_last_view_is_gone():
    view = library.empty(4096, 2304)[1:]
    address = view.untyped_storage().data_ptr()
    other = library.empty(4096, 2304)
    assert other.data_ptr() != address
    del view
    assert library.empty(2304, 4096).data_ptr() == address


def test_it_runs_on_torchs_own_threads():
    native_builds.compiler()
    script = """
import os, torch
from freesam.kernels.cpu import Cpu
cpu = Cpu()
a = torch.ones(300, 300, dtype=torch.int8)
for threads in (1, 3):
    torch.set_num_threads(threads)
    torch.ones(1 << 20).sin()
    before = set(os.listdir("/proc/self/task"))
    cpu.int8_matmul(a, a)
    print(set(os.listdir("/proc/self/task")) - before)
print(len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}))
"""
    assert run_python("-c", script).split() == ["set()", "set()", "1"]


@pytest.mark.slow
def test_clean_under_address_and_undefined_behaviour_sanitizers():
    def runtime(name):
        command = [native_builds.compiler(), f"-print-file-name={name}"]
        path = subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
        return path if os.path.isabs(path) else pytest.skip(f"needs {name}")

    output = run_python(
        *(
            "-m",
            "pytest",
            "-q",
            "-s",
            "-p",
            "no:cacheprovider",
            *(f"tests/kernels/test_native_{name}.py" for name in ("flash", "floats", "hiera", "int8")),
        ),
        LD_PRELOAD=f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        ASAN_OPTIONS="detect_leaks=0:protect_shadow_gap=0",  # Python leaks by design, and CUDA maps the gap
        **{native_builds.SANITIZING: "1"},
    )
    assert " passed" in output and "skipped" not in output
