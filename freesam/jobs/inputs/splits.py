"""A dataset's items: which are for training, for validation and for testing, and their flat names."""

import hashlib
import os
import pickle
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from freesam.io.scratch import encode
from freesam.jobs.inputs.index import Index
from freesam.jobs.inputs.listing import claim_name
from freesam.jobs.work import Item

_SPLIT = re.compile(r"(?:(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?)\d*", re.IGNORECASE)
_LAYOUT = ("images", "jpegimages")


def with_splits(
    index: Index, items: Iterable[tuple[Item, str]], stated: Iterable[tuple[str, Path]], val_fraction: float
) -> Iterator[Item]:
    """items: each with its path inside its input folder. stated: a split, and one of its folders or files."""
    for split, path in stated:
        index.run("INSERT OR IGNORE INTO stated VALUES (?, ?)", encode(os.path.abspath(path)), split)
    for item, inside in items:
        # By the name alone, so that an image keeps its split as others come and go. So do a file's pages.
        draw = int.from_bytes(hashlib.sha256(encode(inside)).digest()[:6]) / 2**48
        values = _own_split(index, item.path, inside), draw, item.prompts != (), pickle.dumps(item)
        index.run("INSERT INTO unsplit VALUES (NULL, ?, ?, ?, ?)", *values)
    found = {split for (split,) in index.all("SELECT DISTINCT split FROM unsplit")}
    if "train" not in found:  # such as COCO's val2017 on its own
        index.run("UPDATE unsplit SET split = NULL")
    index.run("UPDATE unsplit SET split = 'train' WHERE split IS NULL")
    if val_fraction and not found >= {"train", "val"}:
        limit = _limit(index, val_fraction)
        index.run("UPDATE unsplit SET split = 'val' WHERE split = 'train' AND draw < ?", limit)
    for split, data in index.stream("SELECT split, item FROM unsplit ORDER BY id"):
        item = pickle.loads(data)
        yield replace(item, name=_flat_name(index, item.name), split=split)


def _own_split(index: Index, path: Path, inside: str) -> str | None:
    absolute = Path(os.path.abspath(path))
    for place in (absolute, *absolute.parents):
        for (split,) in index.all("SELECT split FROM stated WHERE path = ?", encode(str(place))):
            return str(split)
    # Up to the input folder, or to the one that holds it as its `images`.
    depth = inside.count("/")
    above = [name for name in absolute.parts[: -1 - depth] if name.casefold() not in _LAYOUT][-1:]
    for name in reversed([*above, *inside.split("/")[:-1]]):
        if (found := _SPLIT.fullmatch(name)) and found.lastindex:
            return found[found.lastindex].lower()
    return None


def _limit(index: Index, fraction: float) -> float:
    """`fraction`, unless that would leave training or validation without an image that has objects."""
    query = "SELECT min(draw), max(draw) FROM unsplit WHERE split = 'train' AND has_objects"
    ((least, most),) = index.all(query)
    return fraction if least is None else min(max(fraction, least + 2**-49), most)


def _flat_name(index: Index, name: str) -> str:
    """supervision does not look into subfolders."""
    *folders, stem = name.split("/")
    kept = (one for one in folders if not _SPLIT.fullmatch(one) and one.casefold() not in _LAYOUT)
    return claim_name(index, "_".join([*kept, stem]), own=False) if folders else name
