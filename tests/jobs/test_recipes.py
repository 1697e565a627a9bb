"""The commands of docs/recipes.md, as they are written there."""

import re
from pathlib import Path

import geopandas
import numpy as np
import pytest
import shapely
import supervision
import tifffile
from flat_scenes import GREEN, PIXELS, RED, UTM, write_scene
from PIL import Image
from places import ROOT
from prompt_cases import write
from typer.testing import CliRunner

from freesam.cli.main import app

pytestmark = pytest.mark.usefixtures("toy")


def follow(title):
    (section,) = (
        part for part in (ROOT / "docs/recipes.md").read_text().split("\n## ") if part.startswith(title)
    )
    for line in re.findall(r"^freesam (.*)", section, re.M):
        grid = "" if "--prompts" in line else "--points-per-side 4"
        result = CliRunner().invoke(
            app, f"{line} {grid} --model toy.pt --device cpu --precision fp32".split()
        )
        assert result.exit_code == 0, result.output


def test_boxes_to_a_dataset():
    Path("images").mkdir()
    for number in (1, 2):
        Image.fromarray(PIXELS).save(f"images/{number}.jpg")
    box = {"bbox": [40, 56, 40, 32], "category_id": 1}
    write(
        Path("detections.json"), [box | {"image_id": n, "score": score} for n, score in ((1, 0.9), (2, 0.1))]
    )
    write(Path("names.txt"), "roof\npond\n")
    follow("From a detector's boxes")
    found = [
        classes
        for images in Path("dataset/images").iterdir()
        for _, _, objects in supervision.DetectionDataset.from_yolo(
            str(images), f"dataset/labels/{images.name}", "dataset/data.yaml"
        )
        for classes in [objects.class_id.tolist()]
    ]
    assert sorted(found) == [[], [1]]


def test_a_scene_to_polygons():
    write_scene("scene.tif", *UTM, np.dstack([PIXELS, PIXELS[..., :1]])[..., [2, 2, 1, 0]].astype("u2") * 9)
    box = shapely.box(500_400, 4_649_120, 500_800, 4_649_440)
    geopandas.GeoSeries([box], crs=UTM[0]).to_crs(4326).to_file("boxes.geojson")
    follow("From a satellite scene")
    assert geopandas.read_file("objects/scene.geojson")["area"].tolist() == [RED.sum(), GREEN.sum()]
    (field,) = geopandas.read_file("fields/scene.geojson").to_crs(UTM[0]).geometry
    assert field.hausdorff_distance(box) < 0.001


def test_a_microscopes_file_to_labels():
    stack = np.array([[RED, GREEN], [GREEN, RED]], "u2") * 900 + 100
    tifffile.imwrite(
        "cells.ome.tif", stack, metadata={"axes": "ZCYX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    )
    follow("From a microscope's file")
    with tifffile.TiffFile("labels/cells.ome-page1.tif") as file:
        np.testing.assert_array_equal(file.asarray(), GREEN)
        assert tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]["Pixels"]["PhysicalSizeX"] == 0.5
    assert tifffile.imread("labels/cells.ome-page2.tif").sum() == 1600
