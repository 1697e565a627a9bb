"""The `freesam` program."""

import gc

import typer

from freesam.cli.check import check
from freesam.cli.convert import convert
from freesam.cli.demo import demo
from freesam.cli.embed import embed
from freesam.cli.info import info
from freesam.cli.segment import segment

app = typer.Typer(
    help="Segment Anything, quantized and fast.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (segment, embed, demo, check, convert, info):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="freesam")
    finally:
        gc.freeze()  # or Python would search all of torch's objects for garbage on its way out
