"""`freesam track`, with a stand-in for the tracker."""

import json
import os
import shutil
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from job_cases import counts, files_in, write_later
from PIL import Image
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from still_tracker import StillTracker, mask_of
from tiny_sam2 import tiny_sam2
from typer.testing import CliRunner
from video_cases import number_of, numbered, packets_of, write_frames, write_video

import freesam
from freesam import FreesamError
from freesam.cli.main import app
from freesam.io.video import open_video
from freesam.jobs.videos import engine, model, writer
from freesam.masks.rle import from_mask, to_mask

BOX, OTHER, SIZE = (10, 30, 30, 44), (20, 26, 50, 40), (48, 64)


@pytest.fixture(autouse=True)
def stand_in(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model, "Tracker", StillTracker)
    monkeypatch.setattr(model, "load_model", lambda *arguments: None)


def track(videos="a.mp4", output="out", **options):
    prompts = {} if options.keys() & {"prompts", "mask", "point"} else {"box": BOX}
    return freesam.track(videos, output, **prompts | options)


def video(name="a.mp4", frames=5, **options):
    return write_video(Path(name).absolute(), frames, **options)


def prompt_file(*entries):
    Path("prompts.json").write_text(json.dumps(entries))
    return "prompts.json"


def labels(path):
    return np.asarray(Image.open(path))


def boxed(box):
    return mask_of({"box": box}, SIZE)


def test_the_command_writes_palette_pictures_and_an_overlay():
    video(frames=30)
    words = "track a.mp4 -o out --box 10,30,30,44 --box 20,26,50,40 --point 60,45 --point 1,1,0"
    result = CliRunner().invoke(app, words)
    assert (result.exit_code, result.stdout) == (0, "a.mp4: 3 objects through 30 frames in out/a\n")
    assert set(files_in("out")) == {"a/overlay.mp4", *(f"a/{index:05d}.png" for index in range(30))}
    expected = np.where(boxed(BOX), 1, 2 * boxed(OTHER))  # the lower id wins
    expected[45, 60] = 3
    with Image.open("out/a/00029.png") as image:
        assert image.mode == "P" and np.array_equal(image, expected)
        assert image.getpalette()[:15] == [0, 0, 0, 128, 0, 0, 0, 128, 0, 128, 128, 0, 0, 0, 128]
    frames = list(freesam.read_video("out/a/overlay.mp4"))
    assert list(map(number_of, frames)) == list(range(30))
    tinted, plain = frames[-1][34:40, 13:19].mean((0, 1)), frames[-1][30:44, 54:].mean((0, 1))
    assert np.abs(tinted - (79, 136, 191)).max() < 12 and np.abs(plain - 128).max() < 8
    assert CliRunner().invoke(app, words).stdout.endswith("(done before)\n")
    assert not Path("out/.freesam/staging").exists()


def test_the_overlay_keeps_times_and_proportions_and_takes_odd_sizes():
    def prepare(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        stream.set_display_rotation(90)

    times = [0, 10, 20, 500, 533, 2000]
    video(frames=[numbered(0, (45, 67))] * 6, times=times, pixels="yuv444p", prepare=prepare)
    track(box=(0, 0, 45, 67))
    frames = list(open_video(Path("out/a/overlay.mp4"))[0])
    assert [one.time * 1000 for one in frames] == times and frames[0].aspect == Fraction(3, 4)
    assert frames[0].pixels.shape == (68, 46, 3) and labels("out/a/00005.png").shape == (67, 45)
    with av.open("out/a/overlay.mp4") as container:
        assert container.duration > 2 * av.time_base


def test_a_frame_too_large_for_the_overlay_fails_only_its_video():
    Path("wide").mkdir()
    Image.new("RGB", (17_000, 48)).save("wide/0.png")
    report = track(["wide", video()])
    assert counts(report) == (1, 0, 1) and "use --no-overlay" in report.errors[0]


def test_coco_and_yolo_follow_objects_that_start_later():
    write_frames(Path("frames"), 11)
    first = {"id": 7, "box": BOX, "category_id": 2, "name": "cup"}
    later = {"id": 300, "frame": 9, "box": OTHER, "category_id": 0}
    gone = {"id": 7, "frame": 10, "points": [[1, 1]], "labels": [0]}
    prompts = prompt_file(first, later, gone)
    assert "ids up to 255" in track("frames", prompts=prompts).errors[0]
    track("frames", prompts=prompts, format="coco", overlay=False)
    assert list(files_in("out")) == ["frames/annotations.json"]
    coco = COCO("out/frames/annotations.json")
    assert [(one["frame_id"], one["file_name"]) for one in coco.imgs.values()][9:] == [
        (9, "9.png"),
        (10, "10.png"),
    ]
    assert coco.cats[2]["name"] == "cup" and len(coco.anns) == 12
    for one in coco.anns.values():
        box, category, images = {7: (BOX, 2, range(1, 11)), 300: (OTHER, 0, (10, 11))}[one["track_id"]]
        assert one["category_id"] == category and one["image_id"] in images
        assert np.array_equal(coco.annToMask(one), boxed(box)) and one["area"] == boxed(box).sum()
        assert one["bbox"] == coco_masks.toBbox(one["segmentation"]).tolist()

    track("frames", prompts=prompts, format="yolo", overlay=False)
    assert len(files_in("out")) == 12 and Path("out/frames/classes.txt").read_text() == "0\n1\ncup\n"
    rows = np.loadtxt("out/frames/00009.txt")
    corners = rows[1, 1:].reshape(-1, 2) * SIZE[::-1]
    assert rows[:, 0].tolist() == [2, 0] and np.allclose([*corners.min(0), *corners.max(0)], OTHER, atol=0.01)
    track("frames", box=[BOX, OTHER], format="yolo")
    assert np.loadtxt("out/frames/00000.txt")[:, 0].tolist() == [0, 1]


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=6)))
def test_run_lengths_of_any_mask(mask):
    runs = from_mask(mask)
    assert np.array_equal(to_mask(runs, mask.shape), mask) and runs.sum() == mask.size and runs[1:].all()


@pytest.mark.parametrize(
    ("mode", "values", "ids"),
    [
        ("P", (3, 9), (3, 9)),
        ("L", (255, 255), (1, 1)),
        ("1", (255, 255), (1, 1)),
        ("RGBA", (2, 255), (2, 255)),
    ],
)
def test_a_mask_numbers_the_objects(mode, values, ids):
    Image.fromarray(np.select([boxed(BOX), boxed(OTHER)], values).astype(np.uint8)).convert(mode).save(
        "m.png"
    )
    assert not track(video(), mask="m.png").errors
    assert np.array_equal(labels("out/a/00004.png"), np.select([boxed(BOX), boxed(OTHER)], ids))


@pytest.mark.parametrize(
    ("name", "image", "cause"),
    [
        ("m.png", Image.new("L", (64, 48)), "the mask is empty"),
        ("m.png", Image.new("L", (32, 48), 1), "is 64 x 48, but the mask m.png is 32 x 48"),
        ("m.png", Image.new("RGB", (64, 48), "red"), "in colour"),
        ("m.jpg", Image.new("L", (64, 48), 255), "save the mask as PNG"),
        ("m.tif", Image.new("F", (64, 48), 0.5), "whole numbers"),
    ],
)
def test_a_mask_that_cannot_be_used(name, image, cause):
    image.save(name)
    report = track(video(), mask=name)
    assert counts(report) == (0, 0, 1) and cause in report.errors[0] and not files_in("out")


def test_a_prompt_file_names_videos_and_masks(caplog):
    for name in "in/a.mp4", "in/sub/a.webm", "in/unnamed.mov":
        video(name, 2)
    write_frames(Path("in/bear"), 2)
    Path("p").mkdir()
    Image.fromarray(np.select([boxed(BOX), boxed(OTHER)], (4, 5)).astype(np.uint8)).save("p/m.png")
    entries = [
        {"video": "a", "mask": "m.png"},
        {"video": "sub/a.webm", "objects": [{"id": 5, "mask": "m.png", "frame": 1}]},
        {"video": "in/bear", "id": 2, "box": BOX, "points": [[60, 2]]},
        {"video": "absent", "id": 1, "box": BOX},
    ]
    Path("p/prompts.jsonl").write_text("\n".join(map(json.dumps, entries)))
    report = track("in", prompts="p/prompts.jsonl")
    assert counts(report) == (3, 0, 0) and "left out 1 video" in caplog.text
    assert report.errors == ["p/prompts.jsonl line 4: the video absent is not among the inputs"]
    found = {
        name: np.unique(labels(f"out/{name}.png")).tolist()
        for name in ("a/00000", "sub/a/00000", "sub/a/00001")
    }
    assert found == {"a/00000": [0, 4, 5], "sub/a/00000": [0], "sub/a/00001": [0, 5]}
    assert labels("out/bear/00001.png")[2, 60] == 2
    report = track(
        ["in/a.mp4", "in/sub/a.webm"], "other", prompts=prompt_file({"video": "a", "id": 1, "box": BOX})
    )
    assert report.total == 0 and "could be any of 2 inputs" in report.errors[0]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"box": BOX}, "id is missing"),
        ({"id": 0, "box": BOX}, "id is 0, and must be 1 or more"),
        ({"id": 1, "box": BOX, "frame": 1.5}, "must be a whole number"),
        ({"id": 1, "box": BOX, "frame_idx": 3}, "unknown key 'frame_idx'"),
        ({"id": 1, "box": [0.1, 0.1, 0.5, 0.5]}, "normalized"),
        ({"id": 1, "box": BOX, "mask": "m.png"}, "or else a mask"),
        ({"id": 1, "points": [3, 4]}, r"a list of \[x, y\]"),
        ({"id": 1, "points": [[3, 4]], "labels": [1, 0]}, "for each point"),
        (5, "not an object"),
    ],
)
def test_a_bad_prompt_file_stops_the_job_before_it_starts(entry, cause):
    with pytest.raises(FreesamError, match=f"prompts.json entry 1: .*{cause}"):
        track(prompts=prompt_file(entry))
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("second", "cause", "done"),
    [
        ({"id": 1, "box": OTHER}, "object 1 has a second prompt on frame 0", 0),
        ({"id": 2, "points": [[64, 3]]}, "is outside the image", 0),
        ({"id": 2, "box": BOX, "category_id": 3}, "object 1 needs one category_id", 0),
        ({"id": 2, "mask": "absent.png"}, "absent.png: the mask is not a file", 0),
        ({"id": 2, "box": BOX, "frame": 5}, "a prompt is for frame 5, but the last frame is 4", 1),
    ],
)
def test_prompts_that_do_not_fit_the_video(second, cause, done):
    report = track(video(), prompts=prompt_file({"id": 1, "box": BOX}, second))
    assert report.done == done and cause in report.errors[0]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("a.mp4 -o out", "say what to track"),
        ("a.mp4 -o out --box 1,1,9,9 --mask m.png", "say what to track"),
        ("a.mp4 -o out --box 1,1,9,9 --format png", "use davis, coco, yolo"),
        ("a.mp4 -o out --box 9,9,1,1", "--box takes"),
        ("frames -o . --box 1,1,9,9", "would be taken for frames"),
        ("frames -o frames --box 1,1,9,9", "would be taken for frames"),
    ],
)
def test_usage_errors(words, cause):
    write_frames(Path("frames"), 1)
    result = CliRunner().invoke(app, f"track {words}")
    assert (
        result.exit_code == 2
        and cause in result.stderr
        and list(files_in(".", records=True)) == ["frames/0.png"]
    )


def test_a_folder_of_frames_needs_pyav_only_for_the_overlay(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(FreesamError, match=r"--no-overlay.*freesam\[video\]"):
        track(write_frames(Path("frames"), 2))
    assert counts(track("frames", overlay=False)) == (1, 0, 0)


def test_bad_videos_do_not_stop_the_others_and_a_cut_off_one_keeps_its_frames():
    Path("in").mkdir()
    Path("in/1.mp4").write_bytes(b"not a video")
    cut = video("in/2.mp4", 30)
    cut.write_bytes(cut.read_bytes()[: packets_of(cut)[12][0] + 5])
    video("in/10.mp4")
    seen = []
    for expected in (2, 0, 1), (0, 2, 1):  # the second run does not take in/out for frames
        report = track("in", "in/out", progress=lambda result, report: seen.append(result.image))
        assert counts(report) == expected and len(report.errors) == 2
        assert "cut off after 12 frames; kept the results of the first 12 frames" in report.errors[1]
    assert seen == ["in/1.mp4", "in/2.mp4", "in/10.mp4"] * 2
    assert len(files_in("in/out/2")) == 13 and len(list(freesam.read_video("in/out/2/overlay.mp4"))) == 12


def test_a_video_is_redone_when_anything_that_decides_its_results_changes():
    video("in/a.mp4", 6)
    write_frames(Path("in/b"), 3)
    Image.fromarray(boxed(BOX)).save("m.png")
    options = {"mask": "m.png", "overlay": False}
    assert [counts(track("in", **options)) for _ in range(2)] == [(2, 0, 0), (0, 2, 0)]
    for change in (
        lambda: video("in/a.mp4", 4),
        lambda: Image.fromarray(numbered(9)).save("in/b/1.png"),
        lambda: os.rename("in/b/0.png", "in/b/7.png"),
        lambda: os.remove("out/b/00001.png"),
    ):
        change()
        assert counts(track("in", **options)) == (1, 1, 0)
    assert len(files_in("out/a")) == 4
    Image.fromarray(boxed(OTHER)).save("m.png")
    sam = tiny_sam2()
    for change in (
        {},
        {"precision": "fp32"},
        {"precision": "int8", "model": sam},
        {"overlay": True},
        {"format": "coco"},
    ):
        options |= change
        assert [counts(track("in", **options)) for _ in range(2)] == [(2, 0, 0), (0, 2, 0)]
    assert set(files_in("out/a")) == {"annotations.json", "overlay.mp4"}


def test_a_stopped_job_leaves_no_part_of_a_video_and_resumes_to_the_same_bytes():
    def stop(path, done, total):
        if (path, done, total) == ("in/b.mp4", 20, 40):
            with pytest.raises(FreesamError, match="another job"):
                track("in")
            raise KeyboardInterrupt

    video("in/a.mp4"), video("in/b.mp4", 40)
    with pytest.raises(KeyboardInterrupt):
        track("in", frame_progress=stop)
    assert sorted(os.listdir("out")) == [".freesam", "a"]
    write_later("out/.freesam/staging/killed/00000.png", b"left")
    assert counts(track("in")) == (1, 1, 0) and not Path("out/.freesam/staging").exists()
    track("in", "whole")
    assert files_in("out") == files_in("whole")


def test_a_users_files_are_kept_and_found_before_any_tracking():
    def refusal(*arguments, **options):
        before = files_in("out")
        report = track(*arguments, frame_progress=lambda *_: pytest.fail("it tracked"), **options)
        assert counts(report) == (0, 0, 1) and files_in("out") == before
        return report.errors[0]

    track(video())
    assert "is a result of" in refusal(video("other/a.mp4", 3))
    assert "is an input of the job" in refusal(mask="out/a/00002.png")
    write_later("out/a/00003.png", b"edited")
    assert "has changed since the job wrote it" in refusal(box=OTHER, overwrite=True)
    shutil.rmtree("out/.freesam")
    assert "is not from an earlier run" in refusal()


def test_frames_do_not_pile_up_behind_a_slow_writer(monkeypatch):
    read, written, gaps, append = [], [], [], writer.Writer._append

    def counted(path, ahead):
        frames, total = open_video(path, ahead)
        return (read.append(1) or frame for frame in frames), total

    def slowly(self, *arguments):
        gaps.append(len(read) - len(written))
        written.append(np.sort(np.random.default_rng(0).random(100_000))[0])
        append(self, *arguments)

    monkeypatch.setattr(engine, "open_video", counted)
    monkeypatch.setattr(writer.Writer, "_append", slowly)
    track(video(frames=150), format="coco", overlay=False)
    assert len(gaps) == 150 and max(gaps) <= 2 * engine._WINDOW + 4


def test_running_out_of_memory_fails_one_video(monkeypatch):
    def track_frames(self, frames, prompts, original=StillTracker.track):
        for index, masks in enumerate(original(self, frames, prompts)):
            if index == 6:
                raise RuntimeError("CUDA out of memory")
            yield masks

    monkeypatch.setattr(StillTracker, "track", track_frames)
    report = track([video("long.mp4", 9), video()])
    assert (
        counts(report) == (1, 0, 1) and "out of memory" in report.errors[0] and not Path("out/long").exists()
    )
