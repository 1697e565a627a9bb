"""The bodies of the HTTP API. They validate requests, and are the source of the OpenAPI schema."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from freesam.errors import FreesamError, prefixed
from freesam.masks.records import Mask, Prompt
from freesam.masks.rle import to_strings
from freesam.segmentation.settings import AutomaticSettings
from freesam.server import limits
from freesam.server.prompts import require_inside, require_usable

Number = Annotated[float, Field(strict=True)]
Whole = Annotated[int, Field(strict=True)]
Fraction = Annotated[Number, Field(ge=0, le=1)]


class _Request(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class ObjectPrompt(_Request):
    """One object: a box, points, or both, in pixels of the upright image."""

    box: tuple[Number, Number, Number, Number] | None = Field(default=None, description="X0, Y0, X1, Y1.")
    points: list[tuple[Number, Number]] | None = Field(
        default=None, max_length=limits.MAX_POINTS, description="X and Y of each."
    )
    labels: list[Literal[0, 1]] | None = Field(
        default=None, description="For each point, 1 on the object (the default) or 0 off it."
    )

    @model_validator(mode="after")
    def _one_label_per_point(self) -> Self:
        if self.labels is not None and len(self.labels) != (count := len(self.points or ())):
            raise ValueError(f"give one label per point, not {len(self.labels)} for {count}")
        return self


class MasksRequest(_Request):
    prompts: list[ObjectPrompt] = Field(
        max_length=limits.MAX_PROMPTS, examples=[[{"box": [4, 4, 30, 20]}, {"points": [[9, 9]]}]]
    )

    def checked(self, size: tuple[int, int]) -> list[Prompt]:
        """For an image of this height and width."""
        prompts = []
        for index, given in enumerate(self.prompts):
            points = given.points or []
            labelled = zip(points, given.labels or [1] * len(points), strict=True)
            prompts.append(Prompt(given.box, tuple((x, y, label) for (x, y), label in labelled)))
            with prefixed(f"prompts[{index}]"):
                require_usable(prompts[-1])
                require_inside(prompts[-1], size)
        return prompts


class GeneratorSettings(_Request):
    """The arguments of SamAutomaticMaskGenerator."""

    points_per_side: Whole = Field(default=32, ge=1, le=128)
    points_per_batch: Whole = Field(default=AutomaticSettings.points_per_batch, ge=1, le=256)
    pred_iou_thresh: Fraction = AutomaticSettings.pred_iou_thresh
    stability_score_thresh: Fraction = AutomaticSettings.stability_score_thresh
    stability_score_offset: Number = Field(default=AutomaticSettings.stability_score_offset, ge=0, le=100)
    box_nms_thresh: Fraction = AutomaticSettings.box_nms_thresh
    crop_n_layers: Whole = Field(default=AutomaticSettings.crop_n_layers, ge=0, le=2)
    crop_nms_thresh: Fraction = AutomaticSettings.crop_nms_thresh
    crop_overlap_ratio: Fraction = AutomaticSettings.crop_overlap_ratio
    crop_n_points_downscale_factor: Whole = Field(default=1, ge=1, le=128)
    min_mask_region_area: Number = Field(
        default=AutomaticSettings.min_mask_region_area, ge=0, le=limits.MAX_PIXELS
    )

    def checked(self) -> AutomaticSettings:
        settings = AutomaticSettings.with_grid(**self.model_dump())
        total = sum(len(grid) * 4**layer for layer, grid in enumerate(settings.point_grids))
        if total > limits.MAX_GRID_POINTS:
            problem = f"these settings give {total:,} points, and the limit is {limits.MAX_GRID_POINTS:,}"
            raise FreesamError(f"{problem}: lower points_per_side or crop_n_layers")
        return settings


class Health(BaseModel):
    model: str
    device: str
    version: str


class UploadedImage(BaseModel):
    id: str = Field(description="The SHA-256 of the file, in hexadecimal.")
    width: int
    height: int


class RunLengths(BaseModel):
    """COCO's compressed run-length encoding, as pycocotools decodes it."""

    size: tuple[int, int] = Field(description="Height and width.")
    counts: str


class FoundMask(BaseModel):
    segmentation: RunLengths
    bbox: tuple[int, int, int, int] = Field(description="COCO's X, Y, width and height. Zeros if empty.")
    area: int
    predicted_iou: float


class Masks(BaseModel):
    masks: list[FoundMask]

    @classmethod
    def of(cls, masks: list[Mask], size: tuple[int, int]) -> Self:
        found = []
        for mask, counts in zip(masks, to_strings([mask.runs for mask in masks]), strict=True):
            x, y, width, height = mask.bbox
            found.append(
                FoundMask(
                    segmentation=RunLengths(size=size, counts=counts),
                    bbox=(x, y, width + 1, height + 1) if mask.area else (0, 0, 0, 0),
                    area=mask.area,
                    predicted_iou=mask.predicted_iou,
                )
            )
        return cls(masks=found)
