"""Times each kernel of the int8 encoder on this GPU, against its ceiling.

    python kernels/budget.py [--models vit_b vit_h]

Ceilings: for a matmul, torch's fp8 matmul with row scales (CUTLASS or cuBLAS), which has no bias, GELU or
residual; for attention, cuDNN's with no bias, on windows already cut out; for a quantization, a cast of the
same rows to int8.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from timing import microseconds
from torch.nn.attention import SDPBackend, sdpa_kernel
from workloads import TOKENS, WIDTHS, Call, workloads

from freesam.kernels import dispatch
from freesam.kernels.cuda import Portable

BLOCKS = {"vit_b": 12, "vit_l": 24, "vit_h": 32}
GLOBAL_BLOCKS = 4


def fp8_matmul(n: int, k: int) -> Call:
    a, b = (torch.randn(rows, k, device="cuda").to(torch.float8_e4m3fn) for rows in (TOKENS, n))
    by_row, by_column = torch.rand(TOKENS, 1, device="cuda"), torch.rand(1, n, device="cuda")
    return partial(torch._scaled_mm, a, b.T, by_row, by_column, out_dtype=torch.bfloat16, use_fast_accum=True)


def plain_attention(*shape: int) -> Call:
    q, k, v = torch.randn(3, *shape, device="cuda", dtype=torch.float16)
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)(lambda: F.scaled_dot_product_attention(q, k, v))


def rows_of_budget(model: str) -> dict[str, tuple[int, Call | None]]:
    """By kernel, its calls per image and its ceiling."""
    (c, heads), blocks = WIDTHS[model], BLOCKS[model]
    cast = partial(torch.randn(TOKENS, c, device="cuda", dtype=torch.float16).to, torch.int8)
    return {
        "norm, quantize": (2 * blocks, cast),
        "qkv": (blocks, fp8_matmul(3 * c, c)),
        "window attention": (blocks - GLOBAL_BLOCKS, plain_attention(25, heads, 196, c // heads)),
        "global attention": (GLOBAL_BLOCKS, plain_attention(1, heads, TOKENS, c // heads)),
        "quantize": (blocks, cast),
        "proj": (blocks, fp8_matmul(c, c)),
        "lin1": (blocks, fp8_matmul(4 * c, c)),
        "lin2": (blocks, fp8_matmul(c, 4 * c)),
        "patch embedding": (1, None),
        "neck 1x1": (1, None),
        "neck 3x3": (1, None),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=WIDTHS, default=["vit_h"])
    kernels = dispatch.backend(torch.device("cuda"))
    assert isinstance(kernels, Portable), "the Triton kernels do not run on this GPU"
    for model in parser.parse_args().models:
        calls, total = workloads(kernels, model, "cuda"), 0.0
        print(f"\n{model}, {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
        print("| kernel | calls | µs | ceiling, µs | ratio | ms per image |\n" + "|---" * 6 + "|")
        for name, (count, ceiling) in rows_of_budget(model).items():
            time = microseconds(calls[name][1])
            best = None if ceiling is None else microseconds(ceiling)
            beside = "| " if best is None else f"{best:.1f} | {time / best:.2f}"
            print(f"| {name} | {count} | {time:.1f} | {beside} | {count * time / 1000:.2f} |", flush=True)
            total += count * time / 1000
        print(f"| sum | | | | | {total:.2f} |")


if __name__ == "__main__":
    main()
