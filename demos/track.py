"""Follow objects through a video, one frame at a time, and show them in an animation."""

import argparse
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import numpy as np
from PIL import Image

import freesam

SAMPLE = Path(freesam.__file__).parent / "data" / "coffee.jpg"
SAMPLE_BOXES = [[200, 92, 375, 198], [322, 66, 426, 328]]  # the coffee and the spoon
COLOURS = np.array([[30, 144, 255], [46, 230, 107], [255, 217, 26], [255, 61, 200]], np.uint8)


def pan() -> Iterator[np.ndarray]:
    """A short video made from the sample image."""
    image = freesam.read_image(SAMPLE)
    for step in range(24):
        yield image[2 * step : 2 * step + 352, 5 * step : 5 * step + 480].copy()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", nargs="?", type=Path, help="a video file or a folder of frames")
    corners = "X0", "Y0", "X1", "Y1"
    parser.add_argument(
        "--box",
        nargs=4,
        type=float,
        action="append",
        metavar=corners,
        help="on the first frame; may be repeated",
    )
    parser.add_argument("--frames", type=int, default=100, help="stop after this many")
    parser.add_argument("--model", default="sam2.1_hiera_tiny")
    parser.add_argument("--output", type=Path, default=Path("out/track.gif"))
    args = parser.parse_args(argv)
    if args.video and not args.box:
        parser.error("your own video needs at least one --box")
    prompts = {number: {"box": box} for number, box in enumerate(args.box or SAMPLE_BOXES, 1)}
    frames = freesam.read_video(args.video) if args.video else pan()

    tracker, pictures = freesam.Tracker(freesam.load(args.model)), []
    for index, frame in enumerate(islice(frames, args.frames)):
        masks = tracker.step(frame, prompts if index == 0 else None)  # later frames need no prompt
        print(f"frame {index}:", ", ".join(f"{mask.sum()} pixels" for mask in masks.values()))
        for colour, mask in zip(cycle(COLOURS), masks.values()):
            frame[mask] = frame[mask] // 2 + colour // 2
        pictures.append(Image.fromarray(frame))
        pictures[-1].thumbnail((640, 640))

    args.output.parent.mkdir(parents=True, exist_ok=True)
    pictures[0].save(args.output, save_all=True, append_images=pictures[1:], duration=40, loop=0)
    print(f"wrote {args.output}")


if __name__ == "__main__":
    main()
