"""Folders of images through the command line: resuming, refusing, and being killed."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from kernel_cases import DEVICE
from PIL import Image
from places import ROOT
from pycocotools.coco import COCO
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app
from freesam.data import SAMPLE_IMAGE
from freesam.jobs import engine
from freesam.jobs.inputs.reading import Loaded
from freesam.jobs.ledger import Ledger
from freesam.jobs.work import Item, Outcome, RunOptions, Settings

pytestmark = pytest.mark.filterwarnings("ignore:the Hopper kernels need")  # larger models

TINY = f"--model tiny.safetensors --device {DEVICE}"
NAMES = ["a.jpg", "a.png", "sub/a.jpg", "b.jpg"]


@pytest.fixture(scope="module")
def converted(tiny_checkpoint, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "tiny.safetensors"
    freesam.save(freesam.load(tiny_checkpoint, device="cpu"), path)
    return path


def write_images(names):
    with Image.open(SAMPLE_IMAGE) as photograph:
        for index, name in enumerate(names):
            Path("in", name).parent.mkdir(parents=True, exist_ok=True)
            photograph.crop((7 * index, 0, 7 * index + 90, 60 + index)).save(Path("in", name))
    rows = [f"{name},{x},5,{x + 30},40,cup" for name in names for x in (3, 20)]
    Path("boxes.csv").write_text("\n".join(["image,x0,y0,x1,y1,category", *rows]))


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, converted):
    monkeypatch.chdir(tmp_path)
    shutil.copy(converted, "tiny.safetensors")
    write_images(NAMES)


def run(line):
    return CliRunner().invoke(app, f"{line} {TINY}".split(), catch_exceptions=False)


def tree(folder, hidden=True):
    files = (path.relative_to(folder) for path in Path(folder).rglob("*") if path.is_file())
    return {
        name.as_posix(): (folder / name).read_bytes()
        for name in files
        if hidden or name.parts[0] != ".freesam"
    }


def redone(result):
    return [
        line.split(":")[0]
        for line in result.stdout.splitlines()
        if ": " in line and "done before" not in line
    ]


def test_a_coco_file_holds_the_predictors_masks():
    assert run("segment in -o out --prompts boxes.csv --format coco").exit_code == 0
    written = COCO("out/annotations.json")
    predictor = freesam.SamPredictor(freesam.load("tiny.safetensors", device=DEVICE))
    assert sorted(image["file_name"] for image in written.imgs.values()) == sorted(NAMES)
    for image in written.imgs.values():
        predictor.set_image(Path("in", image["file_name"]))
        for x, annotation in zip((3, 20), written.imgToAnns[image["id"]], strict=True):
            masks, scores, _ = predictor.predict(box=[x, 5, x + 30, 40], multimask_output=False)
            np.testing.assert_array_equal(written.annToMask(annotation), masks[0])
            assert written.cats[annotation["category_id"]]["name"] == "cup"
            assert annotation["score"] == pytest.approx(scores[0], abs=1e-5)


def test_prompts_of_every_shape_keep_their_order():
    prompts = [{"box": [x, 5, x + 30, 40]} for x in range(40)]
    prompts[3:3] = [{"points": [[9, 9]], "labels": [1]}, {"points": [[9, 9], [50, 20]], "labels": [1, 0]}]
    Path("p.jsonl").write_text("\n".join(json.dumps({"image": "b.jpg"} | prompt) for prompt in prompts))
    assert run("segment in/b.jpg -o out --prompts p.jsonl").exit_code == 0
    predictor = freesam.SamPredictor(freesam.load("tiny.safetensors", device=DEVICE))
    predictor.set_image("in/b.jpg")
    for index, prompt in enumerate(prompts):
        arguments = *map(prompt.get, ("points", "labels", "box")), None, index == 3
        masks, scores, _ = predictor.predict(*arguments)
        np.testing.assert_array_equal(
            np.asarray(Image.open(f"out/b/{index}.png")) > 0, masks[scores.argmax()]
        )


def test_equal_stems_are_kept_apart_and_a_bad_image_is_skipped():
    Path("in/empty.jpg").touch()
    result = run("segment in -o out --point 5,5")
    assert result.exit_code == 1 and len(result.stderr.splitlines()) == 1 and "empty.jpg" in result.stderr
    heights = {name: Image.open(f"out/{name}/0.png").height for name in ("a", "a-2", "sub/a", "b")}
    assert heights == {"a": 60, "a-2": 61, "sub/a": 62, "b": 63}


def test_only_what_has_changed_is_done_again():
    line = "segment in -o out --prompts boxes.csv"
    assert len(redone(run(line))) == 4
    before = tree("out")
    assert redone(run(line)) == [] and tree("out") == before
    os.remove("out/b/1.png")
    os.utime("in/a.png", (1, 1))
    Path("boxes.csv").write_text(Path("boxes.csv").read_text().replace("\nsub/a.jpg,3,5,33,40,cup", ""))
    assert sorted(redone(run(line))) == ["in/a.png", "in/b.jpg", "in/sub/a.jpg"]
    run("segment in -o fresh --prompts boxes.csv")
    assert tree("out") == tree("fresh") and not Path("out/sub/a/1.png").exists()


def test_a_bad_prompt_is_reported_again_on_resuming():
    with open("boxes.csv", "a") as file:
        file.write("\nb.jpg,500,500,600,600,cup")
    for _ in range(2):
        result = run("segment in -o out --prompts boxes.csv --format yolo")
        assert result.exit_code == 1 and "boxes.csv line 10" in result.stderr
    assert len(Path("out/b.txt").read_text().splitlines()) <= 2 and redone(result) == []


@pytest.mark.parametrize(
    ("other", "named"),
    [
        ("segment in -o out --point 5,6", "prompts"),
        ("segment in/b.jpg -o out --point 5,6", "prompts"),
        ("segment in -o out --point 5,5 --format labels", "format"),
        ("segment in -o out --point 5,5 --bands 1", "bands"),
        ("embed in -o out", "format"),
    ],
)
def test_other_settings_are_refused_unless_overwritten(other, named):
    run("segment in -o out --point 5,5")
    Path("out/a/notes.txt").write_text("mine")
    before, result = tree("out"), run(other)
    assert (result.exit_code, result.stdout, tree("out")) == (2, "", before)
    assert f"{named} was" in result.stderr and len(result.stderr.splitlines()) == 1
    assert run(f"{other} --overwrite").exit_code == run(other.replace("out", "fresh")).exit_code == 0
    assert tree("out") == tree("fresh") | {"a/notes.txt": b"mine"}


def test_another_model_under_the_same_name_is_refused():
    run("embed in -o out")
    sam = freesam.load("tiny.safetensors", device="cpu")
    sam.mask_decoder.iou_token.weight.data += 1
    freesam.save(sam, "tiny.safetensors")
    assert "model was" in run("embed in -o out").stderr


def test_quick_commands_on_named_files_replace_their_results():
    run("segment in/b.jpg -o out --box 1,1,9,9 --box 5,5,20,20")
    Path("out/b/notes.png").touch()
    assert run("segment in/b.jpg -o out --point 5,5").exit_code == 0
    assert sorted(os.listdir("out/b")) == ["0.png", "metadata.csv", "notes.png", "overlay.jpg"]
    shutil.copy("in/a.png", "0.png")
    run("segment 0.png -o out --point 5,5")
    before, result = tree("out", hidden=False), run("segment out/0/0.png -o out --point 5,5")
    assert result.exit_code == 1 and "its own masks" in result.stderr and tree("out", hidden=False) == before


def test_the_users_own_files_are_never_replaced():
    before = tree("in")
    for _ in range(2):
        result = run("segment in/a.png -o in --point 5,5 --format labels")
        assert result.exit_code == 1 and "not from an earlier run" in result.stderr
    assert tree("in", hidden=False) == before
    Path("out").mkdir()
    Path("out/annotations.json").write_text("precious")
    result = run("segment in -o out --prompts boxes.csv --format coco")
    assert result.exit_code and not redone(result) and Path("out/annotations.json").read_text() == "precious"


def test_a_running_job_and_a_newer_record_are_refused():
    run("embed in -o out")
    record = json.loads(Path("out/.freesam/job.json").read_text())
    running = Ledger(Path("out"), record["settings"], replace_existing=False, overwrite=False)
    assert "another job" in run("embed in -o out").stderr
    running.close()
    Path("out/.freesam/job.json").write_text(json.dumps(record | {"version": 3}))
    assert "format version 3" in run("embed in -o out").stderr


def test_the_flags_of_amg_give_its_files():
    line = "segment --input in/b.jpg --points-per-side 2 --pred-iou-thresh 0.5 --box-nms-thresh 1"
    assert (
        run(f"{line} --output png").exit_code == run(f"{line} --output rle --convert-to-rle").exit_code == 0
    )
    sam = freesam.load("tiny.safetensors", device=DEVICE)
    generator = freesam.SamAutomaticMaskGenerator(sam, 2, 64, 0.5, box_nms_thresh=1, output_mode="coco_rle")
    records = generator.generate("in/b.jpg")
    assert records and json.loads(Path("rle/b.json").read_text()) == records
    assert set(os.listdir("png/b")) == {"metadata.csv", *(f"{i}.png" for i in range(len(records)))}
    result = run(f"{line} --output other --model-type vit_h")
    assert result.exit_code == 2 and "asked for as vit_h" in result.stderr


# Kills itself at its Nth renaming of a file, before that takes effect, and runs the job again in a fork.
KILLED = """
import itertools, os, signal, sys
import freesam.jobs.batches
from freesam.cli.main import app
rename = os.replace
for moment in (*map(int, sys.argv[1].split(",")), -1):
    if (child := os.fork()) == 0:
        count = itertools.count()
        die = lambda: os.kill(os.getpid(), signal.SIGKILL)
        os.replace = lambda *paths: die() if next(count) == moment else rename(*paths)
        app(sys.argv[2:])
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.parametrize(
    ("line", "moments"),
    [
        ("segment in --prompts boxes.csv", "0,1,2,3,5,9,6"),
        ("segment in --prompts boxes.csv --format coco", "2,4,2,2"),
        ("embed in", "2,3,5"),
    ],
)
@pytest.mark.slow
def test_a_killed_job_ends_with_the_same_files(line, moments):
    assert run(f"{line} -o whole").exit_code == 0
    command = [sys.executable, "-c", KILLED, moments, *f"{line} -o killed {TINY}".split()]
    search = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    result = subprocess.run(command, env=os.environ | {"PYTHONPATH": search}, capture_output=True, text=True)
    statuses = result.stderr.split()
    assert statuses[-1] == "0" and statuses.count("-9") >= 3, result.stderr
    assert tree("killed") == tree("whole")


@given(st.lists(st.booleans(), max_size=30), st.integers(0, 5), st.integers(1, 4))
def test_the_engine_keeps_the_order_and_its_bounds(readable, window, batch_size):
    taken, batches = [], []

    def items():
        for index in range(len(readable)):
            taken.append(index)
            yield Item(Path("a"), str(index), "a", index)

    def read(item, *settings):
        return Loaded(item, np.zeros(1), None, (), ()) if readable[item.image_id] else Outcome(item)

    running = engine.Engine(Settings("png"), RunOptions())
    running.model = SimpleNamespace(
        batch_size=batch_size,
        start=lambda batch: batches.append(len(batch)) or [one.item.name for one in batch],
        finish=lambda one, queued: Outcome(one.item, queued),
    )
    with mock.patch.multiple(engine, read_item=read, _WINDOW=window):
        summaries = []
        for outcome in running.outcomes(items()):
            assert outcome.item.image_id == len(summaries) >= len(taken) - 2 * window - 1
            summaries.append(outcome.summary)
    assert summaries == [str(index) if is_readable else None for index, is_readable in enumerate(readable)]
    assert sum(batches) == sum(readable) and max(batches, default=0) <= batch_size


def test_overwriting_waits_for_a_result():
    run("segment in -o out --point 5,5")
    before = tree("out")
    for mistake in ("inn", "in --precision in8"):
        assert run(f"segment {mistake} -o out --point 5,6 --overwrite").exit_code and tree("out") == before
    run("segment out/b/overlay.jpg -o out --point 5,6 --overwrite")
    assert list(tree("out/b")) == ["overlay.jpg"]


@pytest.mark.parametrize(("kind", "cause"), [("png", "is a result of"), ("coco", "inputs was")])
def test_another_folder_of_the_same_name_replaces_nothing(kind, cause):
    shutil.copytree("in", "other/in", copy_function=shutil.copy)
    run(f"segment in -o out --point 5,5 --format {kind}")
    before, result = tree("out"), run(f"segment other/in -o out --point 5,5 --format {kind}")
    assert result.exit_code and cause in result.stderr and tree("out") == before


def test_results_that_a_run_leaves_behind_are_pointed_out():
    assert not run("segment in -o out --prompts boxes.csv").stderr
    rows = Path("boxes.csv").read_text().splitlines()
    Path("boxes.csv").write_text("\n".join(row for row in rows if "b.jpg" not in row))
    assert "earlier results for 1 image " in run("segment in -o out --prompts boxes.csv").stderr


def test_an_image_that_changes_meanwhile_is_done_again(monkeypatch):
    commit = Ledger.commit
    with monkeypatch.context() as patch:
        patch.setattr(Ledger, "commit", lambda *arguments: os.utime("in/b.jpg", (1, 1)) or commit(*arguments))
        run("embed in/b.jpg -o out")
    assert redone(run("embed in/b.jpg -o out")) == ["in/b.jpg"]


def test_a_file_in_a_folders_place_fails_one_image_and_a_full_disk_names_the_file(monkeypatch):
    Path("out").mkdir()
    Path("out/a").touch()
    result = run("segment in -o out --point 5,5")
    assert (result.exit_code, len(redone(result))) == (1, 3) and "out/a is a file" in result.stderr
    monkeypatch.setattr(
        os, "replace", mock.Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    )
    [line] = run("embed in -o full").stderr.splitlines()
    assert line.endswith("full/.freesam/job.json: No space left on device")
