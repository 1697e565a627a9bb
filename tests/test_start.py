"""Starting up: compiling kernels ahead of their first launch."""

import contextlib
import os
import subprocess
import sys
import threading
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch
from places import ROOT
from tiny import tiny_sam

import freesam
from freesam.kernels import compiler_process, dispatch, precompile
from freesam.models.sam.convert import convert_sam


def tiny():
    return convert_sam(tiny_sam(), precision="int8", device=torch.device("cpu"))


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """Enough of one to compile for, with nothing compiled yet."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(precompile, "_built", set())
    monkeypatch.setattr(compiler_process, "run_all", mock.Mock())
    return torch.device("cuda")


def test_torch_compile_steps_around_the_encoder():
    encoder, x, graphs = tiny().image_encoder, torch.randn(1, 3, 128, 128), []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    assert torch.equal(torch.compile(lambda x: encoder(x).relu(), backend=backend)(x), encoder(x).relu())
    assert graphs == [["relu"]]


def test_kernels_are_compiled_once_each_on_other_threads_and_not_launched(gpu):
    compiled, launched = [], []

    class Kernel:
        cache_key = "source"

        def run(self, x, *, grid, warmup, SIZE):
            compiled.append((x.dtype, SIZE, warmup, threading.current_thread() is threading.main_thread()))
            raise RuntimeError("the launch is left to report this")

        def __getitem__(self, grid):
            return lambda x, SIZE: launched.append(SIZE)

    kernel, x = Kernel(), torch.zeros(1)

    def function():
        for argument, size in ((x, 1), (x, 1), (x, 2), (x.half(), 2)):
            precompile.start(kernel, (1,), argument, SIZE=size)

    precompile.compile_kernels(function, gpu)
    expected = [(torch.float32, 1), (torch.float32, 2), (torch.float16, 2)]
    assert Counter(compiled) == Counter((*variant, True, False) for variant in expected) and not launched
    function()
    assert launched == [1, 1, 2, 2]


def test_a_kernel_does_not_keep_a_launcher_that_was_loaded_beside_others(gpu, monkeypatch):
    """It might be another kernel's. Reading `run` is what makes a compiled kernel load and keep one."""
    driver, compiled, run = mock.Mock(), mock.Mock(), mock.PropertyMock()
    type(compiled).run = run
    monkeypatch.setattr("triton.runtime.driver", driver)
    kernel = mock.Mock(params=(), **{"run.return_value": compiled})
    precompile.compile_kernels(lambda: precompile.start(kernel, (1,)), gpu)
    driver.active.launcher_cls.assert_called_once_with(compiled.src, compiled.metadata)
    run.assert_not_called()


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_can_compile():
    script = """
import threading, torch
from unittest import mock
from freesam.kernels import precompile
def serve():
    threading.main_thread().join()
    torch.cuda, precompile.Notes = mock.MagicMock(), mock.Mock()
    precompile.compile_kernels(lambda: precompile.start(mock.Mock(params=()), (1,)), torch.device("cuda"))
    print("done")
threading.Thread(target=serve).start()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True)
    assert result.stdout == b"done\n", result.stderr


def test_only_kernels_that_were_never_compiled_go_to_the_other_process(gpu, monkeypatch):
    monkeypatch.setattr("triton.runtime.driver", mock.Mock())
    kernel = mock.Mock(params=(), cache_key="source")

    def counts(*sizes):
        kernel.reset_mock(), compiler_process.run_all.reset_mock()
        precompile.compile_kernels(lambda: [precompile.start(kernel, (1,), SIZE=x) for x in sizes], gpu)
        sent = sum(len(call.args[0]) for call in compiler_process.run_all.mock_calls)
        return sent, len(kernel.run.call_args_list)

    assert [counts(1, 2), counts(1, 2), counts(2, 3)] == [(2, 2), (0, 0), (1, 1)]
    precompile._built.clear()  # as in the next process
    assert counts(1, 2, 3, 4) == (1, 4)


ELSEWHERE = """
import logging, os, torch, triton
from functools import partial
from offline import compiling_for
from freesam import processes
from freesam.kernels import compiler_process, precompile
from freesam.kernels.cuda.hopper import Hopper
from freesam.kernels.operands import Weight
logging.basicConfig(level="INFO")
processes.cores_to_share, noted, hits = lambda: 2, [], []
compiler_process.start()
x, kernels = torch.zeros(128, 128, dtype=torch.half), Hopper()
with compiling_for(90):
    triton.runtime.driver.active.launcher_cls = slice
    with precompile.noting(noted.append):
        kernels.linear(x, Weight(x, None), torch.zeros(128), dtype=torch.half)
        kernels.embed(torch.zeros(33)[1:].view(1, 8, 4), torch.zeros(2, 8), torch.zeros(9, 16))  # unaligned
    compiler_process.run_all([partial(int, "a step that fails"), *(one.fill_caches for one in noted)])
    triton.knobs.compilation.listener = lambda *, cache_hit, **_: hits.append(cache_hit)
    [one.fill_caches() for one in noted]
    print(hits)
    compiler_process.run_all([partial(os.kill, compiler_process._process.pid, 9)] * 3)
    compiler_process.start()
    compiler_process.run_all([lambda: "no pickle can hold this"] * 3)
    compiler_process.start()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="compiles only on threads")
def test_the_other_process_fills_the_cache_for_this_one_and_its_failures_are_reported(tmp_path):
    pytest.importorskip("triton", "3.6")
    search = os.pathsep.join([str(ROOT / "kernels"), *sys.path])
    settings = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_INTERPRET": "0", "PYTHONPATH": search}
    result = subprocess.run(
        [sys.executable, "-Wdefault::ResourceWarning", "-c", ELSEWHERE],
        cwd=ROOT,
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert result.stdout == "[True, True]\n", result.stderr
    assert result.stderr.count("compile more slowly") == 2 and result.returncode == 0, result.stderr
    assert "still running" not in result.stderr


def test_a_triton_that_cannot_be_imported_does_not_fail_a_load(monkeypatch):
    monkeypatch.setattr(dispatch, "_chosen", {})
    monkeypatch.setattr(dispatch, "threading", mock.Mock())
    monkeypatch.setattr(
        dispatch, "importlib", mock.Mock(**{"import_module.side_effect": ValueError("no source")})
    )
    dispatch.prepare(torch.device("cuda"))
    dispatch.importlib.import_module.assert_called_once()


def test_a_job_with_a_loaded_model_starts_no_other_device(monkeypatch, tmp_path):
    model = tiny()
    monkeypatch.setattr(dispatch, "prepare", mock.Mock())
    assert freesam.embed({"a": np.zeros((9, 9, 3), np.uint8)}, tmp_path, model=model).done == 1
    dispatch.prepare.assert_not_called()
