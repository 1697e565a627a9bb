"""`flash_attn` against PyTorch's backends, over the length and over the head size: fp16, 24 heads, BNHD.

python kernels/bench_attention.py [--skip cudnn] [--output FOLDER] [--no-plots]
"""

import itertools
from collections.abc import Collection, Iterator
from functools import partial

import contest
import torch
import torch.nn.functional as F
from contest import Row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from freesam.freesam import flash_attn

HEADS = 24
LENGTH_SCAN = [(length, size) for size in (64, 128) for length in range(512, 5633, 512)]
SIZE_SCAN = [(4096, size) for size in range(48, 257, 16)]
RIVALS = {"math": SDPBackend.MATH, "flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}
COLUMNS = ["N", "D", "causal", "contender", "us", "tflops", "peak_mib", "max_error", "times_flash"]


def _by_torch(backend: SDPBackend, qkv: list[Tensor], causal: bool) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in qkv)
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2)


def measure(shapes: list[tuple[int, int]], device: str, skip: Collection[str] = ()) -> Iterator[Row]:
    for (length, size), causal in itertools.product(shapes, (False, True)):
        qkv = [torch.randn(1, length, HEADS, size, dtype=torch.float16, device=device) for _ in range(3)]
        want = _by_torch(SDPBackend.MATH, [x.float() for x in qkv], causal)
        calls = {"freesam": partial(flash_attn, *qkv, causal=causal, layout="BNHD")}
        calls |= {name: partial(_by_torch, RIVALS[name], qkv, causal) for name in RIVALS if name not in skip}
        operations = (2 if causal else 4) * HEADS * length**2 * size
        rows = {name: contest.race(name, call, want, operations) for name, call in calls.items()}
        for row in rows.values():
            if "us" in row and "us" in rows.get("flash", {}):
                row["times_flash"] = rows["flash"]["us"] / row["us"]
            yield {"N": length, "D": size, "causal": causal} | row


def main() -> None:
    args = contest.parser(__doc__, RIVALS).parse_args()
    shapes = list(dict.fromkeys(LENGTH_SCAN + SIZE_SCAN))
    contest.record(args.output / "attention.json", "cuda", COLUMNS, measure(shapes, "cuda", args.skip))
    if not args.no_plots:
        import plots

        plots.draw_scans(args.output)


if __name__ == "__main__":
    main()
