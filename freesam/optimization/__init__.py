"""Our kernels inside other people's models: `optimize`, and the graph pass."""

from freesam.optimization.report import OptimizeReport

__all__ = ["OptimizeReport"]
