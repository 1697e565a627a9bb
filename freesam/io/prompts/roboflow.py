"""Roboflow's predictions: a whole response, or the predictions alone. x and y are a box's centre."""

import re
from collections.abc import Iterator
from typing import Any

from freesam.io.prompts.entries import Entry, Image, Source
from freesam.io.prompts.shapes import annotated, box_prompt, stem
from freesam.io.prompts.values import image_size, need
from freesam.masks.records import Prompt

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def recognises(record: dict[str, Any]) -> bool:
    match _response(record):
        case {"predictions": [{"x": _, "confidence": _}, *_]} | {"predictions": [], "image": {}}:
            return True
        case {"x": _, "width": _}:
            return "prediction_type" in record or bool(_UUID.fullmatch(str(record.get("detection_id"))))
    return False


def entries(record: dict[str, Any], origin: str, source: Source) -> Iterator[Entry]:
    response = _response(record)
    predictions = need(response, "predictions", list) if "predictions" in response else [record]
    about = response.get("image")
    size = image_size(about.get("height"), about.get("width")) if isinstance(about, dict) else None
    # The Python client adds image_path. The HTTP API names no image, so the file is named after it.
    names = [one.get("image_path") for one in (*predictions[:1], record) if isinstance(one, dict)]
    name = next((name for name in (*names, about) if name and isinstance(name, str)), stem(source))
    yield from annotated(Image(name, name, origin, size=size), predictions, _prompt)


def _response(record: dict[str, Any]) -> dict[str, Any]:
    """A workflow's output holds the model's response."""
    return record["predictions"] if isinstance(record.get("predictions"), dict) else record


def _prompt(prediction: Any) -> Prompt:
    return box_prompt(prediction, box_format="cxcywh", points=None)  # its points are an outline, not clicks
