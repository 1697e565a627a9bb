"""`prepare_images` gives stock's values bit for bit, and `stretch` gives torch's, on every backend."""

import importlib
import itertools
import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from kernel_cases import DEVICE, backend, on_gpu
from segment_anything.modeling import Sam
from segment_anything.utils.transforms import ResizeLongestSide
from tiny import tiny_sam

from freesam.errors import FreesamError
from freesam.kernels import dispatch
from freesam.kernels.recording import Plan
from freesam.kernels.reference import resize as reference
from freesam.models.sam.geometry import prepare_images

pytest.importorskip("triton")

VIEWS = {
    "plain": lambda a: a,
    "bgr": lambda a: a[..., ::-1],
    "flipped": lambda a: a[::-1, ::-1],
    "crop": lambda a: a[3:-2, 5:-4],
    "every other": lambda a: a[::2, ::-2],
    "sparse": lambda a: a[::-3, ::7, ::-1],
    "turned": np.rot90,
    "fortran": np.asfortranarray,
    "planar": lambda a: a.transpose(2, 0, 1).copy().transpose(1, 2, 0)[:, 2:9, ::-1],
    "rgba": lambda a: np.dstack([a, a[..., 0]])[..., :3],
    "grey": lambda a: np.broadcast_to(a[..., :1], a.shape),
    "one row": lambda a: a[None, 4, :20],
    "read-only": lambda a: np.frombuffer(a.tobytes(), np.uint8).reshape(a.shape),
}


def noise(height, width, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def prepare_image(sam, pixels):
    square, (frame,) = prepare_images(sam, [pixels])
    return square, frame


def stock(sam, pixels):
    resized = ResizeLongestSide(sam.image_encoder.img_size).apply_image(np.ascontiguousarray(pixels))
    return sam.preprocess(torch.tensor(resized, device=sam.device).permute(2, 0, 1)[None]), resized.shape[:2]


def assert_same(got, want):
    assert got[1].input_size == want[1] and got[0].dtype == want[0].dtype
    assert torch.equal(got[0], want[0])


@pytest.fixture(scope="module")
def kernels():
    return importlib.import_module("freesam.kernels.cuda.resize")


@pytest.fixture(autouse=True)
def few_tiles(kernels, monkeypatch):
    """The interpreter's time goes by the tile, whatever its size."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(kernels, "_TILE", kernels._TILE._replace(m=128, n=256))


@pytest.fixture
def sam():
    with dispatch.using(backend("cuda")):
        yield tiny_sam(img_size=16).to(DEVICE)


@pytest.mark.parametrize("swap", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (90, 200), (300, 70), (128, 50)])
def test_the_cpu_gives_stocks_values(shape, swap):
    sam, pixels = tiny_sam(), noise(*shape)
    sam.image_format = "BGR" if swap else "RGB"
    assert_same(prepare_image(sam, pixels), stock(sam, pixels[..., ::-1] if swap else pixels))


@settings(max_examples=8, phases=[Phase.generate])  # shrinking takes minutes in the interpreter
@given(st.integers(1, 90), st.integers(1, 300), st.floats(0.2, 3), st.floats(0.2, 3))
def test_any_size_to_any_other_is_pillows(kernels, height, width, down, across):
    pixels, size = noise(height, width), (math.ceil(height * down), math.ceil(width * across))
    assert torch.equal(kernels.resize(pixels, size, DEVICE), reference.resize(pixels, size, DEVICE))


@pytest.mark.parametrize(
    ("shape", "size"), [((28, 14), (16, 8)), ((29, 14), (16, 8)), ((200, 2), (120, 3)), ((201, 2), (120, 3))]
)
def test_the_passes_come_in_pillows_order(kernels, shape, size):
    pixels = noise(*shape)
    assert torch.equal(kernels.resize(pixels, size, DEVICE), reference.resize(pixels, size, DEVICE))


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_gives_stocks_values_without_a_warning(sam, view):
    pixels = VIEWS[view](noise(14, 31))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        got = prepare_image(sam, pixels)
    assert_same(got, stock(sam, pixels))


def test_a_batch_of_any_sizes_and_layouts_gives_each_images_values(sam):
    images = [
        view(noise(14 + 3 * n, 31, n)) for n, view in enumerate(map(VIEWS.get, ("bgr", "turned", "rgba")))
    ]
    squares, frames = prepare_images(sam, images)
    for square, frame, pixels in zip(squares.split(1), frames, images, strict=True):
        assert_same((square, frame), stock(sam, pixels))


@pytest.mark.parametrize("shape", [(1, 1), (16, 9), (40, 3)])
def test_the_models_statistics_apply_after_the_swap(sam, shape):
    sam.pixel_mean += torch.tensor([3.3, -70.1, 9.0], device=DEVICE).view(3, 1, 1)
    sam.pixel_std *= 0.37
    pixels = noise(*shape)
    sam.image_format = "BGR"
    assert_same(prepare_image(sam, pixels), stock(sam, pixels[..., ::-1]))


def assert_stretched(kernels, pixels, side):
    mean, std = (torch.tensor(x).view(3, 1, 1) for x in ([120.0, 110, 100], [58.0, 57, 56]))
    got = kernels.stretch(pixels, mean.to(DEVICE), std.to(DEVICE), side)
    torch.testing.assert_close(got.cpu(), reference.stretch(pixels, mean, std, side), atol=2e-5, rtol=0)


@pytest.mark.parametrize("view", VIEWS)
def test_any_layout_is_stretched_as_by_torch(kernels, view):
    assert_stretched(kernels, VIEWS[view](noise(14, 31)), 16)


@pytest.mark.parametrize(
    ("shape", "side"),
    [
        *(((1, 1), 8), ((32, 32), 32), ((64, 5), 32), ((7, 131), 24)),
        *(on_gpu(shape, 1024) for shape in [(1200, 1800), (480, 640), (3000, 29), (4000, 6000)]),
    ],
)
def test_any_size_is_stretched_as_by_torch(kernels, shape, side):
    assert_stretched(kernels, noise(*shape), side)


class Inverting(Sam):
    def preprocess(self, x):
        assert x.dtype == torch.uint8
        return super().preprocess(255 - x)


@pytest.mark.parametrize(
    "change",
    [
        lambda sam: setattr(sam, "__class__", Inverting),
        lambda sam: setattr(sam, "preprocess", lambda x: x / 255),
        lambda sam: setattr(sam, "pixel_std", sam.pixel_std[:1]),
        lambda sam: sam.half(),
    ],
)
def test_a_model_keeps_its_own_preprocessing(sam, change):
    change(sam)
    with pytest.warns(UserWarning, match="own preprocess"):
        assert_same(prepare_image(sam, noise(9, 20)), stock(sam, noise(9, 20)))


def test_a_side_that_vanishes_is_refused(sam):
    with pytest.raises(FreesamError, match="3000 x 1 pixels is too narrow"):
        prepare_image(sam, noise(1, 3000))


@pytest.fixture(scope="module")
def full_size():
    return tiny_sam(img_size=1024).cuda()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(1200, 1800), (480, 640), (1024, 700), (2000, 990), (3000, 29), (2, 3000), (1, 1), (4000, 6000)]
)
def test_photographs_give_stocks_values(full_size, shape):
    pixels = noise(*shape)
    want = stock(full_size, pixels[::-1, :, ::-1])
    got = prepare_image(full_size, pixels[::-1, :, ::-1])
    pixels[:] = 0
    assert_same(got, want)


@pytest.mark.gpu
def test_threads_on_their_own_streams_do_not_mix(full_size):
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    sam = full_size if device.index == 0 else tiny_sam(img_size=1024).to(device)

    def work(seed):
        images = [noise(300 + 37 * index, 500 - seed, seed) for index in range(4)]
        with torch.cuda.stream(torch.cuda.Stream(device)), torch.cuda.device(0):
            results = [prepare_image(sam, image) for image in images]
            for result, image in zip(results, images, strict=True):
                assert_same(result, stock(sam, image))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.gpu
def test_images_of_one_size_repeat_a_plan_for_each_layout(sam):
    with mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run:
        for seed, view in itertools.product(range(3), VIEWS.values()):
            pixels = view(noise(41, 59, seed))
            assert_same(prepare_image(sam, pixels), stock(sam, pixels))
    assert run.call_count >= 2 * len(VIEWS)
