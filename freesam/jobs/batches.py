"""A job's model: queueing a batch of images on it, and turning each image's results into files."""

from dataclasses import replace
from typing import NamedTuple, NoReturn

from freesam import memory
from freesam.errors import FreesamError, first_line
from freesam.io.embeddings import StoredEmbedding, embedding_bytes
from freesam.jobs.inputs.reading import Loaded
from freesam.jobs.options import checking
from freesam.jobs.rendering import render
from freesam.jobs.work import Outcome, RunOptions, Settings
from freesam.kernels.mask_frame import Frame
from freesam.kernels.transfer import Download
from freesam.loader import load, pick_device, require_precision
from freesam.masks.cleaning import clipped
from freesam.masks.records import Mask
from freesam.models.family import Model, family_of, segmenter_of
from freesam.models.identity import identity_of
from freesam.models.segmenter import Embedding
from freesam.segmentation.no_data import find_objects
from freesam.segmentation.prompted import QueuedMasks
from freesam.segmentation.settings import AutomaticSettings
from freesam.segmentation.tiles import Tiling
from freesam.torch_state import torch_defaults

_BATCH = 16  # on a GPU. The encoder checks its weights for changes once per batch.


class _QueuedEmbedding(NamedTuple):
    levels: Download
    frame: Frame


Queued = QueuedMasks | _QueuedEmbedding | list[Mask] | str
"""An image's pending or finished results, or an error message."""


def load_model(settings: Settings, options: RunOptions, model: Model) -> Model:
    """`model`, if it is loaded already."""
    with checking():
        require_precision(settings.precision)
        device = pick_device(options.device)
    try:
        return load(settings.model, device=device, precision=settings.precision) if model is None else model
    except Exception as error:
        end_job("the model", error)


class JobModel:
    def __init__(self, settings: Settings, options: RunOptions, model: Model = None) -> None:
        model = load_model(settings, options, model)
        try:
            self.identity = identity_of(model) if settings.format == "embedding" else None
        except Exception as error:
            end_job("the model", error)
        with checking():
            if options.model_type is not None:
                family_of(model).require_size(options.model_type, settings.model, model)
            if self.identity is not None:
                segmenter_of(model).level_shapes()  # raises if a file cannot hold them
            self.automatic = AutomaticSettings.with_grid(**settings.generator)
        self.settings, self.segmenter = settings, segmenter_of(model)
        self.batch_size = _BATCH if self.segmenter.device.type == "cuda" else 1

    @torch_defaults()
    def start(self, batch: list[Loaded]) -> list[Queued]:
        """Queue each image's work on the device."""
        together = [one for one in batch if self.identity or (one.prompts and not self._is_tiled(one))]
        embeddings = dict(zip(together, self._embed(together), strict=True))
        queued: list[Queued] = []
        for one in batch:
            try:
                queued.append(self._decode(one, embeddings[one]) if one in embeddings else self._alone(one))
            except Exception as error:
                queued.append(_failure(error))
        return queued

    def finish(self, one: Loaded, queued: Queued) -> Outcome:
        """Wait for an image's results, and make its files. Any thread may call this."""
        try:
            match queued:
                case str(message):
                    raise FreesamError(message)
                case _QueuedEmbedding(levels, frame):
                    assert self.identity is not None
                    first, *rest = levels.wait()
                    stored = StoredEmbedding(first, frame.size, frame.input_size, self.identity, tuple(rest))
                    files = {f"{one.item.name}.safetensors": embedding_bytes(stored)}
                    return Outcome(one.item, "embedding", files)
            masks = queued.wait() if isinstance(queued, QueuedMasks) else queued
            masks, warnings = _without_no_data(one, masks)
            made = render(one.item, one.pixels, masks, self.settings)
            return replace(made, warnings=warnings + made.warnings)
        except Exception as error:
            return Outcome(one.item, errors=(f"{one.item.path}: {_failure(error)}",))

    def _embed(self, batch: list[Loaded]) -> list[Embedding | str]:
        try:
            return [*self.segmenter.embed([one.pixels for one in batch])] if batch else []
        except Exception as error:
            if len(batch) == 1 and memory.advice_of(error) is memory.MODEL:
                end_job("the image encoder", error)
            failure = _failure(error)
        return [failure] if len(batch) == 1 else [self._embed([one])[0] for one in batch]

    def _decode(self, one: Loaded, embedding: Embedding | str) -> Queued:
        if isinstance(embedding, str):
            return embedding
        if self.identity is None:
            return QueuedMasks(self.segmenter, embedding, one.prompts or [])
        return _QueuedEmbedding(Download(*embedding.levels), embedding.frame)

    def _is_tiled(self, one: Loaded) -> bool:
        return self.settings.tile is not None and max(one.pixels.shape[:2]) > self.settings.tile

    def _alone(self, one: Loaded) -> list[Mask]:
        """The masks of an image that does not go through the encoder with the others."""
        if one.prompts == []:
            return []
        if self._is_tiled(one):
            tile, overlap = self.settings.tile, self.settings.tile_overlap
            assert tile is not None and overlap is not None
            tiling = Tiling(self.segmenter, one.pixels, tile, overlap)
            if one.prompts is None:
                return tiling.find_masks(self.automatic, one.no_data)
            return tiling.prompted(one.prompts)
        return find_objects(self.segmenter, one.pixels, one.no_data, self.automatic)


def _without_no_data(one: Loaded, masks: list[Mask]) -> tuple[list[Mask], tuple[str, ...]]:
    """Prompted masks without their no-data, and a warning if nothing else is in some."""
    if one.no_data is None or one.prompts is None:
        return masks, ()
    rests = [clipped(mask, one.no_data) for mask in masks]
    lost = sum(mask.area > 0 and rest.area == 0 for mask, rest in zip(masks, rests, strict=True))
    subject = (
        "1 mask is empty because its prompt is"
        if lost == 1
        else f"{lost} masks are empty because their prompts are"
    )
    return rests, (f"{one.item.path}: {subject} on no-data",) if lost else ()


def _failure(error: Exception) -> str:
    """The message for an error that affects only one image. Any other error is re-raised."""
    if isinstance(error, FreesamError):
        return first_line(error)
    if memory.is_out_of_memory(error):
        return memory.out_of_memory_line(error, memory.IMAGE)
    raise error


def end_job(subject: str, error: Exception) -> NoReturn:
    """Running out of memory here ends the job, because every other image would fail too."""
    if memory.is_out_of_memory(error):
        raise FreesamError(f"{subject} ran {memory.out_of_memory_line(error, memory.MODEL)}") from error
    raise error
