"""How far a quantized model is from its float original."""

from freesam.accuracy.compare import check
from freesam.accuracy.report import CheckReport

__all__ = ["CheckReport", "check"]
