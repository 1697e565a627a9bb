"""Deep colour outside PNG and TIFF, flaws that lose no pixel, and formats that are refused."""

import gzip
import io
import os
import struct
import sys
import zlib

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from image_cases import png_chunk, scene, write_deep_png, write_tiff
from PIL import Image
from serving import client_of

import freesam
from freesam import FreesamError, read_image
from freesam.data import SAMPLE_IMAGE
from freesam.io.images import as_array, decoded_bytes, read_picture
from freesam.io.images.suffixes import looks_like_image, readable_suffixes

LEVELS = scene(3, (40, 48))
DEEP = (LEVELS * 3 + 100).astype("u2")
PHOTO = Image.open(SAMPLE_IMAGE).resize((80, 56))
EPS = b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 64 48\n%%EndComments\nshowpage\n%%EOF\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "a.jpg").write_bytes(content)
        return tmp_path / "a.jpg"

    return save


def encoded(format, **options):
    PHOTO.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def planes(data, dtype):
    """One band after another, each from the bottom row up."""
    return np.moveaxis(data[::-1], 2, 0).astype(dtype).tobytes()


def netpbm(data, plain=False):
    kind = {1: 5, 3: 6}[data.shape[2]] - 3 * plain
    body = " ".join(map(str, data.flat)).encode() if plain else data.astype(">u2").tobytes()
    return b"P%d\n# a comment\n48 40\n65535\n" % kind + body


def sgi(data, packed=False):
    bands = data.shape[2]
    header = struct.pack(">HBB4H500x", 474, packed, 2, 2 + (bands > 1), 48, 40, bands)
    if not packed:
        return header + planes(data, ">u2")
    rows = [b"\0\xb0" + row.tobytes() + b"\0\0" for row in np.frombuffer(planes(data, ">u2"), "V96")]
    starts = 512 + 8 * len(rows) + 100 * np.arange(len(rows))
    return header + np.array([starts, [100] * len(rows)], ">u4").tobytes() + b"".join(rows)


def fits(data):
    cards = {"SIMPLE": "T", "BITPIX": 16, "NAXIS": 3, "NAXIS1": 48, "NAXIS2": 40, "NAXIS3": data.shape[2]}
    header = "".join(f"{key:8}= {value:>20}".ljust(80) for key, value in (cards | {"BZERO": 500}).items())
    return f"{header}END".ljust(2880).encode() + planes(data.astype(int) - 500, ">i2")


WRITERS = {
    "netpbm": netpbm,
    "plain netpbm": lambda data: netpbm(data, plain=True),
    "pfm": lambda data: b"P%c 48 40 -1.0\n" % b"fF"[data.shape[2] > 1] + data[::-1].astype("<f4").tobytes(),
    "sgi": sgi,
    "packed sgi": lambda data: sgi(data, packed=True),
    "fits": fits,
    "jp2": lambda data: imagecodecs.jpeg2k_encode(data, reversible=True),
    "12-bit j2k": lambda data: imagecodecs.jpeg2k_encode(data, codecformat="j2k", bitspersample=12),
    "12-bit jpeg": lambda data: imagecodecs.jpeg8_encode(data, lossless=True, bitspersample=12),
}


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize("kind", WRITERS)
def test_deep_samples_are_read_as_they_are_stored(saved, kind, bands):
    content = WRITERS[kind](np.ascontiguousarray(DEEP[..., :bands]))
    for stretch in ("auto", (100, 865)):
        np.testing.assert_array_equal(
            read_image(saved(content), stretch=stretch)[..., :bands], LEVELS[..., :bands]
        )
    assert decoded_bytes(saved(content)) >= DEEP[..., :bands].nbytes
    with pytest.raises(FreesamError, match="--max-pixels"):
        read_image(saved(content), max_pixels=1000)
    for length in (9, len(content) // 2):
        with pytest.raises(FreesamError):
            read_image(saved(content[:length]))


def test_jpeg_2000_with_alpha_or_many_bands(saved):
    data = np.dstack([DEEP, np.full((40, 48), 65535, "u2")])
    data[:9, :, 3] = 0
    content = WRITERS["jp2"](data)
    assert read_picture(saved(content)).no_data is None  # nothing marks the fourth band as alpha
    roles = struct.pack(">I4s13H", 34, b"cdef", 4, 0, 0, 1, 1, 0, 2, 2, 0, 3, 3, 1, 0)
    start = content.index(b"jp2h") - 4
    end = start + int.from_bytes(content[start : start + 4])
    header = (end - start + len(roles)).to_bytes(4) + content[start + 4 : end] + roles
    picture = read_picture(saved(content[:start] + header + content[end:]))
    assert (picture.pixels[9:] == LEVELS[9:]).all() and picture.no_data.sum() == 9 * 48
    many = imagecodecs.jpeg2k_encode(
        np.dstack([DEEP, DEEP]), codecformat="j2k", reversible=True, planar=False
    )
    np.testing.assert_array_equal(read_image(saved(many), bands=(6, 5, 4)), LEVELS[..., ::-1])


def test_without_imagecodecs_the_extra_is_named(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.warns(UserWarning, match=r"rescaled: .* 'freesam\[tiff\]'"):
        assert read_image(saved(WRITERS["jp2"](DEEP))).shape == DEEP.shape
    with pytest.raises(FreesamError, match=r"freesam\[tiff\]"):
        read_image(saved(WRITERS["12-bit jpeg"](DEEP)))


@pytest.mark.parametrize("kind", ["avif", "heic"])
def test_a_deep_photograph_is_shown_as_in_a_viewer_unless_it_is_stretched(saved, kind):
    ramp = np.arange(64, dtype="u2")[None, :, None].repeat(64, 0).repeat(3, 2)
    if kind == "avif":
        content = imagecodecs.avif_encode(ramp, level=100, bitspersample=10)
    else:
        image = pillow_heif.from_bytes("RGB;16", (64, 64), (ramp << 6).tobytes())
        image.save(file := io.BytesIO(), quality=-1, chroma=444, matrix_coefficients=0)
        content = file.getvalue()
    np.testing.assert_allclose(read_image(saved(content)), ramp / 4, atol=1)
    np.testing.assert_array_equal(read_image(saved(content), stretch=(0, 255)), ramp)


@pytest.mark.parametrize("format", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_a_large_colour_profile_changes_nothing(saved, format):
    wanted = read_image(saved(encoded(format)))
    np.testing.assert_array_equal(read_image(saved(encoded(format, icc_profile=bytes(3 << 20)))), wanted)
    assert decoded_bytes(saved(encoded(format, icc_profile=bytes(3 << 20)))) >= wanted.nbytes


@pytest.mark.parametrize("place", [33, -12])
def test_large_text_in_a_deep_png_changes_nothing(tmp_path, saved, place):
    write_deep_png(tmp_path / "a.png", DEEP)
    png, text = (
        (tmp_path / "a.png").read_bytes(),
        png_chunk(b"zTXt", b"Comment\0\0" + zlib.compress(bytes(3 << 20))),
    )
    np.testing.assert_array_equal(read_image(saved(png[:place] + text + png[place:])), LEVELS)


JPEGS = [{}, {"progressive": True}, {"optimize": True, "subsampling": 0}, {"restart_marker_blocks": 2}]


@pytest.mark.parametrize(
    ("format", "options", "marker"),
    [*(("JPEG", options, 2) for options in JPEGS), ("PNG", {}, 12), ("GIF", {}, 1), ("JPEG2000", {}, 2)],
)
def test_a_missing_end_marker_changes_nothing(saved, format, options, marker):
    whole = encoded(format, **options)
    wanted = read_image(saved(whole))
    for missing in range(1, marker + 1):
        np.testing.assert_array_equal(read_image(saved(whole[:-missing])), wanted)


@pytest.mark.parametrize("options", JPEGS)
def test_a_jpeg_that_lacks_any_pixel_is_refused(saved, options):
    whole = encoded("JPEG", **options)
    markers = [place for place in range(2, len(whole) - 2) if whole[place] == 255 and whole[place + 1]]
    for length in {*markers, *range(700, len(whole) - 9, 23)}:
        with pytest.raises(FreesamError):
            read_image(saved(whole[:length]))


def test_zeros_do_not_complete_a_progressive_jpeg(saved):
    with pytest.raises(FreesamError, match="truncated"):
        read_image(saved(encoded("JPEG", progressive=True)[:-50] + bytes(5000)))


NIFTI = struct.pack("<i340x4s", 348, b"n+1") + bytes(999)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (bytes(128) + b"DICM" + bytes(99), "DICOM .* export its slices"),
        (NIFTI, "NIfTI .* export its slices"),
        (gzip.compress(NIFTI), "NIfTI"),
        (b"%PDF-1.7\n", "PDF .* render it"),
        (b'<?xml version="1.0"?>\n<svg/>', "SVG"),
        (b"ZISRAWFILE" + bytes(99), "CZI .* OME-TIFF"),
        (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_cannot_be_read_is_named_with_what_to_do(saved, content, message):
    with pytest.raises(FreesamError, match=message):
        read_image(saved(content))


def test_ghostscript_is_never_started(tmp_path, saved, monkeypatch, tiny_checkpoint):
    (tmp_path / "gs").write_text(f"#!/bin/sh\n: > '{tmp_path}/started'\n")
    (tmp_path / "gs").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    fields = (3, 60, b"\1\0"), (3, 20, b"\0\x40"), (3, 30, b"\0\x30"), (3, 120, b"\5"), (8, 10, EPS)
    wrapped = b"".join(struct.pack(">BBBH", 28, *tag, len(body)) + body for *tag, body in fields)
    assert Image.open(io.BytesIO(wrapped)).format == "IPTC"
    for content, message in ((EPS, "PostScript"), (wrapped, "not an image")):
        with pytest.raises(FreesamError, match=message):
            read_image(saved(content))
        with pytest.raises(FreesamError, match="does not decode"):
            as_array(Image.open(io.BytesIO(content)))
        assert decoded_bytes(saved(content)) == 0
    upload = client_of(sam := freesam.load(tiny_checkpoint)).post("/pictures", content=EPS)
    assert upload.status_code == 400 and "PostScript" in upload.json()["error"]
    with pytest.raises(FreesamError, match="PostScript"):
        freesam.check(sam, [saved(EPS)], reference=tiny_checkpoint)
    assert not (tmp_path / "started").exists()


def test_suffixes_come_from_the_decoders():
    assert {".jpg", ".jfif", ".mpo", ".jp2", ".ppm", ".tga", ".tif", ".btf", ".heic"} <= readable_suffixes()
    assert not {".eps", ".ps", ".pdf", ".wmf", ".h5", ".mpg", ".dcm"} & readable_suffixes()
    assert all(map(looks_like_image, ["a.JPG", "in/a.dcm", "a.nii.gz", "a.eps", "a.CR2"]))
    assert not any(map(looks_like_image, ["a.txt", "a.tar.gz", "a.tif.aux.xml", "jpg"]))


def test_the_decoded_size_comes_from_the_header(tmp_path, saved):
    assert decoded_bytes(saved(encoded("JPEG")[:700])) == 80 * 56 * 3
    bands = write_tiff(tmp_path / "a.tif", np.zeros((8, 9, 50), "f4"), planarconfig="contig")
    assert (decoded_bytes(bands), decoded_bytes(bands, page=1), decoded_bytes(tmp_path)) == (
        8 * 9 * 200,
        0,
        0,
    )
