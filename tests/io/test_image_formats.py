"""TIFF, HEIC, pages, bands, the pixel limit and damaged files."""

import os
import struct
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from image_cases import STORED, UPRIGHT, png_chunk, write_deep_png
from PIL import Image, features

from freesam import FreesamError, read_image
from freesam.io.images import count_pages, pillow, read_picture, samples
from freesam.io.images.quiet import quiet

tifffile = pytest.importorskip("tifffile")
LEVELS = np.random.default_rng(1).integers(0, 256, (20, 24, 5), dtype=np.uint8)
LEVELS[0, 0], LEVELS[0, 1] = 0, 255
RGB, GREY = LEVELS[..., :3], LEVELS[..., [0, 0, 0]]


def scaled(levels, dtype):
    """Samples whose stretch is `levels`."""
    step, low = {"u1": (1, 0), "i1": (1, -128), "u2": (7, 300), "i2": (9, -999), "u4": (2**24, 5)}.get(
        dtype, (4, -300)
    )
    return (levels.astype(np.int64) * step + low).astype(dtype)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.fixture(params=["extra", "no extra"])
def either(request, monkeypatch):
    if request.param == "no extra":
        monkeypatch.setitem(sys.modules, "tifffile", None)


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "f4"])
def test_one_band_of_every_type(path, either, dtype):
    for order in "<" if dtype == "u4" else "<>":
        for compression in (None, "zlib"):
            tifffile.imwrite(path, scaled(LEVELS[..., 0], dtype), byteorder=order, compression=compression)
            np.testing.assert_array_equal(read_image(path), GREY)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "f2", "f8"])
@pytest.mark.parametrize("planar", ["contig", "separate"])
def test_bands(path, dtype, planar):
    data = scaled(LEVELS if planar == "contig" else np.moveaxis(LEVELS, 2, 0), dtype)
    tifffile.imwrite(path, data, photometric="minisblack", planarconfig=planar, bigtiff=True, byteorder=">")
    np.testing.assert_array_equal(read_image(path), RGB)
    np.testing.assert_array_equal(read_image(path, bands=(5, 3, 2)), LEVELS[..., [4, 2, 1]])
    np.testing.assert_array_equal(read_image(path, bands=[4]), LEVELS[..., [3, 3, 3]])
    with pytest.raises(FreesamError, match="no band 6: the image has only 5 bands"):
        read_image(path, bands=(6,))


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_alpha_is_applied_unless_bands_are_chosen(path, either, dtype):
    data = scaled(LEVELS[..., :4], dtype)
    data[..., 3] = np.iinfo(dtype).max
    data[5, :, 3] = 0
    tifffile.imwrite(path, data, photometric="rgb", extrasamples=["unassalpha"])
    wanted = RGB.copy()
    wanted[5] = 255
    np.testing.assert_array_equal(read_image(path), wanted)
    np.testing.assert_array_equal(read_image(path, bands=(3, 2, 1)), RGB[..., ::-1])
    tifffile.imwrite(path, data, photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(read_image(path), RGB)


@pytest.mark.parametrize("orientation", STORED)
def test_a_deep_tiff_is_turned_once(path, either, orientation):
    tags = [(274, "H", 1, orientation)]
    tifffile.imwrite(path, scaled(STORED[orientation], "u2"), photometric="rgb", extratags=tags)
    wanted = np.rint((UPRIGHT - UPRIGHT.min()) * (255 / np.ptp(UPRIGHT)))
    np.testing.assert_array_equal(read_image(path), wanted)


@pytest.mark.parametrize(("dtype", "text"), [("i2", "-9999"), ("f4", "-3.40282347e+38"), ("f4", "nan")])
def test_no_data_is_left_out_of_the_stretch(path, either, dtype, text):
    data, wanted = scaled(LEVELS[..., 0], dtype), GREY.copy()
    data[3], wanted[3] = float(text), 0
    tifffile.imwrite(path, data, extratags=[(42113, "s", 0, text)])
    np.testing.assert_array_equal(read_image(path), wanted)


def test_deep_cmyk_and_white_is_zero(path, either):
    inks = np.dstack([255 - RGB, np.zeros_like(RGB[..., 0])]).astype("u2") * 257
    tifffile.imwrite(path, inks, photometric="separated")
    np.testing.assert_array_equal(read_image(path), RGB)
    tifffile.imwrite(path, scaled(LEVELS[..., 0], "u2"), photometric="miniswhite")
    np.testing.assert_array_equal(read_image(path), 255 - GREY)


@pytest.mark.parametrize("bands", [1, 3])
def test_a_deep_colour_key_is_white(tmp_path, bands):
    data = scaled(LEVELS[..., :bands], "u2")
    data[2] = 301
    write_deep_png(tmp_path / "a.png", data)
    key, png = png_chunk(b"tRNS", struct.pack(">H", 301) * bands), (tmp_path / "a.png").read_bytes()
    (tmp_path / "a.png").write_bytes(png[:33] + key + png[33:])
    wanted = (RGB if bands == 3 else GREY).copy()
    wanted[2] = 255
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), wanted)


@pytest.mark.parametrize("size", [5e-324, 1.7e308])
def test_the_stretch_spans_any_doubles(path, size):
    tifffile.imwrite(path, np.array([[-size, size, np.inf, np.nan]]))
    assert read_image(path)[..., 0].tolist() == [[0, 255, 255, 0]]


def test_blocks_do_not_change_the_result(tmp_path, monkeypatch):
    write_deep_png(tmp_path / "a.png", LEVELS[..., :4].astype(int) * 257)
    whole = read_image(tmp_path / "a.png")
    monkeypatch.setattr(samples, "BLOCK", 75)
    monkeypatch.setattr(pillow, "BLOCK", 75)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), whole)


def test_overviews_are_not_pages(path, either):
    with tifffile.TiffWriter(path) as writer:
        for band in range(2):
            writer.write(LEVELS[::2, ::2, band], subfiletype=1)
            writer.write(LEVELS[..., band])
    pixels, _, pages, *_ = read_picture(path, page=1)
    assert pages == count_pages(path) == 2
    np.testing.assert_array_equal(pixels[..., 0], LEVELS[..., 1])
    with pytest.raises(FreesamError, match="only 2 pages"):
        read_image(path, page=2)


@pytest.mark.parametrize("kind", [{"ome": True}, {"imagej": True}, {"imagej": True, "truncate": True}])
def test_a_stack_is_read_by_plane(path, kind):
    tifffile.imwrite(path, scaled(np.moveaxis(LEVELS, 2, 0), "u2"), byteorder=">", **kind)
    assert count_pages(path) == 5
    np.testing.assert_array_equal(read_image(path, page=3)[..., 0], LEVELS[..., 3])


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "mpo"])
def test_an_animation_is_one_page(tmp_path, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.new("RGB", (8, 8), "red").save(path, save_all=True, append_images=[Image.new("RGB", (8, 8))])
    pixels, _, pages, *_ = read_picture(path)
    assert (pages, count_pages(path)) == (1, 1) and pixels[..., 0].min() > 240


@pytest.mark.parametrize("suffix", ["jpg", "webp", "avif", "heic"])
def test_lossy_formats_are_turned_once(tmp_path, suffix):
    if suffix == "avif" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    path = tmp_path / f"a.{suffix}"
    for orientation, stored in STORED.items():
        image = Image.fromarray(stored[..., 0].repeat(16, 0).repeat(16, 1)).convert("RGB")
        exif = Image.Exif()
        exif[0x0112] = orientation
        if suffix == "heic":
            pytest.importorskip("pillow_heif").from_pillow(image).save(path, exif=exif.tobytes(), quality=90)
        else:
            image.save(path, exif=exif.tobytes(), quality=90)
        np.testing.assert_allclose(read_image(path)[8::16, 8::16, 0].astype(int), UPRIGHT[..., 0], atol=8)


def test_a_heic_starts_with_its_primary_image(tmp_path):
    images = pytest.importorskip("pillow_heif").from_pillow(Image.new("RGB", (70, 64)))
    images.add_from_pillow(Image.new("RGBA", (67, 80)))
    images.save(tmp_path / "a.heic", primary_index=1)
    pixels, _, pages, *_ = read_picture(tmp_path / "a.heic")
    assert (pixels.shape, pages) == ((80, 67, 3), 2) and pixels.min() > 250
    assert read_image(tmp_path / "a.heic", page=1).shape == (64, 70, 3)
    assert ".heic" not in Image.registered_extensions()


def test_a_missing_extra_is_named(path, monkeypatch):
    for name in ("tifffile", "pi_heif", "pillow_heif"):
        monkeypatch.setitem(sys.modules, name, None)
    tifffile.imwrite(path, scaled(LEVELS, "i2"), photometric="minisblack", planarconfig="contig")
    with pytest.raises(FreesamError, match=r"freesam\[tiff\]"):
        read_image(path)
    path.write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(FreesamError, match=r"freesam\[heic\]"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("pillows", [50, 400])  # at which it refuses, and warns
def test_only_our_pixel_limit_applies(tmp_path, monkeypatch, recwarn, suffix, pillows):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(RGB).save(path)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", pillows)
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: read_image(path, max_pixels=480).shape, range(16))) == {RGB.shape}
    for limit in (479, 10):
        with pytest.raises(FreesamError, match=r"480 pixels .* --max-pixels"):
            read_image(path, max_pixels=limit)
    assert pillows == Image.MAX_IMAGE_PIXELS and not recwarn


def test_the_header_alone_refuses(tmp_path):
    header = struct.pack("<IiiHHI20x", 40, 40_000, 40_000, 1, 24, 0)
    (tmp_path / "a.bmp").write_bytes(b"BM" + struct.pack("<I4xI", 0, 54) + header)
    with pytest.raises(FreesamError, match=r"40000 x 40000 .* 1,073,741,824; --max-pixels"):
        read_image(tmp_path / "a.bmp")


@pytest.mark.parametrize("kind", ["jpg", "png", "webp", "heic", "tif", "lzw.tif", "deep.tif"])
def test_damage_gives_pixels_or_one_line_and_no_noise(tmp_path, capfd, caplog, recwarn, kind):
    path, image = tmp_path / f"a.{kind}", Image.fromarray(RGB)
    exif = Image.Exif()
    exif[0x0112], exif[0x010F] = 6, "a maker"
    if kind == "heic":
        pytest.importorskip("pillow_heif").from_pillow(image).save(path)
    elif kind == "deep.tif":
        tifffile.imwrite(path, scaled(RGB, "u2"), photometric="rgb", compression="zlib")
    else:
        image.save(path, exif=exif, **({"compression": "tiff_lzw"} if kind == "lzw.tif" else {}))
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for length in (5, 20, len(whole) // 2, len(whole) * 3 // 4):
        path.write_bytes(whole[:length])
        with pytest.raises(FreesamError):
            read_image(path)
    for _ in range(40):
        damaged = np.frombuffer(whole, np.uint8).copy()
        damaged[rng.integers(0, 200, 3)] = rng.integers(0, 256, 3)
        path.write_bytes(damaged.tobytes())
        try:
            assert read_image(path, max_pixels=10**6).shape[2] == 3
        except FreesamError as error:
            assert str(error).startswith(f"{path}: ") and "\n" not in str(error)
    assert capfd.readouterr() == ("", "") and not recwarn and not caplog.records


def test_other_threads_keep_their_warnings(recwarn):
    with quiet(), ThreadPoolExecutor(1) as pool:
        warnings.warn("ours", stacklevel=1)
        pool.submit(warnings.warn, "theirs").result()
    assert [str(warning.message) for warning in recwarn] == ["theirs"]


def test_a_folder_and_a_pipe_are_refused(path):
    os.mkfifo(path)
    for bad, kind in ((path, "pipe"), (path.parent, "folder")):
        with pytest.raises(FreesamError, match=kind):
            read_image(bad)


@pytest.mark.parametrize(
    "bad", [{"page": -1}, {"bands": (0,)}, {"bands": (1, 2)}, {"bands": "123"}, {"max_pixels": 0}]
)
def test_a_bad_argument_is_named(path, bad):
    Image.fromarray(RGB).save(path)
    with pytest.raises(FreesamError, match=f"{next(iter(bad))} must"):
        read_image(path, **bad)
