"""The model behind the routes: what runs on which thread, and who goes first.

Clicks, uploads and batches each have their own queue and threads, so none waits behind another's queue. The
event loop owns the store and the quotas. For a GPU it also queues the work of clicks and of small images
itself, and polls for the results: passing the GIL between threads would take longer than that work.
"""

import asyncio
import contextlib
import hashlib
import math
import threading
import time
from collections.abc import AsyncIterable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TypeVar

import numpy as np
import torch

from freesam.data import SAMPLE_IMAGE
from freesam.io.embeddings import ModelIdentity, StoredEmbedding, embedding_bytes
from freesam.kernels import dispatch
from freesam.kernels.transfer import Download, to_numpy
from freesam.layers.watch import Watch, checking_once
from freesam.masks.records import Mask, Prompt
from freesam.models.family import Model, segmenter_of
from freesam.models.identity import identity_of
from freesam.models.segmenter import Embedding
from freesam.segmentation.automatic import find_masks
from freesam.segmentation.prompted import QueuedMasks
from freesam.segmentation.settings import AutomaticSettings
from freesam.server import limits
from freesam.server.images import ImageStore, StoredImage, decode_file

T = TypeVar("T")
Render = Callable[[list[Mask], tuple[int, int]], T]
"""Makes a reply from masks and their image's size."""

_GPU_READERS = 3  # decoding a photo takes longer than embedding it
# The encoder lets this many queueing clicks go first. A count, unlike a time, suits a host of any speed.
_CLICKS_FIRST, _PATIENCE_SECONDS = 8, 0.5

# What the event loop may spend its own time on. `warm_up` captures the graphs for prompts of that length.
_SMALL_PIXELS, _FEW_POINTS = 1 << 22, 7


def feeds_from_loop(device: torch.device) -> bool:
    return device.type == "cuda" and dispatch.backend(device).uses_triton


async def _polled(is_done: Callable[[], bool]) -> None:
    while not is_done():
        await asyncio.sleep(0)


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
        self._encoder, self._turn = threading.Lock(), asyncio.Lock()
        self._from_loop = feeds_from_loop(self.segmenter.device)
        self._passed: set[Watch] = set()  # nobody changes a server's model
        # torch's MPS back end is not thread-safe.
        self._device = threading.Lock() if kind == "mps" else contextlib.nullcontext()

    def warm_up(self) -> None:
        """Compile the kernels and capture the CUDA graphs that the first requests would wait for."""
        file, box, point = bytearray(SAMPLE_IMAGE.read_bytes()), (9, 9, 99, 99), (50, 50, 1)
        image = StoredImage("", file, *self._embed(decode_file(file)))
        for prompt in (Prompt(None, (point,)), Prompt(box), Prompt(box, (point,) * 3)):
            self._queue_masks(image, [prompt]).wait()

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

    async def masks(
        self, image: StoredImage, prompts: Sequence[Prompt], render: Render[T], *, is_quick: bool = False
    ) -> T:
        """One mask for each prompt. is_quick: whether `render` is, and so may run on the event loop."""
        is_click = len(prompts) == 1 and len(prompts[0].points) <= _FEW_POINTS
        if self._from_loop and is_click and math.prod(image.size) <= _SMALL_PIXELS:
            with self._clicks.quota.take():
                await _polled((queued := self._queue_masks(image, prompts)).is_done)
                reply = partial(render, queued.wait(), image.size)
                return reply() if is_quick else await self._clicks.start(reply)

        def work() -> T:
            with self._device:
                masks = self._queue_masks(image, prompts).wait()
            return render(masks, image.size)

        return await (self._clicks if len(prompts) <= limits.MAX_CLICK_PROMPTS else self._batches).run(work)

    async def objects(self, image: StoredImage, settings: AutomaticSettings, render: Render[T]) -> T:
        """If this is cancelled, the search ends at its next batch of points."""
        cancelled = threading.Event()

        def check() -> None:
            if cancelled.is_set():
                raise asyncio.CancelledError

        def work() -> T:
            pixels = decode_file(image.file)  # crop layers embed parts of it
            with self._device:
                masks = find_masks(self.segmenter, pixels, settings, check)
            return render(masks, image.size)

        try:
            return await self._batches.run(work)
        finally:
            cancelled.set()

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
            self._embedding[id] = asyncio.ensure_future(self._embedded(id, file))
        try:
            image = await asyncio.shield(self._embedding[id])
        finally:
            self._embedding.pop(id, None)
        self.images.add(image)
        return image

    async def _embedded(self, id: str, file: bytearray) -> StoredImage:
        """A thread keeps a large image until it is embedded, so that few are in memory at once."""

        def read() -> np.ndarray | tuple[Embedding, float]:
            pixels = decode_file(file)
            is_small = math.prod(pixels.shape[:2]) <= _SMALL_PIXELS
            return pixels if self._from_loop and is_small else self._embed(pixels)

        if not isinstance(found := await self._uploads.start(read), np.ndarray):
            return StoredImage(id, file, *found)
        async with self._turn:
            start = time.perf_counter()
            embedding, end = self._queue_embedding(found)
            await _polled(end.is_done)
        return StoredImage(id, file, embedding, 1000 * (time.perf_counter() - start))

    def _embed(self, pixels: np.ndarray) -> tuple[Embedding, float]:
        """With the milliseconds that it took."""
        with self._encoder:
            self._clicks.quota.give_way(_CLICKS_FIRST, _PATIENCE_SECONDS)
            with self._device:
                start = time.perf_counter()
                embedding, end = self._queue_embedding(pixels)
                end.wait()
                return embedding, 1000 * (time.perf_counter() - start)

    def _queue_embedding(self, pixels: np.ndarray) -> tuple[Embedding, Download]:
        """Waiting for the download keeps the GPU's queue to one image, which is all that a click can find
        ahead of it. Synchronizing the device would break a graph capture on another thread."""
        with checking_once(self._passed):
            (embedding,) = self.segmenter.embed([pixels])
        level = embedding.levels[0]
        return embedding, Download(level[(slice(1),) * level.ndim].float())

    def _queue_masks(self, image: StoredImage, prompts: Sequence[Prompt]) -> QueuedMasks:
        with checking_once(self._passed):
            return QueuedMasks(self.segmenter, image.embedding, prompts, sleeps=False)
