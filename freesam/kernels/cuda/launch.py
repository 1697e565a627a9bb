"""Starting a kernel on the GPU that holds its tensors."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from freesam.kernels.cuda import tiles
from freesam.kernels.precompile import start

# From Triton 3.10 on, a multiply and an add become one instruction only if the launch says so.
OPTIONS = {"enable_fp_fusion": True}


class Gpu(NamedTuple):
    capability: int  # 86 for sm_86
    shared_memory: int  # bytes that one block may have
    processors: int


def start_driver() -> None:
    """Have Triton build the C module it launches through. Raises if this machine cannot."""
    triton.runtime.driver.active.get_current_target()


@functools.cache
def gpu_of(device: torch.device) -> Gpu:
    if device.type != "cuda":  # Triton's interpreter
        return Gpu(0, 0, 1)
    gpu: Any = torch.cuda.get_device_properties(device)
    return Gpu(gpu.major * 10 + gpu.minor, gpu.shared_memory_per_block_optin, gpu.multi_processor_count)


def family_of(device: torch.device) -> str:
    gpu = gpu_of(device)
    return tiles.family(gpu.capability, gpu.shared_memory)


def row_of(device: torch.device) -> dict[str, tiles.Tile]:
    return tiles.table()[family_of(device)]


def tile_for(kind: str, device: torch.device) -> tiles.Tile:
    return row_of(device)[kind]


def on_device_of(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, whichever one holds the tensors."""
    return torch.cuda.device(device.index) if device.type == "cuda" else contextlib.nullcontext()


def launch(kernel: Any, grid: tuple[int, ...], tile: tiles.Tile, *arguments: Any, **constants: Any) -> None:
    if 0 in grid:
        return
    device = next(argument.device for argument in arguments if isinstance(argument, torch.Tensor))
    with on_device_of(device):
        options = OPTIONS | {"num_warps": tile.warps, "num_stages": tile.stages, "maxnreg": tile.registers}
        start(kernel, grid, *arguments, **options | constants)


def launch_early(
    kernel: Any, grid: tuple[int, ...], tile: tiles.Tile, *arguments: Any, **constants: Any
) -> None:
    """From sm_90 on, launch while the previous kernel still runs (programmatic dependent launch). The first
    argument is a tensor, and the kernel calls `follow_previous_kernel(EARLY)` before it touches memory."""
    early = gpu_of(arguments[0].device).capability >= 90
    launch(kernel, grid, tile, *arguments, **constants, EARLY=early, launch_pdl=early)


@triton.jit
def follow_previous_kernel(EARLY: tl.constexpr) -> None:
    if EARLY:
        gdc_launch_dependents()
        gdc_wait()
