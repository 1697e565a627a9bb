"""A stand-in for `freesam.Tracker`, whose objects stay where they were prompted."""

from collections import deque

import numpy as np


def mask_of(prompt, size):
    if "mask" in prompt:
        return prompt["mask"]
    mask = np.zeros(size, bool)
    if "box" in prompt:
        x0, y0, x1, y1 = map(int, prompt["box"])
        mask[y0:y1, x0:x1] = True
    for (x, y), label in zip(prompt.get("points", ()), prompt.get("labels", ()), strict=True):
        mask[int(y), int(x)] = label
    return mask


class StillTracker:
    def __init__(self, model):
        self.masks = {}

    def reset(self):
        self.masks = {}

    def track(self, frames, prompts):
        """Like the real one, it takes frames before it has answered the earlier ones."""
        answers = deque()
        for index, frame in enumerate(frames):
            new = {number: mask_of(one, frame.shape[:2]) for number, one in prompts.get(index, {}).items()}
            self.masks = self.masks | new
            answers.append(self.masks)
            if len(answers) > 2:
                yield answers.popleft()
        yield from answers
