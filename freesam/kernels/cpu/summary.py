"""What `freesam info` says about this back end."""

import torch

from freesam.kernels.cpu import floats, int8
from freesam.kernels.cpu.native import library


def describe() -> list[tuple[str, str]]:
    """Pairs of a topic and the kernel that this CPU gets for it, with the reason."""
    missing, (built, reason) = floats.onednn_missing(), library.choose()
    products = f"torch's own ({missing})" if missing else "oneDNN"
    if floats.has_bf16():
        halves = "bf16 runs on the CPU's bf16 instructions, fp16 is widened to fp32"
    else:
        halves = "fp16 and bf16 are widened to fp32, for want of instructions"
    if built is None:
        kernels, integers = (
            f"torch's, which are slower than freesam's own: {reason}",
            int8.method().description,
        )
        blocks = "all blocks" if missing else "windows, oneDNN products for global blocks"
        attention = f"fp32, a slice of queries at a time: torch's flash kernel for {blocks}"
    else:
        kernels = f"freesam's own for {built.name} ({reason or 'the best that this CPU runs'})"
        integers = "exact, with quantization, GELU and the residual fused"
        attention = "fused flash attention, on 16-bit integers in an int8 model"
    return [
        ("CPU kernels", kernels),
        ("threads", str(torch.get_num_threads())),
        ("int8 products", integers),
        ("float products", f"{products}; {halves}"),
        ("attention", attention),
    ]
