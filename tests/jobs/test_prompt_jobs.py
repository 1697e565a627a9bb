"""Prompt files in whole jobs."""

import json
import tracemalloc

import numpy as np
import pytest
from PIL import Image
from prompt_cases import read, write
from tiny import tiny_sam

import freesam
from freesam.accuracy.annotations import read_annotations
from freesam.errors import FreesamError
from freesam.io.prompts import read_prompts
from freesam.io.prompts.entries import Row, Source
from freesam.jobs.rendering import render, whole_job_files
from freesam.jobs.work import Item, Settings
from freesam.masks.records import Mask, Prompt


@pytest.mark.parametrize("prompt", [{"box": [0.1, 0.1, 0.5, 0.5]}, {"point": [0.48, 0.36]}])
def test_normalized_coordinates_on_the_command_line_are_refused(tmp_path, prompt):
    with pytest.raises(FreesamError, match="looks like normalized coordinates"):
        freesam.segment({"a": np.zeros((40, 60, 3), np.uint8)}, tmp_path, model=tiny_sam(), **prompt)


@pytest.mark.parametrize(("iscrowd", "count"), [("0", 2), (0, 2), (False, 2), ("1", 1), (1, 1), (True, 1)])
def test_segment_and_check_agree_about_crowds(tmp_path, iscrowd, count):
    one = {"image_id": 1, "bbox": [5, 5, 30, 30], "segmentation": [[5, 5, 35, 5, 35, 35, 5, 35]]}
    images = [{"id": 1, "file_name": "a.png", "width": 128, "height": 64}]
    found = read(tmp_path, {"p.json": {"images": images, "annotations": [one, one | {"iscrowd": iscrowd}]}})
    (image,) = read_annotations(tmp_path / "p.json", tmp_path / "images")
    assert len(found.all) == len(image.boxes) == count


def test_check_refuses_what_segment_does(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (128, 64)).save(tmp_path / "a.jpg", exif=exif)
    images = [{"id": 1, "file_name": "a.jpg", "width": 128, "height": 64}]
    one = {"image_id": 1, "bbox": [5, 5, 30, 30], "segmentation": [[5, 5, 35, 5, 35, 35]]}
    write(tmp_path / "p.json", {"images": images, "annotations": [one]})
    with pytest.raises(FreesamError, match="EXIF rotation"):
        read_annotations(tmp_path / "p.json", tmp_path)[0].read()
    write(tmp_path / "p.json", {"images": images, "annotations": [one | {"bbox": [0.1, 0.2, 0.3, 0.4]}]})
    with pytest.raises(FreesamError, match="normalized"):
        read_annotations(tmp_path / "p.json", tmp_path)


def random_mask(rng, width, height):
    """Noise in a random box, and the box around it."""
    (x0, x1), (y0, y1) = (sorted(rng.choice(side + 1, 2, replace=False)) for side in (width, height))
    pixels = np.zeros((height, width), bool)
    pixels[y0:y1, x0:x1] = rng.random((y1 - y0, x1 - x0)) < rng.choice([0.5, 1])
    pixels[y0, x0] = pixels[y1 - 1, x1 - 1] = True
    changes = np.flatnonzero(np.diff(pixels.T.ravel(), prepend=False))
    runs = np.diff([0, *changes, pixels.size])
    x0, y0, x1, y1 = map(int, (x0, y0, x1, y1))
    prompt = Prompt(category_id=1, category="=pen", origin="p.csv line 2")
    return Mask(runs, [x0, y0, x1 - x0 - 1, y1 - y0 - 1], 0.9, 0.9, [], [0, 0, width, height], prompt), (
        x0,
        y0,
        x1,
        y1,
    )


@pytest.mark.parametrize("count", [1, 2, 3, 30])
@pytest.mark.parametrize("format", ["coco", "yolo", "png", "rle", "labels"])
def test_our_outputs_are_prompts(tmp_path, format, count):
    rng, settings = np.random.default_rng(count), Settings(format)
    width, height = {1: (1, 1), 2: (3, 2)}.get(count, (31, 17))
    boxes, parts, files = {}, [], {}
    for number, name in enumerate(["classes", *(f"sub/{n}" for n in range(1, count))], 1):
        masks = [random_mask(rng, width, height) for _ in range(number % 3)]
        item = Item(tmp_path / f"{name}.png", name, f"{name}.png", number, tuple(m.prompt for m, _ in masks))
        outcome = render(item, np.zeros((height, width, 3), np.uint8), [mask for mask, _ in masks], settings)
        boxes[name], files = [box for _, box in masks], files | outcome.files
        parts.append((item, outcome.part))
    header = {"categories": [{"id": 1, "name": "=pen"}]}
    files |= {name: "".join(text) for name, text in whole_job_files(settings, header, lambda: iter(parts))}
    given = "p/annotations.json" if format == "coco" else "p"
    files = {f"p/{name}": content for name, content in files.items()}
    found = read(tmp_path, files, given, images=[f"{name}.png" for name in boxes], size=(width, height))
    assert (found.problems, found.warnings) == ([], [])
    assert {
        name: [tuple(map(round, p.box)) for p in prompts] for name, prompts in found.prompts.items()
    } == boxes
    assert {(prompt.category_id, prompt.category) for prompt in found.all} == {(1, "=pen")}


@pytest.mark.parametrize("form", ["coco", "list", "lines"])
def test_a_long_file_is_streamed(tmp_path, form):
    rows = [json.dumps({"image_id": 1, "bbox": [1, 2, 3, 4], "note": "x" * 5000})] * 2000
    listed = f"[{','.join(rows)}]"
    texts = {"coco": f'{{"annotations": {listed}, "images": []}}', "list": listed, "lines": "\n".join(rows)}
    write(tmp_path / "p.json", texts[form])
    tracemalloc.start()
    try:
        count = sum(isinstance(entry, Row) for entry in read_prompts(Source(tmp_path / "p.json", "")))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count == 2000 and peak < len(listed) * 0.6
