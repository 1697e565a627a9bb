"""The exception and the warning that freesam raises. Any module may use it."""

from collections.abc import Iterator
from contextlib import contextmanager


class FreesamError(ValueError):
    """Bad input: an image, a prompt, a checkpoint or a setting. The message is one line for the user."""


class SettingError(FreesamError):
    """An invalid job setting, as opposed to a failure while the job runs."""


class FallbackWarning(UserWarning):
    """A slower path is running in place of a fast one. The message says which, and why."""


@contextmanager
def prefixed(subject: object) -> Iterator[None]:
    """Prefix any FreesamError raised inside with `subject`, such as a file's path."""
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
    """Make text printable as one line. A file name may contain line breaks and undecodable bytes."""
    return " ".join(text.splitlines()).encode(errors="backslashreplace").decode()
