"""Resolving a model's name, hub id or path to a local file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from freesam.errors import FreesamError, first_line

Source = str | os.PathLike[str]

_HUB_FILE = "model.safetensors"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def locate(source: Source, hub_ids: Mapping[str, str]) -> Path:
    """The absolute path of the checkpoint, downloaded first if it is on the hub and not in the cache."""
    found = identify(source, hub_ids)
    return found if isinstance(found, Path) else _fetch(found)


def identify(source: Source, hub_ids: Mapping[str, str]) -> Path | str:
    """A local checkpoint's path, or else a hub id. Quick: reads no weights and uses no network.

    hub_ids: maps the short model names to their hub ids.
    """
    if not isinstance(source, str | os.PathLike):
        raise FreesamError(f"the model must be a name or a path, not {type(source).__name__}")
    if isinstance(source, str) and source in hub_ids:
        return hub_ids[source]
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return path.absolute()
    if source and os.path.isdir(path):
        return _pick_from_folder(path).absolute()
    if isinstance(source, str) and path.suffix not in _SUFFIXES:
        if _HUB_ID.fullmatch(source):
            return source
        if len(path.parts) <= 1:
            choices = f"{', '.join(hub_ids)}, a Hugging Face id, a folder or a checkpoint file"
            raise FreesamError(f"unknown model {source!r}: use {choices}")
    raise FreesamError(f"{path}: no such checkpoint file or folder")


def _pick(names: list[str], place: object, kind: str) -> str:
    """The one checkpoint among the files of a folder or a repository."""
    for name in (_HUB_FILE, "pytorch_model.bin"):
        if name in names:
            return name
        if f"{name}.index.json" in names:
            raise FreesamError(f"{place}: the checkpoint is split into shards; save it as one file")
    files = sorted(name for name in names if name.endswith(_SUFFIXES))
    if not files:
        raise FreesamError(f"{place}: the {kind} holds no checkpoint ({', '.join(_SUFFIXES)})")
    if len(files) > 1:
        raise FreesamError(
            f"{place}: the {kind} holds several checkpoints; give the local path of one of {', '.join(files)}"
        )
    return files[0]


def _pick_from_folder(folder: Path) -> Path:
    return folder / _pick([path.name for path in folder.glob("*") if path.is_file()], folder, "folder")


def _cached(hub_id: str) -> Path | None:
    """The repository's checkpoint, if the hub's cache has it."""
    import huggingface_hub as hub

    found = hub.try_to_load_from_cache(hub_id, _HUB_FILE)
    if isinstance(found, str):
        return Path(found)
    if found is None:  # any other value means that the repository is known to have no such file
        return None
    repository = Path(hub.constants.HF_HUB_CACHE, f"models--{hub_id.replace('/', '--')}")
    try:
        return _pick_from_folder(repository / "snapshots" / (repository / "refs" / "main").read_text())
    except (FreesamError, OSError):
        return None


def _download(hub_id: str) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hub.hf_hub_download(hub_id, _HUB_FILE))
    except LocalEntryNotFoundError:
        raise
    except EntryNotFoundError:
        return Path(hub.hf_hub_download(hub_id, _pick(hub.list_repo_files(hub_id), hub_id, "repository")))


def _fetch(hub_id: str) -> Path:
    from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

    try:
        # The cache comes first: asking the hub for a newer revision stalls on a bad network.
        return (_cached(hub_id) or _download(hub_id)).absolute()
    except FreesamError:
        raise
    except RepositoryNotFoundError as error:
        raise FreesamError(
            f"unknown model {hub_id!r}: not a local path, nor a Hugging Face model that you have access to"
        ) from error
    except LocalEntryNotFoundError as error:
        raise FreesamError(
            f"{hub_id} is not in the cache, and could not be downloaded from Hugging Face"
        ) from error
    except Exception as error:  # which HTTP client's errors come through depends on the hub's version
        raise FreesamError(f"cannot download {hub_id}: {first_line(error)}") from error
