"""Our kernels inside other people's models: `optimize`, and the graph pass."""

from freesam.optimization.swap import OptimizeReport, optimize

__all__ = ["OptimizeReport", "optimize"]
