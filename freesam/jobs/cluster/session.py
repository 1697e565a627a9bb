"""Starting a private Ray or joining a cluster, quietly, and leaving it again."""

import logging
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

from freesam.errors import FreesamError, SettingError, first_line

# Ray reads most of these when it is imported.
_DEFAULTS = {
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or under `uv run` it uploads the current folder, images and all
}
_JOINING = {"RAY_NUM_REDIS_GET_RETRIES": "2", "RAY_py_gcs_connect_timeout_s": "5"}
_PRIVATE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too: use loopback, and seek no route to a public DNS
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",  # loopback is open to the machine's other users
}
_STORE_BYTES = 1 << 30  # for results on their way to the driver; more spills to the temporary folder
_LONGEST_TEMP = 20  # Ray's sockets go below it, and a socket's path is limited to about 100 bytes
_CONNECT_SECONDS = 5


@contextmanager
def session(address: str | None) -> Iterator[None]:
    """Inside, `import ray` gives a connected Ray: the cluster at `address`, or else a new one."""
    if find_spec("ray") is None or find_spec("psutil") is None:
        raise SettingError("--workers and --ray need Ray: pip install 'freesam[ray]'")
    if address is None:
        environment = _DEFAULTS | os.environ | _PRIVATE | {"RAY_AUTH_TOKEN": secrets.token_hex()}
    else:
        _require_listener(address)
        environment = _DEFAULTS | _JOINING | os.environ
    with ExitStack() as stack:
        stack.callback(_set_environment, dict(os.environ))
        _set_environment(environment)
        with warnings.catch_warnings(action="ignore"):
            import ray

            try:
                if address is None:
                    stack.enter_context(_private())
                else:
                    stack.callback(ray.shutdown)
                    ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
            except Exception as error:  # Ray raises many kinds, and plain Exception too
                what = "start Ray" if address is None else f"join the Ray cluster at {address}"
                raise FreesamError(f"cannot {what}: {first_line(error)}") from error
        yield


def _set_environment(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


@contextmanager
def _private() -> Iterator[None]:
    import psutil
    import ray

    parent = None if len(tempfile.gettempdir()) <= _LONGEST_TEMP or os.name == "nt" else "/tmp"
    temporary = tempfile.TemporaryDirectory(prefix="fs-", dir=parent, ignore_cleanup_errors=True)
    others = psutil.Process().children(recursive=True)
    with temporary as folder, ExitStack() as later:
        try:
            _start(os.path.join(folder, "r"))  # Ray makes its own folder world-writable
            pids = [str(one.pid) for one in psutil.Process().children(recursive=True) if one not in others]
            janitor = [sys.executable, "-P", str(Path(__file__).with_name("janitor.py")), folder, *pids]
            later.enter_context(subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True))
            yield
        finally:
            ray.shutdown()


def _start(folder: str) -> None:
    import ray
    from ray._private.node import Node

    # With the dashboard and the statistics both off, Ray still starts their process, which asks three clouds'
    # metadata addresses where it is running. No option prevents that, and nothing here needs the process.
    original = Node.start_api_server  # an AttributeError here stops a Ray that has renamed it from starting
    Node.start_api_server = lambda *args, **kwargs: None  # type: ignore[method-assign]
    try:
        ray.init(
            "local",
            resources={"TPU": 0},  # finding a TPU leads to a metadata address too
            object_store_memory=_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.CRITICAL,
            log_to_driver=False,
            _temp_dir=folder,
        )
    finally:
        Node.start_api_server = original  # type: ignore[method-assign]


def _require_listener(address: str) -> None:
    """Fail fast: Ray itself retries a dead address for minutes."""
    if address == "auto":
        return
    try:
        url = urlsplit(address if "://" in address else f"//{address}")
        host, port = url.hostname, url.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise SettingError(f"--ray takes HOST:PORT or auto, not {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise FreesamError(f"cannot reach a Ray cluster at {address}: {first_line(error)}") from error
