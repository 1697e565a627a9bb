"""What `freesam info` says about this back end."""

from freesam.kernels.cpu import floats, int8


def describe() -> list[tuple[str, str]]:
    """Pairs of a topic and the kernel that this CPU gets for it, with the reason."""
    missing = floats.onednn_missing()
    library = f"torch's own ({missing})" if missing else "oneDNN"
    if floats.has_bf16():
        halves = "bf16 runs on the CPU's bf16 instructions, fp16 is widened to fp32"
    else:
        halves = "fp16 and bf16 are widened to fp32, for want of instructions"
    blocks = "all blocks" if missing else "windows, oneDNN products for global blocks"
    return [
        ("int8 products", int8.method().description),
        ("float products", f"{library}; {halves}"),
        ("attention", f"fp32, a slice of queries at a time: torch's flash kernel for {blocks}"),
    ]
