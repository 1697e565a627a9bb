"""Keeping the caller's torch settings out of conversions and checks.

Only settings of the calling thread are changed. The default dtype is the whole process's, so code that runs
under these names the dtype of each tensor that it makes.
"""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def plain_arithmetic() -> Iterator[None]:
    """No autocast and no gradients, and new tensors that can be used outside inference mode."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


@contextlib.contextmanager
def torch_defaults() -> Iterator[None]:
    """`plain_arithmetic`, with the CPU as the default device."""
    # A device context slows every torch call, so there is none unless it is needed.
    on_cpu = contextlib.nullcontext() if torch.empty(0).is_cpu else torch.device("cpu")
    with on_cpu, plain_arithmetic():
        yield


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Quicker than torch's own context, if autocast is off already."""
    active = torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else contextlib.nullcontext()
