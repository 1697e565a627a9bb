"""Where the page is served. Imports no torch, so that a bad address is reported before the model loads."""

import ipaddress
import os
import socket
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from freesam.errors import FreesamError, first_line

MAX_UPLOAD = 256 << 20  # bytes


def require_extra() -> None:
    if not all(map(find_spec, ("flask", "waitress"))):
        raise FreesamError("the demo needs Flask and waitress: pip install 'freesam[demo]'")


def listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else first_line(error).partition(" (while")[0]
        raise FreesamError(
            f"cannot listen on {host}, port {port}: {reason}; choose another --port or --host"
        ) from error


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    if ipaddress.ip_address(host).is_unspecified:
        host = "::1" if ":" in host else "127.0.0.1"
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"


def is_loopback(host: str) -> bool:
    address = _address(host)
    return host == "localhost" if address is None else address.is_loopback


def is_own_name(header: str, host: str) -> bool:
    """Whether a Host header names a server that listens on `host`. Any port will do, as behind a tunnel."""
    try:
        name = urlsplit(f"//{header}").hostname or ""
    except ValueError:
        return False
    if is_loopback(name) or name == host.lower():
        return True
    return not is_loopback(host) and (_address(name) is not None or name == socket.gethostname().lower())


def build_server(app: Callable[..., Any], listener: socket.socket) -> Any:
    """A waitress server, whose `run()` returns on Ctrl-C."""
    from waitress.server import create_server

    # waitress refuses a body of exactly its limit.
    return create_server(app, sockets=[listener], threads=8, max_request_body_size=MAX_UPLOAD + 1)


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
