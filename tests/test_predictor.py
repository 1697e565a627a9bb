import numpy as np
import pytest
import torch
from PIL import Image
from tiny import tiny_sam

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


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((IMAGE / 255,), "uint8, not float64"),
        ((IMAGE.transpose(2, 0, 1),), r"\(3, 400, 600\)"),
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
