"""A job's model, and what it does with a batch of images."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from freesam import automatic, memory
from freesam.checkpoints.identity import identity_of
from freesam.errors import FreesamError
from freesam.io.embeddings import Embedding, embedding_bytes
from freesam.io.records import Mask
from freesam.jobs import tiles
from freesam.jobs.options import checking
from freesam.jobs.prompted import start_masks
from freesam.jobs.reading import Loaded
from freesam.jobs.rendering import render
from freesam.jobs.work import Machine, Outcome, Settings, image_failure
from freesam.kernels.mask_frame import Frame
from freesam.kernels.transfer import Download
from freesam.loader import load, pick_device, require_precision
from freesam.models import forks
from freesam.models.full_size import frame_of
from freesam.models.preprocess import prepare_image
from freesam.registry import require_size
from freesam.stock import Sam
from freesam.torch_state import torch_defaults

_BATCH = 16  # on a GPU. The encoder's checks of its own weights are paid once a batch.


class Segmenter:
    def __init__(self, settings: Settings, machine: Machine, sam: Sam | None = None) -> None:
        self.settings = settings
        with checking():
            require_precision(settings.precision)
            device = pick_device(machine.device)
        with _fitting("the model"):
            self.sam = (
                load(settings.model, device=device, precision=settings.precision) if sam is None else sam
            )
            self.identity = identity_of(self.sam) if settings.format == "embedding" else None
        with checking():
            if machine.model_type is not None:
                require_size(machine.model_type, settings.model, self.sam)
            self.generator = automatic.SamAutomaticMaskGenerator(self.sam, **settings.generator)
        self.batch_size = _BATCH if self.sam.device.type == "cuda" else 1

    @torch_defaults()
    def start(self, batch: list[Loaded]) -> list[Callable[[], Outcome]]:
        """Queue each image's work. Each result waits for it, on any thread, and raises what went wrong."""
        inputs: dict[Loaded, tuple[Tensor, Frame]] = {}
        pending: dict[Loaded, Callable[[], Outcome]] = {}

        def attempt(step: Callable[[Loaded], None], one: Loaded) -> None:
            try:
                step(one)
            except Exception as error:
                pending[one] = partial(_fail, image_failure(error))

        def prepare(one: Loaded) -> None:
            if self.identity is None and (not one.prompts or self._is_tiled(one)):
                masks = self._masks_alone(one)
                pending[one] = partial(self._render, one, lambda: masks)
            else:
                x, inner = prepare_image(self.sam, one.pixels, swap=self.sam.image_format != "RGB")
                inputs[one] = x, frame_of(self.sam, inner, one.pixels.shape[:2])

        def decode(features: Tensor, one: Loaded) -> None:
            frame = inputs[one][1]
            if self.identity is None:
                pending[one] = partial(
                    self._render, one, start_masks(self.sam, features, frame, one.prompts or [])
                )
            else:
                pending[one] = partial(self._store, one, frame, Download(features))

        for one in batch:
            attempt(prepare, one)
        with _fitting("the image encoder"):
            embeddings = self._encode([x for x, _ in inputs.values()])
        for one, features in zip(inputs, embeddings, strict=True):
            attempt(partial(decode, features), one)
        return [pending[one] for one in batch]

    def _encode(self, images: list[Tensor]) -> list[Tensor]:
        return list(forks.embed(self.sam, torch.cat(images))[0].split(1)) if images else []

    def _is_tiled(self, one: Loaded) -> bool:
        return self.settings.tile is not None and max(one.pixels.shape[:2]) > self.settings.tile

    def _masks_alone(self, one: Loaded) -> list[Mask]:
        """Of an image that does not go through the encoder with the others."""
        if one.prompts == []:
            return []
        if self._is_tiled(one):
            return tiles.segment(self, one.pixels, one.prompts)
        return self.find_all(one.pixels)

    def find_all(self, pixels: np.ndarray) -> list[Mask]:
        """Automatic masks."""
        records = self.generator._records(pixels)
        if not records and not all(part.isfinite().all() for part in self.sam.mask_decoder.parameters()):
            raise FreesamError("the model's output is NaN: its weights may be damaged")
        return [Mask(record.pop("segmentation")["counts"], **record) for record in records]

    def _render(self, one: Loaded, masks: Callable[[], list[Mask]]) -> Outcome:
        return render(one.item, one.pixels, masks(), self.settings)

    def _store(self, one: Loaded, frame: Frame, download: Download) -> Outcome:
        assert self.identity is not None
        content = embedding_bytes(Embedding(download.wait()[0], frame.size, frame.input_size, self.identity))
        return Outcome(one.item, "embedding", {f"{one.item.name}.safetensors": content})


@contextmanager
def _fitting(subject: str) -> Iterator[None]:
    """Here a lack of memory ends the job, since no other image would fare better."""
    try:
        yield
    except Exception as error:
        if not memory.is_out_of_memory(error):
            raise
        raise FreesamError(f"{subject} ran {memory.out_of_memory_line(error, memory.MODEL)}") from error


def _fail(message: str) -> Outcome:
    raise FreesamError(message)
