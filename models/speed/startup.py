"""Seconds from process start to the first mask: `python -m models.speed.startup FILE`.

With --track, `embed` is making a Tracker, which compiles its kernels, `decode` is an object's first two
frames, and `more` is three frames with four further objects.

The first process gets an empty Triton cache, and the others reuse what it compiled. FILE may already be in
the operating system's page cache, as it is when the file has just been written or used.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from models.harness import cli

ROOT = Path(__file__).resolve().parents[2]
STEPS = ("python", "torch", "freesam", "device", "load", "embed", "decode")


def first_mask(file: str, device: str | None, track: bool) -> None:
    """Do what a user's script does, and print the time of day at the end of each step."""
    times = [time.time()]
    import torch

    times.append(time.time())
    from freesam import SamPredictor, load, read_image
    from freesam.data import SAMPLE_IMAGE
    from freesam.loader import pick_device

    times.append(time.time())
    target = pick_device(device)

    def mark() -> None:
        if target.type == "cuda":
            torch.cuda.synchronize(target)
        times.append(time.time())

    torch.empty(1, device=target)
    mark()
    model, image = load(file, device=target), read_image(SAMPLE_IMAGE)
    mark()
    click = {"points": [[image.shape[1] / 2, image.shape[0] / 2]], "labels": [1]}
    if track:
        from freesam import Tracker

        tracker = Tracker(model)
        mark()
        *_, found = tracker.track([image] * 2, {0: {0: click}})
        mark()
        list(tracker.track([image] * 3, {0: {name: {"box": [0, 0, 99 * name, 99]} for name in range(1, 5)}}))
        mask = f"{found[0].sum()} pixels"
    else:
        predictor = SamPredictor(model)
        predictor.set_image(image)
        mark()
        masks, scores, _ = predictor.predict(*click.values())
        mask = f"{masks[scores.argmax()].sum()} pixels, score {scores.max():.4f}"
    mark()
    name = torch.cuda.get_device_name(target) if target.type == "cuda" else target.type
    print(json.dumps({"times": times, "device": f"{name}, torch {torch.__version__}", "mask": mask}))


def main() -> int:
    parser = cli.parser(__doc__)
    parser.add_argument("file", metavar="FILE", type=Path, help="a converted file")
    parser.add_argument("--device", help="by default the best one present")
    parser.add_argument("--runs", type=int, default=2, help="processes with a warm kernel cache (default 2)")
    parser.add_argument("--track", action="store_true", help="time a Tracker, for a SAM 2")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        first_mask(str(args.file), args.device, args.track)
        return 0
    if not args.file.is_file():
        parser.error(f"{args.file} is not a file")
    command = [sys.executable, __file__, str(args.file.resolve()), "--child"]
    command += ["--device", args.device] if args.device else []
    command += ["--track"] * args.track
    search = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    titles = "kernel cache", "total, s", *STEPS, *["more"] * args.track, "mask"
    cli.print_header(f"{args.file.name}: {args.file.stat().st_size / 1e6:.1f} MB", titles)
    with tempfile.TemporaryDirectory() as kernels:
        environment = {**os.environ, "TRITON_CACHE_DIR": kernels, "PYTHONPATH": search}
        for cache in ["cold", *["warm"] * args.runs]:
            start = time.time()
            child = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=False)
            lines = [line for line in child.stdout.splitlines() if line.startswith('{"times"')]
            if not lines:
                print(f"{child.stdout}the {cache} run ended with status {child.returncode}", file=sys.stderr)
                return 1
            result = json.loads(lines[-1])
            ends = result["times"]
            steps = [end - begin for begin, end in zip([start, *ends[:-1]], ends, strict=True)]
            cells = (f"{seconds:.2f}" for seconds in (ends[-1] - start, *steps))
            cli.print_row(cache, *cells, result["mask"])
    print(f"\n{result['device']}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
