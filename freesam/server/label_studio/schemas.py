"""The parts of Label Studio's messages that a back end needs. Other fields are ignored."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, StrictBool


class Region(BaseModel):
    """What the annotator drew, in percent of the image's size."""

    model_config = ConfigDict(extra="allow")

    value: dict[str, Any]
    to_name: str | None = None
    is_positive: StrictBool | Literal[0, 1] = True


class Context(BaseModel):
    result: list[Region] = []


class Parameters(BaseModel):
    context: Context | None = None


class Task(BaseModel):
    data: dict[str, Any]


class PredictRequest(BaseModel):
    tasks: list[Task]
    label_config: str
    params: Parameters = Parameters()


class BrushValue(BaseModel):
    format: Literal["rle"] = "rle"
    rle: list[int]
    brushlabels: list[str]


class BrushRegion(BaseModel):
    id: str
    type: Literal["brushlabels"] = "brushlabels"
    from_name: str
    to_name: str
    original_width: int
    original_height: int
    image_rotation: int = 0
    value: BrushValue
    score: float


class Prediction(BaseModel):
    model_version: str
    result: list[BrushRegion] = []
    score: float = 0


class Predictions(BaseModel):
    results: list[Prediction]


class Status(BaseModel):
    status: Literal["UP"] = "UP"
    model_version: str
