"""What another thread does on the GPU while freesam captures a graph, and what freesam does to it."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import timm
import torch
from tiny import tiny_sam

import freesam
from freesam.errors import FallbackWarning
from freesam.kernels import precompile
from freesam.layers import graph
from freesam.models.sam.convert import convert_sam

IMAGE = np.random.default_rng(0).integers(0, 256, (60, 90, 3), np.uint8)


@pytest.fixture(autouse=True)
def unbroken(monkeypatch):
    monkeypatch.setattr(graph, "_broken", threading.Event(), raising=False)


@pytest.fixture
def during_captures(monkeypatch):
    """Give it a function, and another thread runs that once in the middle of each capture. Gives futures."""

    def arrange(function):
        outcomes, run, capturing = [], precompile.start, False

        def start(*arguments, **constants):
            nonlocal capturing
            began, capturing = not capturing, torch.cuda.is_current_stream_capturing()
            if began and capturing:
                with ThreadPoolExecutor(1) as other:
                    outcomes.append(other.submit(function))
            run(*arguments, **constants)

        monkeypatch.setattr("freesam.kernels.cuda.launch.start", start)
        if torch.cuda.get_device_capability() == (9, 0):
            monkeypatch.setattr("freesam.kernels.cuda.hopper.common.start", start)
        return outcomes

    return arrange


def predictor():
    return freesam.SamPredictor(convert_sam(tiny_sam(), precision="int8", device=torch.device("cuda")))


def clicked(one, set_image=True):
    if set_image:
        one.set_image(IMAGE)
    return one.predict([[30, 20]], [1], return_logits=True)[0]


@pytest.mark.gpu
@pytest.mark.parametrize("broken", ["encoder", "decoder"])
def test_a_synchronize_costs_the_graph_and_nothing_else(during_captures, broken):
    wanted, one = clicked(predictor()), predictor()
    if broken == "decoder":
        one.set_image(IMAGE)
    outcomes = during_captures(torch.cuda.synchronize)
    with pytest.warns(FallbackWarning, match="without new CUDA graphs"):
        assert np.array_equal(clicked(one, broken == "encoder"), wanted)
    assert np.array_equal(clicked(one), wanted) and np.array_equal(clicked(predictor()), wanted)
    assert len(outcomes) == 1  # the other thread is put at risk no more
    assert torch.randn(1000, device="cuda").std() > 0.5
    torch.cuda.empty_cache()


@pytest.mark.gpu
def test_a_synchronize_leaves_an_optimized_vit_working(during_captures):
    model = freesam.optimize(timm.create_model("vit_tiny_patch16_224", depth=2, img_size=64).cuda())
    x, outcomes = torch.randn(2, 3, 64, 64, device="cuda"), during_captures(torch.cuda.synchronize)
    with torch.no_grad(), pytest.warns(FallbackWarning, match="without new CUDA graphs"):
        first, *later = [model(x) for _ in range(4)]
    assert len(outcomes) == 1 and all(torch.equal(first, one) for one in later)


@pytest.mark.gpu
def test_other_work_goes_on_beside_a_capture(during_captures):
    def work():
        for stream in [torch.cuda.default_stream(), *(torch.cuda.Stream(priority=-1) for _ in range(40))]:
            with torch.cuda.stream(stream):
                x = torch.randn(1024, 1024, device="cuda")
                assert (x @ x).cpu().pin_memory().std() > 1
                stream.synchronize()
        torch.cuda.empty_cache()

    wanted, outcomes, one = clicked(predictor()), during_captures(work), predictor()
    assert np.array_equal(clicked(one), wanted) and np.array_equal(clicked(one), wanted)
    assert [outcome.exception() for outcome in outcomes] == [None, None]
    assert one.model.image_encoder.cache["graphs"].graphs


@pytest.mark.gpu
def test_graphs_can_be_switched_off(during_captures, monkeypatch):
    wanted, outcomes = clicked(predictor()), during_captures(torch.cuda.synchronize)
    monkeypatch.setenv("FREESAM_CUDA_GRAPHS", "off")
    assert np.array_equal(clicked(predictor()), wanted) and not outcomes


@pytest.mark.gpu
def test_a_dropped_model_gives_its_graphs_memory_back():
    def reserved_after_use():
        clicked(predictor())
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    assert reserved_after_use() >= reserved_after_use() == reserved_after_use()
