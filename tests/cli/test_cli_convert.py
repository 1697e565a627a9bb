import dataclasses
import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from places import ROOT
from safetensors import safe_open
from typer.testing import CliRunner

import freesam
import freesam.loader
from freesam.cli.main import app
from freesam.models.sam.family import SamFamily


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, tiny_checkpoint):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_checkpoint, "tiny.pth")
    Path("images").mkdir()


def run(line):
    return CliRunner().invoke(app, ["convert", *line.split()], catch_exceptions=False)


def limit_the_check(monkeypatch, error):
    """A random model's masks are noise, so only its embedding is judged."""
    check = freesam.check
    limits = {"max_embedding_error": error, "min_mean_iou": 0, "min_worst_iou": 0}
    monkeypatch.setattr(freesam, "check", lambda *a, **o: dataclasses.replace(check(*a, **o), **limits))


@pytest.mark.parametrize(("error", "status"), [(0.025, 0), (1e-9, 1)])
def test_convert_writes_the_file_and_ends_with_the_check(monkeypatch, error, status):
    limit_the_check(monkeypatch, error)
    result = run("tiny.pth -o out.safetensors --device cpu")
    assert result.exit_code == status
    assert result.stdout.startswith("wrote out.safetensors (")
    assert "embedding" in result.stdout.lower()
    assert "2/2 blocks" in result.stderr
    assert freesam.load("out.safetensors", device="cpu").image_encoder.precision == "int8"
    assert "converted already" in run("out.safetensors -o again --device cpu").stderr


def test_calibration_images_are_picked_evenly_and_recorded(monkeypatch):
    for i in range(64):
        Image.effect_noise((40 + i, 50), 60).save(f"images/{i:02}.png")
    widths, convert = [], SamFamily.convert

    def watch(sam, **options):
        widths.extend(image.shape[1] for image in options.get("images", ()))
        return convert(sam, **options)

    monkeypatch.setattr(SamFamily, "convert", staticmethod(watch))
    result = run("tiny.pth -o out --calibrate images --device cpu")
    assert "32 of the 64 images" in result.stderr
    assert widths == list(range(40, 104, 2))
    with safe_open("out", "pt") as file:
        calibration = json.loads(file.metadata()["freesam.calibration"])
    assert calibration == {"data": "user", "images": 32, "rounding": "error_compensated"}


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("tiny.pth -o images/../tiny.pth", 2, "it is the checkpoint to convert"),
        ("tiny.pth -o images", 2, "it is a folder"),
        ("tiny.pth -o absent/out", 2, "absent is not a writable folder"),
        ("absent.pth -o out", 2, "absent.pth"),
        ("tiny.pth -o out --device gpu", 2, "unknown device"),
        ("tiny.pth -o out --calibrate absent", 2, "absent is not a folder"),
        ("tiny.pth -o out --calibrate images", 1, "holds no images"),
    ],
)
def test_mistakes_are_named_and_write_nothing(tiny_checkpoint, line, status, message):
    result = run(line)
    assert result.exit_code == status
    assert message in result.stderr
    assert sorted(path.name for path in Path().iterdir()) == ["images", "tiny.pth"]
    assert Path("tiny.pth").read_bytes() == tiny_checkpoint.read_bytes()


def test_a_calibration_image_is_not_written_over():
    Image.effect_noise((40, 50), 60).save("images/a.png")
    before = Path("images/a.png").read_bytes()
    result = run("tiny.pth -o images/a.png --calibrate images --device cpu")
    assert result.exit_code == 1 and "one of the calibration images" in result.stderr
    assert Path("images/a.png").read_bytes() == before


def test_the_script_is_the_command(monkeypatch):
    limit_the_check(monkeypatch, 0.025)
    monkeypatch.setattr(sys, "argv", ["convert.py", "tiny.pth", "-o", "out", "--device", "cpu"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(ROOT / "weights" / "convert.py"), run_name="__main__")
    assert ended.value.code == 0
    assert Path("out").is_file()


@pytest.mark.slow
def test_the_startup_script_reaches_a_mask():
    freesam.save(freesam.load("tiny.pth", device="cpu"), "out")
    command = [
        sys.executable,
        "-m",
        "models.speed.startup",
        os.path.abspath("out"),
        "--device",
        "cpu",
        "--runs",
        "0",
    ]
    rows = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.splitlines()
    assert [row for row in rows if row.startswith("| cold |") and "pixels, score" in row]
