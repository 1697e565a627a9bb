"""Starting up: compiling kernels ahead of their first launch."""

import subprocess
import sys
import threading
from collections import Counter
from unittest import mock

import pytest
import torch
from places import ROOT
from tiny import tiny_sam

from freesam.kernels import precompile
from freesam.models.sam.convert import convert_sam


def tiny():
    return convert_sam(tiny_sam(), precision="int8", device=torch.device("cpu"))


def test_torch_compile_steps_around_the_encoder():
    encoder, x, graphs = tiny().image_encoder, torch.randn(1, 3, 128, 128), []

    def backend(graph, inputs):
        graphs.append([node.target for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    assert torch.equal(torch.compile(lambda x: encoder(x).relu(), backend=backend)(x), encoder(x).relu())
    assert graphs == [["relu"]]


def test_kernels_are_compiled_once_each_on_other_threads_and_not_launched():
    compiled, launched = [], []

    class Kernel:
        def run(self, x, *, grid, warmup, SIZE):
            compiled.append((x.dtype, SIZE, warmup, threading.current_thread() is threading.main_thread()))
            raise RuntimeError("the launch is left to report this")

        def __getitem__(self, grid):
            return lambda x, SIZE: launched.append(SIZE)

    kernel, x = Kernel(), torch.zeros(1)

    def function():
        for argument, size in ((x, 1), (x, 1), (x, 2), (x.half(), 2)):
            precompile.start(kernel, (1,), argument, SIZE=size)

    precompile.compile_kernels(function, torch.device("cpu"))
    expected = [(torch.float32, 1), (torch.float32, 2), (torch.float16, 2)]
    assert Counter(compiled) == Counter((*variant, True, False) for variant in expected) and not launched
    function()
    assert launched == [1, 1, 2, 2]


def test_a_kernel_does_not_keep_a_launcher_that_was_loaded_beside_others(monkeypatch):
    """It might be another kernel's. Reading `run` is what makes a compiled kernel load and keep one."""
    driver, compiled, run = mock.Mock(), mock.Mock(), mock.PropertyMock()
    type(compiled).run = run
    monkeypatch.setattr("triton.runtime.driver", driver)
    kernel = mock.Mock(params=(), **{"run.return_value": compiled})
    precompile.compile_kernels(lambda: precompile.start(kernel, (1,)), torch.device("cpu"))
    driver.active.launcher_cls.assert_called_once_with(compiled.src, compiled.metadata)
    run.assert_not_called()


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_can_compile():
    script = """
import threading, torch
from freesam.kernels import precompile
def serve():
    threading.main_thread().join()
    precompile.compile_kernels(lambda: precompile.start(threading.Thread(), (1,)), torch.device("cpu"))
    print("done")
threading.Thread(target=serve).start()
"""
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True)
    assert result.stdout == b"done\n", result.stderr
