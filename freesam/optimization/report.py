"""What `optimize` reports."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class OptimizeReport:
    """What `optimize` did, by the names of `model.named_modules()`."""

    precision: str
    swapped: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # blocks that stayed as they were, and why

    def reasons(self) -> str:
        counts = Counter(self.left.values())
        return "; ".join(f"{count} block(s), each because {reason}" for reason, count in counts.items())

    def __str__(self) -> str:
        left = f"{self.reasons()}; and " if self.left else ""
        return f"swapped {len(self.swapped)} modules for {self.precision} ones; left {left}the rest as it was"
