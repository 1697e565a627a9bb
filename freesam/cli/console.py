"""What the commands share: options, one-line messages and exit statuses."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from freesam import memory
from freesam.cli.help import MODEL
from freesam.errors import FreesamError, SettingError, first_line, one_line

FAILED = 1
USAGE = 2

MODEL_SOURCES = (
    "vit_b, vit_l, vit_h, sam2.1_hiera_tiny (or _small, _base_plus, _large) or a Hugging Face id, "
    "each with an optional @revision; a folder; or a checkpoint file."
)
ModelOption = Annotated[str, typer.Option(metavar="SOURCE", help=MODEL_SOURCES, rich_help_panel=MODEL)]
PrecisionOption = Annotated[
    str, typer.Option(metavar="NAME", help="int8, fp16, bf16 or fp32.", rich_help_panel=MODEL)
]
DeviceOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="cpu, cuda, cuda:N or mps. The default is the fastest available.",
        rich_help_panel=MODEL,
    ),
]


class _LogLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_line(record.levelname.lower(), record.getMessage())


@contextmanager
def _printing_the_log() -> Iterator[None]:
    log = logging.getLogger("freesam")
    before = log.handlers, log.level, log.propagate
    log.handlers, log.propagate = [_LogLines()], False
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.handlers, level, log.propagate = before
        log.setLevel(level)


def print_error(error: Exception) -> None:
    if isinstance(error, OSError) and error.filename:
        print_line("error", f"{error.filename}: {first_line(error)}")
    else:
        print_line("error", error)


@contextmanager
def reporting(status: int) -> Iterator[None]:
    """Print warnings, log messages and bad-input errors as one line each. Bad input exits with `status`.

    Running out of memory exits with FAILED, and an invalid job setting with USAGE.
    """
    with warnings.catch_warnings(), _printing_the_log():
        warnings.showwarning = lambda message, *args, **kwargs: print_line("warning", message)
        try:
            yield
        except BrokenPipeError:  # as in `freesam ... | head`; typer exits quietly
            raise
        except (FreesamError, OSError) as error:
            print_error(error)
            raise typer.Exit(USAGE if isinstance(error, SettingError) else status) from error
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            print_line("error", memory.out_of_memory_line(error, memory.MODEL))
            raise typer.Exit(FAILED) from error


def print_line(kind: str, message: object) -> None:
    print(one_line(f"freesam: {kind}: {message}"), file=sys.stderr, flush=True)


def print_result(text: str) -> None:
    print(one_line(text), flush=True)
