"""How the kernel benchmarks time a call."""

import statistics
from collections.abc import Callable

import torch


def microseconds(call: Callable[[], object], milliseconds: float = 30) -> float:
    """The median time of `call` inside a CUDA graph, so that launching it is not counted."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def elapsed(work: Callable[[], object]) -> float:
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end)

    call()
    repeats = min(20, max(1, round(3 / elapsed(call))))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            call()
    rounds = max(3, round(milliseconds / elapsed(graph.replay)))
    return statistics.median(elapsed(graph.replay) for _ in range(rounds)) * 1000 / repeats
