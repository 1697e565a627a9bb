"""What the kernel benchmarks share: running the contenders on a case, the table, and the JSON record."""

import argparse
import contextlib
import gc
import importlib
import json
import os
import platform
import statistics
import time
import warnings
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

import torch
from timing import microseconds
from torch import Tensor

from freesam.errors import first_line

RESULTS = Path(__file__).with_name("results")

Row = dict[str, Any]
Call = Callable[[], Tensor]


def parser(description: str | None, rivals: Collection[str]) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    result.add_argument("--output", type=Path, default=RESULTS, help="the folder for the results")
    result.add_argument("--skip", nargs="+", choices=rivals, default=[], help="contenders to leave out")
    result.add_argument(
        "--no-plots", action="store_true", help="skip the plots; plots.py can draw them later"
    )
    return result


def wall_microseconds(call: Callable[[], object], rounds: int) -> float:
    def elapsed() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median(elapsed() for _ in range(rounds)) * 1e6


def _measure(call: Call, want: Tensor) -> Row:
    row = {"max_error": float((call() - want).abs().max())}
    if not want.is_cuda:
        return row | {"us": wall_microseconds(call, 3)}
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    row["peak_mib"] = (torch.cuda.max_memory_allocated() - before) / 2**20
    return row | {"us": microseconds(call, 15), "host_us": wall_microseconds(call, 50)}


def attempt(name: str, measure: Callable[[], Row]) -> Row:
    """One contender's row. If it cannot run the case, the row says why, and the others still run."""
    try:
        with torch.no_grad(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="torch")  # why each backend that is off was not used
            return {"contender": name} | measure()
    except Exception as error:
        return {"contender": name, "failure": f"{type(error).__name__}: {first_line(error)[:160]}"}


def race(name: str, call: Call, want: Tensor, operations: int) -> Row:
    """The time, the memory beyond the inputs, and the largest difference from `want`."""
    row = attempt(name, lambda: _measure(call, want))
    return row | {"tflops": operations / row["us"] / 1e6} if "us" in row else row


def _machine(device: str) -> Row:
    name = platform.processor() or platform.machine()
    if device == "cuda":
        return {
            "device": torch.cuda.get_device_name(),
            "triton": importlib.import_module("triton").__version__,
        }
    with contextlib.suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t :")
    load = os.getloadavg()[0] if hasattr(os, "getloadavg") else None
    return {"device": name, "threads": torch.get_num_threads(), "load_average": load}


def _cell(value: object) -> str:
    if isinstance(value, float):
        value = f"{value:.0f}" if value >= 1000 else f"{value:.3g}"
    return f"{'-' if value is None else value!s:>14}"


def record(path: Path, device: str, columns: list[str], rows: Iterable[Row]) -> None:
    """Print each row as it is measured, and keep the file up to date: a run that is cut short loses none."""
    gc.freeze()  # capturing a graph may collect garbage, which takes longer than most of these kernels
    path.parent.mkdir(parents=True, exist_ok=True)
    print(*map(_cell, columns))
    lines = []
    for row in rows:
        print(*(_cell(row.get(column)) for column in columns), row.get("failure", ""), flush=True)
        short = {key: float(f"{x:.5g}") if isinstance(x, float) else x for key, x in row.items()}
        lines.append(json.dumps(short))
        machine, body = json.dumps(_machine(device) | {"torch": torch.__version__}), ",\n".join(lines)
        path.write_text(f'{{"machine": {machine}, "rows": [\n{body}\n]}}\n')
