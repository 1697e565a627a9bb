"""An image's embedding is the same to the bit, whatever else is going on."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from kernel_cases import DEVICE
from tiny import tiny_sam

from freesam.models.sam.convert import convert_sam

# On a GPU, two of ViT-H's blocks.
SHAPE = (
    {"img_size": 1024, "embed_dim": 1280, "num_heads": 16, "window_size": 14} if DEVICE.type == "cuda" else {}
)
RIVAL = """
import torch
a = torch.randn(4096, 4096, device="cuda")
print("ready", flush=True)
for _ in range(20000):
    (a @ a).softmax(1).sum().item()
"""


@pytest.fixture(params=["int8", "fp16"])
def encoder(request):
    return convert_sam(tiny_sam(**SHAPE), precision=request.param, device=DEVICE).image_encoder


def images(encoder, count):
    size = encoder.img_size
    return torch.randn(count, 3, size, size, generator=torch.Generator().manual_seed(0)).to(DEVICE)


def test_eight_threads_agree_with_a_batch(encoder):
    x = images(encoder, 8)

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()) if x.is_cuda and index % 2 else contextlib.nullcontext():
            results = [encoder(x[index : index + 1]) for _ in range(5)]
            return [result.cpu() for result in results]

    with ThreadPoolExecutor(8) as pool:  # they race for the first call too, and so for the capture
        results = list(pool.map(work, range(8)))
    for together, alone in zip(encoder(x).cpu(), results, strict=True):
        assert all(torch.equal(result[0], together) for result in alone)


@pytest.mark.gpu
def test_another_process_on_the_gpu_changes_nothing(encoder):
    x = images(encoder, 1)
    alone = encoder(x)
    with subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE, text=True) as rival:
        try:
            assert rival.stdout.readline() == "ready\n"
            differing = sum((encoder(x.expand(20, -1, -1, -1)) != alone).sum() for _ in range(75))
            assert differing == 0
        finally:
            rival.kill()
