"""`freesam.optimize` keeps what each family of model computes."""

import copy
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE
from tiny import tiny_sam
from tiny_vits import answer, error, hf_model, hf_sam, images, timm_samvit, timm_vit

import freesam
from freesam.layers.linear import Int8Linear

# cuDNN computes the stock convolutions in TF32.
BOUNDS = {"fp32": 2e-3 if DEVICE.type == "cuda" else 2e-5, "fp16": 4e-3, "bf16": 3e-2, "int8": 4e-2}


def sam_encoder(**options):
    return tiny_sam(img_size=32, patch_size=4, **options).image_encoder.to(DEVICE)


def timm_with_mlp(name, **options):
    return timm_vit(mlp_layer=getattr(pytest.importorskip("timm.layers"), name), **options)


def sam_with_long_tables():
    encoder = sam_encoder()
    encoder.blocks[0].attn.rel_pos_h.data = 0.2 * torch.randn(9, 64, device=DEVICE)
    return encoder


FAMILIES = {
    "sam-encoder": sam_encoder,
    "timm": timm_vit,
    "samvit": timm_samvit,
    "vit": partial(hf_model, "ViTModel"),
    "dinov2": partial(hf_model, "Dinov2Model"),
    "hf-sam": hf_sam,
}
VARIANTS = {
    "registers-and-layer-scale": partial(timm_vit, reg_tokens=4, init_values=0.5),
    "qk-norm": partial(timm_vit, qk_norm=True),
    "inner-norms": partial(timm_vit, scale_attn_norm=True, scale_mlp_norm=True),
    "no-biases": partial(timm_vit, qkv_bias=False, proj_bias=False),
    "bare-norms": partial(timm_vit, norm_layer=partial(torch.nn.LayerNorm, elementwise_affine=False)),
    "odd-width": partial(timm_vit, embed_dim=72, num_heads=3, mlp_ratio=2.5),
    "quick-gelu": partial(timm_vit, act_layer="quick_gelu"),
    "tanh-gelu": partial(timm_vit, act_layer=partial(torch.nn.GELU, approximate="tanh")),
    "swiglu": partial(timm_with_mlp, "SwiGLU", act_layer="silu"),
    "packed-swiglu": partial(timm_with_mlp, "SwiGLUPacked", act_layer="silu"),
    "gate-last": partial(timm_with_mlp, "GluMlp"),
    "samvit-qk-norm": partial(timm_samvit, qk_norm=True, init_values=0.5),
    "samvit-no-positions": partial(timm_samvit, use_rel_pos=False, qkv_bias=False),
    "sam-no-positions": partial(sam_encoder, use_rel_pos=False),
    "sam-relu": partial(sam_encoder, act_layer=torch.nn.ReLU),
    "sam-long-tables": sam_with_long_tables,
    "vit-classifier": partial(hf_model, "ViTForImageClassification", qkv_bias=False),
    "vit-eager": partial(hf_model, "ViTModel", attn_implementation="eager"),
    "dinov2-classifier": partial(hf_model, "Dinov2ForImageClassification"),
    "dinov2-swiglu": partial(hf_model, "Dinov2Model", use_swiglu_ffn=True),
    "dinov2-registers": partial(hf_model, "Dinov2WithRegistersModel"),
}


def assert_keeps_the_answer(model, precision):
    wanted = answer(model, images())
    assert freesam.optimize(model, precision) is model
    got = answer(model, images())
    assert not model.freesam_report.left
    assert all(
        type(model.get_submodule(name)).__module__.startswith("freesam.")
        for name in model.freesam_report.swapped
    )
    assert ("Int8Linear" if precision == "int8" else "FloatLinear") in str(model)
    assert (got.dtype, got.device) == (wanted.dtype, wanted.device)
    assert error(got, wanted) < BOUNDS[precision]


@pytest.mark.parametrize("precision", BOUNDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_in_every_precision(family, precision):
    assert_keeps_the_answer(FAMILIES[family](), precision)


@pytest.mark.parametrize("precision", ["fp32", "int8"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(variant, precision):
    assert_keeps_the_answer(VARIANTS[variant](), precision)


@pytest.mark.parametrize("family", FAMILIES)
def test_half_before_or_after(family):
    before, after = FAMILIES[family](), FAMILIES[family]()
    wanted = answer(after, images())
    freesam.optimize(before.half())
    freesam.optimize(after).half()
    for model in (before, after):
        got = answer(model, images().half())
        assert got.dtype == torch.float16
        assert error(got, wanted) < BOUNDS["int8"]
        assert {m.scales.dtype for m in model.modules() if isinstance(m, Int8Linear)} == {torch.float32}


@pytest.mark.parametrize("family", FAMILIES)
def test_copies_and_moves(family):
    model = freesam.optimize(FAMILIES[family]())
    wanted = answer(model, images())
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.cpu().to(DEVICE)):
        assert torch.equal(answer(twin, images()), wanted)


def test_a_whole_sam_predicts_even_after_half():
    sam = tiny_sam().to(DEVICE)
    picture = np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8)

    def logits():
        predictor = pytest.importorskip("segment_anything").SamPredictor(sam)
        predictor.set_image(picture)
        return torch.from_numpy(predictor.predict(box=np.array([10, 10, 80, 80]))[2])

    wanted = logits()
    assert freesam.optimize(sam).half() is sam
    assert "image_encoder.neck" in sam.freesam_report.swapped
    assert error(logits(), wanted) < BOUNDS["int8"]


def test_the_sam_of_transformers_gives_its_masks():
    model, boxes = hf_sam(), torch.tensor([[[4.0, 4.0, 20.0, 24.0]]], device=DEVICE)
    wanted = model(images(1), input_boxes=boxes).pred_masks
    assert error(freesam.optimize(model)(images(1), input_boxes=boxes).pred_masks, wanted) < BOUNDS["int8"]


@pytest.mark.parametrize("build", [timm_samvit, partial(timm_vit, dynamic_img_size=True), FAMILIES["dinov2"]])
def test_other_image_sizes(build):
    stock, model = build(), freesam.optimize(build(), "fp32")
    for batch in (images(1, 48, 40), images(1, 16, 24)):
        assert error(answer(model, batch), answer(stock, batch)) < BOUNDS["fp32"]


@pytest.mark.parametrize("used_before", [False, True])
@pytest.mark.parametrize("family", ["vit", "dinov2", "hf-sam"])
def test_hidden_states(family, used_before):
    def states(model):
        return getattr(model, "vision_encoder", model)(images(), output_hidden_states=True).hidden_states

    stock = FAMILIES[family]()
    wanted = states(stock)
    got = states(freesam.optimize(stock if used_before else FAMILIES[family]()))
    assert len(got) == len(wanted) == 3
    for ours, theirs in zip(got, wanted, strict=True):
        assert ours.dtype == theirs.dtype
        assert error(ours, theirs) < BOUNDS["int8"]


def test_timm_intermediates_and_slices():
    stock, model = timm_vit(), freesam.optimize(timm_vit())
    options = {"indices": [0], "stop_early": True, "intermediates_only": True}
    (got,), (wanted,) = (one.forward_intermediates(images(), **options) for one in (model, stock))
    assert got.dtype == torch.float32
    assert error(got, wanted) < BOUNDS["int8"]


@pytest.mark.parametrize("kind", ["boolean", "additive", "causal"])
def test_timm_masks(kind):
    seen = torch.ones(17, 17, dtype=torch.bool, device=DEVICE).tril()
    masks = {"boolean": seen, "additive": (~seen) * torch.finfo(torch.float32).min}
    options = {"is_causal": True} if kind == "causal" else {"attn_mask": masks[kind]}
    stock, model = timm_vit(), freesam.optimize(timm_vit())
    assert error(model(images(), **options), stock(images(), **options)) < BOUNDS["int8"]


def test_the_attention_mask_of_transformers():
    pytest.importorskip("transformers", "5.17")
    mask = (torch.arange(17, device=DEVICE) < 5).expand(2, -1)
    stock, model = FAMILIES["vit"](), freesam.optimize(FAMILIES["vit"]())
    got, wanted = (answer(one, images(), attention_mask=mask) for one in (model, stock))
    assert error(got, wanted) < BOUNDS["int8"] < error(answer(model, images()), wanted)


def test_results_depend_on_neither_the_batch_nor_later_calls():
    model, batch = freesam.optimize(timm_vit()), images(3)
    tokens = torch.randn(3, 17, 128, device=DEVICE)
    first = [model.blocks(tokens) for _ in range(3)]  # on a GPU: plain, captured and replayed
    other = model.blocks(torch.cat([tokens[:1], 50 * tokens[1:]]))
    assert all(torch.equal(result, first[0]) for result in first)
    assert torch.equal(other[0], first[0][0])
    assert not torch.equal(other[1], first[0][1])
    assert model(batch[:0]).shape == (0, 40)
    assert ("graphs" in model.blocks.cache) == (DEVICE.type == "cuda")


def test_changed_weights_are_followed():
    model = freesam.optimize(timm_vit())
    before = [model(images()) for _ in range(3)][-1]
    model.blocks[1].mlp.lin2.bias.add_(torch.randn(128, device=DEVICE))
    assert error(model(images()), before) > 0.1


def test_autocast_and_inference_mode():
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16):
        model = timm_vit()
        wanted = model(images())
        got = freesam.optimize(model)(images())
    assert got.dtype == wanted.dtype
    assert error(got, wanted) < BOUNDS["int8"]


@pytest.mark.parametrize("family", ["timm", "sam-encoder"])
def test_calibrating_on_given_images(family):
    stock, drawn = FAMILIES[family](), freesam.optimize(FAMILIES[family]())
    given = freesam.optimize(FAMILIES[family](), calibration=images(4).cpu())
    assert not torch.equal(given.blocks[0].attn.qkv.gain, drawn.blocks[0].attn.qkv.gain)
    assert error(given(images()), stock(images())) < BOUNDS["int8"]


def test_a_head_can_still_be_trained():
    model = freesam.optimize(timm_vit()).train()
    model(images()).square().sum().backward()
    assert model.head.weight.grad.abs().sum() > 0
