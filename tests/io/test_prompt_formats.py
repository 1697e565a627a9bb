"""Other tools' formats. The image is 128 x 64 unless a test says otherwise."""

import json
import math
import random
import re
from functools import partial
from urllib.parse import quote

import prompt_cases
import pytest

from freesam.errors import FreesamError
from freesam.io.prompts import FORMATS

BOX = (48, 16, 80, 48)
UUID = "500623ad-1ca9-4604-a217-6e057cf3f588"


@pytest.fixture
def read(tmp_path):
    return partial(prompt_cases.read, tmp_path)


def centred(box):
    x0, y0, x1, y1 = box
    return {"x": (x0 + x1) / 2, "y": (y0 + y1) / 2, "width": x1 - x0, "height": y1 - y0}


def xywh(box):
    return [box[0], box[1], box[2] - box[0], box[3] - box[1]]


# Each writer takes an image's name, its boxes and its size, and gives the files. Every box is a "pen".


def coco(name, boxes, width, height):
    objects = [{"id": n, "image_id": 1, "category_id": 1, "bbox": xywh(box)} for n, box in enumerate(boxes)]
    images = [{"id": 1, "file_name": name, "width": width, "height": height}]
    return {"p.json": {"images": images, "annotations": objects, "categories": [{"id": 1, "name": "pen"}]}}


def coco_results(name, boxes, width, height):
    return {"p.json": [{"image_id": name, "category": "pen", "bbox": xywh(box), "score": 1} for box in boxes]}


def csv(name, boxes, width, height):
    return {"p.csv": "image,x0,y0,x1,y1,class\n" + "".join(f"{name},{str(box)[1:-1]},pen\n" for box in boxes)}


def jsonl(name, boxes, width, height):
    return {"p.jsonl": "\n".join(json.dumps({"image": name, "box": box, "name": "pen"}) for box in boxes)}


def yolo(name, boxes, width, height, tail="", polygon=False):
    def row(box):
        x0, y0, x1, y1 = box = [value / side for value, side in zip(box, (width, height) * 2, strict=True)]
        values = (x0, y0, x1, y0, x1, y1, x0, y1) if polygon else centred(box).values()
        return f"0 {' '.join(map(repr, values))} {tail}\n"

    return {f"p/{name[:-4]}.txt": "".join(map(row, boxes)), "p/classes.txt": "pen\n"}


def voc(name, boxes, width, height, extra=""):
    sides = "<xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    objects = (
        f"<object><name>pen</name><bndbox>{sides.format(*box)}</bndbox>{extra}</object>" for box in boxes
    )
    head = f"<filename>{name}</filename><size><width>{width}</width><height>{height}</height></size>"
    return {f"p/{name[:-4]}.xml": f"<annotation>{head}{''.join(objects)}</annotation>"}


def shape(kind, *points, **more):
    return {"label": "pen", "points": points, "shape_type": kind, "group_id": None} | more


def labelme(name, boxes, width, height, shapes=()):
    shapes = [*(shape("rectangle", box[2:], box[:2]) for box in boxes), *shapes]  # drawn from the far corner
    return {
        f"p/{name[:-4]}.json": {
            "shapes": shapes,
            "imagePath": name,
            "imageWidth": width,
            "imageHeight": height,
        }
    }


def task(*values, url="/data/upload/1/a.png", size=(128, 64), **more):
    results = [
        {"original_width": size[0], "original_height": size[1], "value": one, **more} for one in values
    ]
    return {"data": {"image": url}, "annotations": [{"result": results}], "predictions": []}


def percent(box, width=128, height=64):
    values = (100 * value / side for value, side in zip(xywh(box), (width, height) * 2, strict=True))
    return dict(zip(("x", "y", "width", "height"), values, strict=True)) | {"rectanglelabels": ["pen"]}


def label_studio(name, boxes, width, height):
    values = (percent(box, width, height) for box in boxes)
    return {"p.json": [task(*values, url=f"/data/upload/3/0f3c9a71-{quote(name)}", size=(width, height))]}


def label_studio_min(name, boxes, width, height):
    size = {"original_width": width, "original_height": height}
    return {
        "p.json": [{"image": name, "id": 1, "bbox": [percent(box, width, height) | size for box in boxes]}]
    }


def roboflow_list(name, boxes, width, height):
    about = {"confidence": 0.9, "class": "pen", "image_path": name, "prediction_type": "ObjectDetectionModel"}
    return {"p.json": [centred(box) | about | {"class_id": 0} for box in boxes]}


def roboflow(name, boxes, width, height):
    predictions = roboflow_list(name, boxes, width, height)["p.json"]
    return {"p.json": {"predictions": predictions, "image": {"width": str(width), "height": str(height)}}}


def roboflow_api(name, boxes, width, height):
    about = {"confidence": 0.9, "class": "pen", "detection_id": UUID, "points": [{"x": 1, "y": 1}]}
    predictions = [centred(box) | about for box in boxes]
    return {f"p/{name[:-4]}.json": {"image": {"width": width, "height": height}, "predictions": predictions}}


def createml(name, boxes, width, height, keys=("image", "annotations")):
    return {
        "p.json": [{keys[0]: name, keys[1]: [{"label": "pen", "coordinates": centred(b)} for b in boxes]}]
    }


def grounded_sam(name, boxes, width, height):
    objects = [{"class_name": "pen", "bbox": box, "score": [0.9]} for box in boxes]
    about = {"box_format": "xyxy", "img_width": width, "img_height": height}
    return {"p.json": {"image_path": f"notebooks/{name}", "annotations": objects, **about}}


def grounded_sam_frame(name, boxes, width, height):
    corners = [dict(zip(("x1", "y1", "x2", "y2"), box, strict=True)) for box in (*boxes, (0, 0, 0, 0))]
    labels = {n: {"instance_id": n, "class_name": "pen", **box} for n, box in enumerate(corners, 1)}
    about = {"mask_name": f"mask_{name[:-4]}.npy", "mask_width": width, "mask_height": height}
    return {f"p/mask_{name[:-4]}.json": about | {"labels": labels}}


def amg(name, boxes, width, height):
    about = {"area": 1, "predicted_iou": 1, "crop_box": [], "segmentation": {"size": [height, width]}}
    spans = ([x, y, w - 1, h - 1] for x, y, w, h in map(xywh, boxes))
    return {f"p/{name[:-4]}.json": [about | {"bbox": span, "category": "pen"} for span in spans]}


WRITERS = {
    "coco": [coco],
    "coco-results": [coco_results],
    "csv": [csv],
    "jsonl": [jsonl],
    "yolo": [yolo, partial(yolo, tail="0.9")],
    "yolo-segment": [partial(yolo, polygon=True), partial(yolo, polygon=True, tail="0.9 7")],
    "yolo-pose": [partial(yolo, tail="0.1 0.2 2 0 0 0 0.3 0.4 1")],
    "yolo-track": [partial(yolo, tail="0.9 12"), partial(yolo, tail="3")],
    "voc": [voc],
    "labelme": [labelme],
    "label-studio": [label_studio, label_studio_min],
    "roboflow": [roboflow, roboflow_list, roboflow_api],
    "createml": [createml, partial(createml, keys=("imagefilename", "annotation"))],
    "grounded-sam": [grounded_sam, grounded_sam_frame],
    "amg": [amg],
}
# GeoJSON has no pixels: see test_geojson.py.
CASES = [(format, writer) for format in FORMATS if format != "geojson" for writer in WRITERS[format]]


def given(files):
    return next(iter(files)).partition("/")[0]


@pytest.mark.parametrize(("format", "writer"), CASES)
def test_random_boxes_are_read_back(tmp_path, format, writer):
    rng = random.Random(format)
    for trial in range(12):
        width, height, boxes = rng.randint(20, 9000), rng.randint(20, 9000), []
        for _ in range(rng.randint(1, 6)):
            (x0, x1), (y0, y1) = (sorted(rng.sample(range(2 * side + 1), 2)) for side in (width, height))
            boxes.append((x0 / 2, y0 / 2, x1 / 2, y1 / 2))
        name = rng.choice(["a.png", "my café.jpg", "007.png", "v1.2.jpg"])
        files = writer(name, boxes, width, height)
        options = {"images": [name], "size": (width, height), "format": format if trial % 2 else None}
        found = prompt_cases.read(tmp_path / str(trial), files, given(files), **options)
        assert (found.boxes, found.problems, found.warnings) == (boxes, [], [])
        assert {prompt.category for prompt in found.all} == {"pen"}


@pytest.mark.parametrize(
    "writer", [coco, voc, labelme, label_studio, label_studio_min, roboflow, roboflow_api, grounded_sam, amg]
)
def test_a_stated_size_must_be_the_images(read, writer):
    files = writer("a.png", [BOX], 256, 128)
    found = read(files, given(files))
    assert not found.prompts
    assert found.problems[0].endswith(
        "a.png: the upright image is 128 x 64, but its prompts are for 256 x 128"
    )


def test_a_size_from_before_the_exif_rotation_names_it(read):
    (problem,) = read(coco("a.png", [(16, 72, 48, 120)], 128, 64), size=(64, 128)).problems
    assert "EXIF rotation" in problem


def damage(value, rng):
    if isinstance(value, dict | list | tuple) and value and rng.random() < 0.85:
        value = dict(value) if isinstance(value, dict) else list(value)
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if rng.random() < 0.15:
            del value[key]
        else:
            value[key] = damage(value[key], rng)
        return value
    return rng.choice([None, "", "x", -1, 1e308, math.nan, True, [], [[]], [1], {}, {"x": []}, 10**400])


@pytest.mark.parametrize(("format", "writer"), CASES)
def test_damaged_files_give_only_our_errors(tmp_path, format, writer):
    rng, complaints = random.Random(format), 0
    (name, content), *_ = writer("a.png", [BOX, BOX], 128, 64).items()
    for trial in range(40):
        if isinstance(content, str):
            at = rng.randrange(len(content))
            damaged = content[:at] + rng.choice(['"', "\n", " nan ", " inf ", "\0", "<"]) + content[at + 2 :]
        else:
            damaged = json.dumps(damage(content, rng))
        try:
            found = prompt_cases.read(
                tmp_path, {name: damaged}, given([name]), format=format if trial % 2 else None
            )
            complaints += bool(found.problems)
        except FreesamError:
            complaints += 1
    assert complaints


@pytest.mark.parametrize("format", sorted(set(FORMATS) - {"csv"}))
def test_a_file_of_another_format_than_the_named_one_gives_no_prompts(read, format):
    try:
        found = read(csv("a.png", [BOX], 128, 64), format=format)
    except FreesamError:
        return
    assert found.problems and not found.all


def test_the_named_format_overrules_the_structure(read):
    files = {"p.json": [centred(BOX) | {"image_path": "a.png"}]}
    assert read(files).boxes == [(64, 32, 96, 64)]
    assert read(files, format="roboflow").boxes == [BOX]


@pytest.mark.parametrize(
    ("reference", "file"),
    [
        ("images/0f3c9a71-a.png", "a.png"),
        ("/data/upload/1/12345678-my_photo_1.png", "my photo (1).png"),
        ("5d41402a__0f3c9a71-a.png", "a.png"),
        ("a.png", "0f3c9a71-a.png"),
        ("a b.png", "a%20b.png"),
        ("/data/local-files/?d=set%5Ccaf%C3%A9%201.png", "café 1.png"),
        ("https://example.com/set/a%20b.png?Expires=1&Key=a/b.png", "a b.png"),
        (f"a_png.rf.{'4c' * 16}.jpg", "a.png"),
        ("50%25.png", "50%25.png"),
    ],
)
def test_names_match_as_the_tools_change_them(read, reference, file):
    found = read(coco(reference, [BOX], 128, 64), images=[file, "b.png", "50%.png"])
    assert (found.prompts.keys(), found.boxes, found.problems) == ({file[:-4]}, [BOX], [])
    assert any("Roboflow" in warning for warning in found.warnings) == (".rf." in reference)


@pytest.mark.parametrize(
    ("reference", "file"),
    [("20240131-a.png", "a.png"), ("0f3c9a71-a.png", "deadbeef-a.png"), ("a-b.png", "a_b.png")],
)
def test_names_that_only_look_alike_do_not_match(read, reference, file):
    assert "not among the inputs" in read(coco(reference, [BOX], 128, 64), images=[file]).problems[0]


def test_two_uploads_of_one_name_are_not_merged(read):
    found = read(
        {"p.json": [task(percent(BOX), url=f"{prefix}-a.png") for prefix in ("0f3c9a71", "deadbeef")]}
    )
    assert not found.all and "both match" in found.problems[0]


@pytest.mark.parametrize("writer", [voc, labelme])
def test_an_annotation_file_is_matched_by_its_own_name_too(read, writer):
    ((name, content),) = writer("old.png", [BOX], 128, 64).items()
    files = {name.replace("old", "a"): content}
    assert read(files, "p").boxes == [BOX]
    (problem,) = read(files, "p", images=["old.png"]).problems
    assert re.search(r"may be .*a\.png or .*old\.png", problem)


def test_a_folder_of_two_formats_names_both(read):
    files = voc("a.png", [BOX], 128, 64) | labelme("a.png", [(1, 2, 3, 4)], 128, 64)
    with pytest.raises(FreesamError, match="both labelme and voc"):
        read(files, "p")
    assert read(files, "p", format="voc").boxes == [BOX]
    found = read(yolo("a.png", [(8, 8, 16, 16)], 128, 64), "p")
    assert found.boxes == [(8, 8, 16, 16)] and "--prompts-format labelme" in found.warnings[0]


def test_a_damaged_file_of_a_folder_costs_only_its_image(read):
    files = labelme("a.png", [BOX], 128, 64) | {"p/b.json": '{"shapes": [', "p/labels.txt": "pen\n"}
    found = read(files | {"p/notes.json": {"version": 1}}, "p", images=["a.png", "b.png"])
    assert found.prompts.keys() == {"a"} and found.boxes == [BOX]
    assert [problem.split()[0] for problem in found.problems] == ["b.json"]
    assert "notes.json" in found.warnings[-1]


def test_a_voc_dataset_is_read_from_its_root_without_the_parts_of_objects(read):
    sides = "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>"
    part = f"<part><name>cap</name><bndbox>{sides}</bndbox></part>"
    files = {
        "p/Annotations/a.xml": voc("a.png", [BOX], 0, 0, part)["p/a.xml"],
        "p/ImageSets/pen.txt": "a -1\n",
    }
    assert read(files, "p").boxes == [BOX]


@pytest.mark.parametrize(
    "extra",
    [
        "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>",
        f"<robndbox><cx>64</cx><cy>32</cy><w>40</w><h>20</h><angle>{math.pi / 2}</angle></robndbox>",
    ],
)
def test_a_rotated_voc_box(read, extra):
    assert read(voc("a.png", [(44, 22, 84, 42)], 128, 64, extra)).boxes == [(54, 12, 74, 52)]


def test_labelme_shapes(read):
    shapes = [
        shape("circle", (64, 32), (67, 36)),
        shape("polygon", (1, 9), (5, 2), (9, 9), group_id=0),
        shape("point", (7, 8)),
        shape("rectangle", (20, 20), (30, 20), (30, 30), (20, 30), group_id=0),
        shape("line", (1, 1), (9, 9)),
        shape("polygon", (1, 9), (5, 2), (9, 9), label="__ignore__"),
    ]
    found = read(labelme("a.png", [], 128, 64, shapes))
    assert found.boxes == [(59, 27, 69, 37), (1, 2, 30, 30), None]
    assert found.all[2].points == ((7, 8, 1),)
    assert "'line'" in found.problems[0] and "__ignore__" in found.warnings[0]


def test_label_studio_regions(read):
    values = [
        percent((64, 16, 96, 24)) | {"rotation": 90},  # about its first corner, in pixels
        {"x": 50, "y": 50, "radiusX": 12.5, "radiusY": 12.5, "rotation": 90, "ellipselabels": ["egg"]},
        {"points": [[25, 25], [50, 25], [50, 75]], "polygonlabels": ["kite"]},
        {"x": 25, "y": 50, "width": 0.4, "keypointlabels": ["dot"]},
        {"choices": ["blurred"]},
        {"format": "rle", "rle": [1], "brushlabels": ["mud"]},
    ]
    found = read({"p.json": [task(*values)]})
    assert found.boxes == [(56, 16, 64, 48), (56, 16, 72, 48), (32, 16, 64, 48), None]
    assert [prompt.category for prompt in found.all] == ["pen", "egg", "kite", "dot"]
    assert found.all[3].points == ((32, 32, 1),)
    assert len(found.problems) == 1 and "object 5" in found.problems[0]


def test_a_label_studio_region_with_separate_labels_is_one_prompt(read):
    place = {key: value for key, value in percent(BOX).items() if key != "rectanglelabels"}
    found = read({"p.json": [task(place, place | {"labels": ["pen"]}, id="r1")]})
    assert [(prompt.box, prompt.category) for prompt in found.all] == [(BOX, "pen")]


def test_label_studio_prefers_the_latest_annotation_and_falls_back_on_predictions(read):
    def version(box, **about):
        return task(percent(box))["annotations"][0] | about

    other = (8, 8, 16, 16)
    work = [version(BOX, created_at="2"), version(other, created_at="1"), version(other, was_cancelled=True)]
    found = read({"p.json": [task() | {"annotations": work, "predictions": [version(other)]}]})
    assert found.boxes == [BOX] and "2 annotations" in found.warnings[0]
    guess = {"result": [{"value": percent(BOX), "score": 0.5}]}
    found = read({"p.json": [task() | {"annotations": [], "predictions": [guess]}]})
    assert (found.boxes, found.all[0].score) == ([BOX], 0.5)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (task(percent(BOX), image_rotation=90), "image_rotation"),
        (task(percent(BOX)) | {"data": {"left": "a.png", "right": "b.png"}}, "may be left or right"),
        ({"image_path": "a.png", "annotations": [{"bbox": BOX}]}, "corners, or a corner and a size"),
        ({"image_path": "a.png", "annotations": [{"bbox": BOX}], "box_format": "yxyx"}, "'yxyx'"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(read, record, cause):
    found = read({"p.json": [record]})
    assert not found.all and cause in found.problems[0]
