"""The masks of the objects that a phrase describes, from SAM 3 in transformers."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.checkpoints.folders import USUAL_NAMES
from freesam.checkpoints.sources import identify
from freesam.errors import FreesamError, first_line, prefixed
from freesam.masks import rle, spans
from freesam.masks.records import Mask, Prompt
from freesam.models.family import hub_ids
from freesam.optimization.swap import optimize
from freesam.segmentation.prompted import require_finite

_NEEDS = "--text needs SAM 3 in transformers' format, with its config, processor and tokenizer"


def _pretrained(source: str) -> tuple[Any, Any]:
    """The fp32 model and its processor."""
    import transformers

    if isinstance(found := identify(source, hub_ids()), Path):
        if found.name not in USUAL_NAMES:
            raise FreesamError(_NEEDS)
        place, revision = str(found.parent), ""
    else:
        place, _, revision = found.partition("@")
    options = {"revision": revision} if revision else {}
    try:
        config, _ = transformers.PretrainedConfig.get_config_dict(place, **options)
        if config.get("model_type") not in ("sam3", "sam3_video"):
            raise FreesamError(_NEEDS)
        processor = transformers.Sam3Processor.from_pretrained(place, **options)
        model, notes = transformers.Sam3Model.from_pretrained(
            place, dtype=torch.float32, output_loading_info=True, **options
        )
    except (FreesamError, MemoryError):
        raise
    except Exception as error:  # the hub, JSON, safetensors and the tokenizer each raise their own
        raise FreesamError(f"transformers cannot load it ({first_line(error)})") from error
    # transformers would go on with random weights, or with a tokenizer that knows no word.
    if missing := sorted(notes["missing_keys"]):
        raise FreesamError(f"missing tensor {missing[0]}")
    if len(processor.tokenizer) <= len(processor.tokenizer.all_special_ids):
        raise FreesamError(_NEEDS)
    return model, processor


class PhraseFinder:
    """Each phrase is a category, numbered from 0. Only the ViT runs in `precision`: the rest is fp32."""

    def __init__(self, source: str, phrases: Sequence[str], device: torch.device, precision: str) -> None:
        with prefixed(source):
            model, self._processor = _pretrained(source)
        self._device, self._phrases = device, phrases
        self._model = model.to(device)
        self._encoded = [self._encode(phrase) for phrase in phrases]
        optimize(self._model, precision)

    def _encode(self, phrase: str) -> dict[str, Any]:
        """The model's arguments for a phrase."""
        tokens = self._processor(text=phrase, return_tensors="pt").to(self._device)
        ids, used = tokens["input_ids"], tokens["attention_mask"]
        if ids.shape[1] > (most := self._model.text_encoder.config.max_position_embeddings):
            raise FreesamError(f"SAM 3 takes a phrase of at most {most} tokens, and {phrase!r} has more")
        return {"text_embeds": self._model.get_text_features(ids, used), "attention_mask": used}

    def find(self, pixels: np.ndarray, min_score: float) -> Iterator[Mask]:
        """In an H x W x 3 uint8 RGB image: for each phrase in turn, its objects from the most certain on."""
        size = pixels.shape[0], pixels.shape[1]
        image = self._processor.image_processor(
            torch.tensor(pixels), input_data_format="channels_last", return_tensors="pt"
        )
        features = self._model.get_vision_features(image["pixel_values"].to(self._device))
        for category, (phrase, encoded) in enumerate(zip(self._phrases, self._encoded, strict=True)):
            found = self._model(vision_embeds=features, **encoded)
            scores = (found.pred_logits.sigmoid() * found.presence_logits.sigmoid())[0].cpu().numpy()
            require_finite(scores)
            for query in np.argsort(-scores, kind="stable")[: np.count_nonzero(scores >= min_score)]:
                prompt = Prompt(category_id=category, category=phrase, score=float(scores[query]))
                yield _mask(found.pred_masks[0, query], size, prompt, float(scores[query]))


def _mask(logits: Tensor, size: tuple[int, int], prompt: Prompt, score: float) -> Mask:
    """As transformers' post-processing gives it, but one at a time, so that a large image fits in memory."""
    enlarged = F.interpolate(logits.sigmoid()[None, None], size, mode="bilinear")[0, 0]
    runs = rle.from_mask((enlarged > 0.5).cpu().numpy())
    stability = float((logits > 1).sum() / (logits > -1).sum().clamp_min(1))
    bbox = spans.bbox(spans.from_runs(runs, size[0]))
    return Mask(runs, bbox, score, stability, [], [0, 0, size[1], size[0]], prompt)
