"""Where a model's weights came from, and finding the float ones again."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from freesam.checkpoints.cache import digest, file_stamp, seen_at
from freesam.checkpoints.converted import Record, is_converted
from freesam.checkpoints.hub import fetch
from freesam.checkpoints.sources import Source, identify
from freesam.checkpoints.tensors import is_checkpoint
from freesam.errors import FreesamError


@dataclass
class Origin:
    """The file that a model was read from, and the source and calibration records of a converted file."""

    path: Path
    source: Record
    calibration: Record = field(default_factory=dict)
    converted: bool = False  # whether the file is converted, or a state dict that is int8 already
    stamp: list[int] | None = None

    @classmethod
    def of(cls, source: Source, hub_ids: Mapping[str, str]) -> "Origin":
        """The origin of `source`. Downloads the checkpoint if needed, but does not read it."""
        named = identify(source, hub_ids)
        path = named if isinstance(named, Path) else fetch(named)
        record: Record = {"hub_id": None, "file": path.name, "sha256": None}
        if isinstance(named, str):
            record |= zip(("hub_id", "revision"), named.split("@"), strict=False)
        return cls(path, record, stamp=file_stamp(path))

    def is_unchanged(self) -> bool:
        return self.stamp is not None and file_stamp(self.path) == self.stamp

    def hashed_source(self) -> Record:
        """The source record, with its digest if the file has not changed since the model was read."""
        if not self.converted and self.source["sha256"] is None and self.is_unchanged():
            self.source["sha256"] = digest(self.path)
        return self.source

    def float_checkpoint(self, hub_ids: Mapping[str, str]) -> Path | None:
        if not self.converted:
            return self.path
        if not isinstance(sha256 := self.source.get("sha256"), str):
            return None
        with contextlib.suppress(FreesamError):
            for path in self._candidates(sha256, hub_ids):
                with contextlib.suppress(FreesamError):
                    if os.path.isfile(path) and digest(path) == sha256:
                        return path
        return None

    def _candidates(self, sha256: str, hub_ids: Mapping[str, str]) -> Iterator[Path]:
        hub_id, name = self.source.get("hub_id"), Path(str(self.source.get("file"))).name
        yield self.path.parent / name
        yield from seen_at(sha256)
        # An untrusted file must not choose a download, so only the built-in models are fetched.
        revision = str(self.source.get("revision", "main"))
        if hub_id in hub_ids.values() and revision == "main":
            yield fetch(str(hub_id))
        elif isinstance(hub_id, str):
            from huggingface_hub import try_to_load_from_cache

            with contextlib.suppress(ValueError):  # not a valid id
                if isinstance(found := try_to_load_from_cache(hub_id, name, revision=revision), str):
                    yield Path(found)


def require_not_source(model: object, target: Path) -> None:
    """Refuse to write over a checkpoint, unless the model is known to come from another one."""
    if is_converted(target) or not is_checkpoint(target):
        return
    origin = getattr(model, "_freesam_origin", None)
    if origin is not None and origin.path.exists():
        if target.samefile(origin.path):
            kind = "state dict" if origin.converted else "float checkpoint"
            raise FreesamError(f"cannot write {target}: it is the {kind} that the model came from")
        if not origin.converted:
            return
    raise FreesamError(f"cannot write {target}: it is a checkpoint that the model may have come from")
