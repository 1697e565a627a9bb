"""A stand-in for the hub, which fills the cache as huggingface_hub does."""

import contextlib
import itertools
import json
import shutil

import huggingface_hub
import pytest
from huggingface_hub import errors
from safetensors import safe_open

import freesam
from freesam.checkpoints.sources import identify, locate
from freesam.loader import checkpoint_of
from freesam.models.family import hub_ids

COMMITS = {"main": "a" * 40, "v1.0": "b" * 40, "refs/pr/3": "c" * 40}


def http_error(kind):
    return kind.__new__(kind)  # its arguments depend on the hub's version


class Hub:
    def __init__(self, cache, weights):
        self.cache, self.weights = cache, weights
        self.files, self.error, self.online, self.requests = ["model.safetensors"], None, True, 0

    def _commit(self, revision, offline_error):
        self.requests += 1
        if not self.online:
            raise offline_error("no network")
        if self.error or revision not in (*COMMITS, *COMMITS.values()):
            raise http_error(self.error or errors.RevisionNotFoundError)
        return COMMITS.get(revision, revision)

    def list_repo_files(self, hub_id, revision="main"):
        self._commit(revision, ConnectionError)
        return ["README.md", *self.files]

    def hf_hub_download(self, hub_id, name, revision="main"):
        commit = self._commit(revision, errors.LocalEntryNotFoundError)
        folder = self.cache / f"models--{hub_id.replace('/', '--')}"
        path = folder / ("snapshots" if name in self.files else ".no_exist") / commit / name
        for file in (path, folder / "refs" / revision):
            file.parent.mkdir(parents=True, exist_ok=True)
        if revision != commit:
            (folder / "refs" / revision).write_text(commit)
        if name not in self.files:
            path.touch()
            raise http_error(errors.EntryNotFoundError)
        return str(shutil.copy(self.weights, path))

    def fill(self, names):
        """As another program would."""
        shutil.rmtree(self.cache, ignore_errors=True)
        for name in names:
            with contextlib.suppress(errors.EntryNotFoundError):
                self.hf_hub_download("lab/cells", name)


@pytest.fixture
def hub(tmp_path, monkeypatch, tiny_checkpoint):
    hub = Hub(tmp_path / "hub", tiny_checkpoint)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(hub.cache))
    for name in ("list_repo_files", "hf_hub_download"):
        monkeypatch.setattr(huggingface_hub, name, getattr(hub, name))
    return hub


def choice(source="lab/cells"):
    try:
        return locate(source, hub_ids()).as_posix().partition("/snapshots/")[2]
    except freesam.FreesamError as error:
        return str(error)


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        (["model.safetensors", "pytorch_model.bin", "old.pth"], "/model.safetensors"),
        (["pytorch_model.bin", "optimizer.pt"], "/pytorch_model.bin"),
        (["cells.pth"], "/cells.pth"),
        (["weights/cells.pth"], "/weights/cells.pth"),
        (["nuclei.pth", "cells.pth"], "one of cells.pth, nuclei.pth"),
        (["model.safetensors.index.json", "model-00001-of-00002.safetensors"], "save it as one file"),
    ],
)
def test_what_is_cached_never_changes_the_choice(hub, files, wanted):
    hub.files, names = files, sorted({"model.safetensors", *files})
    for count in range(len(names) + 1):
        for cached in itertools.combinations(names, count):
            hub.fill(cached)
            assert choice().endswith(wanted), cached
            requests = hub.requests
            assert choice().endswith(wanted), cached
            assert hub.requests == requests or not wanted.startswith("/")


def test_a_choice_that_cannot_be_confirmed_offline_says_so(hub):
    hub.files = ["cells.pth"]
    hub.fill(["model.safetensors", "cells.pth"])
    hub.online = False
    with pytest.warns(UserWarning, match=r"cached cells\.pth: cannot confirm offline"):
        assert choice().endswith("/cells.pth")


def test_offline_a_second_choice_does_not_stand_in_for_the_first(hub):
    hub.files = ["model.safetensors", "pytorch_model.bin"]
    hub.fill(["pytorch_model.bin"])
    hub.online = False
    assert "not in the cache" in choice()


@pytest.mark.parametrize("name", ["model.safetensors", "cells.pth"])
def test_each_revision_is_fetched_once_and_kept_apart(hub, name):
    hub.files = [name]
    for hub.online in (True, False):
        for revision, commit in COMMITS.items():
            assert choice(f"lab/cells@{revision}") == choice(f"lab/cells@{commit}") == f"{commit}/{name}"


def test_a_converted_file_records_its_revision_and_never_downloads_it(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("FREESAM_CACHE", "off")
    assert identify("vit_b@v1.0", hub_ids()) == "facebook/sam-vit-base@v1.0"
    freesam.save(freesam.load("vit_b@v1.0", device="cpu"), tmp_path / "sam")
    with safe_open(tmp_path / "sam", "pt") as file:
        source = json.loads(file.metadata()["freesam.source"])
    assert (source["hub_id"], source["revision"]) == ("facebook/sam-vit-base", "v1.0")
    sam, requests = freesam.load(tmp_path / "sam", device="cpu"), hub.requests
    assert checkpoint_of(sam).parent.name == COMMITS["v1.0"]
    shutil.rmtree(hub.cache)
    assert checkpoint_of(sam) is None and hub.requests == requests


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("lab/cells", errors.GatedRepoError, "lab/cells is a gated repository: request access"),
        ("lab/cells", errors.RepositoryNotFoundError, "unknown model 'lab/cells'"),
        ("lab/cells@v9", None, "lab/cells has no branch, tag or commit 'v9'"),
        ("lab/cells@", None, "'' is not the name of a branch"),
        ("lab/cells@../x", None, "'../x' is not the name of a branch"),
    ],
)
def test_the_cause_is_named(hub, source, error, message):
    hub.error = error
    assert message in choice(source)


def test_a_local_path_may_hold_an_at_sign_and_takes_no_revision(tmp_path):
    (tmp_path / "sam@2x").touch()
    assert identify(str(tmp_path / "sam@2x"), {}) == tmp_path / "sam@2x"
    assert "only a Hugging Face model takes" in choice(f"{tmp_path}@v1")
