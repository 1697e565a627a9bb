"""A converted file's architecture record. Its fields are frozen with the format version."""

from dataclasses import asdict

from freesam.checkpoints.converted import Record
from freesam.checkpoints.converted_io import require_same_modules, require_same_tensors
from freesam.errors import FreesamError, first_line
from freesam.models.sam2.hiera import HieraEncoder
from freesam.models.sam2.model import Sam2
from freesam.models.sam2.read import blank
from freesam.models.sam2.sizes import shape_from

# The decoder's attributes and their types, by their keys in the record.
_STABILITY = {
    "enabled": ("dynamic_multimask_via_stability", bool),
    "delta": ("dynamic_multimask_stability_delta", float),
    "threshold": ("dynamic_multimask_stability_thresh", float),
}


def blank_sam2(architecture: Record, precision: str) -> Sam2:
    """The model that a record describes, with its weights on the meta device."""

    def build(family: str, encoder: Record, stability: Record, mask_threshold: float, video: Record) -> Sam2:
        model = blank(shape_from(encoder), video, precision)
        model.mask_threshold = float(mask_threshold)
        for key in _STABILITY | stability:
            name, kind = _STABILITY[key]
            setattr(model.sam_mask_decoder, name, kind(stability[key]))
        return model

    try:
        return build(**architecture)
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = first_line(error).rpartition("() ")[2]
        raise FreesamError(f"the architecture is damaged or unknown: {reason}") from error


def architecture_of(model: Sam2) -> Record:
    """The record. Raises unless loading it would rebuild exactly this model."""
    if type(model) is not Sam2 or type(model.image_encoder) is not HieraEncoder:
        raise FreesamError("its class or its encoder is not one that freesam.load gives")
    decoder = model.sam_mask_decoder
    architecture = {
        "family": "sam2",
        "encoder": asdict(model.image_encoder.shape),
        "stability": {key: kind(getattr(decoder, name, 0)) for key, (name, kind) in _STABILITY.items()},
        "mask_threshold": float(model.mask_threshold),
        "video": {name: list(tensor.shape) for name, tensor in model.video_tensors().items()},
    }
    empty = blank_sam2(architecture, model.image_encoder.precision)
    require_same_modules(model, empty)
    require_same_tensors(model, empty)
    return architecture
