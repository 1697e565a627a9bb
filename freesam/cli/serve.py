"""`freesam serve`, and what `freesam demo` shares with it."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from freesam.cli.console import USAGE, DeviceOption, ModelOption, PrecisionOption, print_result, reporting
from freesam.errors import FreesamError
from freesam.server import network
from freesam.server.access import TOKEN_VARIABLE, Access, parse_origin
from freesam.server.limits import STORE_MIB

if TYPE_CHECKING:
    from freesam.server.service import Service

EXAMPLES = """
freesam serve --model sam2.1_hiera_large
freesam serve --host 0.0.0.0 --allow-origin https://label.example.com
freesam serve --label-studio http://localhost:8080
"""

PortOption = Annotated[
    int, typer.Option(metavar="N", min=0, max=65535, help="The port, or 0 for any free one.")
]


def serve(
    model: ModelOption = "vit_b",
    precision: PrecisionOption = "int8",
    device: DeviceOption = None,
    host: Annotated[
        str,
        typer.Option(
            metavar="ADDRESS",
            help=f"The address to listen on. Any but loopback needs a token in ${TOKEN_VARIABLE}.",
        ),
    ] = "127.0.0.1",
    port: PortOption = 8000,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="ORIGIN", help="A site whose pages may call the API. May be repeated."),
    ] = None,
    label_studio: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="Be the ML back end of the Label Studio at this address. Its access token is read from "
            "$LABEL_STUDIO_API_KEY.",
        ),
    ] = None,
    store_mib: Annotated[
        int, typer.Option(metavar="N", min=1, help="The memory for embeddings and their image files, in MiB.")
    ] = STORE_MIB,
) -> None:
    """Serve masks over HTTP: an API, a Label Studio back end, and a page for labelling."""
    with reporting(USAGE):
        network.require_extra("serve")
        from freesam.server.label_studio.client import KEY_VARIABLE, LabelStudio

        token, key = (os.environ.get(name, "").strip() or None for name in (TOKEN_VARIABLE, KEY_VARIABLE))
        access = Access(host, token, tuple(map(parse_origin, allow_origin or ())))
        studio = None if label_studio is None else LabelStudio(label_studio, key)
        with network.listen(host, port) as listener:
            if token is None and not network.is_loopback(listener.getsockname()[0]):
                raise FreesamError(f"other machines can reach {host}: set {TOKEN_VARIABLE} to a secret token")

            from freesam.server.app import create_app

            app = create_app(load_service(model, precision, device, store_mib), access, studio)
            print_result(f"Serving on {network.url_of(listener)} until Ctrl-C.")
            network.run(app, listener)


def load_service(model: str, precision: str, device: str | None, store_mib: int = STORE_MIB) -> "Service":
    from freesam.loader import load
    from freesam.server.service import Service

    service = Service(load(model, device=device, precision=precision), Path(model).name, store_mib)
    if service.segmenter.device.type == "cuda":
        service.warm_up()
    return service
