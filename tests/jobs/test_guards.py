"""A job deletes and replaces only what it wrote, unchanged, and never its own inputs."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from job_cases import FORMATS, counts, files_in, flipped, run_job, save_image, write_later

import freesam

PER_IMAGE = [kind for kind in FORMATS if kind != "coco"]


@pytest.fixture(scope="module")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image("in/a.bmp", 1)
    save_image("in/b.bmp", 2)
    Path("boxes.csv").write_text("image,x0,y0,x1,y1,category\na.bmp,4,4,30,20,cup\nb.bmp,4,4,30,20,pen\n")


@pytest.mark.parametrize("prompts", ["out", "link", "in/../out"])
def test_overwriting_keeps_the_labels_that_are_its_prompts(prompts, sam, caplog):
    run_job(sam, "yolo", prompts="boxes.csv")
    os.symlink("out", "link")
    before = files_in("out")
    assert counts(run_job(sam, "coco", prompts=prompts, overwrite=True)) == (2, 0, 0)
    assert files_in("out").items() > before.items() and before.keys() == {"a.txt", "b.txt", "classes.txt"}
    assert f"kept {Path('out/a.txt')} and 2 more" in caplog.text


@pytest.mark.parametrize("prompts", ["out/labels", "out", "data.yaml", "out/labels/a.txt"])
def test_overwriting_keeps_a_datasets_labels_and_names(prompts, sam):
    save_image("set/labels/a.bmp")
    Path("boxes.csv").write_text("image,x0,y0,x1,y1,category\na.bmp,4,4,30,20,cup\n")
    Path("data.yaml").write_text("path: out\nnames: [none, cup]\n")
    run_job(sam, "yolo", "set", prompts="boxes.csv")
    before = files_in("out")
    assert counts(run_job(sam, "coco", "in/a.bmp", prompts=prompts, overwrite=True)) == (1, 0, 0)
    assert files_in("out").items() > before.items() and before.keys() == {"labels/a.txt", "classes.txt"}


@pytest.mark.parametrize(
    ("kind", "name"), [("png", "a/metadata.csv"), ("rle", "a.json"), ("labels", "a.csv")]
)
def test_overwriting_keeps_the_mask_records_that_are_its_prompts(kind, name, sam):
    run_job(sam, kind, "in/a.bmp")
    before = files_in("out")
    assert counts(run_job(sam, "yolo", "in/a.bmp", prompts="out", overwrite=True)) == (1, 0, 0)
    assert files_in("out").keys() == {name, "a.txt"} and files_in("out")[name] == before[name]


def test_overwriting_keeps_the_files_of_a_prompt_folder_that_it_did_not_read(sam):
    run_job(sam, "coco")
    write_later("out/a.txt", b"0 0.5 0.5 0.5 0.5")
    before = files_in("out")
    assert counts(run_job(sam, "png", prompts="out", overwrite=True)) == (2, 0, 0)
    assert files_in("out").items() > before.items() and "annotations.json" in before


def test_a_job_inside_its_data_yamls_folder_does_not_read_its_own_labels(sam, caplog):
    write_later("set/data.yaml", b"names: [cup]")
    save_image("set/train/images/a.bmp")
    for width, done in ((0.5, 1), (0.5, 0), (0.25, 1)):
        write_later("set/train/labels/a.txt", f"0 0.5 0.5 {width} 0.5".encode())
        report = run_job(sam, "yolo", "set/train/images", "set/out", prompts="set/data.yaml")
        assert counts(report) == (done, 1 - done, 0) and not caplog.messages


def test_results_beside_a_datasets_labels_are_not_its_inputs(sam):
    for width in (0.5, 0.25):
        write_later("set/labels/a.txt", f"0 0.5 0.5 {width} 0.5".encode())
        assert counts(run_job(sam, "yolo", "in/a.bmp", "set/masks", prompts="set")) == (1, 0, 0)


@pytest.mark.parametrize(
    ("kind", "output"),
    [*((kind, "in/out") for kind in FORMATS if kind != "embedding"), ("png", "in"), ("yolo", "in")],
)
def test_a_job_in_its_prompt_folder_does_not_take_its_results_for_prompts(kind, output, sam, caplog):
    for right, overwrite, done in ((30, False, 1), (30, False, 0), (20, False, 1), (20, True, 1)):
        shape = {"label": "cup", "shape_type": "rectangle", "points": [[4, 4], [right, 20]]}
        size = {"imageWidth": 40, "imageHeight": 24}
        Path("in/a.json").write_text(json.dumps({"shapes": [shape], "imagePath": "a.bmp", **size}))
        report = run_job(sam, kind, "in/a.bmp", output, prompts="in", overwrite=overwrite)
        assert counts(report) == (done, 1 - done, 0) and not caplog.messages


def test_overwriting_keeps_the_coco_file_that_is_its_prompts(sam):
    run_job(sam, "coco")
    before = files_in("out")
    with pytest.raises(freesam.FreesamError, match=r"annotations\.json is an input of the job"):
        run_job(sam, "coco", prompts="out/annotations.json", overwrite=True)
    assert counts(run_job(sam, "yolo", prompts="out/annotations.json", overwrite=True)) == (2, 0, 0)
    assert files_in("out").items() > before.items()


def test_labels_are_not_replaced_by_a_job_that_reads_them(sam):
    Path("boxes/out").mkdir(parents=True)
    Path("boxes/out/a.txt").write_text("0 0.5 0.5 0.5 0.5\n")
    run_job(sam, "yolo", "in/a.bmp", prompts="boxes/out")
    before = files_in("out")
    save_image("in/a.bmp", 3)
    for _ in range(2):
        report = run_job(sam, "yolo", "in/a.bmp", prompts="out")
        assert "is an input of the job" in report.errors[0] and files_in("out") == before


def test_overwriting_keeps_the_masks_in_an_input_folder(sam):
    run_job(sam, "png")
    assert counts(run_job(sam, "embedding", "out/a", overwrite=True)) == (2, 0, 0)
    assert files_in("out").keys() == {"a/0.png", "a/overlay.jpg", "0.safetensors", "overlay.safetensors"}


@pytest.mark.parametrize("edit", [flipped, lambda content: content + b" "], ids=["same size", "longer"])
@pytest.mark.parametrize("kind", PER_IMAGE)
def test_an_edited_result_fails_its_image_until_it_is_moved(kind, edit, sam):
    run_job(sam, kind)
    original, path = files_in("out"), Path("out", FORMATS[kind][1])
    write_later(path, edit(path.read_bytes()))
    edited = files_in("out")
    for time in (1_700_000_000, 1):  # the image is done, and then it needs doing again
        os.utime("in/a.bmp", (time, time))
        report = run_job(sam, kind)
        assert counts(report) == (0, 1, 1) and f"{path} has changed" in report.errors[0]
        assert files_in("out") == edited
    path.rename("corrected")
    assert counts(run_job(sam, kind)) == (1, 1, 0) and files_in("out") == original


@pytest.mark.parametrize("kind", FORMATS)
def test_overwriting_keeps_an_edit_that_kept_the_size_and_the_time(kind, sam, caplog):
    run_job(sam, kind)
    path = Path("out", FORMATS[kind][1])
    status, edited = path.stat(), flipped(path.read_bytes())
    path.write_bytes(edited)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    other = "rle" if kind == "yolo" else "yolo"
    assert counts(run_job(sam, other, overwrite=True)) == counts(run_job(sam, other, output="fresh"))
    assert (
        files_in("out") == files_in("fresh") | {FORMATS[kind][1]: edited} and f"kept {path}:" in caplog.text
    )


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("kind", "name"), [("coco", "annotations.json"), ("yolo", "classes.txt")])
def test_an_edited_file_of_the_whole_job_is_an_error(kind, name, overwrite, sam):
    run_job(sam, kind, prompts="boxes.csv")
    path = Path("out", name)
    path.write_bytes(edited := path.read_bytes().replace(b"cup", b"mug"))
    with pytest.raises(freesam.FreesamError, match=name):
        run_job(sam, kind, prompts="boxes.csv", overwrite=overwrite)
    assert path.read_bytes() == edited


def test_a_link_in_a_results_place_is_the_users(sam):
    run_job(sam, "yolo")
    os.rename("out/a.txt", "stored")
    os.symlink("../stored", "out/a.txt")
    assert counts(run_job(sam, "yolo")) == (0, 2, 0)
    assert counts(run_job(sam, "rle", overwrite=True)) == (2, 0, 0) and os.path.islink("out/a.txt")


@pytest.mark.parametrize("images", ["in", ["in/a.bmp", "in/b.bmp"]], ids=["folder", "named"])
@pytest.mark.parametrize("kind", PER_IMAGE)
def test_without_its_record_a_job_replaces_nothing(kind, images, sam):
    run_job(sam, kind, images)
    write_later("out/a/7.png", b"mine")
    shutil.rmtree("out/.freesam")
    before = files_in("out")
    assert counts(run_job(sam, kind, images)) == (2, 0, 0)  # the same bytes are there already
    assert counts(run_job(sam, kind, images)) == (0, 2, 0)
    save_image("in/a.bmp", 3)
    report = run_job(sam, kind, images, overwrite=True)
    assert counts(report) == (1, 0, 1) and "not from an earlier run" in report.errors[0]
    assert files_in("out") == before


@pytest.mark.parametrize("kind", PER_IMAGE)
def test_what_a_power_cut_left_empty_is_done_again(kind, sam):
    run_job(sam, kind)
    before = files_in("out", records=True)
    records = sorted(Path("out/.freesam").glob("done/*/*.json"))
    for path in [*(Path("out", name) for name in files_in("out")), records[0]]:
        status = path.stat()
        path.write_bytes(b"")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert counts(run_job(sam, kind)) == (2, 0, 0) and files_in("out", records=True) == before


def test_labels_that_the_user_emptied_stay_empty(sam):
    run_job(sam, "yolo")
    write_later("out/a.txt", b"")
    assert counts(run_job(sam, "yolo")) == (0, 1, 1) and not Path("out/a.txt").read_bytes()


@pytest.mark.parametrize("kind", PER_IMAGE)
@pytest.mark.parametrize("name", ["x" * 256, f"{'x' * 256}/y", "x\0", "x\ud800"], ids=range(4))
def test_an_unusable_name_costs_that_image_alone(name, kind, sam):
    pixels = np.zeros((24, 40, 3), np.uint8)
    for overwrite in (False, False, True):
        report = run_job(sam, kind, {name: pixels, "z": pixels}, overwrite=overwrite)
        assert (report.done + report.skipped, report.failed, len(report.errors)) == (1, 1, 1)
    run_job(sam, kind, {"z": pixels}, "fresh")
    assert files_in("out", records=True) == files_in("fresh", records=True)


def test_a_name_too_long_for_its_result_does_not_jam_overwriting(sam):
    save_image(long := f"in/{'a' * 244}.bmp")
    report = run_job(sam, "embedding")
    assert counts(report) == (2, 0, 1) and os.strerror(errno.ENAMETOOLONG) in report.errors[0]
    os.remove(long)
    assert counts(run_job(sam, "embedding", overwrite=True)) == (2, 0, 0)
