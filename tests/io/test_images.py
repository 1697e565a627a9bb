import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import arrays
from image_cases import STORED, UPRIGHT, write_deep_png
from PIL import Image

from freesam import FreesamError, read_image
from freesam.data import SAMPLE_IMAGE
from freesam.io.images import as_array


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("orientation", STORED)
def test_every_orientation_comes_out_upright(tmp_path, orientation, suffix):
    path = tmp_path / f"a.{suffix}"
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(STORED[orientation]).save(path, exif=exif)
    np.testing.assert_array_equal(read_image(path), UPRIGHT)
    with Image.open(path) as image:
        np.testing.assert_array_equal(as_array(image), UPRIGHT)


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "wanted"),
    [
        ("1", 1, "png", (255, 255, 255)),
        ("L", 77, "png", (77, 77, 77)),
        ("P", (10, 20, 30), "png", (10, 20, 30)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "png", (127, 127, 255)),
        ("CMYK", (255, 0, 0, 0), "tif", (0, 255, 255)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*every pixel is no-data")
def test_every_mode_becomes_rgb(tmp_path, mode, colour, suffix, wanted):
    Image.new(mode, (3, 2), colour).save(tmp_path / f"a.{suffix}")
    image = read_image(tmp_path / f"a.{suffix}")
    assert (image.shape, image.dtype, image.flags.writeable) == ((2, 3, 3), np.uint8, True)
    assert (image == wanted).all()


def test_a_transparent_palette_entry_is_white(tmp_path):
    Image.new("P", (1, 1), (10, 20, 30)).save(tmp_path / "a.png", transparency=0)
    with pytest.warns(UserWarning, match="every pixel is no-data or transparent"):
        assert (read_image(tmp_path / "a.png") == 255).all()


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_twelve_bit_data_in_a_sixteen_bit_file_is_stretched(tmp_path, channels):
    ramp = np.arange(256)
    samples = np.repeat((300 + 10 * ramp)[None, :, None], channels, axis=2)
    if channels in (2, 4):
        samples[..., -1] = 65535
    write_deep_png(tmp_path / "a.png", samples)
    assert (read_image(tmp_path / "a.png") == ramp[None, :, None]).all()


@given(arrays(np.uint16, (3, 5)) | arrays(np.int32, (3, 5)) | arrays(np.float32, (3, 5)))
def test_stretching_keeps_the_order_and_uses_the_whole_range(samples):
    finite = np.isfinite(samples)
    levels = as_array(Image.fromarray(samples))[..., 0][finite][np.argsort(samples[finite])].astype(int)
    assert (np.diff(levels) >= 0).all()
    if len(np.unique(samples[finite])) > 1:
        assert (levels[0], levels[-1]) == (0, 255)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not an image"),
        (b"<html>", "not an image"),
        (SAMPLE_IMAGE.read_bytes()[:5000], "truncated"),
    ],
    ids=["missing", "empty", "text", "truncated"],
)
def test_a_bad_file_is_named_with_its_fault(tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(FreesamError, match=f"a.jpg: .*{message}"):
        read_image(tmp_path / "a.jpg")
