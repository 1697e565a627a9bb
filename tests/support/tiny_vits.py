"""Miniature random models of every family that `freesam.optimize` knows, on the test device."""

import pytest
import torch
from kernel_cases import DEVICE


def lively(model):
    """Libraries start biases at 0, gains at 1 and matrices tiny, which would hide a part that is ignored."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("weight") and parameter.ndim > 1:
            parameter.data = noise * parameter[0].numel() ** -0.5
        else:
            parameter.data = float(name.endswith(("weight", "gamma", "lambda1"))) + 0.2 * noise
    return model.to(DEVICE).eval()


def timm_vit(**options):
    sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 128, "depth": 2, "num_heads": 2, "num_classes": 40}
    return lively(pytest.importorskip("timm.models").VisionTransformer(**sizes | options))


def timm_samvit(**options):
    sizes = {"img_size": 32, "patch_size": 4, "embed_dim": 128, "depth": 2, "num_heads": 2, "neck_chans": 32}
    layout = {"window_size": 3, "global_attn_indexes": (1,), "use_rel_pos": True, "num_classes": 0}
    return lively(pytest.importorskip("timm.models").VisionTransformerSAM(**sizes | layout | options))


def hf_model(name, **options):
    kind = getattr(pytest.importorskip("transformers"), name)
    sizes = {"image_size": 32, "patch_size": 8, "hidden_size": 128, "num_hidden_layers": 2, "num_labels": 40}
    if name.startswith("ViT"):
        sizes["intermediate_size"] = 256
    return lively(kind(kind.config_class(**sizes | {"num_attention_heads": 2} | options)))


def hf_sam():
    transformers = pytest.importorskip("transformers")
    sizes = {"image_size": 32, "patch_size": 4}
    vision = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 256}
    vision |= {"output_channels": 32, "num_pos_feats": 16, "window_size": 3, "global_attn_indexes": [1]}
    config = transformers.SamConfig(
        vision_config=sizes | vision,
        prompt_encoder_config=sizes | {"hidden_size": 32},
        mask_decoder_config={"hidden_size": 32, "mlp_dim": 64, "iou_head_hidden_dim": 32},
    )
    return lively(transformers.SamModel(config))


def images(batch=2, high=32, wide=None):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(batch, 3, high, wide or high, generator=generator).to(DEVICE)


def answer(model, *args, **options):
    """The model's main output."""
    if type(model).__name__ == "SamModel":
        model = model.vision_encoder
    output = model(*args, **options)
    return output if isinstance(output, torch.Tensor) else output[0]


def error(value, reference):
    assert value.shape == reference.shape
    return float((value.detach().double() - reference.detach()).norm() / reference.detach().double().norm())
