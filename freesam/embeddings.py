"""`freesam.save_embedding` and `freesam.load_embedding`: saving and restoring a predictor's embedding."""

import os
from pathlib import Path

import torch
from segment_anything import SamPredictor
from segment_anything.modeling import Sam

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
from freesam.models.identity import identity_of, is_same_encoder
from freesam.models.sam.forks import is_hq


def save_embedding(predictor: SamPredictor, path: str | os.PathLike[str]) -> None:
    """Write the image that is set on a predictor, freesam's or segment-anything's, as one safetensors file.

    An embedding that is already at `path` is replaced, but only once the new one is complete. An image
    or the model's checkpoint never is.
    """
    sam, target = _model_of(predictor), _path(path)
    if not predictor.is_image_set or not isinstance(predictor.features, torch.Tensor):
        raise FreesamError("the predictor has no image to save: call set_image first")
    if predictor.original_size is None or predictor.input_size is None:
        raise FreesamError("the predictor has features, but no original_size or input_size")
    features = predictor.features.detach().float().cpu().numpy()
    embedding = StoredEmbedding(
        features, tuple(predictor.original_size), tuple(predictor.input_size), identity_of(sam)
    )
    _require_fit(embedding, sam, f"cannot write {target}")
    require_replaceable(target)
    require_not_source(sam, target)
    if _is_image(target):  # it may be the one that was embedded, which a predictor does not remember
        raise FreesamError(f"cannot write {target}: it is an image")
    write_embedding(target, embedding)


def load_embedding(predictor: SamPredictor, path: str | os.PathLike[str]) -> None:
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
    like = sam.prompt_encoder.no_mask_embed.weight
    with torch.inference_mode(False):  # a decoder may be trained on these
        features = torch.tensor(embedding.features, dtype=like.dtype, device=like.device)
    predictor.reset_image()
    predictor.features = features
    predictor.original_size, predictor.input_size = embedding.original_size, embedding.input_size
    predictor.is_image_set = True


def _model_of(predictor: SamPredictor) -> Sam:
    if not all(hasattr(predictor, name) for name in ("model", "is_image_set", "reset_image")):
        raise FreesamError(f"the first argument must be a SamPredictor, not {type(predictor).__name__}")
    if is_hq(predictor.model):
        raise FreesamError("SAM-HQ also needs intermediate features, which an embedding file cannot hold")
    return predictor.model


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


def _require_fit(embedding: StoredEmbedding, sam: Sam, subject: str) -> None:
    prompts, size = sam.prompt_encoder, sam.image_encoder.img_size
    found, wanted = list(embedding.features.shape), [1, prompts.embed_dim, *prompts.image_embedding_size]
    if found != wanted:
        raise FreesamError(f"{subject}: the features have the shape {found}, but the model needs {wanted}")
    if any(side > size for side in embedding.input_size):
        raise FreesamError(f"{subject}: input_size {embedding.input_size} exceeds the model's {size} pixels")
