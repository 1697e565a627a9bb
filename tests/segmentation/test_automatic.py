"""The automatic mask generator beside segment-anything's."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import segment_anything
import torch
from automatic_cases import LOOSE, assert_same, blob_sam, both, picture
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from segment_anything.utils import amg
from torchvision.ops import batched_nms

from freesam.automatic_mask_generator import SamAutomaticMaskGenerator
from freesam.errors import FallbackWarning, FreesamError
from freesam.kernels.mask_frame import Place, column_edges
from freesam.masks.cleaning import without_small_regions
from freesam.masks.records import Mask
from freesam.masks.rle import from_mask, run_lengths, to_mask
from freesam.segmentation import automatic
from freesam.segmentation.cleaning import suppress

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")


@pytest.fixture(scope="module")
def sam():
    return blob_sam()


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"box_nms_thresh": 1.0, "points_per_batch": 4, "output_mode": "uncompressed_rle"},
        {"box_nms_thresh": 1.0, "pred_iou_thresh": 0.9, "stability_score_thresh": 0.9},
        {"output_mode": "coco_rle", "stability_score_offset": 3.0},
        {"min_mask_region_area": 300, "box_nms_thresh": 0.9},
        {"points_per_side": None, "point_grids": [np.array([[0.1, 0.9], [0.6, 0.2]])]},
    ],
)
def test_records_are_stocks(sam, settings):
    got, want = both(sam, picture(), **settings)
    assert len(want) > 1
    assert_same(got, want)


@pytest.mark.parametrize("least", [0, 700])
def test_crops_are_stocks(least):
    sam = blob_sam()
    sam.mask_threshold = 25.0  # few patches, so that some masks keep clear of their crop's edges
    settings = {"crop_n_layers": 1, "crop_n_points_downscale_factor": 2, "crop_overlap_ratio": 0.7}
    got, want = both(sam, picture(200, 290), points_per_side=4, min_mask_region_area=least, **settings)
    assert any(record["area"] and record["crop_box"][0] > 0 for record in want)
    assert_same(got, want)


def test_attributes_and_positional_arguments_are_stocks(sam):
    arguments = sam, 4, 5, 0.1, 0.2, 0.3, 0.4, 1, 0.5, 0.6, 2, None, 7, "coco_rle"
    ours = dict(vars(SamAutomaticMaskGenerator(*arguments)))
    theirs = dict(vars(segment_anything.SamAutomaticMaskGenerator(*arguments)))
    assert ours.pop("predictor").model is theirs.pop("predictor").model
    np.testing.assert_equal(ours, theirs)


def test_masks_that_wait_as_runs_are_the_same(sam, monkeypatch):
    generator = SamAutomaticMaskGenerator(sam, **LOOSE, points_per_batch=2, box_nms_thresh=0.9)
    want = generator.generate(picture())
    monkeypatch.setattr(automatic, "_HELD_BYTES", 12 * 32 * 32 * 4)
    monkeypatch.setattr(automatic, "_ENCODED_COLUMNS", 300)
    assert_same(generator.generate(picture()), want, pixels=0)


@pytest.mark.parametrize("layers", [0, 1])
@pytest.mark.parametrize("strict", ["pred_iou_thresh", "stability_score_thresh"])
def test_no_mask_survives(sam, layers, strict):
    settings = LOOSE | {strict: 9.0, "crop_n_layers": layers, "min_mask_region_area": 5}
    assert SamAutomaticMaskGenerator(sam, **settings).generate(picture()) == []


def test_kinds_of_image(sam, tmp_path):
    flipped = picture()[::-1, ::-1, ::-1]
    flipped.flags.writeable = False
    got, want = both(sam, flipped, points_per_side=1, box_nms_thresh=1.0)
    assert_same(got, want)
    assert all(record["segmentation"].flags.writeable for record in got)
    assert not np.shares_memory(got[0]["segmentation"], got[1]["segmentation"])
    Image.fromarray(flipped).save(tmp_path / "a.png")
    for image in (Image.fromarray(flipped), tmp_path / "a.png"):
        assert_same(SamAutomaticMaskGenerator(sam, 1, 64, 0, 0, 1, 1).generate(image), got, pixels=0)


def test_a_bgr_model():
    sam = blob_sam()
    sam.image_format = "BGR"
    assert_same(*both(sam, picture()))


def test_tiny_and_narrow_images(sam):
    assert_same(*both(sam, picture(1, 1)))
    assert_same(*both(sam, picture(1, 200)))
    records = SamAutomaticMaskGenerator(sam, **LOOSE, crop_n_layers=1).generate(picture(1, 1))
    assert {record["segmentation"].shape for record in records} == {(1, 1)}
    with pytest.raises(FreesamError, match="too narrow"):
        SamAutomaticMaskGenerator(sam).generate(picture(1, 3000))


def test_a_model_with_its_own_postprocessing_falls_back():
    class Inverted(segment_anything.modeling.Sam):
        def postprocess_masks(self, *args):
            return -super().postprocess_masks(*args)

    sam = blob_sam()
    sam.__class__ = Inverted
    with pytest.warns(FallbackWarning, match="postprocess_masks") as caught:
        assert_same(*both(sam, picture()))
        assert SamAutomaticMaskGenerator(sam, 1, 64, 9.0, crop_n_layers=1).generate(picture()) == []
    assert "Inverted.postprocess_masks" in str(caught[0].message)


def test_threads_share_a_generator(sam):
    generator = SamAutomaticMaskGenerator(sam, **LOOSE)
    images = [picture(60 + 9 * seed, 80, seed) for seed in range(3)]
    with ThreadPoolExecutor(4) as pool:
        for image, got in zip(images, list(pool.map(generator.generate, images)), strict=True):
            assert_same(got, generator.generate(image))


@pytest.mark.parametrize(
    "settings",
    [
        {"points_per_side": 0},
        {"points_per_side": None},
        {"points_per_batch": 0},
        {"pred_iou_thresh": "high"},
        {"box_nms_thresh": float("nan")},
        {"crop_n_layers": -1},
        {"crop_overlap_ratio": 2, "crop_n_layers": 1},
        {"crop_n_points_downscale_factor": 64, "crop_n_layers": 1},
        {"point_grids": [np.zeros((1, 2))]},
        {"point_grids": [np.zeros((1, 3))], "points_per_side": None},
        {"point_grids": [np.zeros((1, 2))], "points_per_side": None, "crop_n_layers": 1},
        {"output_mode": "png"},
    ],
)
def test_bad_arguments_are_named(sam, settings):
    with pytest.raises(FreesamError, match=next(iter(settings))):
        SamAutomaticMaskGenerator(sam, **settings)


def test_a_missing_library_is_named(sam, monkeypatch):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(FreesamError, match="opencv-python-headless"):
        SamAutomaticMaskGenerator(sam, min_mask_region_area=5)


@given(st.integers(0, 999), st.integers(0, 120), st.sampled_from([0.0, 0.3, 0.5, 0.6, 0.7, 1.0]))
def test_nms_is_torchvisions(seed, count, threshold):
    random = np.random.default_rng(seed)
    boxes = np.sort(random.integers(0, 7, (count, 2, 2)), 1).reshape(-1, 4)
    scores = random.integers(0, 5, count).astype(np.float32)
    want = batched_nms(torch.tensor(boxes).float(), torch.tensor(scores), torch.zeros(count), threshold)
    assert suppress(boxes, scores, threshold) == want.tolist()


@given(st.integers(0, 9999), st.sampled_from([0, 0.001, 0.01, 0.5]), st.booleans())
def test_short_and_long_runs_give_their_mask_back(seed, changes, starts_on):
    flat = (np.random.default_rng(seed).random(70 * 90) < changes).cumsum() % 2 != starts_on
    mask = flat.reshape(90, 70).T
    got = to_mask(from_mask(mask), (70, 90))
    assert np.array_equal(got, mask) and got.dtype == bool and got.flags.f_contiguous


@given(st.integers(0, 9999), st.integers(1, 60))
def test_small_regions_are_stocks(seed, least):
    random = np.random.default_rng(seed)
    size = tuple(random.integers(1, 24, 2).tolist())
    for density in (0.0, 0.1, 0.5, 0.9, 1.0):
        (y0, y1), (x0, x1) = (np.sort(random.integers(0, side, 2)) for side in size)
        mask = np.zeros(size, bool)
        mask[y0 : y1 + 1, x0 : x1 + 1] = random.random((y1 + 1 - y0, x1 + 1 - x0)) < density
        runs = run_lengths(column_edges(mask, Place(0, 0, size[0])), mask.size)
        x0, y0, x1, y1 = amg.batched_mask_to_box(torch.tensor(mask)).tolist()
        got = without_small_regions(Mask(runs, [x0, y0, x1 - x0, y1 - y0], 1.0, 1.0, [], []), size, least)
        for mode in ("holes", "islands"):
            mask, _ = amg.remove_small_regions(mask, least, mode)
        assert np.array_equal(to_mask(got.runs, size), mask)
        assert got.corners == amg.batched_mask_to_box(torch.tensor(mask)).tolist()


@pytest.mark.gpu
@pytest.mark.parametrize("layers", [0, 1])
def test_the_gpu_finds_the_cpus_masks(sam, layers):
    settings = LOOSE | {"crop_n_layers": layers, "box_nms_thresh": 1.0, "crop_nms_thresh": 1.0}
    image = picture(600, 900)
    got, want = (SamAutomaticMaskGenerator(m, **settings).generate(image) for m in (blob_sam().cuda(), sam))
    assert len(got) >= 27
    # cuDNN's TF32 in this stock model moves outlines a little, and with them a box at the edge of a crop.
    differences = np.array([[(a["segmentation"] != b["segmentation"]).mean() for b in want] for a in got])
    assert (differences.min(0) < 2e-3).mean() > 0.9 and (differences.min(1) < 2e-3).mean() > 0.9
    assert all(record["area"] == record["segmentation"].sum() for record in got)


def test_a_wrapped_step_is_called_on_the_generator_itself():
    generator, calls = SamAutomaticMaskGenerator(blob_sam(), 2, 3), []
    step = generator._process_batch
    generator._process_batch = functools.wraps(step)(lambda *args: calls.append(len(args[0])) or step(*args))
    with pytest.warns(FallbackWarning, match="_process_batch"):
        generator.generate(picture())
    assert calls == [3, 1]


def test_an_encoder_without_parameters(sam):
    class OtherRuntime(torch.nn.Module):
        img_size = sam.image_encoder.img_size

        def forward(self, x):
            return sam.image_encoder(x)

    wrapped = blob_sam()
    wrapped.image_encoder = OtherRuntime()
    assert_same(*both(wrapped, picture()))


def test_a_second_base_class_is_constructed(sam):
    class Theirs(segment_anything.SamAutomaticMaskGenerator):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._settings = self._record = kwargs["pred_iou_thresh"]

    generator = type("Both", (SamAutomaticMaskGenerator, Theirs), {})(sam, **LOOSE)
    assert generator._settings == 0 and generator.generate(picture())


def test_one_nan_score_is_dropped_as_in_stock_but_a_model_of_nothing_else_is_refused():
    sam, settings = blob_sam(), {"pred_iou_thresh": 0.01, "box_nms_thresh": 1.0}
    scores = sam.mask_decoder.iou_prediction_head.layers[-1].bias.data
    scores[1] = torch.nan
    got, want = both(sam, picture(), **settings)
    assert len(want) == 18
    assert_same(got, want)
    scores[:] = torch.nan
    with pytest.raises(FreesamError, match="output is NaN"):
        SamAutomaticMaskGenerator(sam, **LOOSE | settings).generate(picture())
