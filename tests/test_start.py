"""What a first mask imports, and that segment-anything is whole without the rest."""

import subprocess
import sys
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from segment_anything.utils.transforms import ResizeLongestSide
from tiny import tiny_sam

import freesam
from freesam.kernels import ahead
from freesam.quantize.convert import convert_sam

SCRIPT = """
import sys
import numpy as np
import freesam

sam = freesam.load(sys.argv[1], device="cpu")
predictor = freesam.SamPredictor(sam)
image = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)
predictor.set_image(image)
predictor.predict([[30, 20]], [1])
print([name for name in ("torchvision", "torch._dynamo") if name in sys.modules])
assert not any(type(finder).__module__.startswith("freesam") for finder in sys.meta_path)

import segment_anything
generator = segment_anything.SamAutomaticMaskGenerator(
    sam, points_per_side=2, pred_iou_thresh=0, stability_score_thresh=0, crop_n_layers=1
)
assert generator.generate(image) and "torchvision" in sys.modules
"""


def tiny():
    return convert_sam(tiny_sam(), precision="int8", device=torch.device("cpu"))


def test_a_first_mask_needs_neither_torchvision_nor_the_compiler(tmp_path):
    freesam.save(tiny(), tmp_path / "tiny.safetensors")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "tiny.safetensors"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "[]\n"), result.stderr


@pytest.mark.parametrize("shape", [(60, 90), (500, 333), (128, 128), (1, 100)])
def test_the_resize_is_stocks_to_the_pixel(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)[..., ::-1]
    ours = freesam.SamPredictor(tiny_sam()).transform
    assert np.array_equal(ours.apply_image(image), ResizeLongestSide(128).apply_image(image))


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
            ahead.start(kernel, (1,), argument, SIZE=size)

    ahead.compile_kernels(function, torch.device("cpu"))
    expected = [(torch.float32, 1), (torch.float32, 2), (torch.float16, 2)]
    assert Counter(compiled) == Counter((*variant, True, False) for variant in expected) and not launched
    function()
    assert launched == [1, 1, 2, 2]


def test_a_thread_that_outlives_the_main_one_can_compile():
    script = """
import threading, torch
from freesam.kernels import ahead
def serve():
    threading.main_thread().join()
    ahead.compile_kernels(lambda: ahead.start(threading.Thread(), (1,)), torch.device("cpu"))
    print("done")
threading.Thread(target=serve).start()
"""
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[1], capture_output=True
    )
    assert result.stdout == b"done\n", result.stderr
