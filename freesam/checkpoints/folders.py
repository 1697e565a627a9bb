"""Choosing the checkpoint among the files of a folder or a repository."""

from pathlib import Path

from freesam.errors import FreesamError

USUAL_NAMES = ("model.safetensors", "pytorch_model.bin")
SUFFIXES = (".safetensors", ".pth", ".pt", ".bin")


def pick(names: list[str], place: object, kind: str) -> str:
    for name in USUAL_NAMES:
        if name in names:
            return name
        if f"{name}.index.json" in names:
            raise FreesamError(f"{place}: the checkpoint is split into shards; save it as one file")
    files = sorted(name for name in names if name.endswith(SUFFIXES))
    if not files:
        raise FreesamError(f"{place}: the {kind} holds no checkpoint ({', '.join(SUFFIXES)})")
    if len(files) > 1:
        raise FreesamError(
            f"{place}: the {kind} holds several checkpoints; give the local path of one of {', '.join(files)}"
        )
    return files[0]


def pick_from_folder(folder: Path) -> Path:
    return folder / pick([path.name for path in folder.glob("*") if path.is_file()], folder, "folder")
