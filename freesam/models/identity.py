"""Identifying an image encoder, regardless of its precision and device.

Conversion changes only the linear layers' matrices. All other tensors are hashed. Each matrix is reduced to a
small random projection, which is compared with a tolerance. docs/file-format.md freezes both.
"""

import hashlib
import weakref
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from freesam.io.embeddings import SKETCH_SIDE, ModelIdentity
from freesam.kernels.reference.quantize import rotate
from freesam.layers.base import stamp, tensors_of, walk
from freesam.layers.linear import Int8Linear, Linear, precision_of
from freesam.models.family import Model, segmenter_of

# The largest distance between two sketches of one matrix, relative to the sketch's norm.
_INT8_TOLERANCE = 0.05
_FLOAT_TOLERANCE = 0.01

_known: weakref.WeakKeyDictionary[nn.Module, tuple[object, str, np.ndarray]] = weakref.WeakKeyDictionary()


def identity_of(model: Model) -> ModelIdentity:
    """The first call reads all of the encoder's weights. Later ones do only if a weight has changed."""
    segmenter = segmenter_of(model)
    beside = segmenter.weights_beside_encoder()
    encoder = getattr(segmenter.encoder, "_orig_mod", segmenter.encoder)  # out of torch.compile's wrapper
    # The weak reference distinguishes a new tensor from a freed one at the same address.
    tensors = *tensors_of(walk(encoder)), *beside.values()
    stamps = [(weakref.ref(tensor.untyped_storage()), stamp(tensor)) for tensor in tensors]
    entry = _known.get(encoder)
    if entry is None or entry[0] != stamps:
        entry = _known[encoder] = (stamps, *_fingerprint(encoder, beside))
    return ModelIdentity(_source(model), precision_of(encoder), *entry[1:])


def is_same_encoder(one: ModelIdentity, other: ModelIdentity) -> bool:
    if one.digest != other.digest or one.sketch.shape != other.sketch.shape:
        return False
    room = _INT8_TOLERANCE if "int8" in (one.precision, other.precision) else _FLOAT_TOLERANCE
    apart, length = (np.linalg.norm(x, axis=(1, 2)) for x in (one.sketch - other.sketch, one.sketch))
    return bool((apart <= room * length).all())


def _source(model: Model) -> str | None:
    origin = getattr(model, "_freesam_origin", None)
    if origin is None:
        return None
    return str(origin.source.get("hub_id") or origin.source.get("file") or Path(origin.path).name)


@torch.no_grad()
def _fingerprint(encoder: nn.Module, beside: dict[str, Tensor]) -> tuple[str, np.ndarray]:
    layers = {name: layer for name, layer in encoder.named_modules() if isinstance(layer, Linear | nn.Linear)}
    digest = hashlib.sha256()
    for name, tensor in sorted((encoder.state_dict() | beside).items()):
        owner, _, kind = name.rpartition(".")
        if owner in layers and kind != "bias":
            continue
        # In fp16, so that a halved model or checkpoint is the same one.
        values = tensor.cpu().half().numpy()
        if values.any():  # conversion gives a layer that has no bias one of zeros
            digest.update(name.encode() + values.tobytes())
    sketches = [_sketch(layers[name]) for name in sorted(layers)]
    return digest.hexdigest(), np.array(sketches, np.float32).reshape(-1, SKETCH_SIDE, SKETCH_SIDE)


def _sketch(layer: Any) -> np.ndarray:
    """`left @ W @ right.T` of the float matrix W that the layer holds, or that it was rounded from."""
    device = layer.weight.device
    left, right = _signs(b"left", layer.out_features, device), _signs(b"right", layer.in_features, device)
    with torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False):
        if isinstance(layer, Int8Linear):
            left, right = left * layer.scales, rotate(right * layer.gain)
        sketch: np.ndarray = (left @ layer.weight.float() @ right.T).cpu().numpy()
    return sketch


def _signs(seed: bytes, count: int, device: torch.device) -> Tensor:
    """8 x `count` of 1 and -1. From a hash: a random generator's stream may change with its library."""
    octets = np.frombuffer(hashlib.shake_128(seed).digest(count), np.uint8)
    return torch.from_numpy(np.unpackbits(octets[None], axis=0)).to(device, torch.float32) * 2 - 1
