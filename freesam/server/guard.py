"""What every request passes before its route: the access rules, and the limit on its body's size."""

import asyncio

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from freesam.server import limits
from freesam.server.access import LABEL_STUDIO, Access
from freesam.server.errors import error_reply

_HEADERS = [
    (b"content-security-policy", b"default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-cache"),  # so that a browser never mixes the scripts of two versions
]


class Guard:
    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, limit, received = Headers(scope=scope), _body_limit(scope["path"]), 0

        async def counting() -> Message:
            nonlocal received
            message = await receive()
            received += len(message.get("body", b""))
            if received > limit:  # FastAPI would turn any other class into "error parsing the body"
                raise HTTPException(413, _too_large(limit))
            return message

        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS]
            await send(message)

        try:
            self._access.check(scope["path"], headers)
            if int(headers.get("content-length", 0)) > limit:
                raise limits.Refusal(413, _too_large(limit))
        except limits.Refusal as refusal:
            return await error_reply(refusal.status, str(refusal))(scope, receive, with_headers)
        try:
            await self._app(scope, counting, with_headers)
        except asyncio.CancelledError:  # uvicorn's last step at Ctrl-C, which would log a traceback
            await error_reply(503, "the server is shutting down")(scope, receive, with_headers)


def _body_limit(path: str) -> int:
    if path in ("/v1/images", "/pictures"):
        return limits.MAX_UPLOAD
    return limits.MAX_LABEL_STUDIO_JSON if path.startswith(LABEL_STUDIO) else limits.MAX_JSON


def _too_large(limit: int) -> str:
    return f"the request's body is over the limit of {limit / limits.MIB:g} MiB"
