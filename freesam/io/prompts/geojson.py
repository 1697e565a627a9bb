"""GeoJSON: points and shapes on the Earth, which become prompts for the images that they lie in."""

import re
from collections.abc import Iterator
from typing import Any

from freesam.errors import FreesamError
from freesam.io.georeference import LONGITUDE_LATITUDE
from freesam.io.prompts import rows
from freesam.io.prompts.columns import fields
from freesam.io.prompts.entries import Entry, Feature, Source, or_note
from freesam.io.prompts.json_stream import JsonStream
from freesam.io.prompts.values import need, number, shown

_DEPTHS = {"Point": 0, "MultiPoint": 1, "Polygon": 2, "MultiPolygon": 3}  # of the lists around a position
_CRS = re.compile(r"(?:urn:ogc:def:crs:)?(EPSG|ESRI|OGC):(?:[\d.]*:)?(\w+)", re.IGNORECASE)


def recognises(source: Source) -> bool:
    with source.open() as file:
        for key, value in JsonStream(file, source.name).items():
            if key == "type" and value in ("Feature", "FeatureCollection"):
                return True
    return False


def read(source: Source) -> Iterator[Entry]:
    with source.open() as file:  # `crs` may come last
        top = dict(JsonStream(file, source.name).items())
    if top.get("type") != "Feature" and not isinstance(top.get("features"), Iterator):
        raise FreesamError(f"{source.name}: not GeoJSON: it is neither a Feature nor a FeatureCollection")
    crs = _crs(top.get("crs"), source)
    with source.open() as file:
        lists = (value for key, value in JsonStream(file, source.name).items() if key == "features")
        for place, feature in enumerate([top] if top.get("type") == "Feature" else next(lists), 1):
            origin = f"{source.name} feature {place}"
            yield from or_note(_entries(feature, crs, origin), origin)


def _crs(stated: Any, source: Source) -> str:
    """RFC 7946 has only degrees, but GDAL and geopandas still write any other system under `crs`."""
    match stated:
        case None:
            return LONGITUDE_LATITUDE
        case {"properties": {"name": str(name)}} if code := _CRS.fullmatch(name):
            return f"{code[1]}:{code[2]}".upper()
    raise FreesamError(f"{source.name}: its crs is {shown(stated)}, and must name a code such as EPSG:32633")


def _entries(feature: Any, crs: str, origin: str) -> Iterator[Feature]:
    geometry = need(feature, "geometry", dict)
    if (kind := need(geometry, "type", str)) not in _DEPTHS:
        raise FreesamError(f"a {kind} is no prompt: give points or polygons")
    points = tuple(_positions(need(geometry, "coordinates"), _DEPTHS[kind]))
    if crs == LONGITUDE_LATITUDE and not all(abs(x) <= 360 and abs(y) <= 90 for x, y in points):
        raise FreesamError("its coordinates are not longitude and latitude, and the file names no crs")
    properties = feature.get("properties")
    row = fields(properties.items()) if isinstance(properties, dict) else {}
    row = {name: value for name, value in row.items() if name in rows.DESCRIPTIVE}
    if "promptid" in row:  # in our own results, it is the label image's value
        row.pop("label", None)
    shape = {"points": [[0, 0]] * len(points)} if "Point" in kind else {"box": [0, 0, 1, 1]}
    yield Feature(rows.prompt(row | shape, origin), crs, points)


def _positions(value: Any, depth: int) -> Iterator[tuple[float, float]]:
    if not isinstance(value, list) or len(value) < (1 if depth else 2):
        raise FreesamError(f"its coordinates are malformed at {shown(value)}")
    if depth:
        yield from (position for inner in value for position in _positions(inner, depth - 1))
    else:
        yield number(value[0], "x"), number(value[1], "y")
