"""Converting and checking give the same results whatever state the caller has left torch in."""

import contextlib
from functools import partial

import numpy as np
import pytest
import segment_anything
import torch
from tiny import tiny_sam
from tiny_vits import hf_model, timm_vit

import freesam
from freesam.loader import convert_checkpoint

CPU = torch.device("cpu")


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


STATES = {
    "autocast": partial(torch.autocast, "cpu", torch.bfloat16),
    "bf16": partial(default_dtype, torch.bfloat16),
    "fp64": partial(default_dtype, torch.float64),
    "meta": partial(torch.device, "meta"),
    "inference": torch.inference_mode,
}
GPU_STATES = {"autocast": partial(torch.autocast, "cuda"), "cuda": partial(torch.device, "cuda")}


@pytest.fixture(params=STATES)
def state(request):
    return STATES[request.param]


def assert_same_tensors(got, wanted):
    got, wanted = (dict(model.named_parameters()) | dict(model.named_buffers()) for model in (got, wanted))
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


def picture():
    return np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8)


def test_load_and_the_cache(state, tiny_checkpoint):
    wanted = convert_checkpoint(tiny_checkpoint, device=CPU)
    with state():
        converted, cached = (freesam.load(tiny_checkpoint, device="cpu") for _ in range(2))
    for sam in (converted, cached, freesam.load(tiny_checkpoint, device="cpu")):
        assert_same_tensors(sam, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("name", GPU_STATES)
def test_load_beside_a_gpu(name, device, tiny_checkpoint):
    with GPU_STATES[name]():
        sam = freesam.load(tiny_checkpoint, device=device)
    assert_same_tensors(sam, convert_checkpoint(tiny_checkpoint, device=torch.device(device)))


def test_converting_on_given_images(state, tiny_checkpoint):
    with state():
        sam = convert_checkpoint(tiny_checkpoint, device=CPU, images=[picture()])
    assert_same_tensors(sam, convert_checkpoint(tiny_checkpoint, device=CPU, images=[picture()]))


def test_the_registry(state, tmp_path, monkeypatch):
    torch.save(tiny_sam(depth=12, embed_dim=32).state_dict(), tmp_path / "sam.pth")
    monkeypatch.setitem(segment_anything.sam_model_registry, "vit_b", tiny_sam)
    with state():
        trained, untrained = freesam.build_sam_vit_b(tmp_path / "sam.pth"), freesam.build_sam_vit_b()
    assert_same_tensors(trained, convert_checkpoint(tmp_path / "sam.pth", device=CPU))
    untrained.load_state_dict(tiny_sam().state_dict())
    assert_same_tensors(untrained, freesam.build_sam_vit_b())


@pytest.mark.parametrize("build", [tiny_sam, timm_vit, partial(hf_model, "Dinov2Model")])
def test_optimize(state, build):
    model = build()
    with state():
        freesam.optimize(model)
    assert_same_tensors(model, freesam.optimize(build()))


def test_check(state, tiny_checkpoint):
    def figures():
        report = freesam.check(sam, picture())
        return report.embedding_error, report.masks, report.mean_iou, report.worst_layers

    sam = freesam.load(tiny_checkpoint, device="cpu")
    with state():
        got = figures()
    assert got == figures()


def test_the_state_is_the_callers_again_afterwards(tiny_checkpoint):
    with torch.autocast("cpu", torch.bfloat16), torch.device("meta"):
        assert freesam.load(tiny_checkpoint, device="cpu").device == CPU
        assert torch.is_autocast_enabled("cpu") and torch.is_grad_enabled() and torch.empty(1).is_meta
