"""Fetching a repository's checkpoint from Hugging Face.

The hub's cache may hold any few of a repository's files, so the choice is made from the hub's own list. It is
then noted in the cache, per commit, and later loads need no network.
"""

import contextlib
import warnings
from pathlib import Path
from typing import Any

from freesam.checkpoints.folders import SUFFIXES, USUAL_NAMES, pick, pick_from_folder
from freesam.errors import FreesamError, first_line

_FIRST_CHOICE = USUAL_NAMES[0]
_NOTES = ".freesam"  # in the repository's folder of the hub's cache, so that they are copied along with it


def fetch(name: str) -> Path:
    """The checkpoint of `owner/model` or `owner/model@revision`, downloaded unless it is cached."""
    from huggingface_hub import errors

    hub_id, _, revision = name.partition("@")
    try:
        # The cache comes first: asking the hub for a newer revision stalls on a bad network.
        return (_cached(hub_id, revision or "main") or _download(hub_id, revision)).absolute()
    except FreesamError:
        raise
    except errors.GatedRepoError as error:
        raise FreesamError(
            f"{hub_id} is a gated repository: request access on its Hugging Face page, "
            "then run `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise FreesamError(
            f"unknown model {name!r}: not a local path, nor a Hugging Face model that you have access to"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise FreesamError(f"{hub_id} has no branch, tag or commit {revision or 'main'!r}") from error
    except errors.LocalEntryNotFoundError as error:
        raise FreesamError(
            f"{name} is not in the cache, and could not be downloaded from Hugging Face"
        ) from error
    except Exception as error:  # which HTTP client's errors come through depends on the hub's version
        raise FreesamError(f"cannot download {name}: {first_line(error)}") from error


def _folder_of(hub_id: str) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}")


def _cached(hub_id: str, revision: str) -> Path | None:
    """The checkpoint of the commit that the cache has for this revision, if it has any of its weights."""
    import huggingface_hub as hub

    folder = _folder_of(hub_id)
    ref = folder / "refs" / revision
    commit = ref.read_text() if ref.is_file() else revision
    snapshot, note = folder / "snapshots" / commit, folder / _NOTES / commit
    if (chosen := snapshot / (note.read_text("utf-8") if note.is_file() else _FIRST_CHOICE)).is_file():
        return chosen
    if not any(path.suffix in SUFFIXES for path in snapshot.glob("*")):
        return None
    try:
        names = hub.list_repo_files(hub_id, revision=commit)
    except Exception:  # offline, by whichever HTTP client's error
        lacks_first_choice = (folder / ".no_exist" / commit / _FIRST_CHOICE).exists()
        return _unconfirmed(hub_id, snapshot) if lacks_first_choice else None
    return _download_from(names, hub_id, revision=commit)


def _unconfirmed(hub_id: str, snapshot: Path) -> Path:
    """A cached model must load offline, even from a cache that another program or an older freesam filled."""
    path = pick_from_folder(snapshot)
    if path.name not in USUAL_NAMES:
        message = f"loading the cached {path.name}: cannot confirm offline that {hub_id} has no other weights"
        warnings.warn(message, stacklevel=2)
    return path


def _download(hub_id: str, revision: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    options: dict[str, Any] = {"revision": revision} if revision else {}
    try:
        return Path(hub.hf_hub_download(hub_id, _FIRST_CHOICE, **options))
    except LocalEntryNotFoundError:
        raise
    except EntryNotFoundError:
        return _download_from(hub.list_repo_files(hub_id, **options), hub_id, **options)


def _download_from(names: list[str], hub_id: str, **options: Any) -> Path:
    """Download the checkpoint among all of the repository's files, and note the choice."""
    import huggingface_hub as hub

    name = pick(names, hub_id, "repository")
    path = Path(hub.hf_hub_download(hub_id, name, **options))
    note = _folder_of(hub_id) / _NOTES / path.parents[name.count("/")].name
    with contextlib.suppress(OSError):  # a read-only cache
        note.parent.mkdir(exist_ok=True)
        note.write_text(name, "utf-8")
    return path
