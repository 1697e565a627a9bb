"""Each architecture against its own float model, with outlier channels and sharp attention."""

import copy
import pickle
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from kernel_cases import DEVICE
from safetensors.torch import load_file, save_file
from tiny_vits import answer, error, hf_model, hf_sam, images, lively, timm_samvit, timm_vit
from torch.utils._python_dispatch import TorchDispatchMode

import freesam
from freesam.kernels import dispatch
from freesam.kernels.backend import KERNELS, Backend
from freesam.layers.block import FusedBlock
from freesam.layers.rotary import Rotary
from freesam.optimization.blocks import OptimizedBlock

timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:the Hopper kernels need")


def from_timm(name, **options):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 2, "num_heads": 2, "num_classes": 0}
    return lively(timm.create_model(name, **sizes | options))


def sam3(image_size=32):
    options = {"window_size": 4, "global_attn_indexes": [1], "patch_size": 4, "pretrain_image_size": 16}
    return hf_model("Sam3ViTModel", intermediate_size=296, image_size=image_size, **options)


def sam_hq():
    from transformers.models.sam_hq.modeling_sam_hq import SamHQVisionEncoder

    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 256}
    layout = {"image_size": 32, "patch_size": 4, "window_size": 3, "global_attn_indexes": [1]}
    return lively(SamHQVisionEncoder(transformers.SamHQVisionConfig(**sizes, **layout, output_channels=32)))


hf = partial(hf_model, intermediate_size=256)
ROTARY = {
    "SAM 3": sam3,
    "SAM 3 with padded windows": partial(sam3, 40),
    "DINOv3": partial(hf, "DINOv3ViTModel", num_register_tokens=4),
    "DINOv3 with SwiGLU": partial(hf, "DINOv3ViTModel", use_gated_mlp=True, hidden_act="silu"),
    "timm DINOv3": partial(from_timm, "vit_small_patch16_dinov3"),
    "timm EVA-02 small": partial(from_timm, "eva02_small_patch14_224"),
    "timm EVA-02 base": partial(from_timm, "eva02_base_patch14_224"),
    "timm Perception Encoder": partial(from_timm, "vit_pe_core_base_patch16_224"),
    "timm with q/k norms and rotary positions": partial(
        from_timm, "vit_pe_core_base_patch16_224", qk_norm=True
    ),
}
MODELS = ROTARY | {
    "CLIP": partial(hf, "CLIPVisionModel"),
    "SigLIP": partial(hf, "SiglipVisionModel"),
    "SigLIP 2": partial(hf, "Siglip2VisionModel", num_patches=16),
    "SAM-HQ": sam_hq,
    "SAM": lambda: hf_sam().vision_encoder,
    "ViT": partial(hf, "ViTModel"),
    "DINOv2": partial(hf_model, "Dinov2Model"),
    "timm ViT": timm_vit,
    "timm samvit": timm_samvit,
    "timm with rotary positions by head and block": partial(from_timm, "vit_small_patch16_rope_mixed_224"),
    "timm ViT with RMSNorm": partial(timm_vit, norm_layer="rmsnorm", qk_norm=True),
}


def hard(model):
    """Two channels after each block's norms are 20 times the rest, and the next layer expects that."""
    for name, parameter in model.named_parameters():
        if not any(stack in name for stack in ("blocks.", "layer.", "layers.")):
            continue
        if name.rpartition(".")[0].endswith(("norm1", "norm2")):
            parameter.data[[3, 70]] *= 20
        elif parameter.shape[1:] == (128,) and not any(
            part in name for part in (".proj.", "o_proj", "out_proj")
        ):
            parameter.data[:, [3, 70]] /= 20
    return model


def output(model):
    """Every token, where the model gives them. SigLIP 2's second image is padded."""
    if type(model).__name__ == "Siglip2VisionModel":
        used = torch.arange(16, device=DEVICE) < torch.tensor([[16], [12]], device=DEVICE)
        return model(images().view(2, 16, -1), used.long(), torch.tensor([[4, 4], [3, 4]]))[0][used]
    if hasattr(model, "forward_features"):
        return model.forward_features(images())
    return answer(model, images(high=model.config.image_size))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_it_matches_its_float_model(name, monkeypatch):
    stock = hard(MODELS[name]())
    wanted = output(stock)
    exact, int8 = (freesam.optimize(copy.deepcopy(stock), precision) for precision in ("fp32", "int8"))
    assert len(int8.freesam_report.swapped) == 2 and not int8.freesam_report.left
    errors = error(output(exact), wanted), error(output(int8), wanted)
    assert errors[0] < 1e-4 and errors[1] < 0.03
    assert torch.equal(output(pickle.loads(pickle.dumps(int8))), output(int8))
    assert "attention" in freesam.explain(int8)
    if name in ROTARY:  # the limits would catch the other pairing, or the other direction
        angles = Rotary.angles
        for wrong in (lambda x: replace(x, halves=not x.halves), lambda x: replace(x, sin=-x.sin)):
            monkeypatch.setattr(Rotary, "angles", lambda self, n, wrong=wrong: angles(wrong(self), n))
            assert error(output(copy.deepcopy(exact)), wanted) > 0.06  # a copy has no cached angles


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::freesam.errors.FallbackWarning")
@pytest.mark.parametrize(
    ("name", "batch", "side", "width", "hidden", "options"),
    [
        ("Sam3ViTModel", 1, 1008, 1024, 4736, {"global_attn_indexes": [1]}),
        ("DINOv3ViTModel", 11, 224, 1024, 4096, {"num_register_tokens": 4}),
        ("SiglipVisionModel", 2, 378, 1152, 4304, {}),
    ],
)
@torch.no_grad()
def test_at_the_real_size_a_graph_replays_the_fastest_kernels(name, batch, side, width, hidden, options):
    sizes = {"image_size": side, "patch_size": 14, "hidden_size": width, "intermediate_size": hidden}
    stock, x = hf_model(name, num_attention_heads=16, **sizes, **options), images(batch, side)
    model = freesam.optimize(copy.deepcopy(stock).half())
    launched, _ = (answer(model, x.half()) for _ in range(2))
    assert error(launched, answer(stock, x)) < 0.03
    with mock.patch.object(OptimizedBlock, "_run", side_effect=AssertionError("not replayed")):
        assert not torch.equal(answer(model, -x.half()), launched)
        assert torch.equal(answer(model, x.half()), launched)


class Operators(TorchDispatchMode):
    """Lists the torch operators that compute or copy something."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def unseen(self, function, *args, **options):
        count, result = len(self.seen), function(*args, **options)
        del self.seen[count:]
        return result

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if not operator.is_view:
            self.seen.append(str(operator))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "name", ["SAM 3", "DINOv3 with SwiGLU", "SigLIP", "timm EVA-02 base", "timm ViT with RMSNorm"]
)
@torch.no_grad()
def test_no_torch_operator_runs_between_the_kernels_of_a_block(name):
    model, kernels, operators = freesam.optimize(MODELS[name]()), Backend(), Operators()
    for kernel in KERNELS:
        setattr(kernels, kernel, partial(operators.unseen, getattr(kernels, kernel)))
    block = [module for module in model.modules() if isinstance(module, FusedBlock)][1]
    with dispatch.using(kernels), mock.patch.object(block, "_run", wraps=block._run) as run:
        output(model)
        with operators:
            block._run(*run.call_args.args, **run.call_args.kwargs)
    assert operators.seen == []
    assert "torch:" not in freesam.explain(model)


@pytest.mark.parametrize("name", ["DINOv3", "timm EVA-02 small"])
@torch.no_grad()
def test_a_half_model_at_another_image_size(name):
    stock = MODELS[name](**({"dynamic_img_size": True} if "timm" in name else {}))
    model = freesam.optimize(copy.deepcopy(stock).half())
    got = answer(model, images(high=48, wide=24).half())
    assert got.dtype == torch.half and error(got, answer(stock, images(high=48, wide=24))) < 0.03


@torch.no_grad()
def test_dinov3_keeps_its_rotary_tables_only_while_they_hold():
    stock = MODELS["DINOv3"]()
    model = pickle.loads(pickle.dumps(freesam.optimize(copy.deepcopy(stock))))
    ours, theirs = (next(x for x in one.children() if hasattr(x, "inv_freq")) for one in (model, stock))
    assert isinstance(ours, type(theirs))
    ours(images())[0].zero_()
    with mock.patch.object(type(theirs), "forward", side_effect=AssertionError("computed again")):
        ours(-images())
        with pytest.raises(AssertionError, match="computed again"):
            copy.deepcopy(ours).train()(images())
    for x in images(), images(high=48, wide=24), images(high=24, wide=48), images().half():
        torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=0)
    for one in ours, theirs:
        one.inv_freq.mul_(2)
    torch.testing.assert_close(ours(x), theirs(x), rtol=0, atol=0)


@torch.no_grad()
def test_clips_text_tower_is_left_alone():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision = sizes | {"image_size": 32, "patch_size": 8}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=sizes, vision_config=vision))
    assert freesam.optimize(model).freesam_report.swapped == ["vision_model.encoder.layers.0"]


def test_a_refusal_names_the_architecture_and_the_part():
    with pytest.raises(freesam.FreesamError, match="TinyViT has convolutions inside its blocks"):
        freesam.optimize(timm.create_model("tiny_vit_5m_224"))
    with pytest.raises(freesam.FreesamError, match=r"it knows .* transformers \(.*SigLIP 2, .* SAM 3\)"):
        freesam.optimize(torch.nn.Linear(2, 2))
    with pytest.raises(freesam.FreesamError, match="positions are for 64 tokens, not 10 x 10"):
        freesam.optimize(sam3())(images(high=40))


@pytest.mark.parametrize("name", ["SAM 3", "SigLIP 2", "timm EVA-02 base", "timm ViT with RMSNorm"])
@pytest.mark.parametrize("precision", ["int8", "bf16"])
@torch.no_grad()
def test_a_saved_state_dict_comes_back_without_calibrating(name, precision, tmp_path, monkeypatch):
    model, blank = freesam.optimize(MODELS[name](), precision), MODELS[name]()
    save_file(model.state_dict(), tmp_path / "saved")
    for parameter in blank.parameters():
        parameter.zero_()
    monkeypatch.setattr("freesam.optimization.swap.convert_blocks", None)
    freesam.optimize(blank, precision, state_dict=load_file(tmp_path / "saved"))
    assert torch.equal(output(blank), output(model)) and blank.freesam_report == model.freesam_report


@torch.no_grad()
def test_a_state_dict_that_does_not_fit_changes_nothing():
    model, saved = timm_vit(), freesam.optimize(timm_vit()).state_dict()
    before = output(model)
    for cause, precision, state in [
        ("has it as it was", "int8", model.state_dict()),
        ("has it in int8, not in fp16", "fp16", saved),
        ("has it in fp16, not in int8", "int8", freesam.optimize(timm_vit(), "fp16").state_dict()),
        ("no key that begins with its name", "int8", {f"module.{key}": x for key, x in saved.items()}),
        ("missing tensor head.bias", "int8", {key: x for key, x in saved.items() if key != "head.bias"}),
        ("wrongly shaped tensor", "int8", freesam.optimize(timm_vit(mlp_ratio=2)).state_dict()),
        ("must be an optimized model's", "int8", "saved.pt"),
    ]:
        with pytest.raises(freesam.FreesamError, match=cause):
            freesam.optimize(model, precision, state_dict=state)
    assert torch.equal(output(model), before)
    with pytest.raises(freesam.FreesamError, match="meta device"):
        freesam.optimize(model.to("meta"), state_dict=saved)


@pytest.mark.parametrize("name", ["SAM 3", "SigLIP 2", "timm DINOv3"])
def test_check_compares_any_optimized_model_with_its_original(name):
    stock = MODELS[name]()
    model = freesam.optimize(copy.deepcopy(stock))
    report = freesam.check(model, reference=stock)
    assert report.passed and 1e-3 < report.embedding_error < 0.03 and "IoU" not in str(report)
    assert (report.model.precision, report.reference.precision) == ("int8", "fp32")
    next(x for key, x in model.state_dict().items() if key.endswith("lin2.scales")).neg_()
    assert freesam.check(model, reference=stock).failures == ["embedding_error"]
    refused = {"in place": None, "deep copy": copy.deepcopy(model), "does not have": timm_vit()}
    for cause, reference in (refused | {"eval": stock.train()}).items():
        with pytest.raises(freesam.FreesamError, match=cause):
            freesam.check(model, reference=reference)
    with pytest.raises(freesam.FreesamError, match="optimized model comes first"):
        freesam.check(stock, reference=model)
