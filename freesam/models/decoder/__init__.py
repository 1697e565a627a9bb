"""From an embedding and prompts to logits and masks. `sam.mask_decoder` stays segment-anything's module."""

from freesam.models.decoder.decoding import decode, decode_for, decode_hq, decode_points, has_candidates
from freesam.models.decoder.prompts import Prompts

__all__ = ["Prompts", "decode", "decode_for", "decode_hq", "decode_points", "has_candidates"]
