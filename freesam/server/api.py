"""The routes of the HTTP API. Their docstrings go into the schema."""

import asyncio
from collections.abc import Awaitable

from fastapi import APIRouter, Request, Response
from starlette.requests import ClientDisconnect

from freesam import __version__
from freesam.errors import FreesamError
from freesam.server.errors import documented
from freesam.server.schemas import GeneratorSettings, Health, Masks, MasksRequest, UploadedImage
from freesam.server.service import Service

_BINARY = "application/octet-stream"
_FILE = {"content": {_BINARY: {"schema": {"type": "string", "format": "binary"}}}}
_OF_AN_IMAGE = documented(400, 404, 422, 429, 507)


async def _while_connected(request: Request, work: Awaitable[Masks]) -> Masks:
    """Once a request's body is read, its next message says that the client has gone."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait((working, leaving), return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()


def api_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.get("/health")
    async def health() -> Health:
        """The model, its device, and freesam's version."""
        return Health(model=service.name, device=str(service.segmenter.device), version=__version__)

    @routes.post(
        "/v1/images",
        responses=documented(400, 408, 429, 507),
        openapi_extra={"requestBody": {"required": True, **_FILE}},
    )
    async def upload(request: Request) -> UploadedImage:
        """Embed the image file that is the body. The same bytes give the same id."""
        if request.headers.get("content-type", "").startswith("multipart/"):
            raise FreesamError("send the file itself as the body, and not a form: curl --data-binary @FILE")
        image = await service.upload(request.stream())
        return UploadedImage(id=image.id, width=image.size[1], height=image.size[0])

    @routes.post("/v1/images/{id}/masks", responses=_OF_AN_IMAGE)
    async def masks(id: str, body: MasksRequest) -> Masks:
        """One mask for each prompt, in order. A single point gives the best of the model's candidates."""
        image = service.images[id]
        return await service.masks(image, body.checked(image.size), Masks.of, is_quick=True)

    @routes.post("/v1/images/{id}/objects", responses=_OF_AN_IMAGE)
    async def objects(id: str, request: Request, body: GeneratorSettings | None = None) -> Masks:
        """Every object that the automatic mask generator finds."""
        image, settings = service.images[id], (body or GeneratorSettings()).checked()
        return await _while_connected(request, service.objects(image, settings, Masks.of))

    @routes.get("/v1/images/{id}/embedding", response_class=Response, responses={200: _FILE, **_OF_AN_IMAGE})
    async def embedding(id: str) -> Response:
        """The safetensors file that `freesam embed` writes."""
        return Response(await service.embedding_file(service.images[id]), media_type=_BINARY)

    return routes
