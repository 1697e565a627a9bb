"""Which samples become 0 and 255."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_cases import scene, write_tiff
from PIL import Image

from freesam import FreesamError, read_image
from freesam.io.images import as_array, parse_stretch, read_picture, samples

pytestmark = pytest.mark.filterwarnings("error")
GREY = scene(1)


@pytest.fixture
def read(tmp_path):
    return lambda data, **options: read_picture(write_tiff(tmp_path / "a.tif", data), **options)


def linear(data, low, high):
    return np.rint((np.clip(data.astype(float), low, high) - low) * (255 / (high - low)))


def test_a_hot_pixel_is_left_out_with_a_warning(tmp_path):
    data, wanted = (GREY + 100).astype("u2"), GREY.repeat(3, 2)
    data[9, 9], wanted[9, 9] = 65535, 255
    path = write_tiff(tmp_path / "hot.tif", data)
    with pytest.warns(
        UserWarning, match=r"hot.tif: .* 1 extreme sample, .* 100 to 355; --stretch minmax"
    ) as said:
        np.testing.assert_array_equal(read_image(path), wanted)
    assert [warning.filename for warning in said] == [__file__]
    with pytest.warns(UserWarning, match="1 extreme sample"):
        np.testing.assert_array_equal(as_array(Image.fromarray(data[..., 0])), wanted)
    np.testing.assert_array_equal(read_image(path, stretch="minmax")[..., :1], linear(data, 100, 65535))


@given(
    st.sampled_from(["u2", "i2", "i4", "f4", "f8"]),
    st.sampled_from([1, 3]),
    st.integers(1, 60),
    st.integers(0),
)
def test_scattered_outliers_do_not_change_the_other_pixels(tmp_path_factory, dtype, bands, count, seed):
    rng, levels = np.random.default_rng(seed), scene(bands)
    data = (levels + 15000).astype(dtype)
    spots = rng.choice(data.size - 2 * bands, count, replace=False)
    data.flat[spots] = 15000 + rng.choice([-1, 1], count) * rng.integers(5000, 15000, count)
    if data.dtype.kind == "f":
        data.flat[spots[0]] = np.finfo(dtype).min
    picture = read_picture(write_tiff(tmp_path_factory.mktemp("spots") / "a.tif", data))
    levels.flat[spots] = 255 * (data.flat[spots] > 15000)
    np.testing.assert_array_equal(picture.pixels[..., :bands], levels)
    assert f" {count} extreme sample" in picture.warnings[0] and picture.no_data is None


@pytest.mark.parametrize("place", [np.s_[:, 7], np.s_[3:9, 3:9]], ids=["column", "glint"])
def test_a_hot_line_or_a_small_patch_is_left_out(read, place):
    data, wanted = GREY.astype("u2"), GREY.copy()
    data[place], wanted[place] = 60000 + GREY[place], 255
    np.testing.assert_array_equal(read(data).pixels[..., :1], wanted)


@pytest.mark.parametrize("rows", [2, 16, 60])
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("f4", -32767), ("f4", -3.4e38), ("f8", 1e20), ("i2", -9999), ("u2", 0), ("u2", 65535)],
)
@pytest.mark.parametrize("bands", [1, 3])
def test_an_untagged_fill_is_left_out_and_is_no_data(read, bands, dtype, fill, rows):
    data = (scene(bands) + 9000).astype(dtype)
    data[:rows] = fill
    pixels, no_data, _, (warning,), _ = read(data)
    np.testing.assert_array_equal(pixels[rows:, :, :bands], scene(bands)[rows:])
    assert no_data[:rows].all() and not no_data[rows:].any() and f"the fill value {fill:g}," in warning


def test_two_fills_an_outlier_and_nan_in_several_blocks(read, monkeypatch):
    monkeypatch.setattr(samples, "BLOCK", 5000)
    levels = scene(1, (300, 200))
    data = levels.astype("f4")
    data[:90], data[90:120], data[120:140], data[140, 5] = -32768, -9999, np.nan, 1e30
    pixels, no_data, _, (warning,), _ = read(data)
    np.testing.assert_array_equal(pixels[141:, :, :1], levels[141:])
    assert no_data.sum() == 140 * 200 and "-32768 and the fill value -9999 and 1 extreme sample" in warning


def test_a_saturated_object_is_white_and_is_not_no_data(read):
    data = GREY.astype("u2")
    data[20:40, 30:60] = 65535
    picture = read(data)
    assert (picture.pixels[20:40, 30:60] == 255).all() and picture.no_data is None
    np.testing.assert_array_equal(picture.pixels[40:, :, :1], GREY[40:])


def ordinary_images():
    rng = np.random.default_rng(0)
    noise = rng.normal(500, 10, (400, 400, 1))
    flat, cells, steps = noise.copy(), noise.copy(), np.zeros_like(noise)
    flat[100:200, 100:200] = 40000
    for corner in range(20, 380, 40):
        cells[corner : corner + 9, 50:59] += rng.normal(20000, 2000, (9, 9, 1))
    steps[50:150], steps[200:300] = 60000, 61000
    margin = noise * 20
    margin[:100] = 0
    yield from (noise, flat, cells, steps, steps > 0, margin + (noise - 500) * 20 * (margin > 0))
    yield from (rng.poisson(0.2, noise.shape), rng.exponential(300, noise.shape))


@pytest.mark.parametrize("data", list(ordinary_images()))
def test_by_default_other_images_keep_their_whole_range(read, data):
    picture = read(data := data.astype("u2"))
    np.testing.assert_array_equal(picture.pixels[..., :1], linear(data, float(data.min()), float(data.max())))
    assert picture.warnings == () and picture.no_data is None


def test_8_bit_samples_are_stretched_only_on_request(read):
    data = (GREY // 16 + 50).astype("u1")
    data[0, 0] = 255
    np.testing.assert_array_equal(read(data).pixels[..., :1], data)
    np.testing.assert_array_equal(read(data, stretch="minmax").pixels[..., :1], linear(data, 50, 255))
    np.testing.assert_array_equal(read(data, stretch=(50, 65)).pixels[..., :1], linear(data, 50, 65))


@pytest.mark.parametrize("dtype", ["u1", "i2", ">u2", "f4"])
def test_percentiles_and_values_leave_no_data_out(tmp_path, dtype):
    data = (scene() // 2 + 9).astype(dtype)
    data[:30] = 0
    path = write_tiff(tmp_path / "a.tif", data, no_data=0)
    for stretch, ends in (("2,97.5%", np.percentile(data[30:], [2, 97.5])), ("-20,99.5", (-20, 99.5))):
        pixels = read_image(path, stretch=stretch)
        np.testing.assert_array_equal(pixels[30:], linear(data[30:], *ends))
        assert not pixels[:30].any()


def test_a_stretch_that_would_show_nothing_says_so(read):
    data = np.zeros((20, 20, 1), "u2")
    data[5, 5] = 900
    picture = read(data, stretch="2,98%")
    assert picture.pixels.max() == 255 and "both percentiles of the stretch are 0" in picture.warnings[0]
    assert "blank: the samples run from 0 to 900" in read(data, stretch="1000,4095").warnings[0]


@pytest.mark.parametrize(
    ("given", "normal"),
    [
        (None, "auto"),
        ("MinMax", "minmax"),
        ("2%, 98.0%", "2,98%"),
        ([-1e30, 0.5], "-1e+30,0.5"),
        ("0,9", "0,9"),
    ],
)
def test_a_stretch_has_one_normal_form(given, normal):
    assert parse_stretch(given) == parse_stretch(json.loads(json.dumps(normal))) == normal


@pytest.mark.parametrize(
    "bad", ["", "2%", "98,2%", "0,101%", "2%,98", "1,2,3", "0,inf", "nan,1", (5, 5), 7, b"12"]
)
def test_a_bad_stretch_is_named(read, bad):
    with pytest.raises(FreesamError, match="stretch must"):
        read(GREY, stretch=bad)
