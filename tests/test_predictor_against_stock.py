"""The same calls on segment-anything's predictor and Sam and on ours."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import segment_anything
import torch
from kernel_cases import on_gpu
from tiny import decisive_sam

import freesam
from freesam.data import SAMPLE_IMAGE
from freesam.errors import FallbackWarning
from freesam.models.sam.convert import convert_sam

IMAGE = freesam.read_image(SAMPLE_IMAGE)
BOXES = np.array([[10, 20, 300, 200], [100, 50, 590, 390], [0, 0, 40, 40]])
pytestmark = pytest.mark.filterwarnings(
    "error::freesam.errors.FallbackWarning", "ignore:the Hopper kernels need"
)


def settings_of_torch():
    backends = torch.backends
    if hasattr(backends.cuda.matmul, "fp32_precision"):
        precisions = backends.cuda.matmul.fp32_precision, backends.cudnn.conv.fp32_precision
    else:  # torch 2.8
        precisions = torch.get_float32_matmul_precision(), backends.cudnn.allow_tf32
    return (
        *(*precisions, backends.cudnn.benchmark),
        *(torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
        *(torch.are_deterministic_algorithms_enabled(), torch.get_rng_state().tolist()),
    )


@pytest.fixture(scope="module", params=["cpu", on_gpu("cuda")])
def sam(request):
    return convert_sam(decisive_sam(), precision="int8", device=torch.device(request.param))


@pytest.fixture
def both(sam):
    """Ours and stock's, on the same model and image. No test here may change a setting of torch's."""
    before = settings_of_torch()
    predictors = freesam.SamPredictor(sam), segment_anything.SamPredictor(sam)
    for predictor in predictors:
        predictor.set_image(IMAGE)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # stock's upscaling would use it
        yield predictors
    assert settings_of_torch() == before


def assert_same(results, wanted):
    for got, expected in zip(results, wanted, strict=True):
        assert (type(got), got.shape, got.dtype) == (type(expected), expected.shape, expected.dtype)
        assert getattr(got, "device", None) == getattr(expected, "device", None)
        got, expected = torch.as_tensor(got), torch.as_tensor(expected)
        if got.dtype == torch.bool:
            assert (got != expected).sum() <= 1e-4 * got.numel()
        else:
            assert (got - expected).abs().max() <= 1e-4 * expected.abs().max()


@pytest.mark.parametrize("flags", [(), (False,), (True, True)])
@pytest.mark.parametrize(
    "prompt",
    [
        ([[30, 40]], [1], None, None),
        ([[30, 40], [-5, 900]], [1.0, 0.0], None, None),
        ([[30, 40], [0, 0], [9, 9]], [1, -1, 2], None, None),
        (None, None, [10, 20, 300, 200], None),
        ([[30, 40]], [1], [[10.5, 20, 300, 200]], None),
        (None, None, None, np.linspace(-9, 9, 1024).reshape(1, 32, 32)),
        (None, None, None, None),
    ],
)
def test_predict(both, prompt, flags):
    ours, stock = both
    arrays = [None if part is None else np.array(part) for part in prompt]
    assert_same(ours.predict(*prompt, *flags), stock.predict(*arrays, *flags))


def read_only(image):
    image = image.copy()
    image.flags.writeable = False
    return image


@pytest.mark.parametrize(
    "arguments",
    [
        (IMAGE, "BGR"),
        (IMAGE[::-1, ::-1],),
        (read_only(IMAGE),),
        (IMAGE[:1, :1],),
        (IMAGE[:3, :590].swapaxes(0, 1),),
    ],
)
def test_set_image(both, arguments):
    ours, stock = both
    for predictor in both:
        predictor.set_image(*arguments)
    assert torch.equal(ours.get_image_embedding(), stock.get_image_embedding())
    assert repr((ours.original_size, ours.input_size)) == repr((stock.original_size, stock.input_size))
    assert_same(ours.predict(box=BOXES[0]), stock.predict(box=BOXES[0]))


def test_an_image_of_1_by_3000_is_refused_by_both(both):
    ours, stock = both
    with pytest.raises(freesam.FreesamError, match="3000 x 1 pixels is too narrow"):
        ours.set_image(np.zeros((1, 3000, 3), np.uint8))
    with pytest.raises(ValueError, match="must be > 0"):
        stock.set_image(np.zeros((1, 3000, 3), np.uint8))


def test_many_boxes(both):
    ours, stock = both
    boxes = stock.transform.apply_boxes_torch(torch.tensor(BOXES, device=stock.device), IMAGE.shape[:2])
    wanted = stock.predict_torch(None, None, boxes, None, False)
    assert_same(ours.predict_torch(None, None, boxes, None, False), wanted)
    for given in (BOXES, torch.tensor(BOXES, device=stock.device)):
        assert_same(ours.predict(box=given, multimask_output=False), [part.cpu().numpy() for part in wanted])
    points, labels = BOXES[:, None, :2] + 5, np.ones((3, 1))
    alone = [stock.predict(*prompt) for prompt in zip(points, labels, BOXES, strict=True)]
    assert_same(ours.predict(points, labels, BOXES), map(np.stack, zip(*alone, strict=True)))


def test_zero_boxes(both):
    shapes = [(0, 1, 400, 600), (0, 1), (0, 1, 32, 32)]
    for results in (
        both[0].predict(box=np.zeros((0, 4)), multimask_output=False),
        both[0].predict(box=[], multimask_output=False),
        both[0].predict_torch(None, None, torch.zeros(0, 4), multimask_output=False),
    ):
        assert [part.shape for part in results] == shapes


def test_the_image_can_be_set_by_hand(both):
    stock, ours = both[1], freesam.SamPredictor(both[0].model)
    ours.features, ours.is_image_set = stock.features.cpu(), True
    ours.original_size, ours.input_size = np.array(stock.original_size), list(stock.input_size)
    assert_same(ours.predict(box=BOXES[0]), stock.predict(box=BOXES[0]))


def test_a_later_call_overwrites_no_result(both):
    ours = both[0]
    first = (*ours.predict(box=BOXES[0]), ours.features)
    kept = copy.deepcopy(first)
    ours.set_image(IMAGE[::-1])
    ours.predict(box=BOXES[1])
    assert all((got == wanted).all() for got, wanted in zip(first, kept, strict=True))
    assert all(array.flags.writeable for array in first[:3])


def test_predictors_share_a_model_across_threads(sam):
    def work(index):
        predictor = freesam.SamPredictor(sam)
        predictor.set_image(IMAGE[index * 10 :])
        return predictor.predict([[30 + index, 40]] * (1 + index % 3), [1] * (1 + index % 3))

    with ThreadPoolExecutor(8) as pool:
        for index, results in enumerate(list(pool.map(work, range(8)))):
            assert all(map(np.array_equal, results, work(index)))


def test_a_subclass_keeps_its_own_steps(both):
    class Mirrored(freesam.SamPredictor):
        def set_torch_image(self, transformed_image, original_image_size):
            super().set_torch_image(transformed_image.flip(3), original_image_size)

        def predict_torch(self, point_coords, point_labels, boxes, *args, **kwargs):
            assert boxes.device == self.device
            return super().predict_torch(point_coords, point_labels, boxes + 1, *args, **kwargs)

    predictor = Mirrored(both[0].model)
    with pytest.warns(FallbackWarning, match="set_torch_image"):
        predictor.set_image(IMAGE[:, ::-1])
    assert torch.equal(predictor.features, both[0].features)
    assert not np.array_equal(predictor.predict(box=BOXES[0])[2], both[0].predict(box=BOXES[0])[2])


def test_forward_with_zero_to_many_prompts_an_image(both):
    sam = both[0].model
    boxes, image = (
        torch.tensor(BOXES / 5, device=sam.device),
        torch.tensor(IMAGE[:96, :128], device=sam.device),
    )
    common = {"image": image.permute(2, 0, 1), "original_size": (75, 100)}
    batch = [
        common | {"boxes": boxes},
        common | {"point_coords": boxes.view(3, 2, 2), "point_labels": torch.ones(3, 2, device=sam.device)},
        common | {"mask_inputs": torch.ones(2, 1, 32, 32, device=sam.device)},
        common,
    ]
    *outputs, empty = sam([*batch, common | {"boxes": boxes[:0]}], True)
    for got, wanted in zip(outputs, segment_anything.modeling.Sam.forward(sam, batch, True), strict=True):
        assert list(got) == list(wanted)
        assert_same(got.values(), wanted.values())
    assert empty["masks"].shape == (0, 3, 75, 100) and sam([], True) == []


def test_a_transform_of_another_shape_is_followed(both):
    class Square(type(both[1].transform)):
        @staticmethod
        def get_preprocess_shape(height, width, side):
            return side, side

    ours, stock = both
    ours.transform = stock.transform = Square(128)
    stock.set_image(IMAGE)
    with pytest.warns(FallbackWarning, match="get_preprocess_shape"):
        ours.set_image(IMAGE)
    assert_same(ours.predict(box=BOXES[0]), stock.predict(box=BOXES[0]))
