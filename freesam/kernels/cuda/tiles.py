"""The portable kernels' tiles. `kernels/tune.py` measures the table; nothing is tuned at run time."""

import functools
import json
from importlib import resources
from typing import NamedTuple


class Tile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int
    stages: int
    registers: int | None = None  # a per-thread limit, so that one more block fits on an SM


@functools.cache
def table() -> dict[str, dict[str, Tile]]:
    """Tiles by family of GPU, then by kernel."""
    text = resources.files(__package__).joinpath("tiles.json").read_text()
    return {
        family: {kind: Tile(*tile) for kind, tile in row.items()} for family, row in json.loads(text).items()
    }


def family(capability: int, shared_memory: int) -> str:
    """The table's row for a GPU: its own if it has been tuned, else one that fits its shared memory."""
    if f"sm_{capability}" in table():
        return f"sm_{capability}"
    return "shared_163k" if shared_memory >= 163 * 1024 else "shared_99k"
