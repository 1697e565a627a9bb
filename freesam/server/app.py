"""The application: its routes, and the middleware around them."""

from fastapi import FastAPI
from fastapi.middleware.cors import CORSMiddleware
from fastapi.staticfiles import StaticFiles

from freesam import __version__
from freesam.server import errors
from freesam.server.access import Access
from freesam.server.api import api_routes
from freesam.server.guard import Guard
from freesam.server.label_studio.client import LabelStudio
from freesam.server.label_studio.routes import label_studio_routes
from freesam.server.page import STATIC, page_routes
from freesam.server.service import Service


def create_app(service: Service, access: Access, label_studio: LabelStudio | None = None) -> FastAPI:
    app = FastAPI(
        title="freesam",
        version=__version__,
        responses=errors.documented(401, 403, 413, 503),
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        docs_url=None,  # these two pages load their scripts from other hosts
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for routes in (api_routes(service), label_studio_routes(service, label_studio), page_routes(service)):
        app.include_router(routes)
    app.mount("/static", StaticFiles(directory=STATIC))
    errors.add_handlers(app)
    app.add_middleware(Guard, access=access)
    if access.origins:  # outside the guard, because a preflight request has no token
        app.add_middleware(
            CORSMiddleware,
            allow_origins=access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["Authorization"],
            expose_headers=["Retry-After"],
        )
    if access.token:
        schema = app.openapi()  # which the application keeps
        schema["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        schema["security"] = [{"token": []}]
    return app
