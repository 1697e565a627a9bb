"""Whether a user's block is one that we know, so that ours can replace it."""

from torch import nn

from freesam.layers.base import Layer
from freesam.models.blocks.parts import Unsupported, first_of, label
from freesam.optimization.architectures import BY_BLOCK


def is_customised(module: nn.Module, *, own_hooks: bool = True) -> bool:
    """Whether the user has hooked or patched this module, which a swap would silently undo."""
    # Some versions of transformers put the module's own method back as an attribute after recording it.
    patched = vars(module).get("forward")
    if patched is not None and getattr(patched, "__func__", None) is not type(module).forward:
        return True
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values()) if own_hooks else ()
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def has_dropout(block: nn.Module) -> bool:
    """Whether the block computes something else in training mode."""
    names = ("p", "drop_prob", "dropout", "dropout_prob", "attention_dropout")
    rates = (getattr(part, name, 0) for part in block.modules() for name in names)
    return any(isinstance(rate, float) and rate > 0 for rate in rates)


def require_known(block: nn.Module) -> None:
    """Raises Unsupported."""
    kind = label(type(block))
    if isinstance(block, Layer):
        raise Unsupported("it is optimized already")
    if (known := BY_BLOCK.get(kind)) is None:
        raise Unsupported(f"it is a {kind}, which freesam does not know")
    attention = label(type(first_of(block, "attn", "attention", "self_attn")))
    if attention not in known.labels(known.attentions):
        raise Unsupported(f"its attention is a {attention}, which freesam does not know")
    if hasattr(block, "mlp") and label(type(block.mlp)) not in known.labels(known.mlps):
        raise Unsupported(f"its MLP is a {type(block.mlp).__name__}, which freesam does not know")
    for name, part in block.named_modules():
        if is_customised(part, own_hooks=part is not block):
            raise Unsupported(f"a hook or a patched forward on {name or 'the block'} would be lost")
