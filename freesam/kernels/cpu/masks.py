"""From low-resolution logits to masks, their measures and their runs."""

from freesam.kernels.reference.masks import edges, enlarge, measure

__all__ = ["edges", "enlarge", "measure"]
