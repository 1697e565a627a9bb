"""YOLO's rows and layouts. The image is 128 x 64."""

import math
import random
from functools import partial

import prompt_cases
import pytest

from freesam.errors import FreesamError

BOX = (48, 16, 80, 48)
ROW = "1 0.5 0.5 0.25 0.5"


@pytest.fixture
def read(tmp_path):
    return partial(prompt_cases.read, tmp_path)


def test_a_confidence_and_a_track_id_are_no_corner(read):
    rows = "0 0.5 0.5 0.25 0.5 0.91 1\n0 0.25 0.5 0.25 0.5 0.84 2\n0 0.75 0.5 0.25 0.5 0.77 7\n"
    found = read({"p/a.txt": rows}, "p")
    assert found.boxes == [BOX, (16, 16, 48, 48), (80, 16, 112, 48)]
    assert [(prompt.score, prompt.id) for prompt in found.all] == [(0.91, 1), (0.84, 2), (0.77, 7)]


def test_another_file_shows_that_1_is_a_track_id(read):
    found = read({"p/a.txt": f"{ROW} 0.9 1", "p/b.txt": f"{ROW} 0.9 2"}, "p", images=["a.png", "b.png"])
    assert found.boxes == [BOX, BOX]


@pytest.mark.parametrize("layout", ["{}/train", "train/{}"])
@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_data_yaml_may_point_to_splits_elsewhere(read, tmp_path, layout, is_absolute):
    split = f"{tmp_path if is_absolute else '..'}/set/{layout.format('images')}"
    files = {"project/my.yaml": f"train: {split}\nnames: [a, pen]", "project/requirements.txt": "torch"}
    files |= {f"set/{layout.format('labels')}/a.txt": ROW, f"set/{layout.format('images')}/a.png": ""}
    found = read(files, images=["train/a.png"])
    assert (found.boxes, found.all[0].category, found.problems) == ([BOX], "pen", [])


@pytest.mark.parametrize(("name", "text"), [("data.yml", "names: [a, pen]"), ("_darknet.labels", "a\npen")])
def test_other_files_of_class_names(read, name, text):
    assert read({"p/a.txt": ROW, f"p/{name}": text}, "p").all[0].category == "pen"


def test_a_lone_track_may_be_a_triangle(read):
    files = {"p/a.txt": f"{ROW} 0.75 1"}
    with pytest.raises(FreesamError, match=r"a\.txt line 1 may end in .* track id 1, or in a polygon's"):
        read(files, "p")
    assert read(files, "p", format="yolo-track").boxes == [BOX]
    assert read(files, "p", format="yolo-segment").boxes == [(32, 32, 96, 64)]


@pytest.mark.parametrize(
    ("keypoints", "shape", "score"),
    [
        ("0.45 0.4 2 0.55 0.6 2", "", None),
        ("0.45 0.4 2 0 0 0 0.9", "", 0.9),
        ("0.45 0.4 0.55 0.6", "kpt_shape: [2, 2]", None),
        ("0.45 0.4 0.8 0.55 0.6 0.7 0.9 4", "kpt_shape: [2, 3]", 0.9),
    ],
)
def test_keypoints_are_no_polygon(read, keypoints, shape, score):
    found = read({"p/labels/a.txt": f"{ROW} {keypoints}", "p/data.yaml": f"names: [a, b]\n{shape}"}, "p")
    assert (found.boxes, found.all[0].score, found.problems) == ([BOX], score, [])


@pytest.mark.parametrize("dimensions", [2, 3])
def test_unmarked_keypoints_are_not_guessed(read, dimensions):
    rng = random.Random(0)
    points = [(rng.uniform(0.4, 0.6), rng.uniform(0.3, 0.7), rng.random())[:dimensions] for _ in range(17)]
    files = {"p/a.txt": f"{ROW} {' '.join(str(value) for point in points for value in point)}"}
    with pytest.raises(FreesamError, match="may be a box with keypoints, or a polygon"):
        read(files, "p")
    assert read(files, "p", format="yolo-pose").boxes == [BOX]


def test_an_outline_is_never_taken_for_keypoints(read):
    rng = random.Random(0)
    for _ in range(100):
        x, y, count, start = (
            rng.uniform(0.3, 0.7),
            rng.uniform(0.3, 0.7),
            rng.randint(3, 30),
            rng.uniform(0, 7),
        )
        turns = [(start + math.tau * n / count, rng.uniform(0.05, 0.25)) for n in range(count)]
        points = [(x + radius * math.cos(angle), y + radius * math.sin(angle)) for angle, radius in turns]
        found = read({"p/a.txt": f"0 {' '.join(f'{x} {y}' for x, y in points)}"}, "p", size=(1, 1))
        xs, ys = zip(*points, strict=True)
        assert found.all[0].box == (min(xs), min(ys), max(xs), max(ys))


def test_polygons_may_touch_the_edges(read):
    found = read({"p/a.txt": "0 0 0 1 0 1 1 0 1\n0 .25 .5 .75 .5 .75 1 .25 1\n"}, "p")
    assert found.boxes == [(0, 0, 128, 64), (32, 32, 96, 64)]


@pytest.mark.parametrize("given", ["p", "p/obj_train_data", "p/obj_train_data/a.txt"])
def test_cvats_layout(read, given):
    lists = {f"p/{name}.txt": "data/obj_train_data/a.png\n" for name in ("train", "My subset")}
    found = read({"p/obj_train_data/a.txt": ROW, "p/obj.names": "car\nbus\n", **lists}, given)
    assert (found.boxes, found.all[0].category, found.problems) == ([BOX], "bus", [])


@pytest.mark.parametrize("name", ["set/data.yaml", "pens.yml"])
def test_a_datasets_yaml_file_stands_for_its_labels(read, name):
    files = {name: "path: set\nval: images/val\nnames: {1: bus}", "set/labels/val/a.txt": ROW}
    found = read(files, images=["val/a.png", "val/b.png"])
    assert (found.boxes, found.all[0].category, found.prompts["val/b"]) == ([BOX], "bus", [])


def test_labels_are_known_by_their_rows_whatever_their_name(read):
    stems = ["readme_scan", "README", "classes", "train", "labels"]
    files = {f"p/{stem}.txt": ROW for stem in stems} | {"p/README.roboflow.txt": "Exported in May\n"}
    found = read(files | {"p/classes.names": "car\nbus\n"}, "p", images=[f"{stem}.png" for stem in stems])
    assert (found.boxes, found.categories, found.problems) == ([BOX] * 5, {0: "car", 1: "bus"}, [])


def test_a_file_of_bad_rows_is_not_passed_over(read):
    (problem,) = read({"p/a.txt": "bus 0.5 0.5 0.25 0.5"}, "p").problems
    assert problem.startswith("a.txt line 1: the class is 'bus'")
