"""Finding the methods that a user has replaced, which a fast path would silently skip."""

from typing import Any


def is_users(function: Any) -> bool:
    """Whether its code is neither stock's nor ours. By its globals, since `wraps` copies `__module__`."""
    function = getattr(function, "__func__", function)
    library = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if library == "torch":  # its own, or one of its decorators, such as no_grad
        return hasattr(function, "__wrapped__") and is_users(function.__wrapped__)
    return library not in ("freesam", "segment_anything")


def replaced_method(owner: object, *names: str) -> str | None:
    """The first of these that a subclass, the instance or a patch of the class has replaced."""
    return next(
        (f"{type(owner).__name__}.{name}" for name in names if is_users(getattr(owner, name, None))), None
    )


def replaced_resize(predictor: Any, side: int | None = None) -> str | None:
    """What makes the predictor resize an image in another way than its model, whose input has this side."""
    if getattr(predictor.transform, "target_length", None) != (
        side or predictor.model.image_encoder.img_size
    ):
        return "transform.target_length"
    return replaced_method(predictor.transform, "apply_image", "get_preprocess_shape")
