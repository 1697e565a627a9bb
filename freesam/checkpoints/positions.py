"""Relative position tables that were left at the size of another resolution."""

import torch.nn.functional as F

from freesam.checkpoints.tensors import Tensors

_RELEASED_WINDOW = 14


def fit_positions(tensors: Tensors) -> Tensors:
    """Stretch the global blocks' tables to the grid once, as segment-anything does at every call."""
    positions = tensors.get("image_encoder.pos_embed")
    if positions is None or positions.ndim != 4 or not positions.numel():
        return tensors
    grid = positions.shape[1]
    spans = {
        name: (len(table) + 1) // 2
        for name, table in tensors.items()
        if name.endswith((".rel_pos_h", ".rel_pos_w")) and table.ndim == 2 and table.numel()
    }
    sizes = set(spans.values())
    # No shape says which blocks are global. They have the longer of two tables, or one too long for a window.
    stale = {span for span in sizes if span >= 2 * grid and span != _RELEASED_WINDOW}
    if len(sizes) == 2 and grid not in sizes:
        stale = {max(sizes)}
    return tensors | {
        name: F.interpolate(tensors[name].float().T[None], size=2 * grid - 1, mode="linear")[0].T.contiguous()
        for name, span in spans.items()
        if span in stale
    }
