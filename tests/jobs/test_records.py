"""A job's records: telling images apart, damage, the cost of resuming, and jobs of format version 1."""

import json
import os
import shutil
from pathlib import Path

import pytest
from job_cases import FORMATS, counts, files_in, flipped, run_job, save_image, write_later
from PIL import Image

import freesam
from freesam.jobs import records, sources
from freesam.jobs.records import Records


@pytest.fixture(scope="module")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image("in/a.bmp", 1)
    save_image("in/b.bmp", 2)


@pytest.fixture
def hashed(monkeypatch):
    """The names of the files that are read for their checksums."""
    names, checksum_of = [], records.checksum_of
    for module in (records, sources):
        monkeypatch.setattr(module, "checksum_of", lambda path: names.append(path.name) or checksum_of(path))
    return names


def change_json(path, change):
    Path(path).write_text(json.dumps(change(json.loads(Path(path).read_text()))))


def record_path(name):
    return Records(Path("out")).path(name)


def make_version_1():
    """It has no checksums, and no size for a file of the whole job."""

    def reduced(record):
        if record["name"].startswith("/"):
            return {"name": record["name"], "files": dict.fromkeys(record["files"])}
        keys = "name", "source", "stamp", "files", "summary", "part", "errors", "warnings"
        return {key: record[key] for key in keys}

    for path in list(Records(Path("out")).paths()):
        status = path.stat()
        change_json(path, reduced)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    change_json("out/.freesam/job.json", lambda job: job | {"version": 1})


@pytest.mark.parametrize("version", [1, 2])
def test_another_image_of_the_same_name_size_and_time_is_not_done(version, sam):
    run_job(sam, "embedding")
    if version == 1:
        make_version_1()
    save_image("other/a.bmp", 3)
    save_image("other/b.bmp", 2)
    before, report = files_in("out"), run_job(sam, "embedding", "other")
    assert counts(report) == (0, 1, 1) and "is a result of" in report.errors[0] and files_in("out") == before


@pytest.mark.parametrize("kind", FORMATS)
def test_another_image_at_the_same_path_is_done_again(kind, sam):
    run_job(sam, kind)
    save_image("in/a.bmp", 3)
    assert counts(run_job(sam, kind)) == (1, 1, 0)
    run_job(sam, kind, output="fresh")
    assert files_in("out", records=True) == files_in("fresh", records=True)


def test_resuming_reads_only_what_was_moved_or_touched_and_only_once(sam, hashed):
    def read_by_resuming(images):
        hashed.clear()
        assert counts(run_job(sam, "png", images)) == (0, 2, 0)
        return sorted(hashed)

    run_job(sam, "png")
    assert read_by_resuming("in") == []
    shutil.copytree("in", "moved")
    shutil.rmtree("in")
    os.utime(record_path("a"), (1, 1))
    assert read_by_resuming("moved") == ["0.png", "a.bmp", "b.bmp", "metadata.csv", "overlay.jpg"]
    assert read_by_resuming("moved") == []


def test_a_file_of_many_pages_is_not_read_for_each(sam, hashed):
    page = Image.open("in/a.bmp")
    page.save("stack.tif", save_all=True, append_images=[page] * 11)
    assert counts(run_job(sam, "yolo", "stack.tif", page="all")) == (12, 0, 0)
    assert 1 <= hashed.count("stack.tif") <= 4  # at most once on each writing thread


DAMAGE = {
    "no object": lambda record: [record],
    "files as a list": lambda record: record | {"files": ["a.txt"]},
    "no summary": lambda record: {key: value for key, value in record.items() if key != "summary"},
    "errors as a number": lambda record: record | {"errors": 3},
    "source as a list": lambda record: record | {"source": []},
    "part cut short": lambda record: record | {"part": record["part"][:-9] or None},
    "a path that leads out": lambda record: record | {"files": {"../in/b.bmp": os.path.getsize("in/b.bmp")}},
}


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("kind", ["png", "coco"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_record_costs_that_image_alone(damage, kind, version, sam):
    run_job(sam, kind)
    before = files_in(".")
    if version == 1:
        make_version_1()
    change_json(record_path("a"), DAMAGE[damage])
    assert counts(run_job(sam, kind)) == (1, 1, 0) and files_in(".") == before
    change_json(record_path("a"), DAMAGE[damage])
    assert counts(run_job(sam, kind, overwrite=True)) == (2, 0, 0) and files_in(".") == before


def test_a_changed_digit_in_a_record_does_not_reach_the_annotations(sam):
    run_job(sam, "coco")
    before = files_in("out")
    change_json(record_path("a"), lambda one: one | {"part": one["part"].replace('"area":', '"area":1')})
    assert counts(run_job(sam, "coco")) == (1, 1, 0) and files_in("out") == before


def test_a_folder_in_a_records_place_costs_that_image_alone(sam):
    run_job(sam, "coco")
    record_path("a").unlink()
    record_path("a").mkdir()
    assert counts(run_job(sam, "coco")) == (0, 1, 1)
    assert counts(run_job(sam, "coco", overwrite=True)) == (1, 0, 1)


@pytest.mark.parametrize("text", ["", "[]", '{"version": 2}', '{"version": "2", "settings": 1}'])
def test_damaged_settings_are_named_and_cost_no_image(text, sam):
    run_job(sam, "yolo")
    Path("out/.freesam/job.json").write_text(text)
    with pytest.raises(freesam.FreesamError, match=r"job\.json is damaged: delete it"):
        run_job(sam, "yolo")
    os.remove("out/.freesam/job.json")
    assert counts(run_job(sam, "yolo")) == (0, 2, 0)


@pytest.mark.parametrize("kind", FORMATS)
def test_a_finished_version_1_job_takes_new_images_and_can_be_overwritten(kind, sam):
    run_job(sam, kind)
    make_version_1()
    save_image("in/0.bmp", 3)
    assert counts(run_job(sam, kind)) == (1, 2, 0)
    run_job(sam, kind, output="fresh")
    assert files_in("out") == files_in("fresh")
    make_version_1()
    run_job(sam, "labels", overwrite=True)
    run_job(sam, "labels", output="labels")
    assert files_in("out", records=True) == files_in("labels", records=True)


def test_version_1_results_are_judged_by_size(sam):
    run_job(sam, "yolo")
    make_version_1()
    write_later("out/a.txt", b"mine")
    write_later("out/b.txt", flipped(Path("out/b.txt").read_bytes()))
    assert counts(run_job(sam, "yolo")) == (0, 1, 1)
    run_job(sam, "rle", overwrite=True)
    assert files_in("out").keys() == {"a.txt", "a.json", "b.json"}


@pytest.mark.parametrize("edit", ["saved anew", "by hand"])
def test_edited_version_1_annotations_are_kept(edit, sam):
    run_job(sam, "coco")
    make_version_1()
    path = Path("out/annotations.json")
    if edit == "by hand":
        write_later(path, path.read_bytes().replace(b"object", b"insect"))
    else:
        change_json(path, lambda dataset: dataset | {"info": {"by": "me"}})
    edited = path.read_bytes()
    with pytest.raises(freesam.FreesamError, match=r"annotations\.json has changed"):
        run_job(sam, "coco")
    run_job(sam, "yolo", overwrite=True)
    assert path.read_bytes() == edited


@pytest.mark.parametrize("delay", [-60, 60], ids=["moved here", "edited"])
def test_other_class_names_in_a_version_1_job_are_kept(delay, sam):
    Path("boxes.csv").write_text("image,x,y,category\na.bmp,9,9,cup\n")
    run_job(sam, "yolo", prompts="boxes.csv")
    make_version_1()
    Path("out/classes.txt").write_text("mine")
    time = record_path("/classes.txt").stat().st_mtime + delay
    os.utime("out/classes.txt", (time, time))
    with pytest.raises(freesam.FreesamError, match=r"classes\.txt has changed"):
        run_job(sam, "yolo", prompts="boxes.csv")
    assert Path("out/classes.txt").read_text() == "mine"


def test_a_version_1_job_that_was_killed_while_writing_resumes(sam):
    run_job(sam, "png")
    before = files_in("out")
    make_version_1()
    os.remove("out/a/metadata.csv")
    change_json(record_path("a"), lambda record: {"name": "a", "files": dict.fromkeys(record["files"])})
    write_later("out/a/0.png", before["a/0.png"])  # as after the folder was copied
    assert counts(run_job(sam, "png")) == (1, 1, 0) and files_in("out") == before


def test_newly_listed_formats_rename_and_renumber_nothing_in_a_version_1_job(sam, caplog):
    for name in ("in/c.bmp", "in/c.png"):
        save_image(name, 3)
    run_job(sam, "coco")
    before = json.loads(Path("out/annotations.json").read_text())
    make_version_1()
    for name in ("in/0.ppm", "in/a.PPM", "in/c-2.ppm"):
        save_image(name, 4)
    for done in (2, 0):
        assert counts(run_job(sam, "coco")) == (done, 6 - done, 0)
    after = json.loads(Path("out/annotations.json").read_text())
    assert after["images"][:4] == before["images"] and after["annotations"][:4] == before["annotations"]
    assert [image["file_name"] for image in after["images"][4:]] == ["0.ppm", "c-2.ppm"]
    assert "left out 1 image" in caplog.text and "a.PPM" in caplog.text
    assert counts(run_job(sam, "coco", overwrite=True)) == (7, 0, 0)
