"""`freesam.save_embedding` and `freesam.load_embedding`: saving and restoring a predictor's embedding."""

import os
from pathlib import Path
from typing import Any

import torch

from freesam.checkpoints.origin import require_not_source
from freesam.errors import FreesamError
from freesam.io.embeddings import (
    StoredEmbedding,
    is_embedding,
    read_embedding,
    require_replaceable,
    write_embedding,
)
from freesam.io.images import read_image
from freesam.io.images.suffixes import looks_like_image
from freesam.models.family import Model, segmenter_of
from freesam.models.identity import identity_of, is_same_encoder
from freesam.sam2.sam2_image_predictor import SAM2ImagePredictor

Predictor = Any
"""A SamPredictor, freesam's or segment-anything's, or freesam's SAM2ImagePredictor."""


def save_embedding(predictor: Predictor, path: str | os.PathLike[str]) -> None:
    """Write the image that is set on a predictor as one safetensors file.

    An embedding that is already at `path` is replaced, but only once the new one is complete. An image
    or the model's checkpoint never is.
    """
    sam, target = _model_of(predictor), _path(path)
    levels, size, input_size = _state_of(predictor)
    features, *further = (level.detach().float().cpu().numpy() for level in levels)
    embedding = StoredEmbedding(features, tuple(size), tuple(input_size), identity_of(sam), tuple(further))
    _require_fit(embedding, sam, f"cannot write {target}")
    require_replaceable(target)
    require_not_source(sam, target)
    if _is_image(target):  # it may be the one that was embedded, which a predictor does not remember
        raise FreesamError(f"cannot write {target}: it is an image")
    write_embedding(target, embedding)


def load_embedding(predictor: Predictor, path: str | os.PathLike[str]) -> None:
    """Set a predictor's image from a file, without running the encoder.

    The predictor's image encoder must be the one that made the file, in any precision and on any device.
    If anything is wrong, the predictor is left as it was.
    """
    sam, source = _model_of(predictor), _path(path)
    embedding, ours = read_embedding(source), identity_of(sam)
    if not is_same_encoder(embedding.model, ours):
        detail = ", whose blocks have other weights" if embedding.model.digest == ours.digest else ""
        raise FreesamError(
            f"{source}: the embedding is from another model: {embedding.model} made it, "
            f"and the predictor has {ours}{detail}"
        )
    _require_fit(embedding, sam, str(source))
    segmenter = segmenter_of(sam)
    with torch.inference_mode(False):  # a decoder may be trained on these
        features, *further = (
            torch.tensor(level, dtype=segmenter.dtype, device=segmenter.device)
            for level in (embedding.features, *embedding.further_levels)
        )
    if isinstance(predictor, SAM2ImagePredictor):
        predictor.reset_predictor()
        predictor._features = {"image_embed": features, "high_res_feats": further}
        predictor._orig_hw, predictor._is_image_set = [embedding.original_size], True
        return
    predictor.reset_image()
    predictor.features, predictor.interm_features = features, further or None
    predictor.original_size, predictor.input_size = embedding.original_size, embedding.input_size
    predictor.is_image_set = True


def _model_of(predictor: Predictor) -> Model:
    is_sam = all(hasattr(predictor, name) for name in ("model", "is_image_set", "reset_image"))
    if not is_sam and not isinstance(predictor, SAM2ImagePredictor):
        kinds = "a SamPredictor or freesam's SAM2ImagePredictor"
        raise FreesamError(f"the first argument must be {kinds}, not {type(predictor).__name__}")
    return predictor.model


def _state_of(predictor: Predictor) -> tuple[list[Any], Any, Any]:
    """The levels of the image that is set, its size, and its size after resizing."""
    segmenter = segmenter_of(predictor.model)
    if isinstance(predictor, SAM2ImagePredictor):
        if predictor._is_image_set:
            features, size = predictor._features, predictor._orig_hw[0]
            return (
                [features["image_embed"], *features["high_res_feats"]],
                size,
                segmenter.frame(size).input_size,
            )
    elif predictor.is_image_set and isinstance(predictor.features, torch.Tensor):
        if predictor.original_size is None or predictor.input_size is None:
            raise FreesamError("the predictor has features, but no original_size or input_size")
        # A fork's predictor keeps intermediate features even if its decoder ignores them.
        levels = [predictor.features, *(getattr(predictor, "interm_features", None) or ())]
        return levels[: len(segmenter.level_shapes())], predictor.original_size, predictor.input_size
    raise FreesamError("the predictor has no image to save: call set_image first")


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FreesamError(f"the embedding's file must be a path, not {type(path).__name__}")
    return Path(os.path.expanduser(path))


def _is_image(path: Path) -> bool:
    if not path.exists() or not path.stat().st_size or is_embedding(path):
        return False
    try:
        return looks_like_image(path) or read_image(path).size > 0
    except FreesamError:
        return False


def _require_fit(embedding: StoredEmbedding, model: Model, subject: str) -> None:
    segmenter, size = segmenter_of(model), embedding.input_size
    side = segmenter.frame((1, 1)).side
    found = [list(level.shape) for level in (embedding.features, *embedding.further_levels)]
    wanted = [[1, *shape] for shape in segmenter.level_shapes()]
    if found != wanted:
        have, need = (" and ".join(map(str, shapes)) for shapes in (found, wanted))
        raise FreesamError(f"{subject}: the features have the shape {have}, but the model needs {need}")
    if any(length > side for length in size):
        raise FreesamError(f"{subject}: input_size {size} exceeds the model's {side} pixels")
