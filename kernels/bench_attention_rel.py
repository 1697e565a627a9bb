"""`flash_attn_rel` against classic attention, SDPA with a bias, and FlexAttention.

python kernels/bench_attention_rel.py [--skip flex] [--output FOLDER] [--no-plots]
"""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import contest
import torch
import torch.nn.functional as F
from contest import Call, Row
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

from freesam.freesam import flash_attn_rel


class Case(NamedTuple):
    batch: int
    heads: int
    side: int
    size: int
    dtype: torch.dtype
    scale: float


CASES = {
    "fp32 window": Case(25, 16, 14, 64, torch.float32, 8.0),
    "vit_b window": Case(25, 12, 14, 64, torch.float16, 64**-0.5),
    "vit_b global": Case(1, 12, 64, 64, torch.float16, 64**-0.5),
    "vit_h window": Case(25, 16, 14, 80, torch.float16, 80**-0.5),
    "vit_h global": Case(1, 16, 64, 80, torch.float16, 80**-0.5),
}
RIVALS = ["classic", "sdpa", "sdpa_prebuilt", "flex"]
COLUMNS = ["case", "contender", "us", "host_us", "tflops", "peak_mib", "max_error", "freesam_gain"]


def classic(q: Tensor, k: Tensor, v: Tensor, by_row: Tensor, by_column: Tensor, scale: float) -> Tensor:
    """As segment-anything writes it."""
    scores = ((q * scale) @ k.mT).unflatten(3, (by_row.shape[3], -1))
    return (scores + by_row[..., :, None] + by_column[..., None, :]).flatten(3).softmax(3) @ v


def _calls(
    q: Tensor, k: Tensor, v: Tensor, by_row: Tensor, by_column: Tensor, scale: float
) -> dict[str, Call]:
    side, tokens = by_column.shape[3], k.shape[2]

    def bias() -> Tensor:
        return (by_row[..., :, None] + by_column[..., None, :]).flatten(3)

    def add_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return score + by_row[batch, head, query, key // side] + by_column[batch, head, query, key % side]

    def flex() -> Tensor:
        return flex_attention(q, k, v, add_bias, scale=scale)  # type: ignore[return-value]

    sdpa = partial(F.scaled_dot_product_attention, q, k, v, scale=scale)
    calls: dict[str, Call] = {
        "freesam": partial(flash_attn_rel, q, k, v, by_row, by_column, scale),
        "classic": partial(classic, q, k, v, by_row, by_column, scale),
        "sdpa": lambda: sdpa(bias()),
        # No model can do this, since the terms depend on q. The rows are padded as SDPA likes them.
        "sdpa_prebuilt": partial(sdpa, F.pad(bias(), (0, -tokens % 16))[..., :tokens]),
    }
    return calls | {"flex": torch.compile(flex, fullgraph=True, dynamic=False)}


def measure(cases: dict[str, Case], device: str, skip: Collection[str] = ()) -> Iterator[Row]:
    for label, (batch, heads, side, size, dtype, scale) in cases.items():
        q, k, v = (torch.randn(batch, heads, side**2, size, dtype=dtype, device=device) for _ in range(3))
        by_row, by_column = (
            torch.rand(batch, heads, side**2, side, dtype=dtype, device=device) for _ in range(2)
        )
        want = classic(q.float(), k.float(), v.float(), by_row.float(), by_column.float(), scale)
        ours = None
        for name, call in _calls(q, k, v, by_row, by_column, scale).items():
            if name in skip:
                continue
            row = contest.race(name, call, want, 4 * batch * heads * side**4 * size)
            if name == "freesam":
                ours = row.get("us")
            elif ours and "us" in row:
                row["freesam_gain"] = row["us"] / ours
            yield {"case": label} | row


def main() -> None:
    args = contest.parser(__doc__, RIVALS).parse_args()
    contest.record(args.output / "attention_rel.json", "cuda", COLUMNS, measure(CASES, "cuda", args.skip))
    if not args.no_plots:
        import plots

        plots.draw_bars(args.output, "attention_rel")


if __name__ == "__main__":
    main()
