import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import filelock
import pytest
import torch
from places import ROOT
from tiny import decisive_sam

import freesam
import freesam.loader
from freesam.checkpoints import cache
from freesam.models.sam import convert

pytestmark = pytest.mark.filterwarnings("error:.*(cached|converting again)")


@pytest.fixture
def source(tiny_checkpoint, tmp_path):
    return shutil.copy(tiny_checkpoint, tmp_path / "sam.pth")


def spy(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **options: calls.append(1) or function(*args, **options))
    return calls


@pytest.fixture
def conversions(monkeypatch):
    return spy(monkeypatch, convert, "convert_encoder")


def weights(source):
    return freesam.load(source, device="cpu").state_dict()


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def entries(folder):
    return list(folder.rglob("*.safetensors"))


def test_the_same_content_and_recipe_are_converted_once(source, tiny_checkpoint, conversions, monkeypatch):
    first = weights(source)
    again = freesam.load(tiny_checkpoint, device="cpu")
    assert same(first, again.state_dict())
    assert freesam.loader.checkpoint_of(again) == tiny_checkpoint
    assert len(conversions) == 1
    monkeypatch.setattr(cache, "RECIPE", cache.RECIPE + 1)
    weights(source)
    assert len(conversions) == 2


def test_a_warm_load_hashes_nothing_yet_notices_a_change(source, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NS", 0)
    hashes = spy(monkeypatch, hashlib, "file_digest")
    first = weights(source)
    weights(source)
    assert len(hashes) == 1
    before = source.stat()
    torch.save(decisive_sam(1).state_dict(), source)
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not same(first, weights(source))


def test_a_file_written_a_moment_ago_is_hashed_again(source, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NS", 10**15)
    hashes = spy(monkeypatch, hashlib, "file_digest")
    assert cache.digest(source) == cache.digest(source) == hashlib.sha256(source.read_bytes()).hexdigest()
    assert len(hashes) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-9], lambda b: b[:-9] + bytes(9)])
def test_a_corrupt_entry_is_rebuilt(source, cache_folder, conversions, damage):
    first = weights(source)
    (entry,) = entries(cache_folder)
    entry.write_bytes(damage(entry.read_bytes()))
    next(cache_folder.rglob("*.json")).write_text("[")
    entry.with_name(".left.partial").touch()
    with pytest.warns(UserWarning, match="converting again"):
        assert same(first, weights(source))
    assert same(first, weights(source))
    assert len(conversions) == 2
    assert not list(entry.parent.glob(".*"))


def test_a_read_only_cache_is_used_but_not_needed(source, cache_folder, conversions, monkeypatch):
    def refuse(*args, **options):
        raise OSError(30, "Read-only file system")

    first = weights(source)
    monkeypatch.setattr(Path, "mkdir", refuse)  # permissions would not stop a test that runs as root
    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    assert same(first, weights(source))
    assert len(conversions) == 1
    entries(cache_folder)[0].unlink()
    with pytest.warns(UserWarning, match="not cached.*Read-only file system"):
        assert same(first, weights(source))


def test_a_source_that_changes_meanwhile_is_not_cached(source, cache_folder, monkeypatch):
    read = freesam.loader.read_float

    def replace_and_read(path, stated):
        torch.save(decisive_sam(1).state_dict(), path)
        return read(path, stated)

    monkeypatch.setattr(freesam.loader, "read_float", replace_and_read)
    with pytest.warns(UserWarning, match="changed while it was being read"):
        weights(source)
    assert not entries(cache_folder)


def test_nothing_is_cached_for_floats_or_when_off(source, cache_folder, monkeypatch):
    freesam.load(source, device="cpu", precision="fp16")
    monkeypatch.setenv("FREESAM_CACHE", "off")
    weights(source)
    assert cache.cache_folder() is None
    assert not list(cache_folder.iterdir())


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no XDG folders")
def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("FREESAM_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache.cache_folder() == tmp_path / "freesam"


def test_of_several_processes_one_builds():
    script = """
import pathlib, time
from freesam.checkpoints.cache import cached
def build():
    time.sleep(0.5)
    return "built"
print(cached("0" * 64, read=pathlib.Path.read_text, build=build, write=lambda _, to: to.write_text("read")))
"""
    command = [sys.executable, "-c", script]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=ROOT) for _ in range(3)]
    assert sorted(process.communicate()[0].strip() for process in processes) == ["built", "read", "read"]
