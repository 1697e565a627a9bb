"""Find every object in an image, and paint each in its own colour."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import freesam

SAMPLE = Path(freesam.__file__).parent / "data" / "coffee.jpg"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=SAMPLE)
    parser.add_argument("--model", default="vit_b")
    parser.add_argument("--points-per-side", type=int, default=16, help="raise to find smaller objects")
    parser.add_argument("--output", type=Path, default=Path("out/automatic.png"))
    args = parser.parse_args(argv)

    image = freesam.read_image(args.image)
    generator = freesam.SamAutomaticMaskGenerator(freesam.load(args.model), args.points_per_side)
    records = generator.generate(image)

    painted, colours = image.copy(), np.random.default_rng(0)
    for record in sorted(records, key=lambda record: -record["area"]):  # small objects stay on top
        mask = record["segmentation"]
        painted[mask] = 0.4 * image[mask] + 0.6 * colours.integers(256, size=3)
    args.output.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(painted).save(args.output)
    print(f"{args.output}: {len(records)} masks")


if __name__ == "__main__":
    main()
