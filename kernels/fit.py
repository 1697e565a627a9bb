"""Compile every kernel for GPUs that need not be here, and see that it fits their shared memory.

python kernels/fit.py [80 86 89 90 120]
"""

import argparse
import importlib
import sys

from offline import SHARED_MEMORY, compiling_for
from workloads import workloads


def misfits(capability: int) -> int:
    """Print what each kernel needs on this GPU, and count those that need too much."""
    count = 0
    for name in ("cuda", "cuda.hopper") if capability == 90 else ("cuda",):
        kernels = importlib.import_module(f"freesam.kernels.{name}")
        # ViT-H has the widest rows and heads. The Hopper kernels choose their tiles by the shape.
        for model in ("vit_h",) if name == "cuda" else ("vit_b", "vit_h"):
            with compiling_for(capability) as compiled:
                for label, (_, call) in workloads(kernels, model, "meta").items():
                    call()
                    needed, limit = compiled[-1].metadata.shared, SHARED_MEMORY[capability]
                    count += needed > limit
                    verdict = "fits" if needed <= limit else "TOO LARGE"
                    print(
                        f"sm_{capability} {model} {label} ({compiled[-1].name}): {needed} of {limit} {verdict}"
                    )
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("capabilities", nargs="*", type=int, default=list(SHARED_MEMORY))
    return int(sum(map(misfits, parser.parse_args().capabilities)) > 0)


if __name__ == "__main__":
    sys.exit(main())
