"""Prompted masks as they come from the device. They are cheap to send to another process."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from freesam.masks.records import Mask, Prompt
from freesam.masks.rle import run_lengths


class PackedBatch(NamedTuple):
    places: list[int]  # of its prompts, among the image's
    scores: np.ndarray  # [B]
    measures: np.ndarray  # [B, 7], as the kernel `measure` gives them
    edges: np.ndarray  # one mask's after another's
    counts: np.ndarray  # [B]: of each mask's edges


class PackedMasks(NamedTuple):
    batches: list[PackedBatch]
    crop_box: list[int]  # XYWH of what the model saw
    pixels: int  # in the whole image

    def unpack(self, prompts: Sequence[Prompt]) -> list[Mask]:
        masks, (left, top, _, _) = {}, self.crop_box
        for places, scores, measures, edges, counts in self.batches:
            rows = zip(
                places, scores.tolist(), measures.tolist(), np.split(edges, counts.cumsum()), strict=False
            )
            for place, score, (sure, area, possible, x0, y0, x1, y1), own in rows:
                masks[place] = Mask(
                    run_lengths(own, self.pixels),
                    bbox=[x0 + left, y0 + top, x1 - x0, y1 - y0] if area else [0, 0, 0, 0],
                    predicted_iou=score,
                    stability_score=float(np.float32(sure) / np.float32(possible or 1)),
                    point_coords=[[x, y] for x, y, label in prompts[place].points if label],
                    crop_box=list(self.crop_box),
                    prompt=prompts[place],
                )
        return [masks[place] for place in range(len(prompts))]
