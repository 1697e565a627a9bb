"""`freesam.sam2` against Meta's code, call by call, on a miniature random model and on real weights."""

import copy
import inspect
import pkgutil

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE
from PIL import Image
from pycocotools import mask as coco

import freesam
from freesam.data import SAMPLE_IMAGE
from freesam.errors import FallbackWarning
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam.decoding import decode
from freesam.sam2.automatic_mask_generator import SAM2AutomaticMaskGenerator
from freesam.sam2.build_sam import build_sam2
from freesam.sam2.sam2_image_predictor import SAM2ImagePredictor

pytest.importorskip("sam2.build_sam")
import metas_sam2 as meta

pytestmark = pytest.mark.filterwarnings(
    "error::freesam.errors.FallbackWarning",
    "ignore:the Hopper kernels need",
    "ignore::DeprecationWarning:pycocotools",
)
PHOTO = freesam.read_image(SAMPLE_IMAGE)  # 400 x 600
SMALL = PHOTO[::4, ::4].copy()
LOGITS = 4 * np.random.default_rng(0).standard_normal((2, 1, 64, 64), np.float32)
POINT = {"point_coords": np.array([[70, 40]]), "point_labels": np.array([1])}
BOXES = np.array([[10, 20, 90, 80], [60.5, 5, 170, 60]])
CALLS = {
    "a point": POINT,
    "nothing": {},
    "every label": {"point_coords": np.arange(12).reshape(6, 2) * 9, "point_labels": [1, 0, -1, 2, 3, 7]},
    "a box": {"box": BOXES[0]},
    "one row of boxes": {"box": BOXES[:1]},
    "boxes": {"box": BOXES},
    "a box and a point": POINT | {"box": BOXES[0]},
    "objects": {"point_coords": [[[9, 9]], [[99, 50]]], "point_labels": [[1], [0]], "box": BOXES},
    "a mask": {"mask_input": LOGITS[0]},
    "a mask for each box": {"box": torch.tensor(BOXES), "mask_input": LOGITS},
    "one mask for all boxes": {"box": BOXES, "mask_input": LOGITS[0]},
    "fractions": {"box": [0.1, 0.2, 0.7, 0.9], "normalize_coords": False},
}


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setattr("sam2.utils.misc.get_connected_components", meta.connected_components)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    theirs, path = meta.metas_model(), tmp_path_factory.mktemp("sam2") / "miniature.pt"
    for mlp in theirs.sam_mask_decoder.output_hypernetworks_mlps:  # logits that pass 32
        mlp.layers[-1].weight.data *= 80
    theirs.sam_mask_decoder.iou_prediction_head.layers[-1].weight.data *= 20
    torch.save({"model": theirs.state_dict()}, path)
    return build_sam2(
        meta.CONFIG, path, DEVICE, "eval", meta.overrides_for(meta.MINIATURE), precision="fp32"
    ), theirs


def predictors_for(models, image, *arguments):
    both = SAM2ImagePredictor(models[0], *arguments), meta.metas_predictor(models[1], *arguments)
    for predictor in both:
        predictor.set_image(image)
    return both


@pytest.fixture(scope="module")
def predictors(models):
    return predictors_for(models, SMALL)


def assert_close(got, wanted):
    """Alike in type, dtype and shape, and within 1e-4 of the largest value."""
    assert type(got) is type(wanted)
    if isinstance(wanted, dict):
        assert got.keys() == wanted.keys()
        assert_close([got[key] for key in wanted], list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_close(*pair)
    elif isinstance(wanted, np.ndarray | torch.Tensor):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        got, wanted = (torch.as_tensor(x).detach().cpu().double() for x in (got, wanted))
        if wanted.numel() > 1000 and ((wanted == 0) | (wanted == 1)).all():  # a mask, whose outline may flip
            assert (got != wanted).sum() <= 1e-4 * wanted.numel()
        elif wanted.numel():
            assert (got - wanted).abs().max() <= 1e-4 * wanted.abs().max()
    else:
        assert got == pytest.approx(wanted, abs=1e-4)


def assert_predicts_alike(predictors, **call):
    for multimask in (True, False):
        for logits in (True, False):
            flags = {"multimask_output": multimask, "return_logits": logits}
            assert_close(*(predictor.predict(**call, **flags) for predictor in predictors))


@pytest.mark.parametrize(
    "name",
    [
        *(f"sam2_image_predictor:SAM2ImagePredictor.{name}" for name in ("__init__", "from_pretrained")),
        *(f"sam2_image_predictor:SAM2ImagePredictor.{name}" for name in ("predict", "predict_batch")),
        *(f"sam2_image_predictor:SAM2ImagePredictor.{name}" for name in ("set_image", "set_image_batch")),
        *(f"sam2_image_predictor:SAM2ImagePredictor.{name}" for name in ("_predict", "_prep_prompts")),
        "automatic_mask_generator:SAM2AutomaticMaskGenerator",
        "build_sam:build_sam2_hf",
        "utils.transforms:SAM2Transforms",
    ],
)
def test_the_arguments_are_metas(name):
    ours, theirs = (inspect.signature(pkgutil.resolve_name(f"{x}.{name}")) for x in ("freesam.sam2", "sam2"))
    assert [(one.name, one.default) for one in ours.parameters.values()] == [
        (one.name, one.default) for one in theirs.parameters.values()
    ]


@pytest.mark.parametrize(
    "image",
    [
        PHOTO,
        SMALL[:, ::-1].copy(),
        np.random.default_rng(0).random((70, 300, 3), np.float32),
        Image.fromarray(SMALL),
    ],
    ids=["reduced", "enlarged", "floats", "PIL"],
)
def test_set_image(models, image):
    ours, theirs = predictors_for(models, image)
    for name in ("_features", "_orig_hw", "_is_image_set", "_is_batch", "_bb_feat_sizes"):
        assert_close(getattr(ours, name), getattr(theirs, name))
    assert_close(ours.get_image_embedding(), theirs.get_image_embedding())
    assert_close(ours._transforms(image), theirs._transforms(image))


@pytest.mark.parametrize("call", CALLS)
def test_predict(predictors, call):
    assert_predicts_alike(predictors, **CALLS[call])


def test_each_prompt_of_a_batch_has_its_own_stability_fallback(predictors, monkeypatch):
    corners = np.random.default_rng(0).uniform(0, 70, (12, 4)) + np.array([0, 0, 70, 30])

    def both_with(name, value):
        for predictor in predictors:
            monkeypatch.setattr(predictor.model.sam_mask_decoder, f"dynamic_multimask_{name}", value)
        results = [predictor.predict(box=corners, multimask_output=False) for predictor in predictors]
        assert_close(*results)
        return results[0]

    _, single, logits = both_with("stability_thresh", 0)
    both_with("stability_delta", 2.0)
    stabilities = np.sort((logits > 2).sum((1, 2, 3)) / (logits > -2).sum((1, 2, 3)))
    assert (both_with("stability_thresh", stabilities[5:7].mean())[1] != single).sum() == 6
    assert np.array_equal(both_with("via_stability", False)[1], single)


@pytest.mark.parametrize("arguments", [(1.5,), (0.0, 6), (-2.0, 0, 3), (0.5, 40, 40)])
def test_the_threshold_and_filled_regions(models, predictors, arguments):
    ours, theirs = predictors_for(models, SMALL, *arguments)
    # Both get the same logits, since rounding one across the threshold could join two regions.
    boxes, levels = ours._prep_prompts(None, None, BOXES, None, True)[3], ours._features
    logits, _ = decode(
        ours.model, levels["image_embed"], Prompts(boxes=boxes), True, skips=levels["high_res_feats"]
    )
    wanted = theirs._transforms.postprocess_masks(logits.cpu(), SMALL.shape[:2]).numpy()
    assert_close(ours._transforms.postprocess_masks(logits, SMALL.shape[:2]).cpu().numpy(), wanted)
    assert_close(ours.predict(box=BOXES, return_logits=True)[0], wanted)
    masks, *rest = ours.predict(box=BOXES)
    assert_close(masks, np.float32(wanted > arguments[0]))
    assert_close(rest, list(theirs.predict(box=BOXES)[1:]))
    assert (masks != predictors[0].predict(box=BOXES)[0]).any()


def test_predict_batch(models):
    both = SAM2ImagePredictor(models[0]), meta.metas_predictor(models[1])
    for predictor in both:
        predictor.set_image_batch([SMALL, PHOTO[:90, :50].copy()])
    call = [POINT["point_coords"], None], [POINT["point_labels"], None], [None, BOXES], [LOGITS[0], None]
    assert_close(*(predictor.predict_batch(*call) for predictor in both))
    assert_close(*(predictor._features for predictor in both))
    assert_predicts_alike(both, **POINT)


def test_features_that_meta_computed_can_be_restored(models, predictors):
    ours, theirs = SAM2ImagePredictor(models[0]), predictors[1]
    ours._features, ours._orig_hw, ours._is_image_set = copy.deepcopy(theirs._features), [[100, 150]], True
    ours._features["high_res_feats"] = [level.contiguous() for level in ours._features["high_res_feats"]]
    assert_predicts_alike((ours, theirs), **POINT)


def test_a_training_step_has_metas_outputs_and_gradients(models):
    def step(predictor, multimask):
        model = predictor.model
        model.sam_mask_decoder.train()
        _, points, labels, boxes = predictor._prep_prompts(
            [[[9, 9]], [[99, 50]]], [[1], [0]], BOXES, None, True
        )
        sparse, dense = model.sam_prompt_encoder(points=(points, labels), boxes=None, masks=None)
        outputs = model.sam_mask_decoder(
            image_embeddings=predictor._features["image_embed"][-1].unsqueeze(0),
            image_pe=model.sam_prompt_encoder.get_dense_pe(),
            sparse_prompt_embeddings=sparse,
            dense_prompt_embeddings=dense,
            multimask_output=multimask,
            repeat_image=True,
            high_res_features=[level[-1].unsqueeze(0) for level in predictor._features["high_res_feats"]],
        )
        masks = predictor._transforms.postprocess_masks(outputs[0], predictor._orig_hw[-1])
        loss = masks.square().mean() + outputs[1].sum() + outputs[3].sum()
        decoder = model.sam_mask_decoder
        trained = decoder.obj_score_token, decoder.transformer.layers[0].mlp.layers[0]
        trained += (model.sam_prompt_encoder.point_embeddings[1],)
        return boxes, outputs, masks, torch.autograd.grad(loss, [part.weight for part in trained])

    both = predictors_for(copy.deepcopy(models), SMALL)
    for multimask in (True, False):
        assert_close(*(step(predictor, multimask) for predictor in both))
    assert_predicts_alike(both, **POINT)  # without the stability fallback, while training


@torch.no_grad()
def test_forward_image(models, predictors):
    images = predictors[1]._transforms.forward_batch([SMALL, PHOTO])
    assert_close(*(x._prepare_backbone_features(x.forward_image(images.to(x.device))) for x in models))


@pytest.mark.parametrize("call", ["every label", "objects", "a mask for each box"])
def test_a_hooked_decoder_runs_as_it_is_and_says_so(predictors, call):
    decoder = predictors[0].model.sam_mask_decoder
    hook, autocast = (
        decoder.register_forward_hook(lambda *_: None),
        torch.autocast(DEVICE.type, torch.bfloat16),
    )
    with hook, autocast, pytest.warns(FallbackWarning, match="hook"):
        got = predictors[0].predict(**CALLS[call], multimask_output=False)
    assert_close(got, predictors[1].predict(**CALLS[call], multimask_output=False))


def assert_generates_alike(models, image, **settings):
    theirs = meta.metas_generator(models[1], **settings)
    got, wanted = SAM2AutomaticMaskGenerator(models[0], **settings).generate(image), theirs.generate(image)
    assert len(got) == len(wanted) > 1
    for one, other in zip(got, wanted, strict=True):
        for record in (one, other):
            if isinstance(rle := record["segmentation"], dict):
                packed = coco.frPyObjects(rle, *rle["size"]) if isinstance(rle["counts"], list) else rle
                record |= {"segmentation": coco.decode(packed), "counts": type(rle["counts"]).__name__}
        assert abs(one.pop("area") - other.pop("area")) <= 1e-4 * image[..., 0].size
        assert one.pop("stability_score") == pytest.approx(other.pop("stability_score"), abs=1e-3)
        assert_close(one, other)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"multimask_output": False, "output_mode": "coco_rle", "pred_iou_thresh": 0},
        {"use_m2m": True, "points_per_batch": 3, "output_mode": "uncompressed_rle"},
        {"use_m2m": True, "multimask_output": False, "min_mask_region_area": 5, "pred_iou_thresh": 0},
        {"mask_threshold": 3.0, "min_mask_region_area": 9, "stability_score_offset": 0.5},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_generate(models, settings):
    lenient = {"pred_iou_thresh": 0.02, "stability_score_thresh": 0.6, "box_nms_thresh": 1}
    assert_generates_alike(models, SMALL, points_per_side=2, **lenient | settings)


@pytest.mark.weights
@pytest.mark.slow
def test_real_weights():
    ours = SAM2ImagePredictor.from_pretrained("facebook/sam2.1-hiera-tiny", precision="fp32")
    theirs = meta.metas_predictor(meta.metas_copy_of(ours.model))
    for predictor in (ours, theirs):
        predictor.set_image(PHOTO)
    assert_close(ours._features, theirs._features)
    click = {"point_coords": np.array([[290, 145]]), "point_labels": np.array([1])}
    masks, scores, logits = theirs.predict(**click)
    coffee = masks[scores.argmax()]
    assert scores.max() > 0.8 and coffee[145, 290] and 0.03 < coffee.mean() < 0.5  # the names are right
    for call in (click, click | {"mask_input": logits[:1]}, {"box": [[170, 15, 410, 305], [0, 0, 50, 400]]}):
        assert_predicts_alike((ours, theirs), **call)


@pytest.mark.weights
@pytest.mark.slow
def test_real_weights_at_another_size_with_crops():
    ours = build_sam2("configs/sam2.1_hiera_t512.yaml", "sam2.1_hiera_tiny", precision="fp32")
    settings = {"crop_n_layers": 1, "crop_n_points_downscale_factor": 2, "stability_score_thresh": 0.6}
    models = ours, meta.metas_copy_of(ours)
    assert ours.image_size == models[1].image_size == 512
    assert_generates_alike(
        models, PHOTO, points_per_side=4, min_mask_region_area=10, stability_score_thresh=0.85
    )
    assert_generates_alike(models, PHOTO, points_per_side=2, pred_iou_thresh=0.3, use_m2m=True, **settings)
