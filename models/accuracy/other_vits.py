"""How closely other vision transformers match their fp32 outputs after `freesam.optimize`.

    python -m models.accuracy.other_vits --imagenet DIR

Columns:
    same class  images that get the same class as in fp32. SigLIP's is zero-shot, among ImageNet's 1,000 names
    cosine      similarity of the output and fp32's (logits, or the pooled output): mean and lowest

The exit status is 1 if a classifier agrees on under 98% of the images (SigLIP: 97%), or if the mean cosine of
a pooled output is under 0.995. SigLIP's tokenizer needs sentencepiece.
"""

import argparse
import re
import sys
from pathlib import Path

import timm
import torch
import transformers
from torch import Tensor, nn
from torchvision import transforms
from torchvision.models import ResNet50_Weights

import freesam
from models.harness import cli, measure, routes

CASES = ("transformers", "timm", "dinov2", "siglip")
SAME_CLASS, SAME_ZERO_SHOT, COSINE = 0.98, 0.97, 0.995

# From the names of transformers 4 and 5 to timm's, in order.
TIMM_NAMES = {
    r"vit\.embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"vit\.embeddings\.position_embeddings": "pos_embed",
    r"vit\.embeddings\.": "",
    r"vit\.(encoder\.layer|layers)": "blocks",
    r"vit\.layernorm": "norm",
    r"classifier": "head",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"attention\.(?:attention\.)?([qkv])(uery|ey|alue|_proj)": r"attn.\1",
    r"intermediate\.dense": "mlp.fc1",
    r"output\.dense": "mlp.fc2",
}


def into_timm(model: transformers.ViTForImageClassification) -> nn.Module:
    config, state = model.config, {}
    for name, tensor in model.state_dict().items():
        for pattern, replacement in TIMM_NAMES.items():
            name = re.sub(pattern, replacement, name)
        state[name] = tensor
    for name in [name for name in state if ".attn.q." in name]:
        parts = [state.pop(name.replace(".q.", f".{part}.")) for part in "qkv"]
        state[name.replace(".q.", ".qkv.")] = torch.cat(parts)
    converted = timm.models.VisionTransformer(
        img_size=config.image_size,
        patch_size=config.patch_size,
        num_classes=config.num_labels,
        embed_dim=config.hidden_size,
        depth=config.num_hidden_layers,
        num_heads=config.num_attention_heads,
        mlp_ratio=config.intermediate_size / config.hidden_size,
        norm_layer=lambda width, **options: nn.LayerNorm(width, config.layer_norm_eps, **options),
    )
    converted.load_state_dict(state)
    return converted


def load_model(case: str, args: argparse.Namespace) -> nn.Module:
    if case == "dinov2":
        return transformers.Dinov2Model.from_pretrained(args.dinov2)
    if case == "siglip":
        return transformers.SiglipVisionModel.from_pretrained(args.siglip)
    model = transformers.ViTForImageClassification.from_pretrained(args.vit)
    return into_timm(model) if case == "timm" else model


def load_images(case: str, files: list[Path]) -> Tensor:
    """Prepared as the checkpoints' image processors prepare them."""
    if case == "dinov2":
        sizing = [transforms.Resize(256, transforms.InterpolationMode.BICUBIC), transforms.CenterCrop(224)]
        normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    else:
        sizing, normalise = [transforms.Resize((224, 224))], transforms.Normalize(0.5, 0.5)
    prepare = transforms.Compose([transforms.ToPILImage(), *sizing, transforms.ToTensor(), normalise])
    return torch.stack([prepare(freesam.read_image(file)) for file in files])


@torch.no_grad()
def outputs(case: str, model: nn.Module, images: Tensor) -> Tensor:
    results = [model(batch) for batch in images.split(10)]
    if case != "timm":
        results = [result.logits if case == "transformers" else result.pooler_output for result in results]
    return torch.cat(results)


@torch.no_grad()
def class_embeddings(source: str, device: torch.device) -> Tensor:
    """SigLIP's unit text embeddings of ImageNet's classes."""
    texts = [f"a photo of a {name}." for name in ResNet50_Weights.DEFAULT.meta["categories"]]
    tokens = transformers.AutoTokenizer.from_pretrained(source)(
        texts, padding="max_length", return_tensors="pt"
    )
    model = transformers.SiglipTextModel.from_pretrained(source).to(device)
    pooled = torch.cat([model(part.to(device)).pooler_output for part in tokens.input_ids.split(50)])
    return nn.functional.normalize(pooled)


def main() -> int:
    parser = cli.parser(__doc__, "--device")
    parser.add_argument("--imagenet", type=Path, required=True, metavar="DIR", help="a folder of images")
    parser.add_argument("--precision", choices=routes.PRECISIONS, default="int8")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--vit", default="google/vit-base-patch16-224", help="a hub id or a folder")
    parser.add_argument("--dinov2", default="facebook/dinov2-small", help="a hub id or a folder")
    parser.add_argument("--siglip", default="google/siglip-base-patch16-224", help="a hub id or a folder")
    args = parser.parse_args()
    suffixes = (".jpeg", ".jpg", ".png")
    files = sorted(file for file in args.imagenet.rglob("*") if file.suffix.lower() in suffixes)
    if not files:
        parser.error(f"there are no images in {args.imagenet}")
    caption = f"{args.precision}, {len(files)} images, {measure.use_device(args.device)}"
    cli.print_header(caption, ["case", "same class", "mean cosine", "lowest cosine"])
    passed = True
    for case in args.cases:
        model = load_model(case, args).to(args.device, torch.float32).eval()
        images = load_images(case, files).to(args.device)
        wanted = outputs(case, model, images)
        got = outputs(case, freesam.optimize(model, args.precision), images)
        cosines = torch.cosine_similarity(got.double(), wanted.double())
        if case == "siglip":
            classes = class_embeddings(args.siglip, args.device)
            got, wanted = got @ classes.T, wanted @ classes.T
        same = int((got.argmax(1) == wanted.argmax(1)).sum())
        passed &= case not in ("dinov2", "siglip") or float(cosines.mean()) >= COSINE
        passed &= case == "dinov2" or same >= (SAME_ZERO_SHOT if case == "siglip" else SAME_CLASS) * len(
            images
        )
        agreement = "-" if case == "dinov2" else f"{same}/{len(images)}"
        cli.print_row(case, agreement, f"{cosines.mean():.5f}", f"{cosines.min():.5f}")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
