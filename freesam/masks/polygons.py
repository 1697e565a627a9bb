"""A mask's outline along the corners of its pixels, traced from run lengths without drawing the mask.

OpenCV's contours join the centres of the border's pixels, so they shrink a mask and lose its thin parts.
"""

import numpy as np

from freesam.masks import spans
from freesam.masks.outlines import simplified
from freesam.masks.rle import to_columns


def to_polygons(lengths: np.ndarray, height: int, tolerance: float = 0) -> list[np.ndarray]:
    """N x 2 int64 corners (X, Y) for each piece. Cuts of no width join its holes to it.

    tolerance: how many pixels the polygon may stray from the outline, so as to have fewer corners.
    """
    if tolerance:
        return [join([simplified(ring, tolerance) for ring in piece]) for piece in to_rings(lengths, height)]
    corners, rings = _traced(*to_columns(lengths, height))
    if len(rings) < 2:
        return [_turns(corners[ring].reshape(-1, 2)) for ring in rings]
    return [_turns(corners.reshape(-1, 2)[path]) for path in _with_holes(rings, len(corners) // 2)]


def to_rings(lengths: np.ndarray, height: int) -> list[list[np.ndarray]]:
    """For each piece, the corners of its outside and then of each hole. The mask is on their right."""
    columns = to_columns(lengths, height)
    corners, rings = _traced(*columns)
    piece_of = spans.islands(np.stack(columns, 1), corners=False) if len(rings) > 1 else [0]
    pieces: dict[int, list[np.ndarray]] = {}
    for ring in rings:  # each starts with the top of a stretch
        pieces.setdefault(piece_of[ring[0]], []).append(_turns(corners[ring].reshape(-1, 2)))
    return list(pieces.values())


def _traced(x: np.ndarray, y0: np.ndarray, y1: np.ndarray) -> tuple[np.ndarray, list[list[int]]]:
    """The start and end (X, Y, X, Y) of each horizontal edge, and the edges of each ring."""
    count = len(x)
    # Edge i runs rightwards along the top of stretch i, and edge count + i leftwards along its bottom.
    # Up or down each line between two columns, the k-th edge that ends there leads to the k-th that starts.
    y, start_x, end_x = np.concatenate([y0, y1]), np.concatenate([x, x + 1]), np.concatenate([x + 1, x])
    following = np.empty(2 * count, np.int64)
    # Where two pixels touch at a corner, these orders keep each outline with its own pixel.
    following[np.lexsort((-start_x, y, end_x))] = np.lexsort((end_x, y, start_x))
    return np.stack([start_x, y, end_x, y], 1), _rings(following.tolist())


def join(polygons: list[np.ndarray]) -> np.ndarray:
    """One polygon that goes from each piece to the next and back, by bridges of no width."""
    there, back = [], []
    piece = polygons[0]
    for other in polygons[1:]:
        leave = _nearest(piece, other[0])
        enter = _nearest(other, piece[leave])
        there.append(piece[: leave + 1])
        back.append(piece[leave:])
        piece = np.concatenate([other[enter:], other[: enter + 1]])
    return np.concatenate([*there, piece, *reversed(back)])


def _rings(following: list[int]) -> list[list[int]]:
    """The cycles of a permutation, each from its least member. Overwrites the list."""
    rings = []
    for edge in range(len(following)):
        ring = []
        while (after := following[edge]) >= 0:
            ring.append(edge)
            following[edge], edge = -1, after
        if ring:
            rings.append(ring)
    return rings


def _with_holes(rings: list[list[int]], count: int) -> list[list[int]]:
    """The corners of each piece. A stretch whose top and bottom are on rings not yet joined is cut along its
    left side, from the start of its top edge to the end of its bottom edge.

    Corner 2e is the start of edge e, and corner 2e + 1 is its end.
    """
    ring_of = np.empty(2 * count, np.int64)
    ring_of[np.concatenate(rings)] = np.arange(len(rings)).repeat([len(ring) for ring in rings])
    parents = list(range(len(rings)))

    def root(ring: int) -> int:
        while parents[ring] != ring:
            parents[ring] = parents[parents[ring]]
            ring = parents[ring]
        return ring

    cuts = {}
    between = np.flatnonzero(ring_of[:count] != ring_of[count:])
    for stretch, top, bottom in np.stack([between, ring_of[between], ring_of[between + count]], 1).tolist():
        first, second = sorted((root(top), root(bottom)))
        if first != second:
            parents[second] = first
            above, below = 2 * stretch, 2 * (count + stretch) + 1
            cuts[above], cuts[below] = below, above

    after = [0] * (2 * count)
    for ring in rings:
        for edge, next_edge in zip(ring, [*ring[1:], ring[0]], strict=True):
            after[edge] = next_edge
    paths = []
    for start in (2 * ring[0] for index, ring in enumerate(rings) if parents[index] == index):
        path: list[int] = []
        corner = start
        while corner != start or not path:
            path.append(corner)
            if corner in cuts:
                corner = cuts[corner]
                path.append(corner)
            corner = 2 * after[corner // 2] if corner % 2 else corner + 1
        paths.append(path)
    return paths


def _turns(path: np.ndarray) -> np.ndarray:
    """A closed path without the corners that it repeats or goes straight through."""
    steps = np.sign(np.concatenate([path[1:], path[:1]]) - path) @ (1, 3)  # a number for each direction
    path, steps = path[steps != 0], steps[steps != 0]
    return path[steps != np.concatenate([steps[-1:], steps[:-1]])]


def _nearest(corners: np.ndarray, point: np.ndarray) -> int:
    return int(((corners - point) ** 2).sum(1).argmin())
