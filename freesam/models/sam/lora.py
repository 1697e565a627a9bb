"""Unmerged LoRA weights: merged where their layout fixes the scale, refused otherwise."""

import re

from freesam.checkpoints.tensors import Tensors
from freesam.errors import FreesamError

_ANY_LORA = re.compile(r"lora|linear_[ab]_[qkv]|w_[ab]_linear|^w_[ab]_\d", re.IGNORECASE)
# micro-sam wraps qkv, and adds B A x to its q, k or v third with no further factor.
_MICRO_SAM = re.compile(r"(.*\.attn\.qkv)\.w_a_linear_([qkv])\.weight")


def merge_lora(tensors: Tensors) -> Tensors:
    """`tensors` (segment-anything's names) with no LoRA weights left."""
    merged = dict(tensors)
    for match in filter(None, map(_MICRO_SAM.fullmatch, tensors)):
        layer, third = match.groups()
        base, up = f"{layer}.qkv_proj.weight", f"{layer}.w_b_linear_{third}.weight"
        for name in (base, up):
            if name not in merged:
                raise FreesamError(f"the LoRA weight {match[0]} cannot be merged: {name} is missing")
        weight, a, b = merged[base].detach().float().clone(), merged.pop(match[0]), merged.pop(up)
        if (a.ndim, b.ndim) != (2, 2) or (3 * len(b), a.shape[1]) != weight.shape or len(a) != b.shape[1]:
            raise FreesamError(f"the LoRA weights {match[0]} and {up} do not fit their layer")
        weight.chunk(3)["qkv".index(third)].addmm_(b.detach().float(), a.detach().float())
        merged[base] = weight
    if left := next(filter(_ANY_LORA.search, merged), None):
        raise FreesamError(
            f"{left} is an unmerged LoRA weight whose scale freesam cannot know: "
            "merge the adapter into the model (in peft, merge_and_unload) and save that"
        )
    return {name.replace(".attn.qkv.qkv_proj.", ".attn.qkv."): tensor for name, tensor in merged.items()}
