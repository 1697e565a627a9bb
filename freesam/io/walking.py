"""The files in a folder and below it, without holding a list of them."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def walk(
    folder: Path,
    is_wanted: Callable[[str], bool],
    skip: Callable[[str], bool] = lambda path: False,
    *,
    hidden: bool = False,
) -> Iterator[tuple[str, OSError | None]]:
    """Paths inside `folder`, with / and in the disk's order. One with an error is a folder that cannot be
    listed. Symlink cycles, subfolders that `skip` names and, unless asked for, hidden names are left out.
    `is_wanted` chooses the files. Like `skip`, it gets a whole path."""

    def below(path: str, prefix: str, above: tuple[Path, ...]) -> Iterator[tuple[str, OSError | None]]:
        real = Path(os.path.realpath(path))
        if any(earlier.is_relative_to(real) for earlier in above):
            return
        try:
            with os.scandir(path) as entries:
                for entry in entries:
                    if entry.name.startswith(".") and not hidden:
                        continue
                    if os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir():
                        if not skip(entry.path):
                            yield from below(entry.path, f"{prefix}{entry.name}/", (*above, real))
                    elif is_wanted(entry.path):
                        yield prefix + entry.name, None
        except OSError as error:
            yield prefix, error

    return below(str(folder), "", ())
