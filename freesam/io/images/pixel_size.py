"""A TIFF's pixel size, as a microscope states it, for a new file of the same pixels."""

import re
from contextlib import suppress
from typing import Any, BinaryIO
from xml.etree import ElementTree

from PIL import ExifTags
from PIL import TiffImagePlugin as Tiff

from freesam.io.images.tiff_pages import Page, description_of, tags_of

_OME = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
_PER_CENTIMETRE = {"cm": 1, "mm": 10, "\u00b5m": 10**4, "\u03bcm": 10**4, "um": 10**4, "nm": 10**7}
_NO_UNIT, _INCH, _CENTIMETRE = 1, 2, 3
_LARGEST = 2**32 - 1  # of a TIFF's fractions


def pixel_size_options(file: BinaryIO, page: Page, size: tuple[int, ...]) -> dict[str, Any]:
    """Arguments of `tifffile.imwrite`, for an upright uint16 image of this height and width."""
    tags, description = tags_of(file, page), description_of(file)
    axes = "YX" if tags.get(ExifTags.Base.Orientation, 1) in range(5, 9) else "XY"  # the stored ones
    stated = {"X": tags.get(Tiff.X_RESOLUTION), "Y": tags.get(Tiff.Y_RESOLUTION)}
    options = _resolution([stated[axis] for axis in axes], tags.get(Tiff.RESOLUTION_UNIT, _INCH))
    if description.startswith("ImageJ="):  # whose resolution is in pixels per `unit`
        if units := re.findall(r"^y?unit=.*\n?", description, re.M):
            options["description"] = "".join(["ImageJ=1.11a\n", *units]).encode("latin-1")
    elif re.search(r"<(\w+:)?OME[\s>]", description):
        with suppress(ElementTree.ParseError, ValueError):  # then it states none
            options |= _of_ome(description, page, axes, size)
    return options


def _resolution(values: list[Any], unit: object) -> dict[str, Any]:
    if unit not in (_NO_UNIT, _INCH, _CENTIMETRE) or not all(x and 0 < x <= _LARGEST for x in values):
        return {}
    exact = [(x.numerator, x.denominator) if isinstance(x, Tiff.IFDRational) else x for x in values]
    return {"resolution": tuple(exact), "resolutionunit": unit}


def _of_ome(description: str, page: Page, axes: str, size: tuple[int, ...]) -> dict[str, Any]:
    images = ElementTree.fromstring(description.strip("\0").encode("latin-1")).findall(".//{*}Pixels")

    def distance(image: ElementTree.Element) -> int:
        """From the last of its runs of directories that starts at the page or before it."""
        starts = (int(run.get("IFD", 0)) for run in image.iterfind("{*}TiffData"))
        return min((page.directory - start for start in starts if start <= page.directory), default=_LARGEST)

    stated = min(images, key=distance).attrib
    if not stated.keys() >= {"PhysicalSizeX", "PhysicalSizeY"}:
        return {}
    pixels = {"ID": "Pixels:0", "DimensionOrder": "XYCZT", "Type": "uint16"}
    pixels |= {f"Size{axis}": str(count) for axis, count in zip("YXCZT", (*size, 1, 1, 1), strict=True)}
    resolution = []
    for axis, stored in zip("XY", axes, strict=True):
        length, unit = stated[f"PhysicalSize{stored}"], stated.get(f"PhysicalSize{stored}Unit", "\u00b5m")
        pixels |= {f"PhysicalSize{axis}": length, f"PhysicalSize{axis}Unit": unit}
        resolution.append(float(length) and _PER_CENTIMETRE.get(unit, 0) / float(length))
    root = ElementTree.Element("OME", xmlns=_OME)
    image = ElementTree.SubElement(ElementTree.SubElement(root, "Image", ID="Image:0"), "Pixels", pixels)
    ElementTree.SubElement(image, "Channel", ID="Channel:0:0", SamplesPerPixel="1")
    ElementTree.SubElement(image, "TiffData", IFD="0", PlaneCount="1")
    text = ElementTree.tostring(root, "utf-8", xml_declaration=True)
    return {"description": text} | _resolution(resolution, _CENTIMETRE)
