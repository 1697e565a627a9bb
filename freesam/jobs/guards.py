"""Keeping a job from overwriting files that no job wrote."""

import os
from pathlib import Path

from freesam.errors import FreesamError
from freesam.io.embeddings import is_embedding
from freesam.io.outputs.amg import METADATA, replaceable_results


def clear_the_way(output: Path, new: list[str], ours: list[str], image: Path | None) -> list[str]:
    """Reject the `new` names unless they are free or hold recognizable results (a folder of masks, or an
    embedding). Returns the names of such results, which may be deleted."""
    found: list[str] = []
    for folder in {parent for name in new for parent in Path(name).parents}:
        if os.path.lexists(output / folder) and not (output / folder).is_dir():
            raise FreesamError(f"{output / folder} is a file, where a folder is needed")
    for name in new:
        if not ours and Path(name).name == METADATA:
            found += [
                path.relative_to(output).as_posix() for path in replaceable_results((output / name).parent)
            ]
        elif name.endswith(".safetensors") and is_embedding(output / name):
            found.append(name)
    for name in new:
        if name not in found and os.path.lexists(output / name):
            raise FreesamError(f"{output / name} is not from an earlier run; choose another output folder")
    if image is not None and (ours or found):
        source = os.path.realpath(image)
        if any(os.path.realpath(output / name) == source for name in (*ours, *found)):
            raise FreesamError("it would be overwritten by its own masks; choose another output folder")
    return found
