"""An image's masks as RFC 7946's GeoJSON: a feature for each, in longitude and latitude."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from freesam.io.georeference import Georeference, to_degrees
from freesam.io.outputs.amg import prompt_facts
from freesam.masks.records import Mask
from freesam.masks.rle import to_patch

_DECIMALS = 9  # of a degree: a tenth of a millimetre
_LONGEST_EDGE = 256  # pixels. A line that is straight in the scene is curved in degrees.


def geojson_text(masks: Sequence[Mask], place: Georeference, tolerance: float) -> bytes:
    """Empty masks are left out. Drawn in the file's order, the features give the label image."""
    order = sorted(range(len(masks)), key=lambda index: masks[index].area)[::-1]
    features = (_feature(masks[index], index + 1, place, tolerance) for index in order if masks[index].area)
    lines = ",\n".join(json.dumps(feature, separators=(",", ":")) for feature in features)
    return f'{{"type":"FeatureCollection","features":[\n{lines}\n]}}\n'.encode()


def _feature(mask: Mask, label: int, place: Georeference, tolerance: float) -> dict[str, Any]:
    properties = {"label": label, **prompt_facts(mask.prompt)}
    if properties["score"] is None:
        properties["score"] = mask.predicted_iou
    properties |= {name: getattr(mask, name) for name in ("predicted_iou", "stability_score", "area")}
    return {"type": "Feature", "properties": properties, "geometry": _geometry(mask, place, tolerance)}


def _geometry(mask: Mask, place: Georeference, tolerance: float) -> dict[str, Any]:
    """Not from our own rings, which may touch themselves at a corner. A GIS takes that for invalid."""
    import shapely
    from rasterio import Affine, features
    from shapely.geometry import mapping, shape

    (rows, columns), patch = to_patch(mask.runs, place.size[0])
    corner = Affine.translation(columns.start, rows.start)
    pieces = features.shapes(patch.astype(np.uint8), patch, transform=corner)
    outline = shapely.MultiPolygon([shape(piece) for piece, _ in pieces])
    outline = outline.simplify(tolerance) if tolerance else outline
    on_map = shapely.transform(outline.segmentize(_LONGEST_EDGE), place.to_map)
    on_earth = _wrapped(shape(to_degrees(mapping(on_map), place.crs)))
    on_earth = shapely.transform(on_earth, lambda xy: xy.round(_DECIMALS))
    if not on_earth.is_valid:  # a corner that touched a simplified edge may now cross it
        on_earth = shapely.make_valid(on_earth, method="structure", keep_collapsed=False)
    parts = shapely.get_parts(shapely.orient_polygons(on_earth))
    return mapping(parts[0] if len(parts) == 1 else shapely.multipolygons(parts))


def _wrapped(geometry: Any) -> Any:
    """Within 180 degrees east and west. GDAL leaves the longitudes of a scene from 0 to 360 as they are."""
    import shapely
    from shapely.affinity import translate

    if max(-geometry.bounds[0], geometry.bounds[2]) <= 180:
        return geometry
    valid, world = shapely.make_valid(geometry), shapely.box(-180, -90, 180, 90)
    parts = shapely.get_parts([translate(valid, turn) & world for turn in (-360, 0, 360)])
    return shapely.MultiPolygon([part for part in shapely.get_parts(parts) if part.area])
