"""Which masks of overlapping tiles are one object, and that object's mask."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from freesam.masks import spans
from freesam.masks.records import Box, Mask
from freesam.masks.spans import Rect

_AGREEMENT = 0.7  # the minimum IoU of two views of one object: the generator's default for duplicates
_SPECK = 0.1  # an overlap below this fraction of both views does not join them
_NO_RUNS = np.zeros(0, np.int64)


def is_cut(box: Box, crop: Rect, size: tuple[int, int]) -> bool:
    """Whether a box reaches a side of a crop that is not a side of the image."""
    left, top, right, bottom = crop
    near = max(right - left, bottom - top) // 128  # two of SAM's 256 logits: a mask may stop that short
    return (
        (left > 0 and box[0] <= left + near)
        or (top > 0 and box[1] <= top + near)
        or (right < size[1] and box[2] >= right - near)
        or (bottom < size[0] and box[3] >= bottom - near)
    )


@dataclass(frozen=True, eq=False, slots=True)
class Piece:
    """The part of an object that one tile found, in the image's pixels."""

    mask: Mask  # without its runs
    area: int
    spans: np.ndarray
    box: Rect
    tile: Rect
    cut: bool


def pieces_of(masks: list[Mask], tile: Rect, size: tuple[int, int]) -> Iterator[Piece]:
    """The masks are in the tile's pixels. Empty ones are left out."""
    left, top, _, bottom = tile
    for mask in masks:
        own = spans.placed(spans.from_runs(mask.runs, bottom - top), tile)
        if len(own):
            points = [[x + left, y + top] for x, y in mask.point_coords]
            crop = [mask.crop_box[0] + left, mask.crop_box[1] + top, *mask.crop_box[2:]]
            moved = replace(mask, runs=_NO_RUNS, point_coords=points, crop_box=crop)
            box = spans.bounds(own)
            cut = is_cut(box, tile, size) and is_cut(spans.body(own), tile, size)
            yield Piece(moved, mask.area, own, box, tile, cut)


def merge(tiles: dict[Rect, list[Piece]], size: tuple[int, int]) -> list[Mask]:
    """One mask per object, in the order of their first pieces."""
    links: list[_Link] = []
    scraps: set[Piece] = set()
    for one, other in _views_that_meet(tiles):
        if common := spans.shared(one.spans, other.spans):
            if agreement := _agreement(one, other, common):
                links.append(_Link(agreement, one.piece, other.piece))
            scraps.update(a.piece for a, b in ((one, other), (other, one)) if _is_scrap(a, b, common))

    groups = {piece: [piece] for pieces in tiles.values() for piece in pieces}
    for link in sorted(links, key=_Link.rank, reverse=True):
        small, large = sorted((groups[link.one], groups[link.other]), key=len)
        if small is not large and all(_can_be_one(a, b) for a in small for b in large):
            large += small
            groups.update(dict.fromkeys(small, large))
    objects = {group[0]: group for group in groups.values()}.values()
    return [
        _mask_of(group, size)
        for group in objects
        if not scraps.issuperset(group) or _is_complete(group, size)
    ]


class _Link(NamedTuple):
    agreement: tuple[float, int]  # the IoU, then the number of shared pixels to break ties
    one: Piece
    other: Piece

    def rank(self) -> tuple[float, int, int]:
        """If a part and its whole look the same in the overlap, prefer to link the larger pieces."""
        return *self.agreement, self.one.area * self.other.area


class _View:
    """A piece inside the overlap of two tiles."""

    def __init__(self, piece: Piece, overlap: Rect) -> None:
        self.piece, self.spans = piece, spans.inside(piece.spans, overlap)
        self.area = spans.area(self.spans)

    @cached_property
    def islands(self) -> np.ndarray:
        return spans.islands(self.spans)

    def area_connected_to(self, indices: np.ndarray) -> int:
        return spans.area(self.spans[np.isin(self.islands, self.islands[indices])])


def _meeting(boxes: np.ndarray, box: Rect) -> list[int]:
    return np.flatnonzero(((boxes[:, :2] < box[2:]) & (boxes[:, 2:] > box[:2])).all(1)).tolist()


def _views_that_meet(tiles: dict[Rect, list[Piece]]) -> Iterator[tuple[_View, _View]]:
    rects = [rect for rect, pieces in tiles.items() if pieces]
    table = np.array(rects)
    boxes = {rect: np.array([piece.box for piece in tiles[rect]]) for rect in rects}
    for index, a in enumerate(rects):
        for b in (rects[earlier] for earlier in _meeting(table[:index], a)):
            overlap = max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])
            near = _meeting(boxes[b], overlap)
            others, their_boxes = [_View(tiles[b][i], overlap) for i in near], boxes[b][near]
            for i in _meeting(boxes[a], overlap):
                view = _View(tiles[a][i], overlap)
                yield from ((view, others[j]) for j in _meeting(their_boxes, view.piece.box))


def _agreement(one: _View, other: _View, common: int) -> tuple[float, int] | None:
    """How well two views agree, or None if they are not of one object."""
    iou = common / (one.area + other.area - common)
    if iou >= _AGREEMENT:
        return iou, common
    if common < _SPECK * min(one.area, other.area) or not (one.piece.cut or other.piece.cut):
        return None
    # The arms of a U are two objects to a tile that does not see the bend: each agrees with one island.
    i, j = spans.meetings(one.spans, other.spans)
    either = one.area_connected_to(i) + other.area_connected_to(j) - common
    return (iou, common) if common >= _AGREEMENT * either else None


def _is_scrap(view: _View, other: _View, common: int) -> bool:
    """Whether a cut piece lies in the overlap, and there in a larger mask of the other tile."""
    area = view.piece.area
    return view.piece.cut and view.area == area < other.piece.area and common >= _AGREEMENT * area


def _is_complete(group: list[Piece], size: tuple[int, int]) -> bool:
    """Whether cut pieces together end inside their tiles."""
    box, seen = _hull([piece.box for piece in group]), _hull([piece.tile for piece in group])
    return not is_cut(box, seen, size)


def _hull(rects: list[Rect]) -> Rect:
    lefts, tops, rights, bottoms = zip(*rects, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)


def _can_be_one(a: Piece, b: Piece) -> bool:
    if a.tile == b.tile:  # the tile saw two objects, unless it could not see where they join
        return a.cut and b.cut and not spans.shared(a.spans, b.spans)
    # An object that was seen whole must contain all its pieces.
    held = [piece.area for piece, holder in ((a, b), (b, a)) if not holder.cut]
    return not held or spans.shared(a.spans, b.spans) >= _AGREEMENT * max(held)


def _mask_of(group: list[Piece], size: tuple[int, int]) -> Mask:
    whole = [piece for piece in group if not piece.cut]
    if whole or len(group) == 1:
        best = max(whole or group, key=lambda piece: piece.mask.predicted_iou)
        return replace(best.mask, runs=spans.to_runs(best.spans, size), bbox=spans.bbox(best.spans))
    joined, masks = spans.union([piece.spans for piece in group]), [piece.mask for piece in group]
    scores = [(mask.predicted_iou, mask.stability_score) for mask in masks]
    predicted_iou, stability = np.average(scores, 0, [piece.area for piece in group]).tolist()
    left, top, right, bottom = _hull([piece.tile for piece in group])
    return Mask(
        spans.to_runs(joined, size),
        spans.bbox(joined),
        predicted_iou,
        stability,
        point_coords=max(group, key=lambda piece: piece.area).mask.point_coords,
        crop_box=[left, top, right - left, bottom - top],
    )
