"""Through any runs, kills, edits and stray files, a job loses no byte that it did not write."""

import contextlib
import itertools
import os
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
from job_cases import FORMATS, files_in, flipped, run_job, save_image, write_later

import freesam

IMAGES = ["in/a.bmp", "in/b.bmp", "in/sub/a.bmp"]
STRAYS = "a/0.png a/1.png a/7.png b/metadata.csv a.txt b.json a.png sub/a.csv b.safetensors sub classes.txt"
TWO_BOXES = [(4, 4, 30, 20), (9, 2, 38, 22)]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(moment):
    """From that change to the disk on, none happens: a killed process does not clean up either."""
    count = itertools.count()

    def mortal(function):
        def call(path, *arguments, **options):
            if Path(path).name != "lock" and next(count) >= moment:
                raise Killed
            return function(path, *arguments, **options)

        return call

    calls = {name: mortal(getattr(os, name)) for name in ("replace", "unlink", "utime", "rmdir")}
    with mock.patch.multiple(os, **calls), contextlib.suppress(Killed):
        yield


class User:
    def __init__(self, sam, seed):
        self.sam, self.random = sam, random.Random(seed)
        self.own = {}  # the files in the output folder that no job may touch
        self.kind = list(FORMATS)[seed % len(FORMATS)]
        self.options = {}
        for name in IMAGES:
            self.swap_image(name)

    def run(self, **options):
        """After a run without errors, the folder holds what a first run gives."""
        options = self.options | options
        with contextlib.suppress(freesam.FreesamError):
            if not run_job(self.sam, self.kind, **options).errors:
                shutil.rmtree("fresh", ignore_errors=True)
                run_job(self.sam, self.kind, output="fresh", **options)
                assert files_in("fresh").items() <= files_in("out").items()

    def run_and_kill(self):
        with killed_at(self.random.randrange(14)), contextlib.suppress(freesam.FreesamError):
            run_job(self.sam, self.kind, **self.options, overwrite=self.random.random() < 0.3)

    def overwrite(self):
        self.kind = self.random.choice([self.kind, *FORMATS])
        self.options = {} if self.kind == "embedding" else self.random.choice([{}, {"box": TWO_BOXES}])
        self.run(overwrite=True)

    def overwrite_from_results(self):
        """Labels and masks that a job wrote become the inputs of the next."""
        results = files_in("out")
        labels = {name: results[name] for name in results if name.endswith(".txt") and name not in self.own}
        masks = {name: results[name] for name in results if name.endswith(".png") and name.startswith("a/")}
        with contextlib.suppress(freesam.FreesamError):
            if labels:
                run_job(self.sam, self.random.choice(["yolo", "coco"]), prompts="out", overwrite=True)
            elif masks:
                run_job(self.sam, "embedding", "out/a", overwrite=True)
        assert (labels or masks).items() <= files_in("out").items()

    def edit(self):
        if results := sorted((name, content) for name, content in files_in("out").items() if content):
            name, content = self.random.choice(results)
            if name not in self.own and not name.endswith(".partial"):
                self.write(name, self.random.choice([flipped(content), content + b"\n", b"mine"]))

    def add_stray(self):
        with contextlib.suppress(OSError):  # a folder is there, or a file in a folder's place
            self.write(self.random.choice([*STRAYS.split(), "annotations.json"]), self.random.randbytes(9))

    def write(self, name, content):
        write_later(Path("out", name), content)
        self.own[name] = content

    def delete(self):
        if names := sorted(self.own or files_in("out")):
            os.remove(Path("out", name := self.random.choice(names)))
            self.own.pop(name, None)

    def swap_image(self, name=None):
        save_image("new.bmp", self.random.randrange(1000))
        os.renames("new.bmp", name or self.random.choice(IMAGES))

    def damage_record(self):
        if records := sorted(Path("out/.freesam").glob("done/*/*.json")):
            path = self.random.choice(records)
            path.write_bytes(self.random.choice([b"", b"[]", path.read_bytes().replace(b"1", b"2")]))

    def delete_records(self):
        shutil.rmtree("out/.freesam", ignore_errors=True)
        self.own |= {name: content for name, content in files_in("out").items() if ".partial" not in name}


STEPS = {
    User.run: 5,
    User.run_and_kill: 4,
    User.overwrite: 3,
    User.overwrite_from_results: 1,
    User.edit: 3,
    User.add_stray: 2,
    User.delete: 3,
    User.swap_image: 3,
    User.damage_record: 1,
    User.delete_records: 0.5,
}


@pytest.fixture(scope="module")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint)


@pytest.mark.parametrize("seed", range(18))
def test_no_byte_that_the_job_did_not_write_is_lost(seed, sam, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    user = User(sam, seed)
    for step in [User.run, *user.random.choices(list(STEPS), list(STEPS.values()), k=24), User.overwrite]:
        step(user)
        assert user.own.items() <= files_in("out").items(), step.__name__


@pytest.mark.parametrize("kind", FORMATS)
def test_a_job_killed_at_any_moment_resumes_to_the_same_bytes(kind, sam, tmp_path, monkeypatch):
    """The job replaces the results of another image, so it also deletes."""
    monkeypatch.chdir(tmp_path)
    save_image("in/a.bmp", 1)
    run_job(sam, kind, output="earlier")
    save_image("in/a.bmp", 2)
    run_job(sam, kind, output="whole")
    for moment in itertools.count():
        shutil.copytree("earlier", output := f"killed{moment}")
        report = None
        with killed_at(moment):
            report = run_job(sam, kind, output=output)
        assert not run_job(sam, kind, output=output).errors
        assert files_in(output, records=True) == files_in("whole", records=True), moment
        if report is not None:
            break
    assert moment >= 5
