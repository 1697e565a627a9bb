import csv
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image

from freesam import FreesamError
from freesam.io.files import atomic_write, find_images, output_names
from freesam.io.masks import require_replaceable, write_masks
from freesam.io.overlay import draw_overlay

PICTURE = Image.new("RGB", (3, 3))
RECORD = {
    "segmentation": np.eye(3, dtype=bool),
    "area": 3,
    "bbox": [0, 0, 2, 2],
    "point_coords": [[1.0, 1.5]],
    "predicted_iou": 0.75,
    "stability_score": 0.5,
    "crop_box": [0, 0, 3, 3],
}


def names_in(folder):
    return {path.name for path in folder.iterdir()}


def test_masks_are_laid_out_as_by_segment_anything(tmp_path):
    write_masks(tmp_path, [RECORD, RECORD | {"point_coords": []}], PICTURE)
    np.testing.assert_array_equal(Image.open(tmp_path / "1.png"), np.eye(3) * 255)
    lines = (tmp_path / "metadata.csv").read_text().splitlines()
    assert lines[1:] == ["0,3,0,0,2,2,1.0,1.5,0.75,0.5,0,0,3,3", "1,3,0,0,2,2,,,0.75,0.5,0,0,3,3"]
    row = next(csv.DictReader(lines))
    assert (row["point_input_y"], row["predicted_iou"], row["crop_box_h"]) == ("1.5", "0.75", "3")


def test_a_second_run_removes_stale_masks_and_nothing_else(tmp_path):
    write_masks(tmp_path, [RECORD] * 3, PICTURE)
    (tmp_path / "notes.png").touch()
    require_replaceable(tmp_path, Path("a.jpg"))
    write_masks(tmp_path, [RECORD], PICTURE)
    assert names_in(tmp_path) == {"0.png", "metadata.csv", "overlay.jpg", "notes.png"}


def test_an_interrupted_run_lists_no_masks_and_can_be_repeated(tmp_path):
    write_masks(tmp_path, [RECORD] * 3, PICTURE)
    with pytest.raises(KeyError):
        write_masks(tmp_path, [RECORD, {}], PICTURE)
    assert names_in(tmp_path) == {"0.png", "metadata.csv"}
    assert len((tmp_path / "metadata.csv").read_text().splitlines()) == 1
    require_replaceable(tmp_path, Path("a.jpg"))


@pytest.mark.parametrize("name", ["0001.png", "metadata.csv"])
def test_someone_elses_files_are_not_replaceable(tmp_path, name):
    (tmp_path / name).write_text("precious")
    with pytest.raises(FreesamError, match="not from an earlier run"):
        require_replaceable(tmp_path, Path("a.jpg"))


def test_an_input_is_not_replaceable(tmp_path):
    write_masks(tmp_path, [RECORD], PICTURE)
    with pytest.raises(FreesamError, match="its own masks"):
        require_replaceable(tmp_path, tmp_path / "0.png")


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(tmp_path / "a") as file:
        file.write(b"ne")
        raise KeyboardInterrupt
    assert names_in(tmp_path) == {"a"}
    assert (tmp_path / "a").read_bytes() == b"old"


@given(st.lists(st.sampled_from(["a.jpg", "a.png", "A.jpg", "sub/a.jpg", "a-2.jpg", "a-3.jpg", "...png"])))
@example(["a.jpg", "a.png", "a-2.jpg"])
def test_output_names_never_collide(files):
    names = output_names(map(Path, files))
    assert len({name.casefold() for name in names}) == len(files)
    assert not {".", "..", ""} & set(names)
    if "a-2.jpg" in files:
        assert names[files.index("a-2.jpg")] == "a-2"


def test_a_folder_stands_for_its_images(tmp_path):
    with pytest.raises(FreesamError, match="holds no images"):
        find_images([tmp_path])
    for name in ["b.PNG", "a.jpg", "._a.jpg", "notes.txt"]:
        (tmp_path / name).touch()
    assert find_images([tmp_path, tmp_path / "a.jpg"]) == [tmp_path / "a.jpg", tmp_path / "b.PNG"]


@pytest.mark.parametrize("width", [400, 4096])
def test_the_overlay_shows_masks_and_prompts_in_their_places(width):
    image = np.zeros((width // 4, width, 3), np.uint8)
    mask = np.zeros(image.shape[:2], bool)
    mask[:, : width // 4] = True
    overlay = draw_overlay(image, [mask], [(width / 2, width / 8, 0)], [(width * 0.75, -1e12, 1e12, 1e12)])
    assert overlay.width == min(width, 2048)
    row = np.asarray(overlay)[overlay.height // 2]
    tinted, plain, point, box = (row[int(overlay.width * x)] for x in (0.1, 0.4, 0.5, 0.75))
    assert tinted[2] > 100 and not plain.any() and point[0] > 200 > point[1] and (box == 255).all()
    assert not image.any()
