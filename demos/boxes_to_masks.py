"""Turn a detector's boxes into masks: one PNG per box."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

import freesam

SAMPLE = Path(freesam.__file__).parent / "data" / "coffee.jpg"
SAMPLE_BOXES = [[200, 92, 375, 198], [322, 66, 426, 328]]  # the coffee and the spoon


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", type=Path, default=SAMPLE)
    corners = "X0", "Y0", "X1", "Y1"
    parser.add_argument(
        "--box", nargs=4, type=float, action="append", metavar=corners, help="may be repeated"
    )
    parser.add_argument("--model", default="vit_b")
    parser.add_argument("--output", type=Path, default=Path("out/boxes"))
    args = parser.parse_args(argv)
    if args.image != SAMPLE and not args.box:
        parser.error("your own image needs at least one --box")
    boxes = np.array(args.box or SAMPLE_BOXES)

    predictor = freesam.SamPredictor(freesam.load(args.model))
    predictor.set_image(args.image)  # the encoder runs once, however many boxes follow
    masks, scores, _ = predictor.predict(box=boxes, multimask_output=False)
    masks = masks.reshape(len(boxes), *predictor.original_size)  # a single box has no batch axis

    args.output.mkdir(parents=True, exist_ok=True)
    for index, (mask, score) in enumerate(zip(masks, scores.ravel(), strict=True)):
        path = args.output / f"{index}.png"
        Image.fromarray(mask).save(path)
        print(f"{path}: {mask.sum()} pixels, score {score:.3f}")


if __name__ == "__main__":
    main()
