"""The kernels as `torch.ops.freesam.*`, which torch.compile, torch.export and CUDA graphs can all hold.

Importing this package registers them. Each checks its arguments, whether they are real or fake.
"""

from freesam.kernels.ops.attention import flash_attn, flash_attn_rel
from freesam.kernels.ops.gemm import gemm
from freesam.kernels.ops.int8 import double_quant, extract_outliers, igemmlt, mm_dequant

__all__ = [
    "double_quant",
    "extract_outliers",
    "flash_attn",
    "flash_attn_rel",
    "gemm",
    "igemmlt",
    "mm_dequant",
]
