"""Programs written for segment-anything, with only the import changed."""

import importlib
import pkgutil
import subprocess
import sys

import numpy as np
import pytest
import segment_anything
import torch
from places import ROOT

import freesam
from freesam.data import SAMPLE_IMAGE

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
STOCK_MODULES = [
    module.name for module in pkgutil.walk_packages(segment_anything.__path__, "segment_anything.")
]
BOX = np.array([100, 50, 400, 300])


@pytest.fixture
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint, device="cpu")


@pytest.fixture(scope="module")
def image():
    return freesam.read_image(SAMPLE_IMAGE)


def defined_names(module):
    """The public classes and functions that are segment-anything's own."""
    return {
        name: value
        for name, value in vars(module).items()
        if name[0] != "_" and getattr(value, "__module__", "").startswith("segment_anything")
    }


@pytest.mark.parametrize("path", [path for path in STOCK_MODULES if ".modeling" in path or ".utils" in path])
def test_a_mirror_offers_stocks_own_objects(path):
    mirror = importlib.import_module(path.replace("segment_anything", "freesam"))
    stock = importlib.import_module(path)
    wanted = {name for name, value in defined_names(stock).items() if value.__module__.startswith(path)}
    assert wanted <= set(mirror.__all__)
    for name in mirror.__all__:
        value = getattr(mirror, name)
        assert value is getattr(stock, name, None) or value is sys.modules[f"{mirror.__name__}.{name}"]


def test_the_top_level_names_are_freesams():
    from freesam.automatic_mask_generator import SamAutomaticMaskGenerator
    from freesam.predictor import SamPredictor

    assert {*defined_names(segment_anything), "sam_model_registry"} <= set(freesam.__all__)
    assert SamAutomaticMaskGenerator is freesam.SamAutomaticMaskGenerator
    assert SamPredictor is freesam.SamPredictor
    assert not {module.name for module in pkgutil.iter_modules(freesam.__path__)} & set(freesam.__all__)


def test_mirrors_are_reached_lazily_and_with_no_import_hook():
    program = """
import sys, freesam
assert "torch" not in sys.modules
freesam.utils.amg.MaskData, freesam.utils.onnx.SamOnnxModel, freesam.modeling.common.MLPBlock
freesam.predictor.SamPredictor, freesam.automatic_mask_generator.SamAutomaticMaskGenerator
freesam.load_embedding
assert not any(type(finder).__module__.startswith("freesam") for finder in sys.meta_path)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


@pytest.mark.parametrize("device", DEVICES)
def test_moves_and_modes_are_in_place(sam, device):
    assert isinstance(sam, freesam.modeling.Sam)
    assert isinstance(sam.image_encoder, freesam.modeling.ImageEncoderViT)
    assert sam.to(device=device) is sam and sam.device.type == device
    assert sam.cpu() is sam and getattr(sam, device)() is sam and sam.device.type == device
    assert sam.train() is sam and sam.mask_decoder.training
    assert sam.eval() is sam and not sam.mask_decoder.training


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("route", ["no_grad", "grad", "predictor", "file"])
def test_the_decoder_can_be_fine_tuned(sam, image, tmp_path, route, device):
    predictor = freesam.SamPredictor(sam.to(device))
    predictor.set_image(image)
    before = predictor.predict(box=BOX)[2]
    transform = freesam.utils.transforms.ResizeLongestSide(sam.image_encoder.img_size)
    x = sam.preprocess(torch.as_tensor(transform.apply_image(image), device=device).permute(2, 0, 1)[None])
    sam.train()
    if route == "file":
        freesam.save_embedding(predictor, tmp_path / "e.safetensors")
        freesam.load_embedding(predictor, tmp_path / "e.safetensors")
    with torch.set_grad_enabled(route != "no_grad"):
        embedding = sam.image_encoder(x) if "grad" in route else predictor.get_image_embedding()
    box = torch.as_tensor(transform.apply_boxes(BOX, image.shape[:2]), dtype=torch.float, device=device)
    optimizer, losses = torch.optim.Adam(sam.mask_decoder.parameters(), lr=1e-4), []
    for _ in range(3):
        sparse, dense = sam.prompt_encoder(points=None, boxes=box, masks=None)
        logits, _ = sam.mask_decoder(embedding, sam.prompt_encoder.get_dense_pe(), sparse, dense, False)
        masks = sam.postprocess_masks(logits, predictor.input_size, predictor.original_size)
        loss = masks.square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0]
    assert sam.prompt_encoder.no_mask_embed.weight.grad.any()

    stock = segment_anything.SamPredictor(sam.eval())
    vars(stock).update(
        {
            name: getattr(predictor, name)
            for name in ("features", "original_size", "input_size", "is_image_set")
        }
    )
    after, wanted = predictor.predict(box=BOX)[2], stock.predict(box=BOX)[2]
    assert np.linalg.norm(after - wanted) < 0.2 * np.linalg.norm(before - wanted)


@pytest.mark.filterwarnings("ignore")  # the exporter's, about tracing and its own future
def test_our_embedding_feeds_stocks_onnx_decoder(sam, image, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    from freesam.utils.onnx import SamOnnxModel

    predictor = freesam.SamPredictor(sam)
    predictor.set_image(image)
    point = np.array([[290.0, 145.0]])
    padded = predictor.transform.apply_coords(np.concatenate([point, [[0, 0]]])[None], image.shape[:2])
    inputs = {
        "image_embeddings": predictor.get_image_embedding().cpu().numpy(),
        "point_coords": padded.astype(np.float32),
        "point_labels": np.array([[1, -1]], np.float32),
        "mask_input": np.zeros((1, 1, *sam.prompt_encoder.mask_input_size), np.float32),
        "has_mask_input": np.zeros(1, np.float32),
        "orig_im_size": np.array(image.shape[:2], np.float32),
    }
    example = tuple(map(torch.tensor, inputs.values()))
    path = str(tmp_path / "decoder.onnx")
    model = SamOnnxModel(sam, return_single_mask=False)
    torch.onnx.export(model, example, path, input_names=list(inputs), opset_version=17, dynamo=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    masks, scores, _ = session.run(None, inputs)
    wanted_masks, wanted_scores, _ = predictor.predict(point, np.array([1]))
    assert ((masks[0, 1:] > sam.mask_threshold) == wanted_masks).mean() > 0.999
    np.testing.assert_allclose(scores[0, 1:], wanted_scores, atol=1e-3)


def test_supervision_reads_our_records(sam, image):
    supervision = pytest.importorskip("supervision")
    records = freesam.SamAutomaticMaskGenerator(sam, points_per_side=2, box_nms_thresh=1.0).generate(image)
    detections = supervision.Detections.from_sam(sam_result=records)
    records.sort(key=lambda record: record["area"], reverse=True)
    assert len(detections) == len(records) > 1
    for mask, box, record in zip(detections.mask, detections.xyxy, records, strict=True):
        x, y, width, height = record["bbox"]
        assert np.array_equal(mask, record["segmentation"]) and box.tolist() == [x, y, x + width, y + height]
