"""Classify an image with a timm ViT, before and after `freesam.optimize`. Needs `pip install timm`."""

import argparse
from pathlib import Path

import timm
import torch
from PIL import Image

import freesam

SAMPLE = Path(freesam.__file__).parent / "data" / "coffee.jpg"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=SAMPLE)
    parser.add_argument("--model", default="vit_base_patch16_224", help="as for timm.create_model")
    parser.add_argument("--precision", default="int8")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    model = timm.create_model(args.model, pretrained=True).to(args.device).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batch = prepare(Image.fromarray(freesam.read_image(args.image)))[None].to(args.device)

    with torch.no_grad():
        before = model(batch)[0]
        model = freesam.optimize(model, precision=args.precision)
        after = model(batch)[0]

    print(model.freesam_report)
    for name, logits in (("timm", before), ("freesam", after)):
        print(f"{name}: class {logits.argmax()}, probability {logits.softmax(0).max():.3f}")
    print(f"cosine of the logits: {torch.cosine_similarity(before, after, dim=0):.4f}")


if __name__ == "__main__":
    main()
