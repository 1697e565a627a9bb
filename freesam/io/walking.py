"""The files in a folder and below it, without holding a list of them."""

import os
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

_is_ignored: ContextVar[Callable[[str], bool]] = ContextVar("is_ignored", default=lambda path: False)


@contextmanager
def ignoring(is_ignored: Callable[[str], bool]) -> Iterator[None]:
    """Leave the files that `is_ignored` names out of every walk inside, whichever reader makes it."""
    token = _is_ignored.set(is_ignored)
    try:
        yield
    finally:
        _is_ignored.reset(token)


def walk(
    folder: Path,
    suffixes: Container[str] | None,
    skip: Callable[[str], bool] = lambda path: False,
    *,
    hidden: bool = False,
) -> Iterator[tuple[str, OSError | None]]:
    """Paths inside `folder`, with / and in the disk's order. One with an error is a folder that cannot be
    listed. Symlink cycles, subfolders that `skip` names and, unless asked for, hidden names are left out.
    Without `suffixes`, every file is listed."""

    def is_wanted(file: os.DirEntry[str]) -> bool:
        has_suffix = suffixes is None or os.path.splitext(file.name)[1].lower() in suffixes
        return has_suffix and not _is_ignored.get()(file.path)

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
                    elif is_wanted(entry):
                        yield prefix + entry.name, None
        except OSError as error:
            yield prefix, error

    return below(str(folder), "", ())
