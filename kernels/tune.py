"""Time the portable kernels' candidate tiles on this GPU, and write the best into the table.

python kernels/tune.py [--kinds linear_8 norm] [--row NAME] [--output freesam/kernels/cuda/tiles.json]
python kernels/imitate.py ada kernels/tune.py --row shared_99k
"""

import argparse
import importlib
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
from fit import shares_a_descriptor
from hiera_workloads import hiera_workloads
from memory_workloads import memory_workloads
from offline import compiling_for
from timing import microseconds
from workloads import Call, workloads

from freesam.kernels.cuda import Portable, launch, matmul, tiles
from freesam.kernels.cuda.tiles import Tile

MODELS = {
    "vit_b": workloads,
    "vit_h": workloads,
    "hiera_t": hiera_workloads,
    "hiera_l": hiera_workloads,
    "video": memory_workloads,
}


def _tiles(
    shapes: Iterable[tuple[int, int, int, int]], stages: Iterable[int], registers: int | None = None
) -> list[Tile]:
    return [Tile(*shape, count, registers) for shape, count in itertools.product(shapes, stages)]


_MATMULS = [
    *_tiles([(128, 128, 64, 4), (128, 128, 128, 4), (128, 64, 128, 4), (64, 128, 128, 4)], [3, 4]),
    *_tiles([(128, 128, 128, 8), (128, 256, 128, 8)], [3]),
    *_tiles([(64, 128, 128, 4)], [3], registers=128),
]
_HALF_MATMULS = [tile._replace(k=tile.k // 2) for tile in _MATMULS]
_NARROW = _tiles([(64, 32, 0, 4), (64, 64, 0, 4), (128, 32, 0, 8), (128, 64, 0, 8), (128, 64, 0, 4)], [2, 3])
_CROSS = [
    *_tiles([(128, 128, 4, 8), (128, 64, 4, 8), (128, 64, 8, 4), (64, 64, 4, 4), (64, 128, 4, 4)], [2, 3]),
    *_tiles([(128, 64, 8, 8)], [2, 3], registers=128),
]
_SELF = _tiles([(128, 64, 4, 8), (64, 64, 4, 4), (64, 32, 4, 4), (128, 32, 4, 8)], [2, 3])
_FLASH_GRID = _tiles([(64, 64, 0, 4), (128, 64, 0, 4), (128, 64, 0, 8)], [2, 3])
# For grid attention, a tile is m queries, and k rows of n keys.
CANDIDATES = {
    "norm": _tiles([(2, 0, 0, 2), (4, 0, 0, 4), (8, 0, 0, 4)], [1]),
    "quantize": _tiles([(4, 0, 0, 1), (8, 0, 0, 2), (16, 0, 0, 4), (32, 0, 0, 8)], [1]),
    "neck": _tiles([(32, 0, 64, 4), (32, 0, 64, 8), (64, 0, 64, 4), (64, 0, 64, 8)], [3, 4]),
    "linear_8": _MATMULS,
    "linear_8_wide": _MATMULS,
    "linear_16": _HALF_MATMULS,
    "linear_16_wide": _HALF_MATMULS,
    "linear_32": _tiles([(64, 64, 16, 4), (128, 64, 16, 4), (128, 128, 16, 8)], [2, 3]),
    "linear_requantize": [tile for tile in _MATMULS if tile.n == matmul.GROUP],
    "linear_grouped_deep": _tiles([(128, 64, 128, 4), (64, 128, 128, 4), (128, 128, 128, 8)], [3, 4]),
    "linear_grouped": [
        *_tiles([(64, 128, 128, 4), (128, 128, 128, 8), (64, 64, 128, 2)], [3, 4]),
        *_tiles([(64, 64, 128, 4), (64, 128, 128, 8)], [3, 4], registers=128),
        *_tiles([(32, 128, 128, 2)], [3]),
    ],
    "grid_window": [
        *_tiles([(64, 16, 2, 2), (128, 16, 2, 4), (64, 16, 2, 4)], [3]),
        *_tiles([(64, 16, 2, 4)], [3, 4], registers=128),
        *_tiles([(64, 16, 7, 4), (64, 16, 4, 4)], [2, 3], registers=168),
    ],
    "grid_global": [
        *_tiles([(64, 64, 1, 4), (64, 32, 1, 2), (64, 32, 2, 2), (128, 32, 2, 4), (128, 64, 1, 4)], [3, 4]),
        *_tiles([(64, 16, 4, 2), (128, 16, 4, 4)], [3]),
    ],
    "grid_32": _tiles([(32, 16, 2, 4), (32, 32, 1, 4), (64, 16, 2, 4)], [1, 2]),
    "windows": _tiles([(64, 32, 0, 4), (64, 64, 0, 4), (128, 64, 0, 8), (64, 128, 0, 4)], [2, 3]),
    "windows_global": _tiles([(64, 64, 0, 4), (128, 64, 0, 4), (128, 64, 0, 8)], [2, 3]),
    "windows_32": _tiles([(32, 32, 0, 2), (64, 32, 0, 4)], [1]),
    "stem_16": _tiles([(64, 0, 0, 4), (128, 0, 0, 8)], [1, 3]),
    "stem_32": _tiles([(32, 0, 0, 8), (64, 0, 0, 8)], [1]),
    **{f"{kernel}_{width}": _NARROW for kernel in ("norm_linear", "mlp") for width in (144, 288)},
    **{f"memory_cross_{bits}": _CROSS for bits in (8, 16)},
    **{f"memory_self_{bits}": _SELF for bits in (8, 16)},
    "flash_64": _tiles([(64, 64, 0, 4), (128, 64, 0, 4), (128, 64, 0, 8), (64, 128, 0, 4)], [2, 3]),
    "flash_128": _tiles([(64, 64, 0, 4), (64, 32, 0, 4), (128, 64, 0, 8), (128, 128, 0, 8)], [2, 3]),
    "flash_256": _tiles([(64, 32, 0, 4), (128, 32, 0, 8), (128, 64, 0, 8)], [2, 3]),
    "flash_window": _tiles([(64, 32, 0, 4), (64, 64, 0, 4), (128, 32, 0, 8), (128, 64, 0, 4)], [2, 3]),
    "flash_grid": _FLASH_GRID,
    "flash_grid_80": [*_FLASH_GRID, *_tiles([(64, 64, 0, 4)], [3], registers=168)],
    "flash_fp32": _tiles(
        [(32, 32, 0, 4), (32, 32, 0, 2), (64, 32, 0, 4), (64, 64, 0, 4), (32, 64, 0, 4)], [1, 3]
    ),
    "flash_fp32_256": _tiles([(16, 16, 0, 4), (32, 32, 0, 4)], [1]),
}


def _calls(kind: str, model: str, device: str) -> dict[str, Call]:
    return {
        name: call for name, (its, call) in MODELS[model](Portable(), model, device).items() if its == kind
    }


def _shared_memory(capability: int, kind: str, tile: Tile, model: str) -> int:
    """The most bytes that the tile needs. Finding out fills Triton's cache on disk."""
    with compiling_for(capability) as compiled, mock.patch.object(launch, "row_of", lambda _: {kind: tile}):
        for call in _calls(kind, model, "meta").values():
            call()
    if any(shares_a_descriptor(kernel.asm["ptx"]) for kernel in compiled):
        raise ValueError(f"ptxas may miscompile {kind} with {tile}")
    return max((kernel.metadata.shared for kernel in compiled), default=0)


def fitting(kinds: list[str], limit: int) -> dict[str, list[Tile]]:
    """The candidates that compile, and need at most `limit` bytes of shared memory."""
    major, minor = torch.cuda.get_device_capability()
    work = [(kind, tile, model) for kind in kinds for tile in CANDIDATES[kind] for model in MODELS]
    # The workers import this function by its module's name, which is not __main__ under imitate.py.
    measure = importlib.import_module(Path(__file__).stem)._shared_memory
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        needs = [pool.submit(measure, 10 * major + minor, *one) for one in work]
    unfit = {
        one[:2] for one, need in zip(work, needs, strict=True) if need.exception() or need.result() > limit
    }
    return {kind: [tile for tile in CANDIDATES[kind] if (kind, tile) not in unfit] for kind in kinds}


def _best(kind: str, candidates: list[Tile]) -> Tile:
    calls = [call for model in MODELS for call in _calls(kind, model, "cuda").values()]
    scores = {}
    for tile in candidates:
        with mock.patch.object(launch, "row_of", return_value={kind: tile}):
            times = [microseconds(call, 10) for call in calls]
        print(f"{kind} {list(tile)}:", *(f"{time:.1f}" for time in times), flush=True)
        scores[tile] = math.prod(times)
    return min(scores, key=scores.__getitem__)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kinds", nargs="+", choices=CANDIDATES, default=list(CANDIDATES))
    parser.add_argument("--row", help="default: this GPU's own, such as sm_89")
    parser.add_argument("--output", type=Path, default=Path(tiles.__file__).with_suffix(".json"))
    args = parser.parse_args()
    device = torch.device("cuda", torch.cuda.current_device())
    gpu = launch.gpu_of(device)
    candidates = fitting(args.kinds, gpu.shared_memory)
    row = launch.row_of(device) | {kind: _best(kind, candidates[kind]) for kind in args.kinds}
    text = json.dumps(tiles.table() | {args.row or f"sm_{gpu.capability}": row}, indent=2)
    text = re.sub(r"\[[^]]*]", lambda found: json.dumps(json.loads(found[0])), text)
    args.output.write_text(text.replace(", null", "") + "\n")


if __name__ == "__main__":
    main()
