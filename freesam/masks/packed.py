"""Prompted masks as they come from the device. They are cheap to send to another process."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from freesam.masks.edges import Edges, box_of
from freesam.masks.records import Mask, Prompt
from freesam.masks.rle import run_lengths


class PackedBatch(NamedTuple):
    places: list[int]  # of its prompts, among the image's
    scores: np.ndarray  # [B]
    edges: Edges


class PackedMasks(NamedTuple):
    batches: list[PackedBatch]
    crop_box: list[int]  # XYWH of what the model saw
    size: tuple[int, int]  # of the whole image

    def unpack(self, prompts: Sequence[Prompt]) -> list[Mask]:
        masks, (height, width) = {}, self.size
        for places, scores, edges in self.batches:
            rows = zip(places, scores.tolist(), edges.areas.tolist(), edges.by_mask(), strict=True)
            for place, score, (sure, possible), own in rows:
                masks[place] = Mask(
                    run_lengths(own, height * width),
                    bbox=box_of(own, height),
                    predicted_iou=score,
                    stability_score=float(np.float32(sure) / np.float32(possible or 1)),
                    point_coords=[[x, y] for x, y, label in prompts[place].points if label],
                    crop_box=list(self.crop_box),
                    prompt=prompts[place],
                )
        return [masks[place] for place in range(len(prompts))]
