"""Resolving a model's name, hub id or path to a local file."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from freesam.checkpoints.folders import SUFFIXES, pick_from_folder
from freesam.checkpoints.hub import fetch
from freesam.errors import FreesamError

Source = str | os.PathLike[str]

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_REVISION = re.compile(r"\w[\w.+-]*(/\w[\w.+-]*)*")


def locate(source: Source, hub_ids: Mapping[str, str]) -> Path:
    """The absolute path of the checkpoint, downloaded first if it is on the hub and not in the cache."""
    found = identify(source, hub_ids)
    return found if isinstance(found, Path) else fetch(found)


def identify(source: Source, hub_ids: Mapping[str, str]) -> Path | str:
    """A local checkpoint's path, or else a hub id and any `@revision`. Reads no weights and uses no network.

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
        return pick_from_folder(path).absolute()
    if isinstance(source, str) and path.suffix not in SUFFIXES:
        name, at, revision = source.partition("@")
        if at and os.path.exists(name) and name not in hub_ids:
            raise FreesamError(f"{name} is a local path: only a Hugging Face model takes an @revision")
        if _HUB_ID.fullmatch(hub_id := hub_ids.get(name, name)):
            if at and not _REVISION.fullmatch(revision):
                raise FreesamError(f"{source}: {revision!r} is not the name of a branch, tag or commit")
            return hub_id + at + revision
        if len(path.parts) <= 1:
            choices = f"{', '.join(hub_ids)}, a Hugging Face id, a folder or a checkpoint file"
            raise FreesamError(f"unknown model {source!r}: use {choices}")
    raise FreesamError(f"{path}: no such checkpoint file or folder")
