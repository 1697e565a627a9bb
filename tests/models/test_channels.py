"""A first layer that does not take three channels, against segment-anything's float model."""

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import decisive_sam
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app

PIXELS = np.random.default_rng(0).integers(256, size=(48, 64, 5), dtype=np.uint8)
RGB, BOX = np.ascontiguousarray(PIXELS[..., :3]), [5, 5, 50, 40]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.fromarray(RGB).save("colour.png")


def stock(channels, mean=100.0, std=40.0):
    sam = decisive_sam(in_chans=channels)
    steps = torch.arange(channels).view(-1, 1, 1)
    sam.pixel_mean, sam.pixel_std = mean + 9 * steps, std + steps
    return sam


def loaded(sam, precision="fp32", statistics=False):
    torch.save(sam.state_dict() | (dict(sam.named_buffers()) if statistics else {}), "sam.pth")
    return freesam.load("sam.pth", device="cpu", precision=precision)


@torch.no_grad()
def expected(sam, pixels):
    planes = [Image.fromarray(plane).resize((128, 96), Image.BILINEAR) for plane in pixels.transpose(2, 0, 1)]
    return sam.image_encoder(sam.preprocess(torch.tensor(np.stack(planes)))[None])


def features(sam, *image):
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(*image)
    assert predictor.predict(box=BOX)[0].shape == (3, 48, 64)
    return predictor.features


def error(found, wanted):
    return (found - wanted).norm() / wanted.norm()


@pytest.mark.parametrize("channels", [1, 2, 4, 5])
@pytest.mark.parametrize(("precision", "limit"), [("fp32", 1e-5), ("fp16", 0.003), ("int8", 0.02)])
def test_the_encoder_follows_the_checkpoint_in_every_form(channels, precision, limit):
    original = stock(channels)
    sam = loaded(original, precision)
    x = torch.randn(2, channels, 128, 128, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        assert error(sam.image_encoder(x), original.image_encoder(x)) < limit
    freesam.save(sam, "converted")
    torch.save(sam.state_dict(), "own.pth")
    for source in ("sam.pth", "converted", "own.pth"):
        again = freesam.load(source, device="cpu", precision=precision)
        assert torch.equal(again.image_encoder(x), sam.image_encoder(x))


@pytest.mark.parametrize("channels", [1, 2, 4, 5])
def test_the_predictor_takes_the_models_channels_with_the_files_statistics(channels):
    original, pixels = stock(channels), PIXELS[..., :channels]
    sam = loaded(original, statistics=True)
    for image in (pixels, (pixels + 0.5) / 255):
        assert error(features(sam, image), expected(original, pixels)) < 1e-5


def test_one_channel_takes_any_image_as_grey_with_sams_mean_statistics():
    original, grey = stock(1, 114.495, 57.63), np.asarray(Image.fromarray(RGB).convert("L"))
    sam, wanted = loaded(original), expected(original, grey[..., None])
    for image in [(grey,), (np.dstack([grey] * 3),), (RGB,), (RGB[..., ::-1], "BGR"), ("colour.png",)]:
        assert error(features(sam, *image), wanted) < 1e-5


def test_one_channel_serves_jobs_the_generator_and_convert(tmp_path):
    sam = loaded(stock(1), "int8")
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(RGB)
    (wanted,), _, _ = predictor.predict(box=BOX, multimask_output=False)
    assert freesam.segment("colour.png", "out", model="sam.pth", box=BOX, device="cpu").done == 1
    got = freesam.read_image("out/colour/0.png")[..., 0] > 0
    assert 0 < wanted.mean() < 1 and (got != wanted).sum() <= 2
    options = {"points_per_side": 2, "pred_iou_thresh": 0, "stability_score_thresh": 0}
    assert freesam.SamAutomaticMaskGenerator(sam, **options).generate(RGB)
    result = CliRunner().invoke(app, "convert sam.pth -o converted --calibrate . --device cpu")
    assert "embedding" in result.stdout.lower()
    assert error(features(freesam.load("converted", device="cpu"), RGB), features(sam, RGB)) < 0.02


def test_four_channels_need_their_statistics_and_keep_them():
    original, pixels = stock(4), PIXELS[..., :4]
    sam = loaded(original)
    with pytest.raises(freesam.FreesamError, match="how to normalise its 4 channels: set the model's pixel_"):
        features(sam, pixels)
    with pytest.raises(freesam.FreesamError, match="how to normalise"):
        sam([{"image": torch.zeros(4, 96, 128), "original_size": (48, 64)}], False)
    sam.pixel_mean, sam.pixel_std = original.pixel_mean, original.pixel_std
    freesam.save(sam, "converted")
    assert error(features(freesam.load("converted", device="cpu"), pixels), expected(original, pixels)) < 1e-5


def test_four_channels_are_never_made_up_from_rgb():
    sam, message = loaded(stock(4), statistics=True), "takes 4 channels, and the image was read as RGB"
    for image in (RGB, RGB[..., 0], "colour.png", Image.fromarray(PIXELS[..., :4])):
        with pytest.raises(freesam.FreesamError, match=message):
            features(sam, image)
    with pytest.raises(freesam.FreesamError, match="BGR is an order of 3 channels"):
        features(sam, PIXELS[..., :4], "BGR")
    with pytest.raises(freesam.FreesamError, match=message):
        freesam.SamAutomaticMaskGenerator(sam).generate(PIXELS[..., :4])
    result = CliRunner().invoke(app, "segment colour.png -o out --model sam.pth --box 5,5,50,40")
    assert result.exit_code == 1 and message in result.stderr
    result = CliRunner().invoke(app, "convert sam.pth -o converted --device cpu")
    assert result.exit_code == 0 and "not checked: the model takes 4 channels" in result.stderr
