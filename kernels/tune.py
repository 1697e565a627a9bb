"""Time the portable kernels' candidate tiles on this GPU, and write the best into the table.

python kernels/tune.py [--kinds linear_8 norm] [--output freesam/kernels/cuda/tiles.json]
"""

import argparse
import itertools
import json
import math
import multiprocessing
import re
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from offline import compiling_for
from timing import microseconds
from workloads import Call, workloads

from freesam.kernels import cuda
from freesam.kernels.cuda import launch, tiles
from freesam.kernels.cuda.tiles import Tile

MODELS = ("vit_b", "vit_h")


def _tiles(shapes: Iterable[tuple[int, int, int, int]], stages: Iterable[int]) -> list[Tile]:
    return [Tile(*shape, count) for shape, count in itertools.product(shapes, stages)]


CANDIDATES = {
    "norm": _tiles([(1, 0, 0, 1), (1, 0, 0, 2), (2, 0, 0, 2), (4, 0, 0, 4), (4, 0, 0, 2), (8, 0, 0, 4)], [1]),
    "neck": _tiles([(32, 0, 64, 4), (32, 0, 64, 8), (64, 0, 64, 4), (64, 0, 64, 8)], [3, 4]),
    "linear_8": _tiles(
        [(128, 128, 128, 4), (128, 128, 128, 8), (128, 256, 128, 8), (128, 128, 64, 4)], [3, 4]
    ),
    "linear_16": _tiles([(128, 128, 64, 4), (128, 128, 64, 8), (128, 256, 64, 8), (128, 128, 32, 4)], [3, 4]),
    "linear_32": _tiles([(64, 64, 16, 4), (128, 64, 16, 4), (128, 128, 16, 8)], [2, 3]),
    "linear_requantize": _tiles(
        [(128, 128, 128, 4), (128, 128, 128, 8), (128, 128, 64, 4), (64, 128, 128, 4)], [3, 4]
    ),
    "linear_grouped": _tiles([(64, 128, 128, 4), (128, 128, 128, 8), (128, 64, 128, 4)], [3, 4]),
    "grid_window": _tiles(
        [(64, 16, 0, 4), (64, 32, 0, 4), (64, 64, 0, 4), (128, 32, 0, 8), (32, 32, 0, 2)], [2, 3]
    ),
    "grid_global": _tiles([(64, 64, 0, 4), (128, 64, 0, 4), (128, 64, 0, 8), (128, 128, 0, 8)], [2, 3]),
    "grid_32": _tiles([(32, 32, 0, 4), (64, 32, 0, 4), (128, 32, 0, 8)], [1, 2]),
    "flash_64": _tiles([(64, 64, 0, 4), (128, 64, 0, 4), (128, 64, 0, 8), (64, 128, 0, 4)], [2, 3]),
    "flash_128": _tiles([(64, 64, 0, 4), (64, 32, 0, 4), (128, 64, 0, 8), (128, 128, 0, 8)], [2, 3]),
    "flash_256": _tiles([(64, 32, 0, 4), (128, 32, 0, 8), (128, 64, 0, 8)], [2, 3]),
    "flash_window": _tiles([(64, 32, 0, 4), (64, 64, 0, 4), (128, 32, 0, 8), (128, 64, 0, 4)], [2, 3]),
    "flash_grid": _tiles([(64, 64, 0, 4), (128, 64, 0, 4), (128, 64, 0, 8)], [2, 3]),
    "flash_fp32": _tiles(
        [(32, 32, 0, 4), (32, 32, 0, 2), (64, 32, 0, 4), (64, 64, 0, 4), (32, 64, 0, 4)], [1, 3]
    ),
    "flash_fp32_256": _tiles([(16, 16, 0, 4), (32, 32, 0, 4)], [1]),
}


def _calls(kind: str, model: str, device: str) -> dict[str, Call]:
    return {name: call for name, (its, call) in workloads(cuda, model, device).items() if its == kind}


def _precompile(capability: int, kind: str, tile: Tile, model: str) -> None:
    """Fill Triton's cache on disk. What fails here fails again, and is reported, when it is timed."""
    with compiling_for(capability), mock.patch.object(launch, "row_of", lambda _: {kind: tile}):
        for call in _calls(kind, model, "meta").values():
            call()


def precompile(capability: int, kinds: list[str]) -> None:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        for kind in kinds:
            for tile, model in itertools.product(CANDIDATES[kind], MODELS):
                pool.submit(_precompile, capability, kind, tile, model)


def _best(kind: str) -> Tile:
    calls = [call for model in MODELS for call in _calls(kind, model, "cuda").values()]
    scores = {}
    for tile in CANDIDATES[kind]:
        try:
            with mock.patch.object(launch, "row_of", return_value={kind: tile}):
                times = [microseconds(call, 10) for call in calls]
        except Exception as error:
            print(f"{kind} {list(tile)}: {type(error).__name__}: {str(error)[-100:]}", flush=True)
            continue
        print(f"{kind} {list(tile)}:", *(f"{time:.1f}" for time in times), flush=True)
        scores[tile] = math.prod(times)
    return min(scores, key=scores.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kinds", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--output", type=Path, default=Path(tiles.__file__).with_suffix(".json"))
    args = parser.parse_args()
    device = torch.device("cuda", torch.cuda.current_device())
    capability = launch.gpu_of(device).capability
    precompile(capability, args.kinds)
    row = launch.row_of(device) | {kind: _best(kind) for kind in args.kinds}
    text = json.dumps(tiles.table() | {f"sm_{capability}": row}, indent=2)
    args.output.write_text(re.sub(r"\[[^]]*]", lambda found: json.dumps(json.loads(found[0])), text) + "\n")


if __name__ == "__main__":
    main()
