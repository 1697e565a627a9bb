"""Which pages of an OME or ImageJ TIFF are the channels of one image."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

from freesam.errors import FreesamError
from freesam.io.images.tiff_pages import Page


def joined(found: list[Page], description: str) -> list[list[Page]]:
    """For each slice and time point, its channels. Any other page stands alone. All are in file order."""
    if stack := re.match(r"ImageJ=.*?\nchannels=([1-9]\d*)$", description, re.S | re.M):
        count = int(stack[1])  # they vary fastest
        return [found[start : start + count] for start in range(0, len(found), count)]
    groups: list[list[Page]] = []
    if re.search(r"<(\w+:)?OME[\s>]", description):
        by_directory = {page.directory: page for page in found}
        try:
            complete = [group for group in _ome(description, len(found)) if by_directory.keys() >= set(group)]
        except (ElementTree.ParseError, KeyError, ValueError, ZeroDivisionError) as error:
            raise FreesamError("its channels cannot be joined: the OME-XML is damaged") from error
        groups = [[by_directory[directory] for directory in group] for group in complete]
    grouped = {page for group in groups for page in group}
    return sorted(groups + [[page] for page in found if page not in grouped], key=min)


def _ome(description: str, most: int) -> Iterator[list[int]]:
    """The directories of each set of channels that is wholly in this file, which has `most` pages."""
    root = ElementTree.fromstring(description.strip("\0").encode("latin-1"))  # as Pillow decoded it
    for pixels in root.iterfind(".//{*}Pixels"):
        order = pixels.attrib["DimensionOrder"][2:]  # after XY, from the fastest
        sizes = {axis: int(pixels.attrib[f"Size{axis}"]) for axis in order}
        strides = {axis: math.prod(sizes[faster] for faster in order[:i]) for i, axis in enumerate(order)}
        planes = math.prod(sizes.values())
        positions: dict[int, dict[int, int]] = defaultdict(dict)
        for run in pixels.iterfind("{*}TiffData"):
            if run.findtext("{*}UUID") not in (None, root.get("UUID")):
                continue
            first = sum(int(run.get(f"First{axis}", 0)) * strides[axis] for axis in order)
            count = min(int(run.get("PlaneCount", 1 if "IFD" in run.attrib else most)), planes - first, most)
            for directory, plane in enumerate(range(first, first + count), int(run.get("IFD", 0))):
                channel = plane // strides["C"] % sizes["C"]
                positions[plane - channel * strides["C"]][channel] = directory
        for channels in positions.values():
            if len(channels) == sizes["C"]:
                yield [channels[channel] for channel in sorted(channels)]
