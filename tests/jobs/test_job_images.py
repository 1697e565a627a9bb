"""What a job makes of no-data and of the reader's warnings, and how far it reads ahead."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from image_cases import scene, write_tiff
from PIL import Image

import freesam
from freesam.jobs import engine
from freesam.jobs.work import Item, Outcome, RunOptions, Settings

LEVELS = scene(3, (8, 16)).repeat(8, 0).repeat(8, 1).astype("u1")
VALID = np.ones((64, 128), bool)
VALID[:, :50] = VALID[30:34, 90:100] = False
AUTOMATIC = {"points_per_side": 3, "pred_iou_thresh": 0, "stability_score_thresh": 0}
BOXES = {"box": [(30, 4, 100, 60), (60, 20, 120, 40)]}


@pytest.fixture(scope="module")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    deep = np.where(VALID[..., None], LEVELS, np.float32(-9999))
    write_tiff("in/tagged.tif", deep, no_data=-9999)
    write_tiff("in/untagged.tif", deep)
    write_tiff("in/masked.tif", LEVELS, valid=VALID)
    Image.fromarray(np.dstack([LEVELS, VALID * np.uint8(255)])).save("in/transparent.png")
    Image.fromarray(LEVELS * VALID[..., None]).save("in/black.png")  # the same pixels, but all of them data


def masks_in(folder):
    files = sorted(Path(folder).glob("[0-9]*.png"), key=lambda file: int(file.stem))
    return np.array([np.asarray(Image.open(file)) > 0 for file in files])


@pytest.mark.parametrize("tiles", [{}, {"tile": 64}], ids=["whole", "tiled"])
@pytest.mark.parametrize(
    "options", [AUTOMATIC, BOXES, {"point": (70, 20)}], ids=["automatic", "boxes", "point"]
)
def test_no_data_is_in_no_mask(sam, options, tiles):
    assert freesam.segment("in", "out", model=sam, **options, **tiles).done == 5
    control = masks_in("out/black")
    assert control[:, ~VALID].any()
    for name in ("tagged", "untagged", "masked", "transparent"):
        masks = masks_in(f"out/{name}")
        assert masks.any((1, 2)).all() and len(masks) and not masks[:, ~VALID].any()
        if options is not AUTOMATIC and name != "transparent":
            np.testing.assert_array_equal(masks, control & VALID)


def test_an_image_in_memory_has_no_data_and_warnings_too(sam, caplog):
    hot = LEVELS[..., 0].astype("u2")
    hot[5, 5] = 65535
    images = {"array": np.asarray(Image.open("in/transparent.png")), "hot": Image.fromarray(hot)}
    freesam.segment(images, "out", model=sam, **BOXES)
    freesam.segment("in/transparent.png", "file", model=sam, **BOXES)
    np.testing.assert_array_equal(masks_in("out/array"), masks_in("file/transparent"))
    assert [message[:5] for message in caplog.messages if "1 extreme sample" in message] == ["hot: "]


def test_a_prompt_on_no_data_gives_an_empty_mask_and_a_warning(sam, caplog):
    write_tiff("corner.tif", LEVELS, valid=np.pad(np.ones((4, 4), bool), ((60, 0), (124, 0))))
    assert freesam.segment("corner.tif", "out", model=sam, point=(9, 9)).done == 1
    assert masks_in("out/corner").sum((1, 2)).tolist() == [0]
    assert "corner.tif: 1 mask is empty because its prompt is on no-data" in caplog.messages


def test_what_the_stretch_leaves_out_is_a_warning_for_that_image(sam, caplog):
    freesam.segment("in", "out", model=sam, **BOXES)
    (said,) = [message for message in caplog.messages if "stretch" in message]
    assert said.startswith("in/untagged.tif: ") and "the fill value -9999" in said
    caplog.clear()
    freesam.segment("in", "whole", model=sam, stretch="minmax", **BOXES)
    assert "stretch" not in caplog.text and masks_in("whole/untagged")[:, ~VALID].any()


@pytest.mark.parametrize(("bands", "pages"), [(None, 6), ((1, 2, 3), 2), ((2,), 2)])
def test_all_pages_with_bands_are_a_stacks_positions(sam, bands, pages):
    stack = np.stack([np.moveaxis(LEVELS, 2, 0)] * 2)
    tifffile.imwrite("a.ome.tif", stack, photometric="minisblack", metadata={"axes": "ZCYX"})
    report = freesam.embed("a.ome.tif", "out", model=sam, page="all", bands=bands)
    assert (report.total, report.done, report.errors) == (pages, pages, [])


def test_every_readable_suffix_in_a_folder_is_segmented(sam):
    shutil.rmtree("in")
    Path("in").mkdir()
    for name in ("a.jpg", "b.jfif", "c.mpo", "d.jp2", "e.ppm"):
        Image.fromarray(LEVELS).save(f"in/{name}")
    (file,) = freesam.segment("in", "out", model=sam, format="coco", **BOXES).files
    assert len(json.loads(file.read_text())["images"]) == 5


@given(
    st.lists(st.sampled_from([2, 10, 30, 60]), max_size=40).map(lambda sides: [2, *sides]),
    st.integers(1, 16),
    st.booleans(),
)
def test_read_ahead_is_bounded_in_bytes_whatever_comes_first(tmp_path_factory, sides, batch_size, are_arrays):
    """A file takes memory once it is sent to be read, and an array once it is taken."""
    folder, budget = tmp_path_factory.mktemp("sizes"), 6000
    for side in set(sides):
        Image.new("RGB", (side, side)).save(folder / f"{side}.jpg")
    sizes, taken, started = [3 * side**2 for side in sides], [], []

    def take(index):
        assert sum(sizes[len(started) : index]) < budget
        taken.append(index)

    def items():
        for index, side in enumerate(sides):
            item = Item(folder / f"{side}.jpg", str(index), "a", index)
            if are_arrays:
                take(index)
                item = replace(item, pixels=np.zeros((side, side, 3), np.uint8))
            yield item

    class Threads(ThreadPoolExecutor):
        def submit(self, function, *arguments):
            if function is engine.read_item and not are_arrays:
                take(arguments[0].image_id)
            return super().submit(function, *arguments)

    running = engine.Engine(Settings("png"), RunOptions())
    running.model = SimpleNamespace(
        batch_size=batch_size,
        start=lambda batch: started.extend(batch) or batch,
        finish=lambda one, queued: Outcome(one.item, "done"),
    )
    with mock.patch.multiple(engine, _WINDOW_BYTES=budget, ThreadPoolExecutor=Threads):
        for index, outcome in enumerate(running.outcomes(items())):
            assert (outcome.item.image_id, outcome.summary) == (index, "done")
            assert sum(sizes[index : len(taken)]) < 2 * budget + max(sizes)
            if index == 0:  # it does read ahead
                assert len(taken) == len(sides) or sum(sizes[: len(taken)]) >= budget
    assert index == len(sides) - 1
