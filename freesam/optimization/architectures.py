"""The vision transformers that `optimize` knows, by their classes' names. To add one, add a row.

`models.blocks` finds a block's parts by their usual names, and each result is compared with the original.
"""

from typing import NamedTuple

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
CENTRED = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
OPENAI = (0.481, 0.458, 0.408), (0.269, 0.261, 0.276)


class Architecture(NamedTuple):
    """Each kind of class is a list of names within the library, with spaces between them."""

    library: str
    name: str
    pixels: tuple[tuple[float, ...], tuple[float, ...]]  # the usual mean and deviation, for values of 0 to 1
    backbones: str  # modules that embed images and run one stack of blocks. Their subclasses count too.
    block: str  # this class and the next two exactly: a subclass may compute anything
    attentions: str
    mlps: str
    pads_images: bool = False  # as SAM 1 does

    def labels(self, names: str) -> list[str]:
        return [f"{self.library}.{name}" for name in names.split()]


def _in_transformers(
    name: str, pixels: tuple, backbones: str, block: str, attention: str, mlps: str, pads: bool = False
) -> Architecture:
    """Older versions have a second class for each attention."""
    attentions = f"{attention} {attention.replace('Attention', 'SdpaAttention')}"
    return Architecture("transformers", name, pixels, backbones, block, attentions, mlps, pads)


_TIMM_MLPS = "Mlp GluMlp SwiGLU"
ARCHITECTURES = [
    Architecture("freesam", "SAM 2", IMAGENET, "HieraEncoder", "", "", ""),
    *(
        Architecture(library, "SAM", IMAGENET, "ImageEncoderViT", "Block", "Attention", "MLPBlock", True)
        for library in ("segment_anything", "segment_anything_hq")
    ),
    Architecture("sam2", "Hiera", IMAGENET, "Hiera", "MultiScaleBlock", "MultiScaleAttention", "MLP"),
    Architecture("timm", "ViT", CENTRED, "VisionTransformer", "Block", "Attention", _TIMM_MLPS),
    Architecture("timm", "SAM", IMAGENET, "VisionTransformerSAM", "Block", "Attention", _TIMM_MLPS, True),
    Architecture(
        "timm",
        "EVA-02, DINOv3, Perception Encoder",
        OPENAI,
        "Eva",
        "EvaBlock",
        "EvaAttention AttentionRope",
        _TIMM_MLPS,
    ),
    _in_transformers("ViT", CENTRED, "ViTModel", "ViTLayer", "ViTAttention", "ViTMLP"),
    _in_transformers(
        "CLIP",
        OPENAI,
        "CLIPVisionModel CLIPVisionTransformer",
        "CLIPEncoderLayer",
        "CLIPAttention",
        "CLIPMLP",
    ),
    *(
        _in_transformers(
            name,
            CENTRED,
            f"{x}VisionModel {x}VisionTransformer",
            f"{x}EncoderLayer",
            f"{x}Attention",
            f"{x}MLP",
        )
        for name, x in (("SigLIP", "Siglip"), ("SigLIP 2", "Siglip2"))
    ),
    *(
        _in_transformers(
            "DINOv2", IMAGENET, f"{x}Model {x}Backbone", f"{x}Layer", f"{x}Attention", f"{x}MLP {x}SwiGLUFFN"
        )
        for x in ("Dinov2", "Dinov2WithRegisters")
    ),
    _in_transformers(
        "DINOv3",
        IMAGENET,
        "DINOv3ViTModel DINOv3ViTBackbone",
        "DINOv3ViTLayer",
        "DINOv3ViTAttention",
        "DINOv3ViTMLP DINOv3ViTGatedMLP",
    ),
    *(
        _in_transformers(
            name,
            IMAGENET,
            f"{x}VisionEncoder",
            f"{x}VisionLayer",
            f"{x}VisionAttention",
            f"{x}MLPBlock",
            True,
        )
        for name, x in (("SAM", "Sam"), ("SAM-HQ", "SamHQ"))
    ),
    _in_transformers(
        "SAM 2",
        IMAGENET,
        "Sam2HieraDetModel",
        "Sam2MultiScaleBlock",
        "Sam2MultiScaleAttention",
        "Sam2FeedForward",
    ),
    _in_transformers("SAM 3", CENTRED, "Sam3ViTModel", "Sam3ViTLayer", "Sam3ViTRoPEAttention", "Sam3MLP"),
]
BY_BACKBONE = {label: one for one in ARCHITECTURES for label in one.labels(one.backbones)}
BY_BLOCK = {label: one for one in ARCHITECTURES for label in one.labels(one.block)}
TAPPED = ("SAM-HQ", "SAM 2")  # in transformers, these also return the outputs of inner blocks

# Encoders that people try, and what they have that freesam lacks.
OTHERS = {
    "TinyViT": "MobileSAM's TinyViT has convolutions inside its blocks, and a table of attention biases",
    "TinyVit": "TinyViT has convolutions inside its blocks, and a table of attention biases",
    "RepViT": "RepViT is a convolutional network",
    "RepVit": "RepViT, as in EdgeTAM, is a convolutional network",
    "SwinTransformer": "Swin has shifted windows",
    "SwinModel": "Swin has shifted windows",
}


def summary() -> str:
    """What is known, by library."""
    names: dict[str, dict[str, None]] = {}
    for one in ARCHITECTURES[1:]:
        names.setdefault(one.library, {})[one.name] = None
    return ", ".join(f"{library.replace('_', '-')} ({', '.join(known)})" for library, known in names.items())
