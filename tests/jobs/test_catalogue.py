import json
import os
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from freesam.errors import FreesamError
from freesam.jobs.inputs.catalogue import Catalogue
from freesam.masks.records import Prompt


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


def items(inputs, output, prompts=None, page=None):
    with Catalogue(inputs, output, prompts, page) as catalogue:
        assert not list(catalogue.problems())
        found = list(catalogue)
        assert len(found) == len(catalogue)
        return found


def test_a_folder_is_its_images_sorted_with_names_that_do_not_collide(tmp_path):
    touch(
        tmp_path,
        "sub/a.jpg",
        "a.png",
        "a.jpg",
        "B.JPG",
        "b.png",
        "a-2.tif",
        "notes.txt",
        ".a.jpg",
        ".git/c.png",
    )
    touch(tmp_path, "out/a/0.png", "old/.freesam/job.json", "old/a/0.png")
    (tmp_path / "sub/loop").symlink_to(tmp_path)
    (tmp_path / "up").symlink_to(tmp_path.parent)
    found = items([tmp_path], tmp_path / "out")
    assert [(item.file_name, item.name) for item in found] == [
        ("B.JPG", "B"),
        ("a-2.tif", "a-2"),
        ("a.jpg", "a"),
        ("a.png", "a-3"),
        ("b.png", "b-2"),
        ("sub/a.jpg", "sub/a"),
    ]
    assert [item.image_id for item in found] == [1, 2, 3, 4, 5, 6]
    assert {item.prompts for item in found} == {None}
    assert [item.name for item in items([tmp_path / "old"], tmp_path / "out")] == ["a/0"]


def test_a_job_that_writes_among_its_images_does_not_read_its_results(tmp_path):
    touch(tmp_path, "a.jpg", "a/0.png", "a/mine.png", ".freesam/done/ab/c.json")
    (tmp_path / ".freesam/done/ab/c.json").write_text(json.dumps({"files": {"a/0.png": 0}}))
    assert [item.name for item in items([tmp_path], tmp_path)] == ["a/mine", "a"]


def test_named_files_are_taken_once_in_order_even_if_missing(tmp_path):
    prompts = (Prompt((1, 2, 3, 4)),)
    paths = [tmp_path / name for name in ("z.dat", "a.jpg", "x/../z.dat", ".b.jpg", "...jpg", "c..d.jpg")]
    found = items(paths, tmp_path / "out", prompts, 2)
    assert [item.name for item in found] == ["z", "a", "b", "image", "c_d"]
    assert {(item.prompts, item.page) for item in found} == {(prompts, 2)}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["a", "A", "a-2", "A-3", "a-2-2", "b"]), max_size=9))
def test_later_files_get_the_first_free_number(tmp_path_factory, stems):
    taken, seen, expected = {stem.lower() for stem in stems}, set(), []
    for stem in stems:
        if stem.lower() in seen:
            stem = next(f"{stem}-{n}" for n in count(2) if f"{stem}-{n}".lower() not in taken)
        taken.add(stem.lower())
        seen.add(stem.lower())
        expected.append(stem)
    base = tmp_path_factory.getbasetemp()
    paths = [base / f"{number}/{stem}.jpg" for number, stem in enumerate(stems)]
    assert [item.name for item in items(paths, base)] == expected


def test_a_name_that_is_not_utf8_is_listed_and_matched(tmp_path):
    name = os.fsdecode(b"caf\xe9.jpg")
    touch(tmp_path, name)
    (tmp_path / "p.csv").write_bytes(b"image,x,y\ncaf\xe9.jpg,1,2\n")
    (item,) = items([tmp_path], tmp_path / "out", tmp_path / "p.csv")
    assert (item.path, item.name, item.prompts[0].points) == (tmp_path / name, name[:-4], ((1, 2, 1),))


def test_every_page_is_an_item(tmp_path):
    pages = [Image.new("L", (4, 4), shade) for shade in (0, 9)]
    pages[0].save(tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    pages[0].save(tmp_path / "a-page2.png")
    touch(tmp_path, "empty.png")
    found = [
        (item.name, item.page, item.image_id) for item in items([tmp_path], tmp_path / "out", page="all")
    ]
    assert found == [("a-page2", 0, 1), ("a-page1", 0, 2), ("a-page2-2", 1, 3), ("empty", 0, 4)]


def test_iterators_are_independent_and_work_in_other_threads(tmp_path):
    paths = [tmp_path / f"{number}.jpg" for number in range(100)]
    with Catalogue(paths, tmp_path, None, None) as catalogue, ThreadPoolExecutor(1) as pool:
        other = iter(catalogue)
        pairs = [(item.path, pool.submit(next, other).result().path) for item in catalogue]
        assert pairs == [(path, path) for path in paths]
        assert catalogue.header == {"categories": [{"id": 1, "name": "object"}]}


def test_a_folder_without_images_is_refused(tmp_path):
    with pytest.raises(FreesamError, match="holds no images"):
        Catalogue([touch(tmp_path, "a.txt")], tmp_path / "out", None, None)


def warnings_of(inputs, output):
    with Catalogue(inputs, output, None, None) as catalogue:
        return [item.file_name for item in catalogue], sorted(catalogue.warnings())


def test_a_folder_stands_for_every_format_that_is_read(tmp_path):
    names = ["a.jpg", "b.jfif", "c.mpo", "d.jp2", "e.ppm", "f.TGA"]
    assert warnings_of([touch(tmp_path, *names, "notes.txt")], tmp_path / "out") == (names, [])


def test_what_is_left_out_and_looks_like_an_image_is_counted(tmp_path):
    touch(tmp_path, "a.jpg", "._a.jpg", ".b.jpg", ".old/c.png", "raw/d.CR2", "e.nii.gz", "f.dcm", "notes.txt")
    touch(tmp_path, "train/mine.png", "train/mine/0.png", "train/.freesam/done/ab/c.json", "out/g.jpg")
    (tmp_path / "train/.freesam/done/ab/c.json").write_text(json.dumps({"files": {"mine/0.png": 0}}))
    expected = [
        f"left out 2 images for being hidden: {tmp_path / '.b.jpg'} and others",
        f"left out 2 images for lying in a job's output folder: {tmp_path / 'out/g.jpg'} and others",
        f"left out 3 images in a format that freesam does not read: {tmp_path / 'e.nii.gz'} and others",
    ]
    assert warnings_of([tmp_path], tmp_path / "out") == (["a.jpg"], expected)
    named = [tmp_path / name for name in ("", ".old", ".b.jpg", "train/mine.png", "out/g.jpg")]
    assert warnings_of(named, tmp_path / "out")[1] == expected[2:]


def test_a_folder_of_unreadable_images_says_so(tmp_path):
    touch(tmp_path, "good/a.jpg", "good/b.cr2", "scans/c.dcm")
    with pytest.raises(FreesamError, match=r"holds no images; left out 1 image in a format .*c\.dcm$"):
        Catalogue([tmp_path / "good", tmp_path / "scans"], tmp_path / "out", None, None)


def test_formats_that_version_1_did_not_list_take_no_name_from_its_images(tmp_path):
    touch(tmp_path, "one/0.ppm", "one/a.jpg", "one/a.png", "one/a-2.jfif", "one/b.jp2", "two/b.jpg")
    inputs = [tmp_path / "one", tmp_path / "two"]
    with Catalogue(inputs, tmp_path / "out", None, None, version_1=True) as catalogue:
        names = [(item.file_name, item.name) for item in catalogue]
    assert names == [("a.jpg", "a"), ("a.png", "a-2"), ("b.jpg", "b"), ("0.ppm", "0"), ("a-2.jfif", "a-2-2")]
