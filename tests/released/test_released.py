"""What programs and files from version 0.1.0 rely on. Add to these tests, and never change them."""

import gc
import hashlib
import importlib
import io
import json
import os
import pkgutil
import re
import subprocess
import sys
import urllib.error
import urllib.request
import zipfile
from pathlib import Path

import pytest
import record
import torch
from PIL import Image

PYTHON_API, COMMAND_LINE, RESULTS = (
    json.loads((record.HERE / f"{name}.json").read_text())
    for name in ("python_api", "command_line", "objects")
)


def assert_takes_the_same_calls(function, released):
    now = record.parameters(function)
    by_position = [one for one in released if one[1].startswith("POSITIONAL")]
    assert now[: len(by_position)] == by_position
    kept = {name: default for name, kind, default in now if kind != "POSITIONAL_ONLY"}
    assert all(kept[name] == default for name, kind, default in released if kind == "KEYWORD_ONLY")
    assert {kind for _, kind, _ in released if kind.startswith("VAR")} <= {kind for _, kind, _ in now}
    added = [one for one in now if one[0] not in [name for name, _, _ in released]]
    assert all(default is not None or kind.startswith("VAR") for _, kind, default in added)


@pytest.mark.parametrize("name", PYTHON_API)
def test_a_public_name(name):
    module, _, attribute = name.partition(":")
    value, released = getattr(importlib.import_module(module), attribute), PYTHON_API[name]
    if "is" in released:
        assert value is pkgutil.resolve_name(released["is"])
    assert all(hasattr(value, one) for one in released.get("attributes", ()))
    for method, parameters in released.get("calls", {}).items():
        assert_takes_the_same_calls(getattr(value, method) if method else value, parameters)


def test_the_command_line():
    now = record.command_line()
    assert {name: now.get(name) for name in COMMAND_LINE} == COMMAND_LINE
    commands = {name.split()[0] for name in COMMAND_LINE}
    added = [name for name in now.keys() - COMMAND_LINE.keys() if name.split()[0] in commands]
    assert not [name for name in added if now[name]["required"]]


def unpack_jobs(folder):
    with zipfile.ZipFile(record.HERE / "jobs.zip") as archive:
        archive.extractall(folder)

    def moved(text):
        return text.replace(f'"{record.ROOT}/', json.dumps(f"{folder}{os.sep}")[:-1])

    hashed = json.loads((folder / "stamps.json").read_text())
    for file in folder.glob("*/.freesam/**/*.json"):
        text = moved(file.read_text())
        for stamp, facts in hashed.items():
            text = text.replace(stamp, hashlib.sha256(moved(facts).encode()).hexdigest()[:32])
        file.write_text(text)
    for file in folder.rglob("*"):
        os.utime(file, (record.CHANGED, record.CHANGED))


def results_in(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and ".freesam" not in file.parts)
    return {file: (file.read_bytes(), file.stat().st_mtime) for file in files}


@pytest.mark.parametrize("name", record.JOBS)
def test_a_half_finished_job_resumes(name, tmp_path, monkeypatch):
    unpack_jobs(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gc, "freeze", lambda: None)  # which the program calls as it ends
    before = results_in(name)
    status, printed = record.run_job(name)
    first, second = printed.splitlines()[:2]
    assert status == 0
    assert first.startswith("in/a.png") and "done before" in first
    assert second.startswith("in/b.png") and "done before" not in second
    after = results_in(name)
    assert before.items() < after.items()
    if "coco" in record.JOBS[name]:
        dataset = json.loads(Path(name, "annotations.json").read_text())
        assert [image["file_name"] for image in dataset["images"]] == ["a.png", "b.png"]
        assert {one["image_id"] for one in dataset["annotations"]} == {one["id"] for one in dataset["images"]}
    else:
        assert {file.relative_to(name).parts[0].partition(".")[0] for file in after} >= {"a", "b"}


@pytest.mark.parametrize("name", RESULTS)
def test_a_pickled_object(name):
    thing = torch.load(record.HERE / "objects.pickle", weights_only=False)[name]
    got, wanted = record.use(name, thing).flatten()[:256], torch.tensor(RESULTS[name]).double()
    # Back ends round activations differently, so only one machine could match bit for bit.
    assert (got - wanted).norm() <= 0.02 * wanted.norm()


@pytest.fixture
def demo():
    command = [sys.executable, "-m", "freesam", "demo", "--model", record.MODEL, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+", server.stdout.readline())[0]
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

            def ask(route, body=None):
                headers = {
                    "Content-Type": f"application/{'json' if isinstance(body, dict) else 'octet-stream'}"
                }
                data = json.dumps(body).encode() if isinstance(body, dict) else body
                with opener.open(urllib.request.Request(url + route, data, headers), timeout=120) as answer:
                    return answer.read()

            yield ask
        finally:
            server.kill()


def test_the_demos_routes(demo):
    assert b"<html" in demo("/")
    assert json.loads(demo("/about")).keys() >= {"model", "max_upload"}
    assert json.loads(demo("/sample", b"")).keys() >= {"key", "width", "height", "encoder_ms"}
    with zipfile.ZipFile(record.HERE / "jobs.zip") as archive:
        picture = json.loads(demo("/pictures", archive.read("in/a.png")))
    assert (picture["width"], picture["height"]) == (40, 24)
    route, prompt = f"/pictures/{picture['key']}", {"points": [[9, 9, 1]], "box": [4, 4, 30, 20]}
    assert Image.open(io.BytesIO(demo(f"{route}/preview.jpg"))).format == "JPEG"
    answer = json.loads(demo(f"{route}/mask", prompt))
    assert answer.keys() >= {"stencil", "score", "area", "decoder_ms"}
    assert answer["stencil"].startswith("data:image/png;base64,")
    mask = Image.open(io.BytesIO(demo(f"{route}/mask.png", prompt)))
    assert (mask.size, mask.mode, mask.histogram()[255]) == ((40, 24), "L", answer["area"])
    with pytest.raises(urllib.error.HTTPError) as refusal:
        demo(f"{route}/mask", {"points": []})
    assert refusal.value.code == 400 and "error" in json.load(refusal.value)
