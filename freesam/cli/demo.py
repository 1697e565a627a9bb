"""`freesam demo`."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from freesam.cli.console import (
    USAGE,
    DeviceOption,
    ModelOption,
    PrecisionOption,
    print_line,
    print_result,
    reporting,
)

EXAMPLES = "freesam demo --model vit_h --port 8000"


def demo(
    model: ModelOption = "vit_b",
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS", help="The address to listen on. By default only this machine can connect."
        ),
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port, or 0 for any free one.")
    ] = 7860,
) -> None:
    """Serve a local page for clicking on an image and downloading the mask."""
    from freesam.server import network

    with reporting(USAGE):
        network.require_extra()
        with network.listen(host, port) as listener:
            if not network.is_loopback(listener.getsockname()[0]):
                print_line("warning", f"there is no login: anyone who can reach {host} can use the page")

            from freesam.layers.linear import precision_of
            from freesam.loader import load
            from freesam.models.family import segmenter_of
            from freesam.server.app import create_app

            sam = load(model, device=device, precision=precision)
            label = f"{Path(model).name} · {precision_of(sam)} · {segmenter_of(sam).device}"
            logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # queueing for the model is normal
            running = network.build_server(create_app(sam, label, host), listener)
            print_result(f"Open {network.url_of(listener)} in a browser. Ctrl-C stops the server.")
            running.run()
