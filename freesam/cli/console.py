"""What the commands share: options, one-line messages and exit statuses."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from freesam import memory
from freesam.errors import FreesamError, first_line, one_line

FAILED = 1
USAGE = 2

ModelOption = Annotated[
    str,
    typer.Option(metavar="SOURCE", help="vit_b, vit_l, vit_h, a Hugging Face id, a folder or a checkpoint."),
]
PrecisionOption = Annotated[str, typer.Option(metavar="P", help="int8, fp16, bf16 or fp32.")]
DeviceOption = Annotated[
    str | None, typer.Option(metavar="D", help="cpu, cuda, cuda:N or mps. By default the best one present.")
]


def print_error(error: Exception) -> None:
    if isinstance(error, OSError) and error.filename:
        print_line("error", f"{error.filename}: {first_line(error)}")
    else:
        print_line("error", error)


@contextmanager
def reporting(status: int) -> Iterator[None]:
    """Print each warning as one line. Bad input prints as one line too, and exits with `status`.

    So does a lack of memory, with FAILED.
    """
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *args, **kwargs: print_line("warning", message)
        try:
            yield
        except BrokenPipeError:  # as in `freesam ... | head`; typer ends quietly
            raise
        except (FreesamError, OSError) as error:
            print_error(error)
            raise typer.Exit(status) from error
        except Exception as error:
            if not memory.is_out_of_memory(error):
                raise
            print_line("error", memory.out_of_memory_line(error, memory.MODEL))
            raise typer.Exit(FAILED) from error


def print_line(kind: str, message: object) -> None:
    print(one_line(f"freesam: {kind}: {message}"), file=sys.stderr, flush=True)


def print_result(text: str) -> None:
    print(one_line(text), flush=True)
