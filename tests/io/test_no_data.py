"""No-data values, masks, alpha and sparse files, laid out as GDAL writes them."""

import io
import struct
import sys
import zlib

import numpy as np
import pytest
import tifffile
from image_cases import scene, write_tiff
from PIL import Image

from freesam import FreesamError, read_image
from freesam.io.images import read_picture

TYPES = ["u1", "i1", "u2", "i2", "u4", "i4", "i8", "f4", "f8"]
LEVELS = scene()
VALID = np.ones(LEVELS.shape[:2], bool)
VALID[:16] = False


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


def filled(dtype, fill):
    """Samples whose stretch is `LEVELS` where they are valid."""
    data = (LEVELS - 128 if dtype == "i1" else LEVELS if dtype == "u1" else LEVELS * 4 + 300).astype(dtype)
    data[~VALID] = fill
    return data


def assert_hidden(path, level=0, **options):
    picture = read_picture(path, **options)
    np.testing.assert_array_equal(picture.no_data, ~VALID)
    np.testing.assert_array_equal(picture.pixels, np.where(VALID[..., None], LEVELS, level))
    assert (picture.pages, picture.warnings) == (1, ())


@pytest.mark.parametrize("dtype", [dtype for dtype in TYPES if dtype != "i1"])
def test_a_pixel_is_no_data_if_all_its_bands_are(path, dtype):
    picture = read_picture(write_tiff(path, filled(dtype, 7), no_data=7))
    np.testing.assert_array_equal(picture.no_data, ~VALID)
    np.testing.assert_array_equal(picture.pixels[VALID], LEVELS[VALID])
    assert (picture.pixels[~VALID] == (7 if dtype == "u1" else 0)).all()


@pytest.mark.parametrize(("fill", "text"), [(np.nan, None), (-9999.9, "-9999.8999"), (-np.inf, "-inf")])
def test_floats_match_as_loosely_as_in_gdal(path, fill, text):
    assert_hidden(write_tiff(path, filled("f4", fill), no_data=text))


@pytest.mark.parametrize("text", ["-9999", "7.5", "1e99", "1.#QNAN"])
def test_a_value_that_no_sample_can_have_hides_nothing(path, text):
    assert read_picture(write_tiff(path, filled("u1", 7), no_data=text)).no_data is None


@pytest.mark.parametrize("photometric", ["palette", "miniswhite"])
def test_no_data_is_a_stored_value_and_not_a_colour(path, photometric):
    colours = {"colormap": np.zeros((3, 256), "u2")} if photometric == "palette" else {}
    write_tiff(path, VALID[..., None].astype("u1") + 4, no_data=4, photometric=photometric, **colours)
    np.testing.assert_array_equal(read_picture(path).no_data, ~VALID)


def test_a_no_data_colour(path):
    metadata = '<GDALMetadata>\n  <Item name="NODATA_VALUES">1 2 3</Item>\n</GDALMetadata>'
    assert_hidden(write_tiff(path, filled("u2", (1, 2, 3)), extratags=[(42112, "s", 0, metadata)]))


@pytest.mark.parametrize("dtype", TYPES)
def test_masked_pixels_are_black_and_do_not_set_the_range(path, dtype):
    data = filled(dtype, -10000 if dtype == "f4" else 99)
    assert_hidden(write_tiff(path, data, valid=VALID))
    assert_hidden(path, bands=(1, 2, 3))
    write_tiff(path.with_name("a.tif.msk"), VALID[..., None] * np.uint8(255))
    assert_hidden(write_tiff(path, data))


def test_a_mask_overrules_the_no_data_value(path):
    data = filled("u1", 9)
    data[40] = 0
    np.testing.assert_array_equal(
        read_picture(write_tiff(path, data, no_data=0, valid=VALID)).no_data, ~VALID
    )


def test_a_mask_is_turned_with_its_image(path):
    assert_hidden(write_tiff(path, filled("u1", 9)[::-1], valid=VALID[::-1], extratags=[(274, "H", 1, 4)]))


def test_a_mask_that_cannot_be_used_is_named(path, monkeypatch):
    assert "another size" in read_picture(write_tiff(path, filled("u1", 9), valid=VALID[::2])).warnings[0]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "tifffile", None)
        assert "mask is ignored: that needs an extra" in read_picture(path).warnings[0]
    path.with_name("a.tif.msk").write_text("damaged")
    with pytest.raises(FreesamError, match=r"cannot use its mask a\.tif\.msk"):
        read_image(path)


def test_no_data_in_a_sidecar_overrules_the_tag(path):
    bands = (
        f'<PAMRasterBand band="{n}"><NoDataValue>{n}.0E+00</NoDataValue></PAMRasterBand>' for n in (1, 2, 3)
    )
    path.with_name("a.tif.aux.xml").write_text(
        f"<PAMDataset><SRS>°</SRS>{''.join(bands)}</PAMDataset>", "cp1252"
    )
    assert_hidden(write_tiff(path, filled("u2", (1, 2, 3)), no_data=300))


def test_the_mask_that_follows_a_jpeg(tmp_path):
    Image.fromarray(filled("u1", 99)).save(file := io.BytesIO(), "JPEG")
    mask = zlib.compress(np.packbits(VALID, bitorder="little").tobytes())
    (tmp_path / "a.jpg").write_bytes(file.getvalue() + mask + struct.pack("<I", file.tell()))
    np.testing.assert_array_equal(read_picture(tmp_path / "a.jpg").no_data, ~VALID)


@pytest.mark.parametrize(
    ("dtype", "opaque"),
    [
        *(
            ("u1", 255),
            ("u2", 65535),
            ("i2", 32767),
            ("u4", 255),
            ("i4", 255),
            ("f4", 255),
            ("f8", 255),
        ),  # GDAL's
        *(("u2", 255), ("u2", 4095), ("i1", 127), ("u4", 2**32 - 1), ("i4", 65535), ("f4", 1)),
    ],
)
def test_transparent_pixels_are_white_and_do_not_set_the_range(path, dtype, opaque):
    data = np.dstack([filled(dtype, 0), (VALID * opaque).astype(dtype)])
    assert_hidden(write_tiff(path, data, extrasamples=["unassalpha"]), 255)
    data[20, :, 3] = opaque / 2
    half = read_image(write_tiff(path, data, extrasamples=["unassalpha"]))[20]
    np.testing.assert_allclose(half, (LEVELS[20] + 255) / 2, atol=2)


@pytest.mark.parametrize("bits", [11, 12])
def test_opaque_is_the_largest_value_of_the_stated_depth(path, bits):
    data = np.dstack([filled("u2", 0), VALID * np.uint16(2**bits - 1)])
    assert_hidden(write_tiff(path, data, extrasamples=["unassalpha"], bitspersample=bits), 255)


def test_chosen_bands_ignore_alpha_except_in_a_blank_margin(path):
    data = np.dstack([filled("u2", 0), np.zeros(VALID.shape, "u2")])
    assert_hidden(write_tiff(path, data, extrasamples=["unassalpha"]), bands=(1, 2, 3))
    assert "every pixel is no-data or transparent" in read_picture(path).warnings[0]


@pytest.mark.parametrize(("dtype", "step"), [("u1", 1), ("u2", 16)])
def test_infrared_marked_as_alpha_names_the_option(path, dtype, step):
    data = np.dstack([LEVELS, 40 + LEVELS[..., 0] // 2]).astype(dtype) * step
    write_tiff(path, data, extrasamples=["unassalpha"])
    with pytest.warns(UserWarning, match="near-infrared, use --bands 1,2,3"):
        read_image(path)
    picture = read_picture(path, bands=(1, 2, 3))
    assert (picture.pixels == LEVELS).all() and picture.warnings == ()


def leave_out(path, block, count):
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for tag in (tiff.pages[0].tags[block + name] for name in ("Offsets", "ByteCounts")):
            tag.overwrite((0,) * count + tag.value[count:])


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(("dtype", "no_data"), [("u1", None), ("u2", 65535), ("f4", "-3.40282347e+38")])
def test_the_blocks_that_a_sparse_file_leaves_out(path, monkeypatch, dtype, no_data, compression):
    write_tiff(path, filled(dtype, 9), no_data=no_data, tile=(16, 16), compression=compression)
    leave_out(path, "Tile", 8)
    picture = read_picture(path)
    np.testing.assert_array_equal(picture.pixels, LEVELS * VALID[..., None])
    np.testing.assert_array_equal(picture.no_data, no_data and ~VALID)
    monkeypatch.setitem(sys.modules, "tifffile", None)
    with pytest.raises(FreesamError, match=r"freesam\[tiff\]"):
        read_image(path)


def test_a_sparse_file_with_no_block_at_all(path):
    leave_out(write_tiff(path, filled("u1", 9)), "Strip", 1)
    assert not read_image(path).any()
