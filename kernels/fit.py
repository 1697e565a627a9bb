"""Compile every kernel offline for the given GPUs, and check that it fits their shared memory.

    python kernels/fit.py [--quick] [80 86 89 90 120]

--quick is for CI's time limit, and leaves out what is most alike:
- Ampere and Ada share their code, as sm_80's. sm_120 has Ada's tiles and limit, and gets each kernel once.
- On sm_90, the portable kernels get the widest shapes only, as they do elsewhere.
- ptxas, which does not change the shared memory, gets each kernel's first variant, and does not optimize.
"""

import argparse
import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any
from unittest import mock

from decoder_workloads import decoder_workloads
from hiera_workloads import HIERAS, hiera_workloads
from mask_workloads import mask_workloads
from memory_workloads import memory_workloads
from offline import SHARED_MEMORY, compiling_for
from resize_workloads import resize_workloads
from triton.backends.nvidia.compiler import CUDABackend
from vit_workloads import vit_workloads
from workloads import workloads

from freesam.kernels.cuda import Portable

Calls = Iterator[tuple[str, Callable[[], object]]]


def shares_a_descriptor(ptx: str) -> bool:
    """Whether one shared memory address starts the matmul operands of two layouts. Before CUDA 13.1, ptxas
    can then lose the address, and the kernel reads wrong operands or crashes."""
    uses = re.findall(r"(?:or\.b64|add\.s64)\s+%rd\d+, (%rd\d+), (-?\d{19});", ptx)
    layouts = {(address, int(constant) >> 32) for address, constant in uses}
    return len(layouts) > len({address for address, _ in layouts})


def fits(kernel: Any, capability: int, label: str) -> bool:
    needed, limit, code = kernel.metadata.shared, SHARED_MEMORY[capability], kernel.asm["ttgir"]
    faults = ["TOO LARGE"] if needed > limit else []
    # This one corrupts results only while another process uses the GPU: see `retire`.
    if code.count("init_barrier") != code.count("inval_barrier"):
        faults.append("LEAVES A BARRIER")
    if shares_a_descriptor(kernel.asm["ptx"]):
        faults.append("SHARES A DESCRIPTOR")
    print(f"sm_{capability} {label} ({kernel.name}): {needed} of {limit} bytes", *faults)
    return not faults


def _encoder_calls(kernels: Portable, vits: Iterable[str], hieras: Iterable[str]) -> Calls:
    for models, calls_of in ((vits, workloads), (hieras, hiera_workloads), (["video"], memory_workloads)):
        for model in models:
            for label, (_, call) in calls_of(kernels, model, "meta").items():
                yield f"{model} {label}", call


def calls_for(capability: int, quick: bool = False) -> Calls:
    # The widest heads and rows. The Hopper kernels choose their tiles by the shape, so they get each model.
    yield from _encoder_calls(Portable(), ["vit_h"], ["hiera_t", "hiera_l"])
    if capability == 90:
        from freesam.kernels.cuda.hopper import Hopper  # which needs Triton 3.6

        own = [getattr(Hopper, name) for name in vars(Hopper)]
        for label, call in _encoder_calls(Hopper(), ["vit_b", "vit_h"], HIERAS):
            if not quick or getattr(call, "func", None) in own:
                yield label, call
        yield from vit_workloads(Hopper()).items()
        yield from decoder_workloads(Hopper(), "meta").items()
    else:
        yield from vit_workloads(Portable()).items()
    yield from decoder_workloads(Portable(), "meta").items()
    for around_encoder in (resize_workloads, mask_workloads):
        yield from around_encoder("meta").items()


def _assembling_each_once() -> contextlib.AbstractContextManager[Any]:
    assemble, seen = CUDABackend.make_cubin, set()

    def once(backend: Any, ptx: str, metadata: dict[str, Any], *rest: Any) -> bytes:
        is_new = metadata["name"] not in seen
        seen.add(metadata["name"])
        return assemble(backend, ptx, metadata, *rest) if is_new else b""

    return mock.patch.object(CUDABackend, "make_cubin", once)


def misfits(capability: int, quick: bool) -> int:
    """Print what each kernel needs on this GPU, and count those that do not fit."""
    count, target = 0, 80 if quick and capability < 90 else None
    with (
        compiling_for(capability, target, each_once=quick and capability == 120) as compiled,
        _assembling_each_once() if quick else contextlib.nullcontext(),
    ):
        for label, call in calls_for(capability, quick):
            call()
            count += sum(not fits(kernel, capability, label) for kernel in compiled)
            compiled.clear()
    return count


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("capabilities", nargs="*", type=int, default=list(SHARED_MEMORY))
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:  # no later run must find an unoptimized kernel
        if args.quick:
            os.environ |= {
                "DISABLE_PTXAS_OPT": "1",
                "TRITON_DISABLE_LINE_INFO": "1",
                "TRITON_CACHE_DIR": cache,
            }
        return int(sum(misfits(capability, args.quick) for capability in args.capabilities) > 0)


if __name__ == "__main__":
    sys.exit(main())
