"""Miniature random models of SAM 3 in transformers, for images of 56 x 56."""

import copy
import string

import pytest
import torch

transformers = pytest.importorskip("transformers")

VIT = {"hidden_size": 128, "intermediate_size": 296, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"image_size": 56, "pretrain_image_size": 28, "window_size": 2, "global_attn_indexes": [1]}
VISION = {"backbone_config": VIT | {"model_type": "sam3_vit_model"}, "fpn_hidden_size": 128}
VISION["backbone_feature_sizes"] = [[16, 16], [8, 8], [4, 4]]
_PART = {"hidden_size": 128, "num_attention_heads": 2, "intermediate_size": 32}
DETECTOR = {
    "vision_config": VISION,
    "text_config": _PART | {"num_hidden_layers": 1, "max_position_embeddings": 32, "vocab_size": 54},
    "geometry_encoder_config": _PART | {"num_layers": 1},
    "detr_encoder_config": _PART | {"num_layers": 1},
    "detr_decoder_config": _PART | {"num_layers": 1, "num_queries": 6},
    "mask_decoder_config": {"hidden_size": 128, "num_attention_heads": 2},
}
DETECTOR["text_config"] |= {"bos_token_id": 52, "eos_token_id": 53}
TRACKER = {
    "vision_config": VISION,
    "prompt_encoder_config": {"hidden_size": 128, "image_size": 56},
    "mask_decoder_config": {"hidden_size": 128, "mlp_dim": 32, "iou_head_hidden_dim": 32},
}
TRACKER["mask_decoder_config"]["dynamic_multimask_via_stability"] = False
VIDEO_TRACKER = TRACKER | {
    "image_size": 56,
    "multimask_output_in_sam": False,  # with random weights, which mask is best is a toss-up
    "memory_attention_hidden_size": 128,
    "memory_attention_num_layers": 1,
    "memory_attention_feed_forward_hidden_size": 128,
    "memory_encoder_hidden_size": 128,
    "mask_downsampler_embed_dim": 128,
    "memory_fuser_embed_dim": 128,
    "memory_fuser_intermediate_dim": 32,
}
_CONFIGS = {
    "Sam3Model": DETECTOR,
    "Sam3TrackerModel": TRACKER,
    "Sam3TrackerVideoModel": VIDEO_TRACKER,
    "Sam3VideoModel": {"detector_config": DETECTOR, "tracker_config": VIDEO_TRACKER, "low_res_mask_size": 16},
}


def sam3_model(name):
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**copy.deepcopy(_CONFIGS[name]))).eval()


def sam3_processor():
    """Its tokens are single letters."""
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
    vocabulary = {
        token: number for number, token in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])
    }
    images = transformers.Sam3ImageProcessor(size={"height": 56, "width": 56})
    return transformers.Sam3Processor(images, transformers.CLIPTokenizer(vocabulary, []))
