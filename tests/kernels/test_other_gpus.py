"""GPUs that the tests never meet: their kernels are compiled, and their set-ups are mocked."""

import importlib
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from kernel_cases import DEVICE, backend, randn, random_norm
from places import ROOT

from freesam.errors import FallbackWarning
from freesam.kernels import dispatch, precompile, reference, trial
from freesam.kernels.backend import Backend
from freesam.kernels.guard import guarded

GPU = torch.device("cuda", 1)
pytest.importorskip("triton")


@pytest.mark.parametrize("capabilities", ["80 86 89", "90", "120"])
@pytest.mark.slow
def test_every_kernel_compiles_and_fits(capabilities):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, ROOT / "kernels" / "fit.py", "--quick", *capabilities.split()]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    folder = ROOT / "freesam" / "kernels" / "cuda"
    files = [x for x in folder.rglob("*.py") if capabilities == "90" or folder / "hopper" not in x.parents]
    sources = "".join(file.read_text() for file in files)
    launched = {
        line[4:].split("(")[0] for line in sources.splitlines() if "_kernel(" in line and line[:4] == "def "
    }
    assert launched and all(f"({name})" in result.stdout for name in launched - {"follow_previous_kernel"})


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A working sm_86 machine with an empty kernel cache, for a test to break."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr("freesam.kernels.cuda.launch.start_driver", lambda: None)
    monkeypatch.setattr(trial, "error_of", mock.Mock(return_value=0.001))
    monkeypatch.setattr(dispatch, "_chosen", {})
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for cached in (dispatch.unsupported_reason, dispatch._int8_caveat):
        cached.cache_clear()
    yield monkeypatch
    for cached in (dispatch.unsupported_reason, dispatch._int8_caveat):
        cached.cache_clear()


def no_compiler(machine):
    error = RuntimeError("Failed to find C compiler.")
    machine.setattr("freesam.kernels.cuda.launch.start_driver", mock.Mock(side_effect=error))


def unknown_to_ptxas(machine):
    def dump_and_fail(kernels, device):
        print(".version 9.0")
        raise precompile.CompileError("norm_kernel does not compile: sm_110a is not defined")

    trial.error_of.side_effect = dump_and_fail


def miscompiled(machine):
    trial.error_of.return_value = float("nan")


def no_headers(machine):
    machine.setattr("freesam.kernels.cuda.launch.start_driver", mock.Mock(side_effect=OSError("no Python.h")))


@pytest.mark.parametrize(
    ("device", "damage", "cause"),
    [
        (GPU, lambda m: m.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5)), "sm_75"),
        (GPU, lambda m: m.setattr(torch.version, "hip", "6.4"), "ROCm"),
        (GPU, lambda m: m.setitem(sys.modules, "triton", None), "Triton cannot be imported"),
        (GPU, no_compiler, "Failed to find C compiler"),
        (GPU, unknown_to_ptxas, "sm_110a"),
        (GPU, miscompiled, "wrong result"),
        (GPU, no_headers, "Python.h"),
        (torch.device("mps"), lambda m: None, "mps"),
    ],
)
def test_a_slower_path_runs_and_says_so_once(machine, device, damage, cause, capsys):
    damage(machine)
    with pytest.warns(FallbackWarning, match=cause) as caught:
        assert dispatch.backend(device).name == "torch"
        assert dispatch.backend(device).name == "torch"
    assert len(caught) == 1
    assert cause in dispatch.describe(device)[0][1]
    assert dispatch.activation_dtype(torch.int8, device) == torch.float16
    assert dispatch.backend(device).upscale is reference.decoder.upscale
    assert capsys.readouterr().out == ""


@pytest.mark.filterwarnings("error::freesam.errors.FallbackWarning")
def test_a_supported_gpu_gets_triton_in_silence_also_without_gcc(machine):
    machine.delenv("CC", raising=False)
    machine.setenv("PATH", "")  # triton-windows brings a compiler of its own
    assert dispatch.backend(GPU).name == "Triton"
    assert dispatch.activation_dtype(torch.int8, GPU) == torch.float16


@pytest.fixture
def hopper(machine):
    machine.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    machine.setattr("triton.__version__", "4.0.0")
    machine.setattr(dispatch, "_hopper", type("Hopper", (type(backend("cuda")),), {"name": "Hopper"}))
    return machine


@pytest.mark.filterwarnings("error::freesam.errors.FallbackWarning")
def test_hopper_gets_its_kernels_with_any_triton_that_runs_them_and_tries_them_once(hopper):
    for _ in range(2):  # as two processes would
        dispatch._chosen.clear()
        assert dispatch.backend(GPU).name == "Hopper"
    assert trial.error_of.call_count == 1
    hopper.setattr("triton.__version__", "4.1.0")
    dispatch._chosen.clear()
    dispatch.backend(GPU)
    assert trial.error_of.call_count == 2


def test_hopper_with_a_triton_that_fails_its_kernels_gets_the_portable_ones(hopper):
    trial.error_of.side_effect = [AttributeError("no tma.async_load"), 0.001]
    with pytest.warns(FallbackWarning, match="Triton 4.0.0: no tma.async_load"):
        assert dispatch.backend(GPU).name == "Triton"


def test_int8_warns_where_it_is_slower_than_fp16(machine):
    machine.setattr(torch.cuda, "get_device_capability", lambda device: (10, 3))
    with warnings.catch_warnings(action="error"):
        dispatch.activation_dtype(torch.float16, GPU)
    with pytest.warns(FallbackWarning, match="slower than fp16 ones on sm_103"):
        dispatch.activation_dtype(torch.int8, GPU)


def test_the_trial_tells_right_kernels_from_wrong_ones():
    cuda = backend("cuda")
    assert trial.error_of(cuda, DEVICE) < trial._TOLERANCE / 2
    unshifted = SimpleNamespace(
        quantize=lambda x, smoothing: cuda.quantize(x, smoothing._replace(offset=0 * smoothing.offset)),
        linear=cuda.linear,
    )
    assert trial.error_of(unshifted, DEVICE) > 10 * trial._TOLERANCE


class Kernel:
    """Fails at every launch. `builds` says whether it compiles."""

    __name__ = "broken_kernel"

    def __init__(self, builds):
        self.builds, self.launches = builds, 0

    def __getitem__(self, grid):
        self.launches += 1
        return mock.Mock(side_effect=RuntimeError("no such instruction\nand pages of PTX"))

    def run(self, *arguments, **options):
        return mock.Mock() if self.builds else self[None]()


def guarded_norm(kernel):
    def layer_norm(x, norm):
        return precompile.start(kernel, (1,), x)

    kernels = Backend()
    kernels.layer_norm = layer_norm
    return guarded(kernels, Backend()).layer_norm


def test_a_kernel_that_does_not_compile_gives_way_to_its_reference_and_says_so_once():
    kernel, x, norm = Kernel(builds=False), randn(3, 8), random_norm(8)
    layer_norm = guarded_norm(kernel)
    with pytest.warns(
        FallbackWarning, match="broken_kernel does not compile: no such instruction$"
    ) as caught:
        assert torch.equal(layer_norm(x, norm), reference.layer_norm(x, norm))
        tried = kernel.launches
        assert torch.equal(layer_norm(x, norm), reference.layer_norm(x, norm))
    assert len(caught) == 1 and kernel.launches == tried


def test_a_shape_that_is_too_large_leaves_the_kernel_to_the_others(monkeypatch):
    from triton.runtime.errors import OutOfResources

    kernel, x, norm = Kernel(builds=False), randn(3, 8), random_norm(8)
    monkeypatch.setattr(kernel, "run", mock.Mock(side_effect=OutOfResources(2, 1, "shared memory")))
    layer_norm = guarded_norm(kernel)
    for launches in (1, 2):
        with pytest.warns(FallbackWarning, match="shared memory"):
            assert torch.equal(layer_norm(x, norm), reference.layer_norm(x, norm))
        assert kernel.launches == launches


def test_other_threads_keep_their_standard_output_during_a_trial(machine, capsys):
    def use_it():
        print(sys.stdout.encoding, hasattr(sys.stdout, "buffer"), flush=True)

    def error_of(kernels, device):
        with ThreadPoolExecutor(1) as other:
            other.submit(use_it).result()
        return 0.001

    trial.error_of.side_effect = error_of
    assert dispatch.backend(GPU).name == "Triton"
    assert capsys.readouterr().out == f"{sys.stdout.encoding} True\n"


def test_a_launch_that_fails_for_another_reason_raises():
    with pytest.raises(RuntimeError, match="pages of PTX"):
        guarded_norm(Kernel(builds=True))(randn(3, 8), random_norm(8))


@pytest.mark.gpu
def test_this_gpu_gets_its_fastest_kernels():
    major, minor = dispatch.capability_of(DEVICE)
    wanted = "Hopper" if (major, minor) == (9, 0) else "Triton" if major >= 8 else "torch"
    assert dispatch.backend(DEVICE).name == wanted


@pytest.mark.parametrize(
    ("capability", "shared", "row"),
    [
        (90, 232_448, "sm_90"),
        (80, 166_912, "shared_163k"),
        (100, 232_448, "shared_163k"),
        (89, 101_376, "shared_99k"),
    ],
)
def test_tiles_follow_the_generation_and_the_shared_memory(capability, shared, row):
    tiles = importlib.import_module("freesam.kernels.cuda.tiles")
    assert tiles.family(capability, shared) == row
    assert tiles.table()[row].keys() == tiles.table()["sm_90"].keys()


def test_a_kernel_starts_on_the_gpu_of_its_tensors(monkeypatch):
    launch = importlib.import_module("freesam.kernels.cuda.launch")
    events = mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "device", events.device)
    kernel = {(1,): events.run}
    launch.launch(kernel, (1,), launch.tiles.Tile(1, 1, 1, 4, 1), mock.Mock(spec=torch.Tensor, device=GPU))
    assert [call[0] for call in events.mock_calls] == [
        "device",
        "device().__enter__",
        "run",
        "device().__exit__",
    ]
    events.device.assert_called_once_with(GPU.index)
