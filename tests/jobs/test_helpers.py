"""The processes that a job on a GPU starts, and its batches. Here a CPU stands in for the GPU."""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from flat_scenes import BOXES, PIXELS, TOY
from job_cases import counts, files_in, run_job, save_image
from PIL import Image
from places import ROOT
from toy_family import ToySegmenter

import freesam
from freesam.jobs import batches, engine, runner
from freesam.jobs.helpers import Helpers, helpers_for
from freesam.jobs.storing import Storage
from freesam.layers.watch import Watch

pytestmark = [pytest.mark.usefixtures("toy"), pytest.mark.skipif(os.name != "posix", reason="has no helpers")]


@pytest.fixture(scope="module")
def helpers():
    with closing(Helpers()) as helpers:
        helpers.start(1)
        yield helpers


def in_batches(monkeypatch):
    monkeypatch.setattr(batches, "batch_size_on", lambda device: 4)


def test_helpers_write_the_same_files_and_records(monkeypatch):
    Path("in").mkdir()
    for number in range(7):
        Image.fromarray(np.tile(np.roll(PIXELS, number, 1), (2, 2, 1))).save(f"in/{number}.png")
    Path("in/5.png").write_bytes(b"damaged")
    formats, stored, store = ["png", "yolo-dataset"], [], Storage.store

    def run(folder):
        return [
            freesam.segment("in", f"{folder}/{one}", format=one, box=BOXES, **TOY).errors for one in formats
        ]

    errors = run("alone")
    in_batches(monkeypatch)
    monkeypatch.setattr(runner, "helpers_for", lambda images: 1)
    monkeypatch.setattr(engine, "_WINDOW", 1)
    monkeypatch.setattr(Storage, "store", lambda *given, **more: stored.append(1) or store(*given, **more))
    assert run("helped") == errors and len(stored) <= 3 * len(formats)
    assert files_in("helped", records=True) == files_in("alone", records=True)
    for number in range(7):  # replacing a result is the ledger's own work
        os.utime(f"in/{number}.png", (1, 1))
    assert counts(freesam.segment("in", "helped/png", box=BOXES, **TOY)) == (6, 0, 1)
    assert files_in("helped") == files_in("alone")


def test_a_batch_is_decoded_in_one_call_with_one_check(monkeypatch, tiny_checkpoint):
    sam, checks, scan = freesam.load(tiny_checkpoint, device="cpu"), [], Watch._members_of
    for number in range(3):
        save_image(f"in/{number}.bmp", number)
    run_job(sam, "rle", output="alone")
    in_batches(monkeypatch)
    monkeypatch.setattr(Watch, "_members_of", lambda *given: checks.append(1) or scan(*given))
    run_job(sam, "rle")
    assert len(checks) == 2 and files_in("out") == files_in("alone")


def test_a_batch_may_mix_prompts_and_fails_only_the_image_at_fault(monkeypatch):
    rows = ["0,8,8,48,48,,", "1,,,,,60,70", "2,40,56,80,88,,", "2,,,,,20,20", "3,8,8,48,48,,", "4,,,,,5,5"]
    Path("p.csv").write_text("\n".join(["image,x0,y0,x1,y1,x,y", *rows]))
    images = {str(number): PIXELS[: 96 - number] for number in range(5)}
    freesam.segment(images, "alone", prompts="p.csv", **TOY)
    in_batches(monkeypatch)
    freesam.segment(images, "out", prompts="p.csv", **TOY)
    assert files_in("out") == files_in("alone")
    decode = ToySegmenter._decode

    def fail(self, embedding, *rest):
        if embedding.frame.size[0] == 93:
            raise MemoryError
        return decode(self, embedding, *rest)

    monkeypatch.setattr(ToySegmenter, "_decode", fail)
    (error,) = freesam.segment(images, "failed", prompts="p.csv", **TOY).errors
    assert error.startswith("3: out of memory")


def test_arrays_and_errors_come_back(helpers):
    large = np.arange(300_000).reshape(500, 600)
    for array in (large, large.T, large[::2], large[:1], large[:, :0]):
        np.testing.assert_array_equal(result := helpers.call(np.negative, array), -array)
        assert result.flags.writeable
    with pytest.raises(FileNotFoundError) as caught:
        helpers.call(os.stat, "gone")
    assert caught.value.filename == "gone"


def test_a_helper_imports_no_torch(helpers):
    code = "[__import__(name) for name in names] and 'torch' in __import__('sys').modules"
    assert helpers.call(eval, code, {"names": ["freesam.jobs.finishing", "freesam.jobs.storing"]}) is False


def test_only_a_large_job_on_several_cores_has_helpers(monkeypatch):
    def count(cores, images):
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores), raising=False)
        return helpers_for(images)

    assert [count(16, 99), count(2, 3000), count(4, 100), count(128, 3000)] == [0, 0, 2, 14]


def test_a_dead_helper_ends_the_job():
    with closing(Helpers()) as helpers:
        helpers.start(1)
        for _ in range(2):
            with pytest.raises(freesam.FreesamError, match="run the job again"):
                helpers.call(os._exit, 1)


# It has no `__main__` guard. The helper shares its stderr, and says there that its endless call has begun.
SCRIPT = """
from freesam.jobs.helpers import Helpers
helpers = Helpers()
helpers.start(1)
helpers.call(exec, "import os, time; os.write(2, b'busy'); time.sleep(600)")
"""


def test_a_busy_helper_dies_with_its_killed_parent():
    Path("script.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "script.py"], stderr=subprocess.PIPE, env=environment) as parent:
        said = os.read(parent.stderr.fileno(), 4)
        parent.kill()
        assert (said, parent.communicate(timeout=120)[1]) == (b"busy", b"")  # nobody holds the pipe any more
