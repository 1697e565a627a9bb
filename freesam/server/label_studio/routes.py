"""The routes that Label Studio calls. Their docstrings go into the schema."""

import logging
import secrets
from contextlib import aclosing
from typing import Any

from cachetools import TTLCache
from fastapi import APIRouter

from freesam.errors import FreesamError
from freesam.io.prompts.label_studio import prompt_of, regions_of
from freesam.io.prompts.values import require_size
from freesam.masks.records import Mask, Prompt
from freesam.server import limits
from freesam.server.access import LABEL_STUDIO
from freesam.server.errors import documented
from freesam.server.images import StoredImage
from freesam.server.label_studio import schemas
from freesam.server.label_studio.brush import to_brush
from freesam.server.label_studio.client import LabelStudio
from freesam.server.label_studio.config import Brush, find_brush
from freesam.server.prompts import require_usable
from freesam.server.service import Service

_log = logging.getLogger(__name__)
_REMEMBERED_URLS = 4096
_REMEMBERED_SECONDS = 600  # the file behind a URL may change


def label_studio_routes(service: Service, studio: LabelStudio | None) -> APIRouter:
    routes = APIRouter(prefix=LABEL_STUDIO, tags=["Label Studio"], responses=documented(400))
    ids: TTLCache[str, str] = TTLCache(_REMEMBERED_URLS, _REMEMBERED_SECONDS)
    version = f"freesam {service.name}"

    def configured() -> LabelStudio:
        if studio is None:
            raise FreesamError("start freesam serve with --label-studio and Label Studio's address")
        return studio

    async def image_at(link: str) -> StoredImage:
        url = configured().locate(link)
        if (id := ids.get(link, "")) in service.images:
            return service.images[id]
        async with aclosing(configured().fetch(url)) as chunks:
            image = await service.upload(chunks)
        ids[link] = image.id
        return image

    async def segment(data: dict[str, Any], config: str, drawn: list[schemas.Region]) -> schemas.Prediction:
        if (prompt := _joined(drawn)) is None:
            return schemas.Prediction(model_version=version)
        brush = find_brush(config, drawn[-1].to_name)
        if not isinstance(link := data.get(brush.field), str):
            raise FreesamError(f"the task's data has no image URL under {brush.field!r}")
        image = await image_at(link)
        require_size(image.size, prompt.size, "Label Studio's regions are for")
        region = await service.masks(image, [prompt], lambda masks, size: _painted(masks[0], size, brush))
        return schemas.Prediction(model_version=version, result=[region], score=region.score)

    @routes.get("/health", name="label_studio_health")
    @routes.post("/setup", name="label_studio_setup")
    @routes.post("/webhook", name="label_studio_webhook")
    async def status() -> schemas.Status:
        """Says that the back end is ready. The body is ignored: nothing is set up or trained."""
        configured()
        return schemas.Status(model_version=version)

    @routes.post("/predict", name="label_studio_predict", responses=documented(408, 422, 424, 429, 507))
    async def predict(body: schemas.PredictRequest) -> schemas.Predictions:
        """One brush mask for the regions in `params.context`. Without a context, no predictions."""
        if body.params.context is None or not body.tasks:
            return schemas.Predictions(results=[])  # Label Studio would store an empty one with the task
        try:
            found = await segment(body.tasks[0].data, body.label_config, body.params.context.result)
        except FreesamError as error:
            _log.warning("a request from Label Studio failed: %s", error)  # it shows only the status
            raise
        return schemas.Predictions(results=[found])

    return routes


def _joined(drawn: list[schemas.Region]) -> Prompt | None:
    """All the keypoints and the last box, or None if they mark no object."""
    if len(drawn) > limits.MAX_PROMPTS:
        raise FreesamError(f"the context has more than {limits.MAX_PROMPTS} regions")
    regions = regions_of({"result": [one.model_dump() for one in drawn if "rle" not in one.value]})
    parts = [prompt_of(region) for region in regions]
    if any(part.size is None for part in parts):
        raise FreesamError("a region needs original_width and original_height")
    box = next((part.box for part in reversed(parts) if part.box), None)
    points = tuple(
        (x, y, int(bool(region["is_positive"])))
        for region, part in zip(regions, parts, strict=True)
        for x, y, _ in part.points
    )
    if box is None and not any(label for _, _, label in points):
        return None
    prompt = Prompt(box, points, category=parts[-1].category, size=parts[-1].size)
    require_usable(prompt)
    return prompt


def _painted(mask: Mask, size: tuple[int, int], brush: Brush) -> schemas.BrushRegion:
    """With the label that was drawn, or with the brush's first if it has no such label."""
    drawn = [mask.prompt.category] if mask.prompt and mask.prompt.category else []
    labels = drawn if set(drawn) & set(brush.labels) or not brush.labels else brush.labels[:1]
    return schemas.BrushRegion(
        id=secrets.token_hex(5),
        from_name=brush.name,
        to_name=brush.image,
        original_width=size[1],
        original_height=size[0],
        value=schemas.BrushValue(rle=to_brush(mask.runs, size), brushlabels=labels),
        score=mask.predicted_iou,
    )
