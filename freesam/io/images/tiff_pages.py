"""Which of a TIFF's directories are pages. Needs no extra, so page numbers never depend on one."""

import os
import re
from typing import Any, BinaryIO, NamedTuple

from PIL.TiffImagePlugin import IMAGEDESCRIPTION, ImageFileDirectory_v2

from freesam.errors import FreesamError

NEW_SUBFILE_TYPE, SUBFILE_TYPE = 254, 255
REDUCED, MASK = 1, 4  # bits of NewSubfileType

# Cache the last stack's pages: otherwise reading all n of them would parse n * n directories.
_last: tuple[object, list["Page"]] = (None, [])


class Page(NamedTuple):
    directory: int  # its place in the file's chain
    offset: int
    plane: int = 0  # ImageJ writes a large stack as one directory, with the planes one after another
    mask: "Page | None" = None  # the directory that marks which of its pixels hold data


def pages(file: BinaryIO) -> list[Page]:
    global _last
    status = os.fstat(file.fileno())
    key = (file.name, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    known, found = _last
    if known != key:
        found = _walk(file)
        if len(found) > 16:
            _last = key, found
    return found


def tags_of(file: BinaryIO, page: Page) -> ImageFileDirectory_v2:
    tags = _load(file, page.offset)
    if tags is None:
        raise FreesamError("the TIFF is truncated or damaged")
    return tags


def description_of(file: BinaryIO) -> str:
    """The first directory's, in which microscopes describe the whole file."""
    return str(tags_of(file, Page(0, _header(file).next)).get(IMAGEDESCRIPTION, ""))


def values(tags: ImageFileDirectory_v2, tag: int, *default: int) -> tuple[Any, ...]:
    value = tags.get(tag, default)
    return tuple(value) if isinstance(value, tuple | bytes) else (value,)


def _walk(file: BinaryIO) -> list[Page]:
    found: list[Page] = []
    seen: set[int] = set()
    offset = _header(file).next
    first = Page(0, offset)
    description = description_of(file)
    if description.startswith("Aperio"):  # a slide, whose overviews and label are not marked as such
        return [first]
    while offset and offset not in seen:
        tags = _load(file, offset)
        # A damaged directory counts, so that the loss is reported when that page is read.
        kind = 0 if tags is None else _kind(tags)
        if not kind:
            found.append(Page(len(seen), offset))
        elif kind == MASK and found and found[-1].mask is None:
            found[-1] = found[-1]._replace(mask=Page(len(seen), offset))
        seen.add(offset)
        offset = 0 if tags is None else tags.next
    if len(seen) == 1 and (stack := re.match(r"ImageJ=.*?\nimages=([1-9]\d{0,6})\n", description, re.S)):
        return [first._replace(plane=plane) for plane in range(int(stack[1]))]
    return found or [first]


def _kind(tags: ImageFileDirectory_v2) -> int:
    if tags.get(SUBFILE_TYPE) == 2:
        return REDUCED
    return int(values(tags, NEW_SUBFILE_TYPE, 0)[0] & (REDUCED | MASK))


def _header(file: BinaryIO) -> ImageFileDirectory_v2:
    file.seek(0)
    head = file.read(16)
    if len(head) < 16:
        raise FreesamError("the TIFF is truncated or damaged")
    # Pillow recognises BigTIFF only by its little-endian mark, but takes the byte order separately.
    header = b"II+\0" + head[4:] if b"+" in head[2:4] else head[:8]
    return ImageFileDirectory_v2(header, prefix=head[:2])


def _load(file: BinaryIO, offset: int) -> ImageFileDirectory_v2 | None:
    if not 0 < offset < os.fstat(file.fileno()).st_size:
        return None
    tags = _header(file)
    tags.next = 0  # stays so if the directory ends early
    file.seek(offset)
    tags.load(file)
    return tags if len(tags) else None
