"""The builds of the native library, one per instruction set. `setup.py` runs this file standalone."""

from typing import NamedTuple

INTERFACE = 3
"""Must equal `freesam_interface()`, so that a checkout never calls a library built from older sources."""

FLAGS = [
    "-std=c++17",
    "-O3",
    "-g0",
    "-march=x86-64",  # whatever the compiler's own default is; each variant adds its instructions
    "-fopenmp",
    "-fvisibility=hidden",
    "-fno-math-errno",
    "-fno-strict-aliasing",
]


class Variant(NamedTuple):
    needs: tuple[str, ...]  # flags in /proc/cpuinfo
    defines: tuple[str, ...]  # with these and AVX2's flags, the same code runs on emulated instructions
    flags: tuple[str, ...]

    @property
    def has_vnni(self) -> bool:
        return "-DFREESAM_VNNI" in self.defines


_AVX2 = Variant(("avx2", "fma", "f16c"), (), ("-mavx2", "-mfma", "-mf16c", "-mtune=haswell"))
_AVX512 = Variant(
    (*_AVX2.needs, "avx512f", "avx512bw", "avx512dq", "avx512vl"),
    ("-DFREESAM_WIDE",),
    (*_AVX2.flags, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
)
_VNNI = Variant(
    (*_AVX512.needs, "avx512_vnni"), (*_AVX512.defines, "-DFREESAM_VNNI"), (*_AVX512.flags, "-mavx512vnni")
)
_BF16 = Variant(
    (*_VNNI.needs, "avx512_bf16"), (*_VNNI.defines, "-DFREESAM_BF16"), (*_VNNI.flags, "-mavx512bf16")
)
VARIANTS = {  # the best first
    "amx": Variant(
        (*_BF16.needs, "amx_tile", "amx_int8", "amx_bf16"),
        (*_BF16.defines, "-DFREESAM_AMX"),
        (*_BF16.flags, "-mamx-tile", "-mamx-int8", "-mamx-bf16"),
    ),
    "avx512_bf16": _BF16,
    "avx512_vnni": _VNNI,
    "avx_vnni": Variant((*_AVX2.needs, "avx_vnni"), ("-DFREESAM_VNNI",), (*_AVX2.flags, "-mavxvnni")),
    "avx512": _AVX512,
    "avx2": _AVX2,
}
