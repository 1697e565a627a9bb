"""Every failure as a status and `{"error": "the cause"}`."""

from typing import Any

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from freesam.errors import FreesamError, one_line
from freesam.memory import is_out_of_memory

_MEANINGS = {
    400: "The image or the prompt cannot be used.",
    401: "The token is missing or wrong.",
    403: "The host name or the origin is not allowed.",
    404: "The server does not have this image, or no longer has it. Upload it again.",
    408: "The upload stalled.",
    413: "The body or the image is too large.",
    422: "The body does not fit the schema.",
    424: "Label Studio did not hand over the image.",
    429: "The queue is full. Try again after Retry-After seconds.",
    503: "The server is shutting down.",
    507: "The server ran out of memory.",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class Error(BaseModel):
    error: str


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """For the schema: a route's `responses`."""
    return {status: {"model": Error, "description": _MEANINGS[status]} for status in statuses}


def error_reply(status: int, message: str) -> JSONResponse:
    return JSONResponse({"error": one_line(message)}, status, _HEADERS.get(status))


def add_handlers(app: FastAPI) -> None:
    @app.exception_handler(FreesamError)
    async def bad_input(request: Request, error: FreesamError) -> JSONResponse:
        return error_reply(getattr(error, "status", 400), str(error))

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> JSONResponse:
        if isinstance(error.body, bytes):
            return error_reply(422, "the body must be JSON, with the header `Content-Type: application/json`")
        return error_reply(422, "; ".join(map(_describe, error.errors()[:3])))

    @app.exception_handler(HTTPException)
    async def refused(request: Request, error: HTTPException) -> JSONResponse:
        return JSONResponse({"error": error.detail}, error.status_code, error.headers)

    @app.exception_handler(ClientDisconnect)
    async def gone(request: Request, error: ClientDisconnect) -> JSONResponse:
        return error_reply(400, "the upload was cut short")

    @app.exception_handler(MemoryError)
    @app.exception_handler(RuntimeError)
    async def out_of_memory(request: Request, error: Exception) -> JSONResponse:
        if not is_out_of_memory(error):
            raise error
        return error_reply(507, "the server ran out of memory: try a smaller image, or a smaller --model")

    @app.exception_handler(Exception)
    async def bug(request: Request, error: Exception) -> JSONResponse:
        return error_reply(500, "the server failed: its log has the cause")


def _describe(problem: dict[str, Any]) -> str:
    if problem["type"] == "json_invalid":
        return f"the body is not valid JSON: {problem['ctx']['error']}, at character {problem['loc'][1]}"
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in problem["loc"][1:])
    return f"{place.lstrip('.') or 'the body'}: {problem['msg'].removeprefix('Value error, ')}"
