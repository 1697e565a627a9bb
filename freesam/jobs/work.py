"""The types that a job's parts pass to each other. Imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from freesam.io.prompts.tracks import FramePrompt
from freesam.masks.records import Mask, Prompt
from freesam.models.family import Model

Inputs = list[Path] | Mapping[str, Any]  # files and folders, or images in memory by their names
HeldMasks = dict[str, tuple[Mask, ...]]  # by their image's absolute path
# A prompt file, every image's prompts, masks that are only to be written, or none.
JobPrompts = Path | tuple[Prompt, ...] | HeldMasks | None


@dataclass(frozen=True)
class Cleaning:
    """The options of these names. Each is off by default, and is then not part of a job's stamps."""

    min_score: float = 0
    pred_iou_thresh: float = 0  # this and the next are the generator's own, for automatic masks
    min_mask_region_area: int = 0
    keep_largest: bool = False
    max_mask_area: float = 0
    simplify: float = 0


@dataclass(frozen=True)
class Settings:
    """Everything that decides a job's results, except its images and their prompts."""

    format: str  # png, rle (amg.py's JSON), coco, yolo, yolo-dataset, labels, geojson or embedding
    model: str = "vit_b"  # empty if the masks are given
    precision: str = "int8"
    polygons: bool = False  # in coco, in place of run lengths
    overlay: bool = False
    bands: tuple[int, ...] | None = None  # as for `read_image`
    tile: int | None = None
    tile_overlap: int | None = None
    generator: dict[str, Any] = field(default_factory=dict)  # for `AutomaticSettings.with_grid`
    stretch: str = "auto"  # from `parse_stretch`
    cleaning: Cleaning = Cleaning()
    val_fraction: float | None = None  # only for yolo-dataset
    text: tuple[str, ...] = ()  # phrases that describe the objects to find, for SAM 3


@dataclass(frozen=True)
class TrackSettings(Settings):
    """Those of a job over videos, whose format is davis, coco or yolo."""

    staging: str = field(kw_only=True)  # the folder in which results wait until their video is finished


@dataclass(frozen=True)
class RunOptions:
    """How a job is run. A job may be resumed with other values."""

    device: str | None = None
    model_type: str | None = None  # a key of `sam_model_registry` that the model must fit
    max_pixels: int | None = None
    workers: int | None = None
    ray: str | None = None

    @property
    def uses_ray(self) -> bool:
        return self.workers is not None or self.ray is not None


@dataclass(frozen=True)
class Job:
    inputs: Inputs
    output: Path
    settings: Settings
    options: RunOptions
    prompts: JobPrompts
    page: int | str | None  # from 0, or "all"
    overwrite: bool
    model: Model  # a loaded one or None, in place of `settings.model`
    prompts_format: str | None = None  # None: by the file's structure
    class_names: Mapping[int, str] = field(default_factory=dict)  # by category id
    names_file: Path | None = None  # that they were read from


@dataclass(frozen=True)
class Item:
    """One image, or one page of a file."""

    path: Path  # as the user would write it
    name: str  # of its results inside the output folder, without a suffix; unique, and with / between folders
    file_name: str  # inside its input folder, or as the prompt file gives it
    image_id: int | str  # the prompt file's, or else its number in the job, from 1
    prompts: tuple[Prompt, ...] | None = None  # None: find every object
    page: int | None = None  # from 0; None if no page was asked for
    size: tuple[int, int] | None = None  # the height and width that the prompts were made for
    pixels: np.ndarray | None = field(default=None, compare=False)  # for an in-memory image
    split: str | None = None  # in a dataset: train, val or test
    masks: tuple[Mask, ...] | None = field(default=None, compare=False)  # if they are given, one per prompt


@dataclass(frozen=True)
class Video(Item):
    """A video file, or a folder of frames."""

    frame_prompts: tuple[FramePrompt, ...] = ()
    recipe: str = ""  # its prompts and settings, for its stamp


class Staged(NamedTuple):
    """A result that is on the disk already, as a video's do not fit in memory."""

    path: str
    size: int
    checksum: str


class Link(NamedTuple):
    """A result that is a symbolic link."""

    target: str


Content = bytes | Staged | Link


@dataclass(frozen=True)
class Outcome:
    """An item's result. If it failed, `summary` is None and there are no files."""

    item: Item
    summary: str | None = None  # "3 masks"
    # By path in the output folder, in writing order.
    files: Mapping[str, Content] = field(default_factory=dict)
    part: str = ""  # its part of a whole-job file, such as COCO's annotations
    errors: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    is_stored: bool = False  # then `files` has only their names
