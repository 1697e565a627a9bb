"""GeoJSON as a job's results and as its prompts."""

import json
from pathlib import Path

import geopandas
import numpy as np
import pytest
import rasterio
import shapely
import tifffile
from flat_scenes import BOXES, GREEN, PIXELS, RED, TOY, UTM, write_scene
from job_cases import counts
from PIL import Image
from prompt_cases import write
from rasterio import Affine, features

import freesam

pytestmark = pytest.mark.usefixtures("toy")
PLACES = {
    "projected": UTM,
    "degrees": ("EPSG:4326", Affine(1e-5, 0, -71.1, 0, -1e-5, 42.3)),
    "turned, south up": ("EPSG:3857", Affine(0.3, 0.1, -8e6, -0.1, 0.3, -3e6)),
    "antimeridian": ("EPSG:32760", Affine(10, 0, 819_200, 0, -10, 8_118_000)),
}


def rasterized(path, crs, transform):
    frame = geopandas.read_file(path)
    assert frame.crs == "EPSG:4326" and frame.is_valid.all()
    for polygon in shapely.get_parts(frame.geometry):
        assert polygon.exterior.is_ccw and not any(hole.is_ccw for hole in polygon.interiors)
        assert -180 <= polygon.bounds[0] < polygon.bounds[2] <= min(polygon.bounds[0] + 1, 180)
    shapes = zip(frame.to_crs(crs).geometry, frame.label, strict=True)
    return features.rasterize(shapes, RED.shape, transform=transform)


def feature(kind, coordinates, **properties):
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": coordinates},
        "properties": properties,
    }


@pytest.mark.parametrize("tile", [None, 64])
@pytest.mark.parametrize("place", ["projected", "degrees"])
def test_rasterizing_gives_the_label_image(place, tile):
    write_scene("a.tif", *PLACES[place])
    for format in ("geojson", "labels"):
        freesam.segment("a.tif", format, format=format, box=BOXES, tile=tile, **TOY)
    labels = tifffile.imread("labels/a.tif")
    assert labels.max() == 2
    np.testing.assert_array_equal(rasterized("geojson/a.geojson", *PLACES[place]), labels)


@pytest.mark.parametrize("place", PLACES)
def test_overlapping_ragged_masks_are_valid_and_exact(place):
    write_scene("a.tif", *PLACES[place])
    noise = np.pad(np.random.default_rng(0).random((16, 40)) < 0.7, ((30, 50), (10, 46)))
    masks = {"a.tif": [noise, np.zeros_like(RED), RED, np.roll(RED, 3, 0), np.ones_like(RED)]}
    for format in ("geojson", "labels"):
        freesam.write_masks(masks, format, format=format)
    labels = tifffile.imread("labels/a.tif")
    np.testing.assert_array_equal(rasterized("geojson/a.geojson", *PLACES[place]), labels)
    freesam.write_masks(masks, "simple", format="geojson", simplify=1)
    assert (rasterized("simple/a.geojson", *PLACES[place]) == labels).mean() > 0.95
    assert Path("simple/a.geojson").stat().st_size < Path("geojson/a.geojson").stat().st_size


@pytest.mark.parametrize("crs", ["EPSG:4326", "EPSG:3857"])
def test_features_are_prompts_for_the_images_that_they_lie_in(crs, caplog):
    system, transform = UTM
    Path("in").mkdir()
    write_scene("in/a.tif", system, transform)
    write_scene("in/beside.tif", system, rasterio.Affine(10, 0, 500_960, 0, -10, 4_650_000))
    shapes = [
        shapely.box(500_080, 4_649_520, 500_480, 4_649_920),
        *shapely.points([[500_600, 4_649_300], [6e5, 4e6]]),
    ]
    columns = {"class": ["roof", "pond", "far"], "confidence": [0.9, 0.8, 0.7]}
    geopandas.GeoDataFrame(columns, geometry=shapes, crs=system).to_crs(crs).to_file("p.geojson")
    for prompts, output in (("p.geojson", "out"), ("out", "again")):
        assert counts(freesam.segment("in", output, prompts=prompts, format="geojson", **TOY)) == (2, 0, 0)
        frame = geopandas.read_file(f"{output}/a.geojson")
        assert frame[["category", "score"]].values.tolist() == [["roof", 0.9], ["pond", 0.8]]
        assert frame["area"][1] == GREEN.sum() and geopandas.read_file(f"{output}/beside.geojson").empty
    assert caplog.messages == ["p.geojson: left out for lying in no image: p.geojson feature 3"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (feature("LineString", [[15, 42], [15, 43]]), "a LineString is no prompt"),
        (feature("Point", [500_600, 4_649_300]), "not longitude and latitude"),
        (feature("Polygon", [[15, 42]]), "malformed"),
        (feature("Point", [42, 15]), "lying in no image"),
        ({"type": "FeatureCollection", "features": [{"geometry": None}]}, "feature 1: geometry is missing"),
        (feature("Point", [1, 2]) | {"crs": {"properties": {"name": "EPSG:1"}}}, "cannot convert"),
    ],
)
def test_bad_features_are_named(content, cause):
    write_scene("a.tif", *UTM)
    write(Path("p.json"), content)
    assert cause in freesam.segment("a.tif", "out", prompts="p.json", **TOY).errors[0]


def test_an_image_without_a_place_fails():
    write_scene("placed.tif", *UTM)
    names = ["a.png", "b.tif"]
    for name in names:
        Image.fromarray(PIXELS).save(name)
    report = freesam.segment([*names, "placed.tif"], "out", box=BOXES, format="geojson", **TOY)
    assert counts(report) == (1, 0, 2) and all("needs a GeoTIFF" in error for error in report.errors)
    assert "crs" not in json.loads(Path("out/placed.geojson").read_text())
    with pytest.raises(freesam.FreesamError, match="no place on the Earth"):
        freesam.segment({"a": PIXELS}, "other", format="geojson", **TOY)


def test_longitudes_past_180_are_wrapped_both_ways():
    write_scene("a.tif", "EPSG:4326", Affine(0.01, 0, 179.7, 0, -0.01, 10))
    freesam.segment("a.tif", "out", box=BOXES, format="geojson", **TOY)
    freesam.segment("a.tif", "again", prompts="out/a.geojson", format="geojson", **TOY)
    across, beyond = geopandas.read_file("out/a.geojson").geometry
    assert across.bounds[::2] == (-180, 180) and across.area == pytest.approx(RED.sum() * 1e-4)
    assert beyond.bounds == pytest.approx((-179.9, 9.12, -179.5, 9.44))
    assert geopandas.read_file("again/a.geojson").geometry[1] == beyond
