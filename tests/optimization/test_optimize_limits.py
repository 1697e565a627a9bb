"""What `freesam.optimize` leaves and refuses, and that a failure costs the user nothing."""

import importlib
import json
import subprocess
import sys

import pytest
import torch
from kernel_cases import DEVICE
from places import ROOT
from tiny import tiny_sam
from tiny_vits import error, hf_model, hf_sam, images, timm_samvit, timm_vit
from torch import nn

import freesam
from freesam import FreesamError


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: nn.Linear(4, 4), "it knows segment-anything"),
        (lambda: timm_vit(norm_layer="simplenorm"), "only LayerNorm and RMSNorm"),
        (lambda: timm_samvit(use_rel_pos=False, use_rope=True), "rotary"),
        (lambda: freesam.optimize(timm_vit()), "optimized already"),
        (lambda: freesam.optimize(tiny_sam()), "optimized already"),
    ],
)
def test_nothing_to_swap(build, reason):
    with pytest.raises(FreesamError, match=f"nothing to swap.*{reason}"):
        freesam.optimize(build())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "unknown precision"),
        ({"calibration": torch.zeros(3, 32, 32)}, "B x C x H x W"),
        ({"calibration": torch.zeros(1, 3, 32, 32, dtype=torch.uint8)}, "floating-point"),
        ({"calibration": torch.full((1, 3, 32, 32), torch.nan)}, "NaN"),
        ({"calibration": torch.zeros(1, 3, 64, 64)}, "does not take calibration images"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(FreesamError, match=message):
        freesam.optimize(timm_vit(), **options)


def hook_inside(block):
    block.attn.qkv.register_forward_hook(lambda module, args, output: 2 * output)


def wrap_a_layer(block):
    block.mlp.fc1 = nn.Sequential(block.mlp.fc1, nn.Tanh())


def patch_forward(block):
    block.mlp.forward = torch.tanh


def add_a_step(block):
    block.drop_path1 = nn.Tanh()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (hook_inside, "attn.qkv would be lost"),
        (wrap_a_layer, "not a plain Linear"),
        (patch_forward, "mlp would be lost"),
        (add_a_step, "its output differs from that of a standard block"),
    ],
)
def test_a_changed_block_is_left_with_its_reason(change, reason, caplog):
    model = timm_vit()
    block = model.blocks[0]
    change(block)
    wanted = model(images())
    report = freesam.optimize(model).freesam_report
    assert model.blocks[0] is block
    assert report.swapped == ["blocks.1"]
    assert reason in report.left["blocks.0"]
    assert reason in caplog.text
    assert error(model(images()), wanted) < 0.04
    assert error(model.half()(images().half()), wanted) < 0.04


def test_activations_beyond_fp16_are_refused():
    model = timm_vit()
    model.pos_embed.data[..., 0] = 1e5
    with pytest.raises(FreesamError, match="too close to the limit of fp16"):
        freesam.optimize(model)
    assert freesam.optimize(model, "bf16")(images()).isfinite().all()


def test_a_hook_on_a_block_stays_and_can_be_removed():
    model, seen = timm_vit(), []
    handle = model.blocks[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    assert not freesam.optimize(model).freesam_report.left
    seen.clear()
    for _ in range(3):
        model(images())
    handle.remove()
    model(images())
    assert seen == [torch.float32] * 3


@pytest.mark.parametrize("build", [timm_vit, lambda: tiny_sam().image_encoder.to(DEVICE)])
def test_a_failure_half_way_changes_nothing(build):
    broken = build().half()
    broken.blocks[1].norm2.weight.data[0] = torch.inf
    model = nn.ModuleList([timm_vit(), broken]).train()
    modules, state = list(model.modules()), copy_of_state(model)
    with pytest.raises(FreesamError, match="NaN or infinity"):
        freesam.optimize(model)
    assert list(model.modules()) == modules
    assert all(module.training and not module._forward_pre_hooks for module in modules)
    assert all(parameter.requires_grad for parameter in model.parameters())
    torch.testing.assert_close(copy_of_state(model), state, rtol=0, atol=0)


def copy_of_state(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


@pytest.mark.parametrize("build", [lambda: hf_model("ViTModel"), lambda: hf_model("Dinov2Model"), hf_sam])
def test_output_attentions_is_refused(build):
    with pytest.raises(FreesamError, match="output_attentions"):
        freesam.optimize(build())(images(), output_attentions=True)


def test_training_is_refused():
    model = freesam.optimize(timm_vit(proj_drop_rate=0.1).train())
    assert not any(module.training for module in model.modules())
    with pytest.raises(FreesamError, match="gradient"):
        model(images().requires_grad_())
    with pytest.raises(FreesamError, match="dropout"):
        model.train()(images())


@pytest.mark.slow
def test_other_libraries_are_not_imported():
    code = "import sys, freesam; freesam.optimize; print({'timm', 'transformers'} & set(sys.modules))"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT, check=True
    )
    assert result.stdout.strip() == "set()"


def test_the_benchmark_reports_every_route(monkeypatch, tmp_path):
    pytest.importorskip("timm")
    arguments = ["--model", "test_vit", "--batch", "2", "--rounds", "1", "--json", str(tmp_path / "out.json")]
    routes = ["stock", "freesam-int8", "freesam-fp16"]
    monkeypatch.setattr(sys, "argv", ["timm_vit", *arguments, "--routes", *routes])
    with torch.random.fork_rng():
        assert importlib.import_module("models.speed.timm_vit").main() == 0
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert [result["route"] for result in results] == routes
    assert all(result["speed"] > 0 and result["error"] < 0.04 for result in results)


def test_the_accuracy_run_loads_the_same_model_into_timm():
    pytest.importorskip("timm")
    model = hf_model("ViTForImageClassification")
    twin = importlib.import_module("models.accuracy.other_vits").into_timm(model).to(DEVICE).eval()
    assert error(twin(images()), model(images()).logits) < 1e-4
