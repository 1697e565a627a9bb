import json

import numpy as np
import pytest
from pycocotools import mask as coco_mask

from freesam.accuracy.annotations import inner_point, read_annotations
from freesam.errors import FreesamError

IMAGE = {"id": 7, "file_name": "a.png", "height": 20, "width": 30}
OBJECT = {"id": 1, "image_id": 7, "bbox": [2, 3, 10, 5], "segmentation": [[2, 3, 12, 3, 12, 8, 2, 8]]}


@pytest.fixture
def read(tmp_path):
    def read(*changes, image=IMAGE, text=None):
        (tmp_path / "a.png").touch()
        unused = {**IMAGE, "id": 8, "file_name": "absent.png"}
        document = {"images": [image, unused], "annotations": [OBJECT | change for change in changes]}
        (tmp_path / "coco.json").write_text(json.dumps(document) if text is None else text)
        return read_annotations(tmp_path / "coco.json", tmp_path)

    return read


def test_polygons_and_both_run_length_forms_give_the_same_mask(read, tmp_path):
    wanted = np.zeros((20, 30), bool)
    wanted[3:8, 2:12] = True
    packed = coco_mask.encode(np.asfortranarray(wanted, np.uint8))["counts"].decode()
    plain = [43, *[5, 15] * 9, 5, 372]
    (image,) = read({}, *({"segmentation": {"size": [20, 30], "counts": c}} for c in (packed, plain)))
    assert image.path == tmp_path / "a.png"
    assert image.boxes.tolist() == [[2, 3, 12, 8]] * 3
    assert image.mask(0).dtype == bool
    assert np.array_equal([image.mask(index) for index in range(3)], [wanted] * 3)


@pytest.mark.parametrize("density", [0.01, 0.5, 0.99])
def test_compressed_runs_of_any_length_are_read(read, density):
    wanted = np.random.default_rng(0).random((20, 30)) < density
    packed = coco_mask.encode(np.asfortranarray(wanted, np.uint8))["counts"].decode()
    assert np.array_equal(read({"segmentation": {"size": [20, 30], "counts": packed}})[0].mask(0), wanted)


def test_an_objects_polygons_are_joined(read):
    (image,) = read({"segmentation": [[1, 1, 5, 5], [0, 0, 2, 0, 2, 2, 0, 2], [5, 5, 8, 5, 8, 8, 5, 8]]})
    assert image.mask(0).sum() == 4 + 9


def test_crowds_and_empty_masks_are_skipped(read):
    (image,) = read({"iscrowd": 1}, {"bbox": [1, 1, 1, 1]}, {"segmentation": [[1, 1, 5, 5]]})
    assert image.boxes.tolist() == [[1, 1, 2, 2]]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"text": "[]"}, "not COCO annotations"),
        ({}, {"text": '{"images": [1], "annotations": []}'}, "not COCO annotations"),
        ({}, {"image": IMAGE | {"width": 0}}, "missing or invalid"),
        ({"image_id": 8}, {}, "absent.png is missing"),
        ({"image_id": 9}, {}, "annotation 1: its image 9 is not in the list"),
        ({"iscrowd": 1}, {}, "no object is annotated"),
        ({"bbox": [30, 3, 4, 4]}, {}, "has no area"),
        ({"segmentation": []}, {}, "list of polygons"),
        ({"segmentation": [[0, 0, 1e9, 0, 5, 5]]}, {}, "X, Y pairs"),
        ({"segmentation": {"size": [30, 20], "counts": [600]}}, {}, "its mask's size"),
        *(
            ({"segmentation": {"size": [20, 30], "counts": counts}}, {}, "do not add up")
            for counts in ("52", "iB0", "hb", "h\u00e90", [599], [601], [700, -100], [0.5, 599.5], None)
        ),
    ],
)
def test_bad_annotations_get_one_line(read, change, options, message):
    with pytest.raises(FreesamError, match=rf"coco\.json: .*{message}") as caught:
        read(change, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"text": '{"images": ['}, "line 1: not valid JSON"),
        ({}, {"image": {"id": 7}}, "image 7: file_name is missing"),
        ({"bbox": [2, 3, 0, 5]}, {}, "annotation 1: box 2,3,0,5 is empty"),
        ({"bbox": [2, 3, 4, -1]}, {}, "annotation 1: box 2,3,4,-1 is inverted"),
        ({"bbox": [2, 3, float("nan"), 5]}, {}, "annotation 1: width is NaN"),
    ],
)
def test_a_bad_entry_is_reported_as_in_a_prompt_file(read, change, options, message):
    with pytest.raises(FreesamError, match=rf"^coco\.json {message}") as caught:
        read(change, **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("holes", [0, 1, 3, 10, 100, 1500])
def test_the_inner_point_is_the_deepest(holes):
    mask = np.ones((41, 70), bool)
    mask[:4] = mask[:, :6] = False
    mask.flat[np.random.default_rng(holes).choice(mask.size, holes)] = False
    outside = np.argwhere(~np.pad(mask, 1)) - 1
    depths = ((np.argwhere(mask)[:, None] - outside) ** 2).sum(2).min(1)
    x, y = inner_point(mask)
    assert (((y, x) - outside) ** 2).sum(1).min() == depths.max()


def test_the_inner_point_of_a_bar_is_its_middle_and_a_pixels_is_itself():
    masks = np.zeros((2, 20, 60), bool)
    masks[0, 4:9, 10:51] = masks[1, 19, 0] = True
    assert list(map(inner_point, masks)) == [(30, 6), (0, 19)]


def test_what_the_check_does_not_use_may_be_anything(read):
    objects = [OBJECT | {"category_id": "cat", "score": float("nan")}, OBJECT | {"iscrowd": 2}]
    document = {"images": [IMAGE, {"id": 70}], "categories": [{"name": "cat"}], "annotations": objects}
    (image,) = read(text=json.dumps(document))
    assert image.boxes.tolist() == [[2, 3, 12, 8]]
