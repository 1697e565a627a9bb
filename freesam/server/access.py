"""Who may use the server. Imports no torch, so that a bad setting is reported before the model loads."""

import base64
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from freesam.errors import FreesamError
from freesam.server.limits import Refusal
from freesam.server.network import is_own_name

TOKEN_VARIABLE = "FREESAM_TOKEN"
LABEL_STUDIO = "/label-studio"

_ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:.]+\])(:\d+)?", re.ASCII)


@dataclass(frozen=True)
class Access:
    host: str = "127.0.0.1"  # the address that the server listens on
    token: str | None = field(default=None, repr=False)
    origins: tuple[str, ...] = ()  # of other sites whose pages may call the server, from `parse_origin`

    def __post_init__(self) -> None:
        if self.token is not None and not re.fullmatch(r"[!-~]+", self.token):
            raise FreesamError(f"{TOKEN_VARIABLE} must be printable ASCII without spaces")

    def check(self, path: str, headers: Mapping[str, str]) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        # Another site's page can send requests here, and read the answers if it points its own name at us.
        # It cannot know the token, so with one, any name will do: a proxy's, or a container's.
        if self.token is None and not is_own_name(host, self.host):
            raise Refusal(403, "unknown host name: use the address that the server printed")
        if origin not in (None, f"http://{host}", f"https://{host}", *self.origins):
            raise Refusal(403, f"requests from {origin} are refused: see freesam serve --allow-origin")
        if self.token is None or path == "/" or path.startswith("/static/"):  # the page asks for the token
            return
        if not hmac.compare_digest(_secret(path, headers.get("authorization", "")), self.token.encode()):
            raise Refusal(401, "the token is missing or wrong: send the header `Authorization: Bearer TOKEN`")


def parse_origin(text: str) -> str:
    """As a browser writes it in its Origin header."""
    origin = text.lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise FreesamError(f"--allow-origin takes one site, such as https://label.example.com, not {text!r}")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _secret(path: str, header: str) -> bytes:
    scheme, _, value = header.partition(" ")
    if scheme.lower() == "bearer":
        return value.strip().encode()
    if scheme.lower() == "basic" and path.startswith(f"{LABEL_STUDIO}/"):  # all that Label Studio can send
        try:
            return base64.b64decode(value).partition(b":")[2]
        except ValueError:
            pass
    return b""
