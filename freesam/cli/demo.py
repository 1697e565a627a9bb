"""`freesam demo`."""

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
from freesam.cli.serve import PortOption, load_service
from freesam.server import network
from freesam.server.access import Access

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
    port: PortOption = 7860,
) -> None:
    """Serve a local page for labelling the objects in an image."""
    with reporting(USAGE):
        network.require_extra("demo")
        with network.listen(host, port) as listener:
            if not network.is_loopback(listener.getsockname()[0]):
                print_line("warning", f"there is no login: anyone who can reach {host} can use the page")

            from freesam.server.app import create_app

            app = create_app(load_service(model, precision, device), Access(host))
            print_result(f"Open {network.url_of(listener)} in a browser. Ctrl-C stops the server.")
            network.run(app, listener)
