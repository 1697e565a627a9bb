"""`freesam track` and its demo, with a miniature SAM 2."""

import runpy
import subprocess
import sys

import numpy as np
import pytest
from job_cases import files_in
from PIL import Image
from places import ROOT
from tracking_cases import BOX, OTHER_BOX, SMALL, checkpoint_of, clip, metas_tracker
from typer.testing import CliRunner
from video_cases import write_video

import freesam
from freesam.cli.main import app
from freesam.sam2.build_sam import build_sam2

pytest.importorskip("sam2.build_sam")
import metas_sam2 as meta

COMMAND = "track in --model small.safetensors --device cpu --box 10,12,50,44 --box 48.5,5,85,30".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("track")
    path = checkpoint_of(metas_tracker(), folder)
    sam = build_sam2(meta.CONFIG, path, "cpu", "eval", meta.overrides_for(SMALL), precision="int8")
    freesam.save(sam, folder / "small.safetensors")
    write_video(folder / "in/a.mp4", clip(4))
    write_video(folder / "in/b.webm", clip(7)[4:])
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_the_pictures_hold_the_trackers_masks():
    assert CliRunner().invoke(app, [*COMMAND, "-o", "out"]).exit_code == 0
    sam = freesam.load("small.safetensors", device="cpu")
    for name in "a.mp4", "b.webm":
        tracker, prompts = freesam.Tracker(sam), {1: {"box": BOX}, 2: {"box": OTHER_BOX}}
        for index, frame in enumerate(freesam.read_video(f"in/{name}")):
            masks = tracker.step(frame, None if index else prompts)
            expected = np.where(masks[1], 1, 2 * masks[2])
            assert expected.any() and np.array_equal(Image.open(f"out/{name[0]}/{index:05d}.png"), expected)


def test_a_model_that_cannot_track_is_a_usage_error(tiny_checkpoint):
    result = CliRunner().invoke(app, [*COMMAND, "-o", "none", "--model", str(tiny_checkpoint)])
    assert result.exit_code == 2 and "tracking needs a SAM 2" in result.stderr and not files_in("none")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs Ray on Linux")
def test_workers_write_the_same_files(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    for words in ["-o", "alone"], ["-o", "spread", "--workers", "2"]:
        subprocess.run([sys.executable, "-m", "freesam", *COMMAND, *words], check=True, timeout=150)
    assert len(files_in("alone")) == 9 and files_in("alone", records=True) == files_in("spread", records=True)


@pytest.mark.parametrize("own", [[], ["in/a.mp4", "--box", "10", "12", "50", "44"]])
def test_the_demo(own, capsys):
    main = runpy.run_path(str(ROOT / "demos/track.py"))["main"]
    main([*own, "--model", "small.safetensors", "--frames", "2", "--output", "demo.gif"])
    with Image.open("demo.gif") as animation:
        assert animation.n_frames == 2
    assert capsys.readouterr().out.count("pixels") == (2 if own else 4)
