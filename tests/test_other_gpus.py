"""GPUs that the tests never meet: their kernels are compiled, and their set-ups are mocked."""

import importlib
import os
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

from freesam.errors import FallbackWarning
from freesam.kernels import dispatch, reference

ROOT = Path(__file__).parents[1]
GPU = torch.device("cuda", 1)
pytest.importorskip("triton")


@pytest.mark.parametrize("capability", [80, 86, 89, 90, 120])
def test_every_kernel_compiles_and_fits(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, ROOT / "kernels" / "fit.py", str(capability)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-2000:]
    folder = ROOT / "freesam" / "kernels" / "cuda"
    files = [file for file in folder.rglob("*.py") if capability == 90 or file.parent.name != "hopper"]
    sources = "".join(file.read_text() for file in files)
    launched = {
        line[4:].split("(")[0] for line in sources.splitlines() if "_kernel(" in line and line[:4] == "def "
    }
    assert launched and all(f"({name})" in result.stdout for name in launched - {"follow_previous_kernel"})


@pytest.fixture
def machine(monkeypatch):
    """A working sm_86 machine, for a test to break."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr("freesam.kernels.cuda.launch.start_driver", lambda: None)
    monkeypatch.setenv("CC", "cc")
    for cached in (dispatch.obstacle, dispatch._choose):
        cached.cache_clear()
    yield monkeypatch
    for cached in (dispatch.obstacle, dispatch._choose):
        cached.cache_clear()


def no_compiler(machine):
    machine.delenv("CC")
    machine.setenv("PATH", "")


def no_headers(machine):
    machine.setattr("freesam.kernels.cuda.launch.start_driver", mock.Mock(side_effect=OSError("no Python.h")))


@pytest.mark.parametrize(
    ("device", "damage", "cause"),
    [
        (GPU, lambda m: m.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5)), "sm_75"),
        (GPU, lambda m: m.setattr(torch.version, "hip", "6.4"), "ROCm"),
        (GPU, lambda m: m.setitem(sys.modules, "triton", None), "Triton cannot be imported"),
        (GPU, no_compiler, "C compiler"),
        (GPU, no_headers, "Python.h"),
        (torch.device("mps"), lambda m: None, "mps"),
    ],
)
def test_a_slower_path_runs_and_says_so_once(machine, device, damage, cause):
    damage(machine)
    with pytest.warns(FallbackWarning, match=cause) as caught:
        assert dispatch.backend(device) is reference
        assert dispatch.backend(device) is reference
    assert len(caught) == 1
    assert cause in dispatch.describe(device)[0][1]
    assert dispatch.activation_dtype(torch.int8, device) == torch.float32


def test_a_supported_gpu_gets_triton_in_silence(machine):
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        assert dispatch.backend(GPU).__name__ == "freesam.kernels.cuda"


def test_hopper_with_an_unknown_triton_gets_the_portable_kernels(machine):
    machine.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    machine.setattr("triton.__version__", "4.0.0")
    with pytest.warns(FallbackWarning, match="Triton 4.0.0"):
        assert dispatch.backend(GPU).__name__ == "freesam.kernels.cuda"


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
    events.device.assert_called_once_with(GPU)
