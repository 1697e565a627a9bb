"""Where a GeoTIFF's pixels lie on the Earth."""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags

from freesam.errors import FreesamError, first_line
from freesam.io.images import tiff
from freesam.io.images.quiet import quiet
from freesam.io.images.tiff_pages import pages, tags_of

LONGITUDE_LATITUDE = "OGC:CRS84"  # RFC 7946's


class Georeference(NamedTuple):
    crs: Any  # rasterio's
    matrix: np.ndarray  # 2 x 3, from X, Y and 1 in pixels
    size: tuple[int, int]  # height, width

    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        """Of N x 2 points."""
        return pixels[:, :1] * self.matrix[:, 0] + pixels[:, 1:] * self.matrix[:, 1] + self.matrix[:, 2]

    def to_pixels(self, points: Sequence[tuple[float, float]], crs: str) -> np.ndarray:
        """N x 2, from points in another coordinate system."""
        from rasterio import warp

        placed = np.array(_projected(warp.transform, crs, self.crs, *zip(*points, strict=True))).T
        if self.crs.is_geographic:  # a scene's longitudes may go past 180
            placed[:, 0] -= 360 * np.round((placed[:, 0] - self._corners()[:, 0].mean()) / 360)
        return np.linalg.solve(self.matrix[:, :2], (placed - self.matrix[:, 2]).T).T

    def bounds(self, crs: str) -> tuple[float, float, float, float]:
        """West, south, east and north in that system. Across the antimeridian, only south and north limit."""
        from rasterio import warp

        own = *self._corners().min(0), *self._corners().max(0)
        west, south, east, north = _projected(warp.transform_bounds, self.crs, crs, *own)
        if west > east or (self.crs.is_geographic and max(-own[0], own[2]) > 180):
            west, east = -np.inf, np.inf
        return west, south, east, north

    def _corners(self) -> np.ndarray:
        return self.to_map(np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * self.size[::-1])


def require_extra() -> None:
    if not (find_spec("rasterio") and find_spec("shapely")):
        raise FreesamError("GeoJSON needs rasterio and shapely: pip install 'freesam[geo]'")


def georeference_of(path: Path, page: int = 0) -> Georeference:
    import rasterio

    try:
        with path.open("rb") as file, quiet():
            if not tiff.accepts(file.read(4)):
                raise FreesamError("GeoJSON needs a GeoTIFF, and this is not a TIFF")
            found = pages(file)[page]
            if tags_of(file, found).get(ExifTags.Base.Orientation, 1) in range(2, 9):
                raise FreesamError("its Orientation tag turns it, so its georeferencing does not apply")
            name = f"GTIFF_DIR:{found.directory + 1}:" * (page > 0) + os.path.abspath(path)
            with rasterio.open(name, driver="GTiff") as scene:
                crs, transform, size = scene.crs, scene.transform, scene.shape
                is_unrectified = scene.gcps[0] or scene.rpcs
    except (OSError, rasterio.errors.RasterioError) as error:
        raise FreesamError(f"cannot read its georeferencing: {first_line(error)}") from error
    if transform.is_identity and is_unrectified:
        raise FreesamError("it is placed only by control points or RPCs: rectify it first, as gdalwarp does")
    if (
        transform.is_identity
        or transform.is_degenerate
        or not (crs and (crs.is_geographic or crs.is_projected))
    ):
        raise FreesamError("GeoJSON needs a GeoTIFF, and this TIFF does not say where on the Earth it is")
    return Georeference(crs, np.reshape(transform[:6], (2, 3)), size)


def to_degrees(geometry: dict[str, Any], crs: Any) -> dict[str, Any]:
    """A GeoJSON geometry in longitude and latitude, cut at the antimeridian."""
    from rasterio import warp

    return _projected(warp.transform_geom, crs, LONGITUDE_LATITUDE, geometry)


def _projected(function: Any, source: Any, target: Any, *arguments: Any) -> Any:
    try:
        return function(source, target, *arguments)
    except Exception as error:  # the classes of GDAL's errors are private
        raise FreesamError(f"cannot convert from {source} to {target}: {first_line(error)}") from error
