"""Run a script with this GPU imitating an older one. It shows what freesam would run there, not how fast.

    python kernels/imitate.py ada -m models.speed.encoder --routes freesam-fp16 freesam-int8
    python kernels/imitate.py t4 -m pytest -m gpu tests/models/test_encoder.py

ampere, ada: the portable kernels, with the tiles for 163 or 99 KiB of shared memory, on `mma.sync` alone.
t4: torch's own kernels, and of its fused attention only the memory-efficient backend.
"""

import argparse
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from offline import SHARED_MEMORY

from freesam.kernels import dispatch
from freesam.kernels.cuda import launch

CAPABILITIES = {"t4": 75, "ampere": 80, "ada": 89}


def imitate(name: str) -> None:
    """For the rest of this process. Kernels are still compiled for the real GPU, or they would not load."""
    capability = CAPABILITIES[name]
    mock.patch.object(dispatch, "capability_of", lambda _: divmod(capability, 10)).start()
    if name == "t4":
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.enable_cudnn_sdp(False)
        torch.backends.cuda.enable_math_sdp(False)
        return
    os.environ["DISABLE_MMA_V3"] = "1"  # Triton's switch for Hopper's own matmul instructions
    gpu = launch.gpu_of(torch.device("cuda"))
    gpu = gpu._replace(capability=capability, shared_memory=SHARED_MEMORY[capability])
    mock.patch.object(launch, "gpu_of", lambda _: gpu).start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gpu", choices=CAPABILITIES)
    parser.add_argument("command", nargs=argparse.REMAINDER, help="a script, or -m and a module")
    args = parser.parse_args()
    imitate(args.gpu)
    if args.command[0] == "-m":
        sys.argv = args.command[1:]
        sys.path.insert(0, os.getcwd())  # as `python -m` does
        runpy.run_module(sys.argv[0], run_name="__main__")
    else:
        sys.argv = args.command
        sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
