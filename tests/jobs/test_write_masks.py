"""`freesam.write_masks`, and the pixel size of label images."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from flat_scenes import BOXES, GREEN, PIXELS, RED, TOY
from job_cases import counts, files_in
from PIL import Image
from pycocotools import mask as coco
from segment_anything.utils.amg import mask_to_rle_pytorch

import freesam

pytestmark = [
    pytest.mark.usefixtures("toy"),
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),  # in pycocotools
]
MASKS = np.stack([RED, GREEN])


@pytest.mark.parametrize("format", ["coco", "yolo", "yolo-dataset"])
def test_it_writes_what_a_job_does(format):
    Image.fromarray(PIXELS).save("a.png")
    freesam.segment("a.png", "job", points_per_side=3, format=format, **TOY)
    generator = freesam.SamAutomaticMaskGenerator(freesam.load("toy.pt", device="cpu", precision="fp32"), 3)
    freesam.write_masks({"a.png": generator.generate("a.png")}, "held", format=format)
    assert files_in("held") == files_in("job")


@pytest.mark.parametrize(
    "masks",
    [
        MASKS,
        list(MASKS * np.uint8(255)),
        torch.tensor(MASKS)[:, None],
        [{"segmentation": one} for one in mask_to_rle_pytorch(torch.tensor(MASKS))],
        [{"segmentation": coco.encode(np.asfortranarray(one))} for one in MASKS],
    ],
)
def test_masks_come_in_any_usual_form(masks):
    freesam.write_masks({"sub/a": masks}, "out", images={"sub/a": PIXELS}, format="labels")
    np.testing.assert_array_equal(Image.open("out/sub/a.png"), RED + 2 * GREEN)


def test_changed_masks_are_written_again():
    def write(mask):
        masks = {"a": [{"segmentation": mask, "category": "cup", "score": np.float32(0.5)}], "b": []}
        return counts(freesam.write_masks(masks, "out", images=dict.fromkeys("ab", PIXELS), format="labels"))

    assert [write(RED), write(RED), write(GREEN)] == [(2, 0, 0), (0, 2, 0), (1, 1, 0)]
    assert Path("out/a.csv").read_text().endswith(',1,"cup",0.5,1\n')


@pytest.mark.parametrize(
    ("masks", "cause"),
    [
        ({"a": RED}, "give a list of masks"),
        ({"a": [RED + 2 * GREEN]}, "a: mask 0: its values must be 0 and 1"),
        ({"a": [{"bbox": BOXES[0]}]}, "H x W array"),
        ({"a": [{"segmentation": {"size": [96, 96], "counts": [5, 5]}}]}, "do not add up"),
        ({"a": [{"segmentation": {"size": [96, 96], "counts": "55"}}]}, "do not add up"),
        ({"b": MASKS}, "not in images"),
        ([MASKS], "must map"),
    ],
)
def test_bad_masks_are_named(masks, cause):
    with pytest.raises(freesam.FreesamError, match=cause):
        freesam.write_masks(masks, "out", images={"a": PIXELS})


def test_masks_of_another_size_fail_their_image():
    (error,) = freesam.write_masks({"a": MASKS[:, :50]}, "out", images={"a": PIXELS}).errors
    assert error == "a: the upright image is 96 x 96, but its masks are 96 x 50"


@pytest.mark.parametrize(
    ("options", "resolution", "unit", "description"),
    [
        ({"resolution": (2e4, 4e4), "resolutionunit": 3}, (2e4, 4e4), 3, ""),
        ({"resolution": (2e4, 4e4), "extratags": [(274, 3, 1, 6)]}, (4e4, 2e4), 2, ""),
        ({"imagej": True, "resolution": (2, 4), "metadata": {"unit": "um"}}, (2, 4), 1, "\nunit=um"),
        (
            {"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25}},
            (2e4, 4e4),
            3,
            'SizeY="0.25"',
        ),
    ],
)
def test_a_label_image_keeps_the_pixel_size(options, resolution, unit, description):
    tifffile.imwrite("a.tif", PIXELS[..., 0], **options)
    freesam.write_masks({"a.tif": MASKS}, "out", format="labels")
    with tifffile.TiffFile("out/a.tif") as file:
        page = file.pages[0]
        assert (page.resolution, page.resolutionunit) == (
            resolution,
            unit,
        ) and description in page.description
        assert (file.is_ome, file.is_imagej) == ("ome" in options, "imagej" in options)
        np.testing.assert_array_equal(file.asarray(), RED + 2 * GREEN)
