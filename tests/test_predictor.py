import numpy as np
import pytest
import segment_anything
import torch
from PIL import Image
from tiny import decisive_sam, tiny_sam

import freesam
from freesam.data import SAMPLE_IMAGE

IMAGE = freesam.read_image(SAMPLE_IMAGE)


@pytest.fixture
def predictor():
    predictor = freesam.SamPredictor(tiny_sam())
    predictor.set_image(IMAGE)
    return predictor


def test_every_kind_of_image_gives_the_same_embedding(predictor):
    wanted = predictor.features
    for arguments in [
        (SAMPLE_IMAGE,),
        (str(SAMPLE_IMAGE), "BGR"),
        (Image.fromarray(IMAGE).convert("RGBA"),),
        (IMAGE[..., ::-1], "BGR"),
    ]:
        predictor.set_image(*arguments)
        assert torch.equal(predictor.features, wanted)


@pytest.mark.parametrize("order", ["RGB", "BGR"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_floats_give_stocks_embedding(predictor, dtype, order):
    image = np.random.default_rng(0).random((50, 70, 3)).astype(dtype)
    image[0, :4, 0] = 0, 1, -0.001, 1.002  # the last two as resizing leaves them
    stock = segment_anything.SamPredictor(predictor.model)
    for one in (predictor, stock):
        one.set_image(image, order)
    assert torch.equal(predictor.features, stock.features) and predictor.original_size == (50, 70)


@pytest.mark.parametrize("shape", [(50, 70), (50, 70, 1), (50, 70, 4), (1, 1, 4)])
def test_grey_and_rgba_arrays_are_read_as_their_files_are(predictor, tmp_path, shape):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    Image.fromarray(image[..., 0] if shape[-1] == 1 else image).save(tmp_path / "a.png")
    predictor.set_image(tmp_path / "a.png")
    wanted, swapped = predictor.features, image[..., [2, 1, 0, 3]] if shape[-1] == 4 else image
    for array, order in [(image, "RGB"), (swapped, "BGR"), (image / np.float32(255), "RGB")]:
        before = array.copy()
        predictor.set_image(array, order)
        assert torch.equal(predictor.features, wanted) and predictor.original_size == shape[:2]
        assert np.array_equal(array, before)


def test_the_generator_takes_the_same_arrays():
    generator = freesam.SamAutomaticMaskGenerator(decisive_sam(), 2, 64, 0, 0, crop_n_layers=1)
    grey = IMAGE[::8, ::8, 1]
    rgb = np.dstack([grey] * 3)
    wanted = generator.generate(rgb)
    assert wanted
    for image in (grey, grey[..., None], (rgb + 0.9) / 255, np.dstack([rgb, np.full_like(grey, 255)])):
        np.testing.assert_equal(generator.generate(image), wanted)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGE.astype(np.float32),), "from 0 to 1, and this one is from 0 to 255: divide it by 255"),
        ((IMAGE.astype(np.float16) * 250,), "from 0 to 63744: scale or clip"),
        ((IMAGE / 127.5 - 1,), "from -1 to 1: .*do not normalize"),
        ((np.where(IMAGE > 250, np.nan, 0.5),), "NaN"),
        ((np.where(IMAGE > 250, np.inf, 0.5),), "infinity"),
        ((IMAGE.astype(np.uint16),), "not uint16, whose range is unknown"),
        ((IMAGE > 0,), "not bool"),
        ((IMAGE.transpose(2, 0, 1),), r"\(3, 400, 600\): if its channels come first"),
        ((IMAGE[None],), r"\(1, 400, 600, 3\): pass one image"),
        ((IMAGE[..., :2],), r"1, 3 or 4 channels, not of shape \(400, 600, 2\)$"),
        ((IMAGE[:0],), r"\(0, 600, 3\)"),
        ((IMAGE[:1],), "600 x 1 pixels is too narrow"),
        ((None,), "not NoneType"),
        (("absent.png",), "absent.png"),
        ((IMAGE, "HSV"), "image_format"),
    ],
)
def test_a_bad_image_is_refused_and_the_last_one_forgotten(predictor, arguments, message):
    with pytest.raises(freesam.FreesamError, match=message):
        predictor.set_image(*arguments)
    with pytest.raises(RuntimeError, match="set_image"):
        predictor.predict(box=[0, 0, 9, 9])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"point_coords": [1, 2], "point_labels": [1]}, r"point_coords must have shape \(N, 2\)"),
        ({"point_coords": [[1, 2]]}, "needs point_labels"),
        ({"point_coords": [[1, 2]], "point_labels": [1, 0]}, r"point_labels must have shape \(1,\)"),
        ({"box": [0, 0, np.nan, 9]}, "box holds NaN"),
        ({"box": np.ones((2, 5))}, r"rows of them, not of shape \(2, 5\)"),
        ({"box": np.ones((2, 4)), "point_coords": [[1, 2]], "point_labels": [1]}, r"shape \(2, N, 2\)"),
        ({"box": "0,0,9,9"}, "box must be an array of numbers"),
        ({"mask_input": np.ones((400, 600))}, r"mask_input must have shape \(1, 32, 32\)"),
    ],
)
def test_a_bad_prompt_is_named(predictor, prompt, message):
    with pytest.raises(freesam.FreesamError, match=message):
        predictor.predict(**prompt)


@pytest.mark.parametrize("method", ["predict", "predict_torch"])
@pytest.mark.parametrize(
    ("batches", "odd"),
    [
        ((2, 2, 5, None), "box"),
        ((5, 5, 2, None), "point_coords"),
        ((2, 5, 2, None), "point_labels"),
        ((None, None, 2, 5), "mask_input"),
        ((2, 2, 2, 5), "mask_input"),
    ],
)
def test_unequal_batches_are_both_named(predictor, method, batches, odd):
    shapes = (1, 2), (1,), (4,), (1, 32, 32)
    prompts = [n and torch.ones(n, *shape) for n, shape in zip(batches, shapes, strict=True)]
    with pytest.raises(freesam.FreesamError, match=rf"{odd}\w* (has )?a batch of 5") as caught:
        getattr(predictor, method)(*prompts)
    assert "a batch of 2" in str(caught.value)
