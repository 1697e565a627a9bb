import re
import warnings
from unittest import mock

import pytest
import timm.models
import torch
from kernel_cases import backend
from tiny import tiny_sam
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app
from freesam.errors import FallbackWarning
from freesam.kernels import dispatch, reference
from freesam.kernels.backend import REFERENCE
from freesam.models.sam import record, sizes
from freesam.models.sam.convert import convert_sam
from freesam.models.sam2.hiera import HieraEncoder
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.sizes import SIZES

CPU = torch.device("cpu")

HOPPER_DECODER = "Hopper and Triton; a prompt of over 8 tokens gets one slower kernel"


def rows(model):
    table = [re.split("  +", line) for line in freesam.explain(model).splitlines()[2:]]
    return {tuple(row[:2]): row[2] for row in table if len(row) == 3}


@pytest.fixture
def hopper(monkeypatch):
    kernels = backend("cuda.hopper")
    monkeypatch.setattr(dispatch, "choice", lambda device: dispatch.Choice(kernels))
    return kernels


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", ["vit_b", "vit_l", "vit_h"])
def test_the_released_sizes_get_the_hopper_kernels_everywhere(hopper, name, precision):
    found = rows(record.blank_sam(record.asdict(sizes.released(name)), precision))
    assert found.pop(("mask decoder", "fp32")) == HOPPER_DECODER
    assert set(found.values()) == {"Hopper"} and len(found) == (9 if precision == "int8" else 6)
    if name == "vit_b":
        assert ("image_encoder.blocks.{2,5,8,11}.attn", "global attention") in found
        assert ("image_encoder.blocks.{0-1,3-4,6-7,9-10}.attn", "window attention") in found


@pytest.mark.parametrize("precision", ["int8", "fp16"])
@pytest.mark.parametrize("name", SIZES)
def test_no_layer_of_sam2_is_on_a_fallback(hopper, name, precision):
    with torch.device("meta"):
        found = rows(Sam2(HieraEncoder(SIZES[name], precision)))
    assert found.pop(("mask decoder", "fp32")) == HOPPER_DECODER
    portable = {step for (_, step), kernel in found.items() if kernel != "Hopper"}
    # The pooled shortcut and the small windows have one kernel for every GPU.
    assert set(found.values()) == {"Hopper", "Triton"}
    assert portable == {"fp16 norm and matmul", "window attention"}
    first = {step: kernel for (layer, step), kernel in found.items() if re.search(r"s\.\{?0", layer)}
    assert first == dict.fromkeys(
        ["window attention", "fp16 norm and matmul", "fp16 matmul", "fp16 MLP"], "Hopper"
    )


@pytest.mark.parametrize(
    "sizes",
    [
        {},
        {"embed_dim": 256, "num_heads": 4, "window_size": 14},
        {"embed_dim": 256, "num_heads": 8, "window_size": 14, "mlp_ratio": 1.25},
        {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 0.5, "depth": 1},
    ],
)
def test_each_layer_that_misses_the_hopper_kernels_is_listed_and_warns(hopper, monkeypatch, sizes):
    """The Hopper backend runs here with its launches replaced, so that it makes its own choices."""
    from freesam.kernels.cuda import matmul, norm, windows
    from freesam.kernels.cuda.hopper import grids
    from freesam.kernels.cuda.hopper import matmul as hopper_matmul
    from freesam.kernels.cuda.hopper import norm as hopper_norm

    sam, portable = convert_sam(tiny_sam(**sizes), precision="int8", device=CPU), []

    def replace(module, name, **options):
        def run(*arguments, **keywords):
            portable.append(name)
            return getattr(reference, name)(*arguments, **keywords, **options)

        monkeypatch.setattr(module, name, run)

    replace(norm, "quantize")
    replace(matmul, "linear")
    replace(matmul, "linear_quantize", group=matmul.GROUP)
    replace(windows, "grid_attention")
    monkeypatch.setattr(hopper_norm, "launch", mock.Mock())
    monkeypatch.setattr(hopper_matmul, "_run", mock.Mock())
    monkeypatch.setattr(grids.windows, "window_attention", reference.grid_attention)
    block = sam.image_encoder.blocks[0]
    with dispatch.using(hopper), warnings.catch_warnings(record=True, action="always") as caught:
        block(torch.zeros(1, 8, 8, block.norm1.normalized_shape[0], dtype=torch.float16))
    slow = [
        kernel
        for (name, _), kernel in rows(sam).items()
        if re.search(r"s\.\{?0", name) and kernel != "Hopper"
    ]
    said = [
        str(one.message).partition(", so a slower")[0] for one in caught if one.category is FallbackWarning
    ]
    assert len(portable) == len(slow) and sorted(slow) == sorted(f"Triton: {reason}" for reason in said)
    assert bool(slow) == (sizes.get("num_heads") != 4)


def test_a_kernel_that_did_not_compile_a_hooked_decoder_and_a_block_that_was_left(hopper):
    hopper.failures["quantize"] = "norm_kernel does not compile"
    sam = tiny_sam()
    sam.image_encoder.blocks[1].attn.register_forward_hook(lambda *args: None)
    sam.mask_decoder.register_forward_hook(lambda *args: None)
    found = rows(freesam.optimize(sam))
    assert "norm_kernel does not compile" in found["image_encoder.blocks.0.attn.qkv", "quantize"]
    assert found["mask decoder", "fp32"].startswith("torch: a MaskDecoder in it has a hook")
    assert "image_encoder.blocks.1 was left as it was, because a hook" in freesam.explain(sam)


def test_another_vit():
    vit = timm.models.VisionTransformer(img_size=32, patch_size=8, embed_dim=64, depth=2, num_heads=1)
    with pytest.raises(freesam.FreesamError, match="VisionTransformer has none of freesam's layers"):
        freesam.explain(vit)
    found = rows(freesam.optimize(vit, "fp16"))
    assert found["blocks.{0-1}.mlp.lin2", "fp16 matmul"] == "torch" and len(found) == 5


def test_the_steps_of_other_vits_and_those_that_run_in_torch(hopper):
    def found(name, **options):
        sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 1, "num_heads": 2}
        with dispatch.using(REFERENCE):
            model = freesam.optimize(timm.create_model(name, **sizes | options))
        return {step: kernel for (_, step), kernel in rows(model).items()}

    fused = found("eva02_small_patch14_224", mlp_ratio=2)
    assert set(fused.values()) == {"Hopper"}
    assert {"int8 matmul, rotary positions", "int8 matmul, gated SiLU", "attention"} < fused.keys()
    small_heads = found("vit_tiny_patch16_224", num_heads=4, qk_norm=True, act_layer="relu")
    assert small_heads["int8 matmul, q/k norms"].startswith("Triton, then torch: ")
    assert small_heads["attention"].endswith("from 56 to 96, not 32")
    assert small_heads["activation"].startswith("torch: ")
    assert found("vit_small_patch16_rope_mixed_224")["rotary positions"].startswith("torch: ")


def test_the_command(tiny_checkpoint):
    result = CliRunner().invoke(app, ["info", "--model", str(tiny_checkpoint), "--precision", "bf16"])
    assert result.exit_code == 0 and "FusedSam in bf16 on " in result.stdout
    assert freesam.explain(freesam.load(tiny_checkpoint, precision="bf16")) in result.stdout
    assert CliRunner().invoke(app, ["info", "--model", "vit_x"]).exit_code == 2


def test_a_decoder_of_another_size_is_on_the_portable_kernels(hopper):
    with torch.device("meta"):
        model = Sam2(HieraEncoder(SIZES["tiny"], "int8"))
    model.prompt_encoder.image_embedding_size = 40, 40
    reason = "the Hopper kernels need 256 channels and a multiple of 128 image tokens"
    assert rows(model)["mask decoder", "fp32"] == f"Triton: {reason}"
