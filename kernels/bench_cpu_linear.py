"""One row through a 16384 -> 5120 linear layer on the CPU. Ten layers take turns, so none stays in the cache.

python kernels/bench_cpu_linear.py [--skip torch_fp16] [--output FOLDER] [--no-plots]

Needs about 6 GB of memory. GB/s counts the weights' bytes.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from functools import partial

import contest
import torch
from contest import Row
from torch import Tensor, nn

from freesam.layers.linear import FloatLinear
from freesam.quantize.recipe import to_int8
from freesam.quantize.statistics import Statistics

LAYERS = 10
COLUMNS = ["case", "contender", "us", "gb_per_s", "max_error"]


def _torch_int8(layer: nn.Linear) -> nn.Module:
    from torch.ao.quantization import quantize_dynamic  # deprecated: its removal must not stop the others

    return quantize_dynamic(nn.Sequential(layer), {nn.Linear}, torch.qint8)


def _freesam_int8(layer: nn.Linear) -> nn.Module:
    seen = Statistics()
    seen.add(torch.randn(256, layer.in_features))
    return to_int8(FloatLinear(layer.weight, layer.bias), seen)


# How to make the layer, its input's dtype, and the bytes of one weight.
CONTENDERS: dict[str, tuple[Callable[[nn.Linear], nn.Module], torch.dtype, int]] = {
    "freesam": (_freesam_int8, torch.float32, 1),
    "torch_fp32": (lambda layer: layer, torch.float32, 4),
    "torch_fp16": (lambda layer: copy.deepcopy(layer).half(), torch.float16, 2),
    "torch_bf16": (lambda layer: copy.deepcopy(layer).bfloat16(), torch.bfloat16, 2),
    "torch_int8": (_torch_int8, torch.float32, 1),
}


def _measure(name: str, original: nn.Linear, x: Tensor) -> Row:
    make, dtype, weight_bytes = CONTENDERS[name]
    first, row = make(original), x.to(dtype)
    layers = [first, *(copy.deepcopy(first) for _ in range(LAYERS - 1))]

    def in_turn() -> list[Tensor]:
        return [layer(row) for layer in layers]

    error = float((in_turn()[0] - original(x)).abs().max())  # this round also packs the weights
    time = contest.wall_microseconds(in_turn, 11) / LAYERS
    return {"us": time, "gb_per_s": original.weight.numel() * weight_bytes / time / 1e3, "max_error": error}


def measure(inputs: int, outputs: int, skip: Collection[str] = ()) -> Iterator[Row]:
    layer, x = nn.Linear(inputs, outputs), torch.randn(1, inputs)
    for name in CONTENDERS:
        if name not in skip:
            yield {"case": f"{inputs} -> {outputs}"} | contest.attempt(
                name, partial(_measure, name, layer, x)
            )


def main() -> None:
    args = contest.parser(__doc__, list(CONTENDERS)).parse_args()
    contest.record(args.output / "cpu_linear.json", "cpu", COLUMNS, measure(16384, 5120, args.skip))
    if not args.no_plots:
        import plots

        plots.draw_bars(args.output, "cpu_linear")


if __name__ == "__main__":
    main()
