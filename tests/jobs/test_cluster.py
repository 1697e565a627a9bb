"""Jobs on Ray, through the real command: all on loopback, and only our own descendants are killed."""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from image_cases import scene, write_tiff
from PIL import Image
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app
from freesam.errors import FreesamError, SettingError
from freesam.jobs.cluster import driver, session
from freesam.jobs.work import Item, RunOptions, Settings

needs_ray = pytest.mark.skipif(
    find_spec("ray") is None or sys.platform != "linux", reason="needs Ray on Linux"
)
ITEM = Item(Path("a.png"), "a", "a.png", 1)
COUNT = 40
# Idle threads must not spin: several processes share few cores here.
THREADS = {"OMP_WAIT_POLICY": "passive"}
COMMAND = "segment", "images", "--box", "4,4,30,30", "--device", "cpu"
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": "of-the-test",
}
HEAD = """
import sys, ray
from freesam.jobs.cluster import session
session._start(sys.argv[1])
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""
# Stands in for a decoder that crashes: Python runs it at the start of every process of the head.
CRASH = """
import os, sys, warnings
def hook(event, arguments):
    if event == "open" and str(arguments[0]).endswith("fatal.png"):
        os.kill(os.getpid(), 9)
    if event == "open" and str(arguments[0]).endswith(".png"):
        warnings.warn("from a worker")
sys.addaudithook(hook)
"""


def start(folder, output, *options, model="tiny.safetensors", **environment):
    return psutil.Popen(
        [sys.executable, "-m", "freesam", *COMMAND, "--model", model, "-o", output, *options],
        cwd=folder,
        env=os.environ | THREADS | {"PYTHONPATH": str(Path(freesam.__file__).parents[1])} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        return process.communicate(timeout=150)[1].splitlines(), process.returncode
    finally:
        if process.poll() is None:
            process.kill()


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def living(processes, seconds=30):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + seconds
    while (processes := list(filter(lives, processes))) and time.monotonic() < deadline:
        time.sleep(0.1)
    return processes


def titled(processes, text):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (text in " ".join(process.cmdline()))
    return found


def temporary_folder(family):
    [raylet] = titled(family, "raylet/raylet")
    return Path(
        next(one for one in raylet.cmdline() if one.startswith("--temp_dir=")).partition("=")[2]
    ).parent


@pytest.fixture(scope="module")
def job(tmp_path_factory, tiny_checkpoint):
    """A folder with images, a model, and in `alone` the results of one process."""
    folder, random = tmp_path_factory.mktemp("cluster"), np.random.default_rng(0)
    (folder / "images").mkdir()
    for number in range(COUNT):
        Image.fromarray(random.integers(0, 256, (40, 48 + number, 3), np.uint8)).save(
            folder / f"images/{number}.png"
        )
    freesam.save(freesam.load(tiny_checkpoint, device="cpu"), folder / "tiny.safetensors")
    with contextlib.chdir(folder):
        assert (
            CliRunner().invoke(app, [*COMMAND, "--model", "tiny.safetensors", "-o", "alone"]).exit_code == 0
        )
    return folder


@needs_ray
@pytest.mark.slow
def test_killing_the_driver_and_then_a_worker_changes_no_file(job):
    driver = start(job, "killed", "--workers", "2", RAY_ADDRESS="not an address")
    assert driver.stdout.readline().startswith("images/")
    driver.suspend()
    family = driver.children(recursive=True)
    left = temporary_folder(family)
    sockets = [one for process in family for one in process.net_connections()]
    driver.kill()
    assert living(family) == []
    finish(driver)
    assert not left.exists()
    assert all(one.laddr.ip.endswith("127.0.0.1") for one in sockets)
    assert 0 < len(list(job.glob("killed/*/metadata.csv"))) < COUNT

    driver = start(job, "killed", "--workers", "2")
    while "done before" in driver.stdout.readline():
        pass
    family = driver.children(recursive=True)
    temporary = temporary_folder(family)
    while not (busy := titled(family, "ray::Worker.run")):
        assert driver.poll() is None
    busy[0].kill()
    errors, status = finish(driver)
    assert status == 0 and [line for line in errors if not line.startswith("freesam: done")] == []
    assert files(job / "killed") == files(job / "alone")
    assert living(family) == [] and not temporary.exists()


@needs_ray
@pytest.mark.slow
def test_a_worker_keeps_no_data_out_of_masks_and_reports_the_stretch(job, tmp_path):
    (tmp_path / "images").mkdir()
    data = scene(1).astype("f4")
    data[:16] = -9999
    write_tiff(tmp_path / "images/a.tif", data)
    errors, status = finish(start(tmp_path, "out", "--workers", "1", model=str(job / "tiny.safetensors")))
    assert status == 0 and any("images/a.tif: " in line and "fill value -9999" in line for line in errors)
    mask = np.asarray(Image.open(tmp_path / "out/a/0.png"))
    assert mask.any() and not mask[:16].any()


@needs_ray
@pytest.mark.slow
def test_a_joined_cluster_outlives_a_fatal_image_and_a_bad_model(job, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(CRASH)
    (job / "bad.pth").write_text("no model")
    (job / "fatal.png").write_bytes((job / "images/0.png").read_bytes())
    path = os.pathsep.join([str(tmp_path), str(Path(freesam.__file__).parents[1])])
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as temporary,
        subprocess.Popen(
            [sys.executable, "-c", HEAD, temporary],
            cwd=tmp_path,
            env=os.environ | THREADS | LOOPBACK | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as head,
    ):
        address = head.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        errors, status = finish(start(job, "joined", "fatal.png", "--ray", address, **LOOPBACK))
        refused = finish(start(job, "none", "--ray", address, model="bad.pth", **LOOPBACK))
        assert head.poll() is None
    assert status == 1 and sorted(errors)[1:] == [
        "freesam: error: fatal.png: its worker died on every attempt, perhaps for lack of memory",
        "freesam: warning: from a worker",
    ]
    assert files(job / "joined") == files(job / "alone")
    with pytest.raises(FreesamError) as raised:
        freesam.load(job / "bad.pth", device="cpu")
    assert refused == ([f"freesam: error: {raised.value}"], 1)


def run(items, **machine):
    return list(driver.outcomes(iter(items), Settings("png"), RunOptions(**machine)))


def test_ray_is_needed_only_when_there_is_work(monkeypatch):
    monkeypatch.setattr(session, "find_spec", lambda name: None)
    assert run([], workers=2) == []
    with pytest.raises(SettingError, match=r"freesam\[ray\]"):
        run([ITEM], workers=2)
    with pytest.raises(SettingError, match="CUDA_VISIBLE_DEVICES"):
        run([ITEM], workers=2, device="cuda:1")


@needs_ray
def test_a_bad_address_is_refused():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and does not listen
        with pytest.raises(FreesamError, match="cannot reach a Ray cluster"):
            run([ITEM], ray=f"127.0.0.1:{ours.getsockname()[1]}")
    for address in ("", "local", "127.0.0.1:port"):
        with pytest.raises(SettingError, match="HOST:PORT"):
            run([ITEM], ray=address)


@given(st.integers(0, 500), st.integers(1, 8), st.integers(1, 64))
def test_chunks_hold_each_item_once_and_look_ahead_a_little(count, places, size):
    items, seen = iter(range(count)), []
    for chunk in driver._chunks(items, places, size):
        assert 0 < len(chunk) <= size and count - items.__length_hint__() - len(seen) <= places * size
        seen += chunk
    assert seen == list(range(count))


@given(st.integers(1, 8), st.integers(1, 8), st.integers(1, 64))
def test_workers_use_every_gpu_and_no_more(gpus, cores, workers):
    nodes, workers = [{"CPU": cores, "GPU": gpus}], min(workers, 8 * gpus)
    shares = driver._resources(nodes, RunOptions(workers=workers), 1000)
    assert len(shares) == workers and sum(share["num_cpus"] for share in shares) <= cores
    assert min(gpus, workers) - 0.01 < sum(share["num_gpus"] for share in shares) < min(gpus, workers) + 1e-9


def test_shares_of_a_cluster():
    nodes = [{"CPU": 16, "GPU": 2}, {"CPU": 6}]
    assert driver._resources(nodes, RunOptions(), 99) == [{"num_gpus": 1, "num_cpus": 4}] * 2
    assert driver._resources(nodes, RunOptions("cpu"), 99) == [{"num_cpus": 6}] * 3
    assert driver._resources(nodes, RunOptions("cpu"), 1) == [{"num_cpus": 16}]
    with pytest.raises(SettingError, match="16 workers at most"):
        driver._resources(nodes, RunOptions(workers=17), 99)
    with pytest.raises(SettingError, match="no GPU"):
        driver._resources(nodes[1:], RunOptions("cuda"), 99)
