"""Describe the machine, and time implementations side by side in interleaved rounds."""

import contextlib
import gc
import math
import platform
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from freesam.errors import first_line
from models.harness.cli import Row

BURST_SECONDS = 0.1
SETTLE_SECONDS = 0.05  # for the previous route's idle threads to stop spinning
RESULT_KEY = ("model", "batch", "route")

T = TypeVar("T")
Encoder = Callable[[Tensor], Tensor]


@dataclass
class Result:
    """One route's figures for one model and batch size. Times in ms are per image."""

    model: str
    batch: int
    route: str
    ms: float | None = None
    speed: float | None = None
    peak_mib: float | None = None
    start_mib: float | None = None
    load_s: float | None = None
    warm_up_s: float | None = None
    error: float | None = None
    rounds_ms: list[float] = field(default_factory=list)
    failure: str | None = None
    note: str | None = None


def use_device(device: torch.device) -> str:
    """Make the device current. Returns the hardware and the torch version, to quote beside any figure."""
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.machine())
    level = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({level}, {torch.get_num_threads()} threads), torch {torch.__version__}"


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def release_cache(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def relative_error(value: Tensor, reference: Tensor) -> float:
    return float((value.double() - reference.double()).norm() / reference.double().norm())


@contextlib.contextmanager
def recording_failure(row: Row) -> Iterator[None]:
    """Record an exception in the row and go on, so that one failure does not lose the other results."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        row["failure"] = f"{type(error).__name__}: {first_line(error)}"


def time_calls(call: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Milliseconds per call, over consecutive calls between two device synchronizations."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1000 / calls


def time_per_image(encoder: Encoder, images: Tensor, calls: int) -> float:
    return time_calls(partial(encoder, images), images.device, calls) / len(images)


def interleaved(contenders: list[T], rounds: int) -> Iterator[tuple[int, T]]:
    """Each round's index with each contender. The order rotates, so that heat slows all of them alike."""
    for index in range(rounds):
        first = index % max(1, len(contenders))
        yield from ((index, contender) for contender in contenders[first:] + contenders[:first])


def warm_up(
    result: Result, build: Callable[[], Encoder], images: Tensor, calls: int
) -> tuple[Encoder, Tensor]:
    """Time the building of a route and its first calls. Returns its encoder and its last output."""
    start = time.perf_counter()
    encoder = build()
    synchronize(images.device)
    loaded = time.perf_counter()
    for _ in range(calls):
        output = encoder(images)
    synchronize(images.device)
    result.load_s, result.warm_up_s = loaded - start, time.perf_counter() - loaded
    return encoder, output


def time_routes(
    results: list[Result], start: Callable[[Result], Encoder], images: Tensor, rounds: int, *baselines: str
) -> None:
    """Start each route, then time a burst of its calls per round. The first baseline that ran has speed 1."""
    running = []
    for result in results:
        print(f"starting {result.route}", file=sys.stderr, flush=True)
        with recording_failure(vars(result)):
            running.append((result, start(result)))
    for index, (result, encoder) in interleaved(running, rounds):
        if result.failure:
            continue
        with recording_failure(vars(result)):
            calls = math.ceil(BURST_SECONDS * 1000 / (result.ms * len(images))) if result.ms else 1
            if index == 0 and images.is_cuda:
                encoder(images)  # Refills the allocator's cache.
            if images.is_cpu:
                time.sleep(SETTLE_SECONDS)
            result.rounds_ms.append(time_per_image(encoder, images, calls))
            result.ms = statistics.median(result.rounds_ms)
    baseline = next((one.ms for name in baselines for one in results if one.route == name and one.ms), None)
    for result in results:
        result.speed = baseline / result.ms if baseline and result.ms else None
