"""Joining the channels of OME and ImageJ files."""

import itertools

import numpy as np
import pytest
import tifffile
from image_cases import scene

from freesam import FreesamError, read_image
from freesam.io.images import count_pages, decoded_bytes

STACK = np.moveaxis(scene(24, (8, 10)), 2, 0).reshape(2, 3, 4, 8, 10).astype("u1")  # T, Z, C, Y, X
KINDS = [{"ome": True}, {"imagej": True}, {"imagej": True, "truncate": True}]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tif"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_bands_are_channels_and_pages_are_then_positions(path, kind, dtype):
    tifffile.imwrite(path, STACK.astype(dtype), photometric="minisblack", metadata={"axes": "TZCYX"}, **kind)
    assert (count_pages(path), count_pages(path, (1,))) == (24, 6)
    np.testing.assert_array_equal(read_image(path, page=5)[..., 0], STACK[0, 1, 1])
    for page, channels in enumerate(STACK.reshape(6, 4, 8, 10)):
        np.testing.assert_array_equal(
            read_image(path, page=page, bands=(4, 1, 2)), np.dstack(channels[[3, 0, 1]])
        )
        np.testing.assert_array_equal(read_image(path, page=page, bands=(3,)), np.dstack(channels[[2, 2, 2]]))
    assert decoded_bytes(path, bands=(1, 2, 3)) == 80 * 3 * np.dtype(dtype).itemsize
    with pytest.raises(FreesamError, match="no band 5: the image has only 4 bands"):
        read_image(path, bands=(5,))
    with pytest.raises(FreesamError, match="only 6 pages"):
        read_image(path, page=6, bands=(1,))


@pytest.mark.parametrize("axes", list(map("".join, itertools.permutations("TZC"))))
def test_every_dimension_order_in_every_image_of_an_ome_file(path, axes):
    with tifffile.TiffWriter(path, ome=True) as writer:
        for stack in (STACK, STACK[::-1]):
            data = stack.transpose(*map("TZC".index, axes), 3, 4)
            writer.write(data, photometric="minisblack", metadata={"axes": f"{axes}YX", "Name": "µm"})
    np.testing.assert_array_equal(read_image(path, page=5, bands=(1, 2, 3)), np.dstack(STACK[1, 2, :3]))
    np.testing.assert_array_equal(read_image(path, page=6, bands=(1, 2, 3)), np.dstack(STACK[1, 0, :3]))


def write_ome(path, runs):
    pixels = f'<Pixels DimensionOrder="XYCZT" SizeC="3" SizeZ="1" SizeT="1">{runs}</Pixels>'
    description = f'<OME UUID="here"><Image>{pixels}</Image></OME>'
    tifffile.imwrite(path, STACK[0, 0, :3], photometric="minisblack", description=description, metadata=None)
    return path


def test_an_ome_file_says_where_each_channel_is(path):
    runs = "".join(f'<TiffData IFD="{2 - c}" FirstC="{c}"><UUID>here</UUID></TiffData>' for c in range(3))
    np.testing.assert_array_equal(
        read_image(write_ome(path, runs), bands=(3, 2, 1)), np.dstack(STACK[0, 0, :3])
    )
    with pytest.raises(FreesamError, match="only 1 band"):
        read_image(write_ome(path, runs.replace("here", "another file", 1)), bands=(1, 2, 3))
    with pytest.raises(FreesamError, match="OME-XML is damaged"):
        read_image(write_ome(path, "<TiffData"), bands=(1, 2, 3))


@pytest.mark.parametrize("kind", [{}, *KINDS])
def test_slices_are_never_joined(path, kind):
    tifffile.imwrite(path, STACK[0, :, 0], photometric="minisblack", metadata={"axes": "ZYX"}, **kind)
    np.testing.assert_array_equal(read_image(path, page=2, bands=(1,))[..., 0], STACK[0, 2, 0])
    with pytest.raises(FreesamError, match="only 1 band"):
        read_image(path, bands=(1, 2, 3))


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_stack_of_colour_images_keeps_its_own_bands(path, kind):
    colour = np.moveaxis(STACK[0, :, :3], 1, 3)
    tifffile.imwrite(path, colour, photometric="rgb", metadata={"axes": "CYXS"}, **kind)
    np.testing.assert_array_equal(read_image(path, page=1, bands=(3, 2, 1)), colour[1, ..., ::-1])
