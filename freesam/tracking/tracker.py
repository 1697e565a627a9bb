"""`freesam.Tracker`: objects through a stream of any length, in constant memory."""

import os
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from freesam.errors import FreesamError, prefixed
from freesam.io.images import ImageLike, as_array
from freesam.kernels import dispatch
from freesam.kernels.transfer import Download
from freesam.layers.watch import Watch, checking_once
from freesam.models.decoder.prompts import Prompts
from freesam.models.sam2.segmenter import Sam2Segmenter
from freesam.models.sam2.video.follower import Follower, follower_of, square_mask
from freesam.models.sam2.video.heads import Features
from freesam.models.sam2.video.recall import POINTERS, RECENT, History
from freesam.torch_state import plain_arithmetic
from freesam.tracking.encoding import Encoding
from freesam.tracking.holes import without_holes
from freesam.tracking.prompts import read_prompt

_MOST_PROMPTED = 4  # frames that an object remembers for good: its first, and the latest

Masks = dict[Any, np.ndarray]
FramePrompts = Mapping[Any, Mapping[str, Any]]


class _Object:
    """The memories and pointers that an object can still need, by frame."""

    def __init__(self) -> None:
        self.prompted: dict[int, Any] = {}
        self.tracked: dict[int, Any] = {}
        self.recall = History(self.prompted, self.tracked, itemgetter(0), itemgetter(1)).recall

    def remember(self, frame: int, memory: Tensor, pointer: Tensor, *, prompted: bool) -> None:
        (self.prompted if prompted else self.tracked)[frame] = memory, pointer
        if len(self.prompted) > _MOST_PROMPTED:
            del self.prompted[sorted(self.prompted)[1]]
        if older := self.tracked.get(frame - RECENT):
            self.tracked[frame - RECENT] = None, older[1]
        self.tracked.pop(frame - POINTERS, None)


class _Pending(NamedTuple):
    """A frame's masks on their way to the host."""

    objects: dict[Any, _Object]
    download: Download | None


class Tracker:
    """Follows objects through a video with SAM 2, one frame after another. Use one per video and thread.

    A prompt is a dict with `box` (X0, Y0, X1, Y1), `points` (N x 2) and `labels` (1 on the object, 0 off it),
    or only `mask` (H x W), in the frame's pixels. It adds an object, or corrects one that is being tracked.
    """

    def __init__(self, sam: Any) -> None:
        """sam: a SAM 2 from `freesam.load`."""
        with plain_arithmetic():
            follower_of(sam)
        self._model = sam
        self.reset()

    def reset(self) -> None:
        """Forget every object, to start another video."""
        self._objects: dict[Any, _Object] = {}
        self._frame = 0

    def remove(self, object_id: Hashable) -> None:
        """Stop tracking an object. Its id can be used again."""
        if self._objects.pop(object_id, None) is None:
            raise FreesamError(f"there is no object {object_id!r}: the ids are {list(self._objects)}")

    def step(self, frame: ImageLike, prompts: FramePrompts | None = None) -> Masks:
        """Each object's H x W bool mask in the next frame, by id. It is all false if the object is hidden.

        prompts: by object id. If the call raises, the tracker is as it was before.
        """
        return self._finish(self._start(frame, prompts, sleeps=False))

    def track(
        self, frames: Iterable[ImageLike], prompts: Mapping[int, FramePrompts] | None = None
    ) -> Iterator[Masks]:
        """`step` for each frame, and faster: it starts on the next frame before it gives a frame's masks.

        prompts: by the frame's index in `frames`, and then by object id.
        """
        if isinstance(frames, str | bytes | os.PathLike):
            raise FreesamError(
                "frames must be images: for a video file or a folder, give freesam.read_video(path)"
            )
        prompts = {} if prompts is None else prompts
        if not isinstance(prompts, Mapping) or not all(
            isinstance(at, int | np.integer) and at >= 0 for at in prompts
        ):
            raise FreesamError("prompts must be a dict by frame index, such as {0: {1: {'box': box}}}")
        return self._pipelined(frames, prompts)

    def _pipelined(self, frames: Iterable[ImageLike], prompts: Mapping[int, FramePrompts]) -> Iterator[Masks]:
        waiting: list[_Pending] = []
        passed, index = set[Watch](), -1
        try:
            for index, frame in enumerate(frames):
                with prefixed(f"frame {index}"), checking_once(passed):
                    waiting.append(self._start(frame, prompts.get(index), sleeps=True))
                if len(waiting) > 1:
                    yield self._finish(waiting.pop(0))
        except Exception:
            yield from map(self._finish, waiting)
            raise
        yield from map(self._finish, waiting)
        if (last := max(prompts, default=-1)) > index:
            warnings.warn(
                f"a prompt is for frame {last}, but the video has only {index + 1} frames", stacklevel=2
            )

    def _start(self, frame: ImageLike, prompts: FramePrompts | None, sleeps: bool) -> _Pending:
        model, pixels = self._model, as_array(frame)
        size, given = pixels.shape[:2], {}
        if not isinstance(prompts, Mapping | None):
            raise FreesamError("prompts must be a dict by object id, such as {1: {'box': box}}")
        for name, prompt in (prompts or {}).items():
            with prefixed(f"object {name!r}"):
                given[name] = read_prompt(prompt, size, model.image_size)
        objects, download = (
            self._objects | {name: _Object() for name in given if name not in self._objects},
            None,
        )
        if objects:
            with plain_arithmetic():
                follower, segmenter = follower_of(model), Sam2Segmenter(model)
                features = Encoding(model, lambda: segmenter.prepare_frame(pixels)).features()
                results = self._results(follower, features, given)
                logits = without_holes(torch.cat([results[name][0] for name in objects]))[:, 0]
                masks = dispatch.backend(model.device).enlarge(logits, segmenter.frame(size), 0.0)
                download = Download(masks, sleeps=sleeps)
            for name, (_, memory, pointer) in results.items():
                objects[name].remember(self._frame, memory, pointer, prompted=name in given)
        self._objects, self._frame = dict(objects), self._frame + 1
        return _Pending(objects, download)

    def _results(
        self, follower: Follower, features: Features, given: dict[Any, Prompts | Tensor]
    ) -> dict[Any, tuple[Tensor, Tensor, Tensor]]:
        """Each object's logits, memory and pointer. Points correct the mask that tracking finds."""
        model, results = self._model, {}
        recalls = {name: one.recall(self._frame) for name, one in self._objects.items()}
        if recalls:
            logits, pointers, _, memories = follower.step(model, features, list(recalls.values()))
            results = dict(
                zip(recalls, zip(logits.split(1), memories, pointers.split(1), strict=True), strict=True)
            )
        for name, prompt in given.items():
            if isinstance(prompt, Tensor):
                found = follower.heads.given(
                    model, features, square_mask(prompt.to(model.device), model.image_size)
                )
            else:
                before = without_holes(results[name][0]) if name in results else None
                found = follower.clicked(model, features, prompt, recalls.get(name), before)
            memory = follower.encoder(
                features.coarse, without_holes(found.logits), found.presence, binary=True
            )
            results[name] = found.logits, memory[0], found.pointer
        return results

    def _finish(self, pending: _Pending) -> Masks:
        masks: Any = () if pending.download is None else pending.download.wait()[0]
        pairs = zip(pending.objects.items(), masks, strict=True)
        return {name: mask for (name, one), mask in pairs if self._objects.get(name) is one}
