"""The model behind the routes: what runs on which thread, and who goes first.

Clicks, uploads and batches each have their own queue and threads, so none waits behind another's queue. The
event loop owns the store and the quotas, and never runs the model.
"""

import asyncio
import contextlib
import hashlib
import threading
import time
from collections.abc import AsyncIterable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TypeVar

import numpy as np

from freesam.data import SAMPLE_IMAGE
from freesam.io.embeddings import ModelIdentity, StoredEmbedding, embedding_bytes
from freesam.kernels.transfer import Download, to_numpy
from freesam.masks.records import Mask, Prompt
from freesam.models.family import Model, segmenter_of
from freesam.models.identity import identity_of
from freesam.segmentation.automatic import find_masks
from freesam.segmentation.prompted import QueuedMasks
from freesam.segmentation.settings import AutomaticSettings
from freesam.server import limits
from freesam.server.images import ImageStore, StoredImage, decode_file

T = TypeVar("T")
Render = Callable[[list[Mask], tuple[int, int]], T]
"""Makes a reply from masks and their image's size, on the thread that found them."""

_GPU_READERS = 3  # decoding a photo takes longer than embedding it
# The encoder lets this many queueing clicks go first. A count, unlike a time, suits a host of any speed.
_CLICKS_FIRST, _PATIENCE_SECONDS = 8, 0.5


class _Lane:
    """A bounded queue, and the threads that work through it."""

    def __init__(self, name: str, limit: int, threads: int = 1) -> None:
        self.quota = limits.Quota(limit, f"{limit} waiting {name}")
        self._threads = ThreadPoolExecutor(threads, f"freesam-{name}")

    def start(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """For a caller that has taken its place in the quota."""
        return asyncio.get_running_loop().run_in_executor(self._threads, work)

    async def run(self, work: Callable[[], T]) -> T:
        with self.quota.take():
            return await self.start(work)


class Service:
    def __init__(self, model: Model, name: str, store_mib: float = limits.STORE_MIB) -> None:
        self.model, self.name, self.segmenter = model, name, segmenter_of(model)
        self.images = ImageStore(int(store_mib * limits.MIB))
        kind = self.segmenter.device.type
        self._clicks = _Lane("clicks", limits.QUEUED_CLICKS)
        self._batches = _Lane("batches", limits.QUEUED_BATCHES)
        self._uploads = _Lane("uploads", limits.QUEUED_UPLOADS, _GPU_READERS if kind == "cuda" else 1)
        mib = limits.QUEUED_UPLOAD_MIB
        self._upload_bytes = limits.Quota(mib * limits.MIB, f"{mib} MiB of waiting uploads")
        self._embedding: dict[str, asyncio.Future[StoredImage]] = {}
        self._encoder = threading.Lock()
        # torch's MPS back end is not thread-safe.
        self._device = threading.Lock() if kind == "mps" else contextlib.nullcontext()

    def warm_up(self) -> None:
        """Compile the kernels and capture the CUDA graphs that the first requests would wait for."""
        image, box, point = self._embed("", bytearray(SAMPLE_IMAGE.read_bytes())), (9, 9, 99, 99), (50, 50, 1)
        for prompt in (Prompt(None, (point,)), Prompt(box), Prompt(box, (point,) * 3)):
            self._decode(image, [prompt])

    async def upload(self, chunks: AsyncIterable[bytes]) -> StoredImage:
        """Embed a file, unless the store has it. A full queue refuses it before any of it is read."""
        with self._uploads.quota.take(), contextlib.ExitStack() as held:
            file, digest, loop = bytearray(), hashlib.sha256(), asyncio.get_running_loop()
            try:
                async with asyncio.timeout(limits.STALL_SECONDS) as stall:
                    async for chunk in chunks:
                        held.enter_context(self._upload_bytes.take(len(chunk)))
                        file += chunk
                        digest.update(chunk)
                        stall.reschedule(loop.time() + limits.STALL_SECONDS)
            except TimeoutError:
                raise limits.Refusal(408, f"the upload stalled for {limits.STALL_SECONDS} seconds") from None
            return await self._stored(digest.hexdigest(), file)

    async def masks(self, image: StoredImage, prompts: Sequence[Prompt], render: Render[T]) -> T:
        """One mask for each prompt."""
        lane = self._clicks if len(prompts) <= limits.MAX_CLICK_PROMPTS else self._batches
        return await lane.run(lambda: render(self._decode(image, prompts), image.size))

    async def objects(self, image: StoredImage, settings: AutomaticSettings, render: Render[T]) -> T:
        def work() -> T:
            pixels = decode_file(image.file)  # crop layers embed parts of it
            with self._device:
                masks = find_masks(self.segmenter, pixels, settings)
            return render(masks, image.size)

        return await self._batches.run(work)

    async def pixels(self, image: StoredImage, render: Callable[[np.ndarray], T]) -> T:
        return await self._uploads.run(lambda: render(decode_file(image.file)))

    async def embedding_file(self, image: StoredImage) -> bytes:
        def work() -> bytes:
            self.segmenter.level_shapes()  # raises if a file cannot hold them
            levels, frame = image.embedding
            with self._device:
                (first, *rest), identity = to_numpy(*(x.detach().float() for x in levels)), self._identity
            return embedding_bytes(StoredEmbedding(first, frame.size, frame.input_size, identity, (*rest,)))

        return await self._uploads.run(work)

    @cached_property
    def _identity(self) -> ModelIdentity:
        return identity_of(self.model)

    async def _stored(self, id: str, file: bytearray) -> StoredImage:
        if id in self.images:
            return self.images[id]
        if id not in self._embedding:  # uploads of the same bytes share one run of the encoder
            self._embedding[id] = self._uploads.start(lambda: self._embed(id, file))
        try:
            image = await asyncio.shield(self._embedding[id])
        finally:
            self._embedding.pop(id, None)
        self.images.add(image)
        return image

    def _embed(self, id: str, file: bytearray) -> StoredImage:
        pixels = decode_file(file)
        with self._encoder:
            self._clicks.quota.give_way(_CLICKS_FIRST, _PATIENCE_SECONDS)
            with self._device:
                start = time.perf_counter()
                (embedding,) = self.segmenter.embed([pixels])
                # Reading a value back keeps the GPU's queue to one image, which is all that a click can find
                # ahead of it. Synchronizing the device would break a graph capture on another thread.
                level = embedding.levels[0]
                Download(level[(slice(1),) * level.ndim].float()).wait()
                return StoredImage(id, file, embedding, 1000 * (time.perf_counter() - start))

    def _decode(self, image: StoredImage, prompts: Sequence[Prompt]) -> list[Mask]:
        with self._device:
            return QueuedMasks(self.segmenter, image.embedding, prompts, sleeps=False).wait()
