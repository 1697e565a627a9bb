"""A job's model: queueing a batch of images on it, and waiting for each image's results."""

from typing import NamedTuple, NoReturn

import torch

from freesam import memory
from freesam.errors import FreesamError
from freesam.io.embeddings import StoredEmbedding, embedding_bytes
from freesam.jobs.finishing import Segmented, failed, failure, segmented
from freesam.jobs.inputs.reading import Loaded
from freesam.jobs.options import checking
from freesam.jobs.work import Outcome, RunOptions, Settings
from freesam.kernels.mask_frame import Frame
from freesam.kernels.transfer import Download
from freesam.loader import load, pick_device, require_precision
from freesam.masks.records import Mask
from freesam.models.family import Model, family_of, segmenter_of
from freesam.models.identity import identity_of
from freesam.models.segmenter import Decoded, Embedding
from freesam.segmentation.no_data import find_objects
from freesam.segmentation.prompted import QueuedMasks, decode_first
from freesam.segmentation.settings import AutomaticSettings
from freesam.segmentation.tiles import Tiling
from freesam.torch_state import torch_defaults


class _QueuedEmbedding(NamedTuple):
    levels: Download
    frame: Frame


Queued = QueuedMasks | _QueuedEmbedding | list[Mask] | str
"""An image's pending or finished results, or an error message."""


def batch_size_on(device: torch.device) -> int:
    """The encoder and the decoder check their weights for changes once per batch."""
    return 16 if device.type == "cuda" else 1


def checked_device(settings: Settings, options: RunOptions) -> torch.device:
    with checking():
        require_precision(settings.precision)
        return pick_device(options.device)


def load_model(settings: Settings, options: RunOptions, model: Model) -> Model:
    """`model`, if it is loaded already."""
    device = checked_device(settings, options)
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
        self.batch_size = batch_size_on(self.segmenter.device)

    @torch_defaults()
    def start(self, batch: list[Loaded]) -> list[Queued]:
        """Queue each image's work on the device."""
        together = [one for one in batch if self.identity or (one.prompts and not self._is_tiled(one))]
        embeddings = dict(zip(together, self._embed(together), strict=True))
        firsts, queued = self._decode_together(embeddings), list[Queued]()
        for one in batch:
            try:
                if one in embeddings:
                    queued.append(self._decode(one, embeddings[one], firsts.get(one, [])))
                else:
                    queued.append(self._alone(one))
            except Exception as error:
                queued.append(failure(error))
        return queued

    def finish(self, one: Loaded, queued: Queued) -> Segmented | Outcome:
        """Wait for an image's results. Any thread may call this."""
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
            masks = queued.wait_packed() if isinstance(queued, QueuedMasks) else queued
            return segmented(one, masks, self.settings)
        except Exception as error:
            return failed(one, error)

    def _embed(self, batch: list[Loaded]) -> list[Embedding | str]:
        try:
            return [*self.segmenter.embed([one.pixels for one in batch])] if batch else []
        except Exception as error:
            if len(batch) == 1 and memory.advice_of(error) is memory.MODEL:
                end_job("the image encoder", error)
            message = failure(error)
        return [message] if len(batch) == 1 else [self._embed([one])[0] for one in batch]

    def _decode_together(self, embeddings: dict[Loaded, Embedding | str]) -> dict[Loaded, list[Decoded]]:
        """Nothing if that fails: each image then has a turn of its own, to show which is at fault."""
        sound = {one: found for one, found in embeddings.items() if not isinstance(found, str)}
        if self.identity is not None or len(sound) < 2:
            return {}
        try:
            decoded = decode_first(self.segmenter, list(sound.values()), [one.prompts or [] for one in sound])
        except Exception as error:
            failure(error)
            return {}
        return dict(zip(sound, decoded, strict=True))

    def _decode(self, one: Loaded, embedding: Embedding | str, first: list[Decoded]) -> Queued:
        if isinstance(embedding, str):
            return embedding
        if self.identity is None:
            return QueuedMasks(self.segmenter, embedding, one.prompts or [], first=first)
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


def end_job(subject: str, error: Exception) -> NoReturn:
    """Running out of memory here ends the job, because every other image would fail too."""
    if memory.is_out_of_memory(error):
        raise FreesamError(f"{subject} ran {memory.out_of_memory_line(error, memory.MODEL)}") from error
    raise error
