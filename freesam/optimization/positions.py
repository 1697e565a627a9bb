"""The rotary tables that a library passes to each of its blocks."""

from typing import Any

from torch import nn

from freesam.layers.rotary import Rotary


def positions_among(arguments: dict[str, Any]) -> dict[str, Any]:
    """Those of a block's arguments that hold them: timm's, or transformers'."""
    return {
        name: arguments[name] for name in ("rope", "position_embeddings") if arguments.get(name) is not None
    }


def pairs_halves(stock: nn.Module) -> bool:
    """As `Rotary.halves`, for the tables that this block is given."""
    return getattr(getattr(stock, "attn", None), "rotate_half", True)


def as_rotary(arguments: dict[str, Any], halves: bool) -> dict[str, Any]:
    """The same as a FusedBlock's argument."""
    given = positions_among(arguments)
    if "rope" in given:
        sin, cos = given["rope"].chunk(2, -1)
    elif given:
        cos, sin = given["position_embeddings"]
    else:
        return {}
    return {"rotary": Rotary(cos, sin, halves)}
