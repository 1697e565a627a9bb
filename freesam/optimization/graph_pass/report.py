"""What the pass fused and what it left unchanged."""

import logging
from dataclasses import dataclass, field

logger = logging.getLogger("freesam.graph_pass")


@dataclass
class AttentionReport:
    """`fused` names each attention that was rewritten; `left` has (name, reason) for each of the others."""

    fused: list[str] = field(default_factory=list)
    left: list[tuple[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.fused and not self.left:
            return "found no attention"
        groups = {"fused": self.fused} if self.fused else {}
        for name, reason in self.left:
            groups.setdefault(f"left alone, because {reason}", []).append(name)
        lines = [f"  {outcome}: {', '.join(names)}" for outcome, names in groups.items()]
        return "\n".join(
            [f"fused {len(self.fused)} of {len(self.fused) + len(self.left)} attentions", *lines]
        )

    def log(self) -> None:
        """A warning unless every attention was fused, so that a slow path is never silent."""
        logger.log(logging.INFO if self.fused and not self.left else logging.WARNING, "freesam %s", self)
