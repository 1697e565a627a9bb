"""The exception and the warning that freesam raises. Any module may use it."""

from collections.abc import Iterator
from contextlib import contextmanager


class FreesamError(ValueError):
    """Bad input: an image, a prompt, a checkpoint or a setting. The message is one line for the user."""


class SettingError(FreesamError):
    """A job's wrong setting, as opposed to a failure of its work."""


class FallbackWarning(UserWarning):
    """A slower path is running in place of a fast one. The message says which, and why."""


@contextmanager
def prefixed(subject: object) -> Iterator[None]:
    """A FreesamError from inside gets `subject`, such as a file's path, in front of its message."""
    try:
        yield
    except FreesamError as error:
        raise FreesamError(f"{subject}: {error}") from error


def first_line(error: BaseException) -> str:
    """Shorten another library's exception to a phrase that fits into one of our messages."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def one_line(text: str) -> str:
    """Text that can be printed as one line. A file's name may hold line breaks and bytes that are no text."""
    return " ".join(text.splitlines()).encode(errors="backslashreplace").decode()
