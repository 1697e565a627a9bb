"""The int8 matmul against cuBLAS in fp16 and `torch._int_mm`, at the shapes of a ViT-H block.

python kernels/bench_int8.py [--output FOLDER] [--no-plots]

freesam and cublas_fp16 add a bias and give fp16, so freesam's time includes dequantization. int_mm and
igemmlt stop at the int32 accumulators. Quantizing the input is in none of them.
"""

from collections.abc import Collection, Iterator
from functools import partial

import contest
import torch
import torch.nn.functional as F
from contest import Call, Row
from torch import Tensor

from freesam.int8_ops import igemmlt
from freesam.kernels import dispatch
from freesam.kernels.operands import Weight
from freesam.kernels.reference.quantize import round_rows

SHAPES = {
    "qkv": (4096, 3840, 1280),
    "proj": (4096, 1280, 1280),
    "lin1": (4096, 5120, 1280),
    "lin2": (4096, 1280, 5120),
}
RIVALS = ["cublas_fp16", "int_mm", "igemmlt"]
COLUMNS = ["case", "M", "N", "K", "contender", "us", "tflops", "max_error", "freesam_gain"]


def _calls(m: int, n: int, k: int, device: str) -> dict[str, tuple[Call, Tensor]]:
    """Each contender, and the result in fp64 that it is compared with."""
    x, w = round_rows(torch.randn(m, k, device=device)), round_rows(torch.randn(n, k, device=device) / k**0.5)
    bias = torch.randn(n, device=device)
    acc = x.values.double() @ w.values.double().T
    y = acc * x.scales.T * w.scales + bias
    halves = (x.values * x.scales.T).half(), (w.values * w.scales.T).half(), bias.half()
    linear = dispatch.backend(bias.device).linear
    return {
        "freesam": (partial(linear, x, Weight(w.values, w.scales[0]), bias, dtype=torch.float16), y),
        "cublas_fp16": (partial(F.linear, *halves), y),
        "int_mm": (partial(torch._int_mm, x.values, w.values.T), acc),
        "igemmlt": (lambda: igemmlt(x.values, w.values)[0], acc),
    }


def measure(
    shapes: dict[str, tuple[int, int, int]], device: str, skip: Collection[str] = ()
) -> Iterator[Row]:
    for label, (m, n, k) in shapes.items():
        calls = {name: entry for name, entry in _calls(m, n, k, device).items() if name not in skip}
        ours, *others = (contest.race(name, *entry, 2 * m * n * k) for name, entry in calls.items())
        for row in others:
            if "us" in row and "us" in ours:
                row["freesam_gain"] = row["us"] / ours["us"]
        yield from ({"case": label, "M": m, "N": n, "K": k} | row for row in (ours, *others))


def main() -> None:
    args = contest.parser(__doc__, RIVALS).parse_args()
    contest.record(args.output / "int8.json", "cuda", COLUMNS, measure(SHAPES, "cuda", args.skip))
    if not args.no_plots:
        import plots

        plots.draw_bars(args.output, "int8")


if __name__ == "__main__":
    main()
