"""The `freesam` program."""

import atexit
import gc
import sys
from typing import Annotated

import typer

import freesam
from freesam.cli import check, convert, demo, embed, info, segment, serve, track
from freesam.cli.help import GroupedCommand

app = typer.Typer(
    help="Segment Anything, quantized and fast.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command, examples in (
    (segment.segment, segment.EXAMPLES),
    (track.track, track.EXAMPLES),
    (embed.embed, embed.EXAMPLES),
    (serve.serve, serve.EXAMPLES),
    (demo.demo, demo.EXAMPLES),
    (check.check, check.EXAMPLES),
    (convert.convert, convert.EXAMPLES),
    (info.info, info.EXAMPLES),
):
    app.command(cls=GroupedCommand, epilog=examples)(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"freesam {freesam.__version__}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def _skip_last_collection() -> None:
    """Unless Triton is built with nanobind, as it is from 3.9 on, which lists whatever is left as a leak."""
    bound = getattr(getattr(sys.modules.get("triton._C.libtriton"), "ir", None), "context", None)
    if not type(bound).__module__.startswith("nanobind"):
        gc.freeze()


def main() -> None:
    # Importing torch makes a million objects that never die. Searching them for cycles, several times then
    # and again at the exit, takes more than a second.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(_skip_last_collection)
    app(prog_name="freesam")
