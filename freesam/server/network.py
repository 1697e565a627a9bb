"""Where the server listens. Imports no torch, so that a bad address is reported before the model loads."""

import contextlib
import gc
import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from freesam.errors import FreesamError, first_line

_PACKAGES = "cachetools", "fastapi", "httptools", "httpx2", "uvicorn"


def require_extra(name: str) -> None:
    if missing := [package for package in _PACKAGES if not find_spec(package)]:
        raise FreesamError(f"the server needs {', '.join(missing)}: pip install 'freesam[{name}]'")


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else first_line(error).partition(" (while")[0]
        raise FreesamError(
            f"cannot listen on {host}, port {port}: {reason}; choose another --port or --host"
        ) from error
    # Connections inherit this, which asyncio does not set on a socket from `create_server`. Without it, a
    # reply's body waits 40 ms for the client to acknowledge the headers.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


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


def build_server(app: Callable[..., Any]) -> Any:
    """A uvicorn server, whose `run` takes the listening sockets."""
    import uvicorn

    config = uvicorn.Config(
        app,
        loop="asyncio",
        http="httptools",
        ws="none",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=75,  # longer than a proxy's usual 60 seconds, so that the proxy closes first
        timeout_graceful_shutdown=5,
    )
    return uvicorn.Server(config)


def run(app: Callable[..., Any], listener: socket.socket) -> None:
    """Serve until Ctrl-C, with the whole process tuned for short waits."""
    gc.collect()
    gc.freeze()  # a full collection of torch's objects would stop every thread for a tenth of a second
    sys.setswitchinterval(0.0005)  # a click needs the GIL many times, and by default may wait 5 ms for each
    with contextlib.suppress(KeyboardInterrupt):
        build_server(app).run([listener])


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
