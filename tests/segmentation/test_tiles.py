"""`--tile`: the grid, merging across seams, and prompts."""

import tracemalloc
from unittest import mock

import numpy as np
import pytest
from tiny import decisive_sam

import freesam
from freesam.masks import spans
from freesam.masks.records import Mask, Prompt
from freesam.masks.rle import to_mask
from freesam.models.sam.segmenter import SamSegmenter
from freesam.segmentation import seams, tiles


def runs_of(mask):
    edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False))
    return np.diff([0, *edges, mask.size])


def bbox_of(mask):
    y, x = mask.nonzero()
    return [x.min(), y.min(), np.ptp(x), np.ptp(y)] if len(x) else [0, 0, 0, 0]


def record(mask, score=0.9):
    y, x = mask.nonzero()
    point, crop = [[float(x[0]), float(y[0])]], [0, 0, *mask.shape[::-1]]
    return Mask(runs_of(mask), bbox_of(mask), score, score / 2, point, crop)


def connected(mask):
    """Its islands, by flooding."""
    left = set(map(tuple, np.argwhere(mask).tolist()))
    while left:
        island = [left.pop()]
        for y, x in island:
            near = left & {(y + i, x + j) for i in (-1, 0, 1) for j in (-1, 0, 1)}
            left -= near
            island += near
        found = np.zeros_like(mask)
        found[tuple(np.transpose(island))] = True
        yield found


def true_objects(pixels):
    """Each channel is a label image, so objects may be nested."""
    layers = pixels.transpose(2, 0, 1)
    return [one for layer in layers for n in np.unique(layer[layer > 0]) for one in connected(layer == n)]


def segment(tile, overlap, pixels, prompts, find_all=None, sam=None):
    """Without prompts, `find_all` stands in for a tile's automatic masks."""
    tiling = tiles.Tiling(sam and SamSegmenter(sam), pixels, tile, overlap)
    if prompts is not None:
        return tiling.prompted(prompts)
    find_all = find_all or (lambda pixels: [record(mask) for mask in true_objects(pixels)])
    with mock.patch.object(tiles, "find_objects", lambda segmenter, pixels, *settings: find_all(pixels)):
        return tiling.find_masks(None)


def check_record(mask, size):
    dense = to_mask(mask.runs, size)
    assert mask.runs.tolist() == runs_of(dense).tolist()
    assert (mask.area, mask.bbox) == (dense.sum(), bbox_of(dense))
    x, y, wide, high = mask.crop_box
    assert dense[y : y + high, x : x + wide].sum() == mask.area
    return dense


def check_scene(scene, tile, overlap):
    masks = segment(tile, overlap, scene, None)
    expected = sorted(runs_of(mask).tolist() for mask in true_objects(scene))
    assert sorted(mask.runs.tolist() for mask in masks) == expected
    for mask in masks:
        [[x, y]] = mask.point_coords
        assert check_record(mask, scene.shape[:2])[int(y), int(x)]


def drawn_scene(rng):
    """Discs, rings and bars that touch and hide each other."""
    size = rng.integers(10, 110, 2)
    scene, (y, x) = np.zeros((*size, 3), np.uint8), np.indices(size)
    for label in range(1, 13):
        down, across = (np.stack([y, x]).T - rng.random(2) * size).T / rng.uniform(2, 35, (2, 1, 1))
        radius = np.hypot(down, across)
        shapes = radius < 1, (radius < 1) & (radius > 0.6), (abs(down) < 1) & (abs(across) < 0.3)
        scene[rng.choice(shapes), 0] = label
    return scene


@pytest.mark.parametrize("seed", range(20))
def test_merged_masks_are_the_scenes_objects(seed):
    rng = np.random.default_rng(seed)
    check_scene(drawn_scene(rng), int(rng.integers(32, 50)), int(rng.integers(2, 17)))


def test_parts_stay_apart_from_their_whole():
    scene = np.zeros((100, 150, 3), np.uint8)
    scene[10:90, 5:145, 0] = 1
    scene[12:88, 8:140, 1] = 1  # nearly all of it
    scene[20:50, 20:130, 2] = 1
    scene[50:70, 20:130, 2] = 2  # touches the last
    scene[75:80, 45:50, 2] = 3
    check_scene(scene, 64, 16)


def test_a_part_that_no_tile_sees_whole_is_no_scrap_of_its_whole():
    scene = np.zeros((60, 100, 3), np.uint8)
    scene[5:55, 5:95, 0] = 1
    scene[13:49, 42:48, 1] = 1
    check_scene(scene, 40, 12)


def test_a_speck_at_a_tiles_edge_does_not_cut_a_mask():
    mask = np.zeros((64, 64), bool)
    mask[20:40, 20:40] = mask[63, 5] = True
    [speckled] = seams.pieces_of([record(mask)], (0, 0, 64, 64), (200, 200))
    mask[30:, 5:21] = True
    [reaching] = seams.pieces_of([record(mask)], (0, 0, 64, 64), (200, 200))
    assert (speckled.cut, reaching.cut) == (False, True)


def test_an_object_that_fills_the_image_is_one_run():
    [mask] = segment(32, 8, np.broadcast_to(np.uint8([1, 0, 0]), (70, 90, 3)), None)
    assert (mask.runs.tolist(), mask.crop_box) == ([0, 6300], [0, 0, 90, 70])


def two_tiles(left, right):
    """Tiles at X = 0 and 40 that find these (X0, Y0, X1, Y1, score), in the image's pixels."""

    def masks(boxes, corner):
        for x0, y0, x1, y1, score in boxes:
            mask = np.zeros((40, 100), bool)
            mask[y0:y1, x0:x1] = True
            yield record(mask[:, corner : corner + 60], score)

    found = [list(masks(right, 40)), list(masks(left, 0))]
    return segment(60, 20, np.zeros((40, 100, 3), np.uint8), None, find_all=lambda _: found.pop())


def test_a_joined_mask_describes_all_its_pieces():
    [mask] = two_tiles([(30, 10, 60, 20, 1.0)], [(40, 11, 90, 20, 0.5)])
    assert (mask.area, mask.bbox, mask.crop_box) == (570, [30, 10, 59, 9], [0, 0, 100, 40])
    assert (mask.predicted_iou, mask.stability_score) == pytest.approx((0.7, 0.35))
    assert mask.point_coords == [[40, 11]]


@pytest.mark.parametrize(
    ("left", "right", "expected"),
    [
        pytest.param([(45, 5, 55, 15, 0.8)], [(45, 5, 55, 16, 0.9)], [[45, 5, 9, 10]], id="the better twin"),
        pytest.param([(50, 4, 60, 15, 1.0)], [(50, 5, 70, 15, 0.5)], [[50, 5, 19, 9]], id="whole over cut"),
        pytest.param([(56, 7, 60, 12, 1.0)], [(50, 5, 70, 15, 0.5)], [[50, 5, 19, 9]], id="a scrap"),
        pytest.param([(50, 5, 60, 15, 1.0)], [], [[50, 5, 9, 9]], id="all that was seen"),
        pytest.param(
            [(9, 5, 60, 15, 1)], [(40, 12, 90, 22, 1)], [[9, 5, 50, 9], [40, 12, 49, 9]], id="neighbours"
        ),
        pytest.param(
            [(9, 5, 58, 15, 1)], [(40, 5, 90, 15, 1)], [[9, 5, 48, 9], [40, 5, 49, 9]], id="one ends here"
        ),
        pytest.param(
            [(30, 5, 60, 15, 1), (9, 5, 60, 15, 1)],
            [(40, 5, 90, 15, 1), (40, 5, 70, 15, 1)],
            [[30, 5, 39, 9], [9, 5, 80, 9]],
            id="a part and its whole, alike in the overlap",
        ),
        pytest.param([], [], [], id="nothing"),
    ],
)
def test_tiles_that_disagree(left, right, expected):
    assert [mask.bbox for mask in two_tiles(left, right)] == expected


@pytest.mark.parametrize("length", [1, 64, 65, 112, 113, 1000])
def test_tiles_cover_the_image_evenly(length):
    starts, ends = np.transpose(tiles._stretches(length, 64, 16))
    assert (starts[0], ends[-1]) == (0, length)
    assert set(ends - starts) == {min(length, 64)}
    overlaps = ends[:-1] - starts[1:]
    assert all(16 <= overlap <= overlaps.min() + 1 for overlap in overlaps)
    assert len(starts) == 1 or (len(starts) - 1) * 48 + 16 < length


def test_memory_is_that_of_the_runs():
    dot = np.zeros((1024, 1024), bool)
    dot[500:520, 500:520] = True
    found, pixels = [record(dot)], np.broadcast_to(np.uint8(0), (2000, 70_000, 1))
    tracemalloc.start()
    masks = segment(1024, 256, pixels, None, find_all=lambda _: found)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(masks) == 3 * 91 and all(mask.runs.sum() == pixels.size for mask in masks)
    assert peak < pixels.size / 20


@pytest.mark.parametrize("seed", range(5))
def test_spans_agree_with_arrays(seed):
    a, b = np.random.default_rng(seed).random((2, 13, 17)) < 0.35
    one, other = (spans.from_runs(runs_of(mask), 13) for mask in (a, b))
    assert spans.shared(one, other) == (a & b).sum()
    assert spans.to_runs(spans.union([one, other]), a.shape).tolist() == runs_of(a | b).tolist()
    assert len(set(spans.islands(one))) == len(list(connected(a)))
    large = np.zeros((50, 60), bool)
    large[4:41, 2:52] = a.repeat(3, 0).repeat(3, 1)[:37, :50]
    assert spans.to_runs(spans.placed(one, (2, 4, 52, 41), 3), (50, 60)).tolist() == runs_of(large).tolist()


@pytest.fixture(scope="module")
def sam():
    return decisive_sam()


@pytest.fixture
def encoded(monkeypatch):
    """The size of each crop that goes to the encoder."""
    sizes, embed = [], SamSegmenter.embed

    def counting(self, images):
        sizes.extend(pixels.shape[:2] for pixels in images)
        return embed(self, images)

    monkeypatch.setattr(SamSegmenter, "embed", counting)
    return sizes


def noise(*size):
    return np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)


def test_boxes_get_the_predictors_mask_in_their_crop(sam, encoded):
    pixels = noise(224, 320)
    boxes = (200, 150, 260, 220), (5, 5, 40, 40), (70, 70, 190, 150), (90, 20, 115, 60), (-9, -9, 30, 30)
    prompts = [Prompt(box, id=index) for index, box in enumerate(boxes)]
    masks = segment(128, 32, pixels, prompts, sam=sam)
    assert [mask.prompt for mask in masks] == prompts
    first = [0, 0, 128, 128]
    assert [mask.crop_box for mask in masks] == [[192, 96, 128, 128], first, [24, 24, 192, 192], first, first]
    assert len(encoded) == 3
    predictor = freesam.SamPredictor(sam)
    for box, mask in zip(boxes, masks, strict=True):
        x, y, wide, high = mask.crop_box
        predictor.set_image(pixels[y : y + high, x : x + wide])
        expected = predictor.predict(box=np.subtract(box, [x, y, x, y]), multimask_output=False)[0][0]
        assert expected.any()
        assert (check_record(mask, (224, 320))[y : y + high, x : x + wide] == expected).all()


def test_a_points_mask_is_not_cut_at_a_tiles_edge(sam, encoded):
    prompts = [Prompt(points=((x, 20, 1),)) for x in (20, 24)]
    masks = segment(64, 16, noise(40, 250), prompts, sam=sam)  # noise reaches every edge
    assert [mask.crop_box for mask in masks] == [[0, 0, 250, 40]] * 2
    assert encoded == [(40, 64), (40, 128), (40, 250)]


def test_a_crop_stops_growing_before_it_is_too_narrow_for_the_model(sam):
    [mask] = segment(64, 16, noise(2, 2000), [Prompt(points=((999, 1, 1),))], sam=sam)
    assert 64 <= mask.crop_box[2] <= 256
    check_record(mask, (2, 2000))


def test_a_huge_crop_is_thinned_out(sam, encoded, monkeypatch):
    monkeypatch.setattr(tiles, "_LONGEST_CROP", 128)
    small, prompt = noise(100, 128), Prompt((30, 30, 360, 270), ((90, 60, 1),))
    [mask] = segment(64, 16, small.repeat(3, 0).repeat(3, 1), [prompt], sam=sam)
    assert (encoded, mask.prompt, mask.point_coords) == ([(100, 128)], prompt, [[90, 60]])
    [alike] = segment(128, 16, small, [Prompt((10, 10, 120, 90), ((30, 20, 1),))], sam=sam)
    assert (check_record(mask, (300, 384)) == to_mask(alike.runs, (100, 128)).repeat(3, 0).repeat(3, 1)).all()
