"""Recognizing out-of-memory errors, and advising what to lower. Imports no torch."""

from dataclasses import dataclass

_SIGNS = (
    "out of memory",  # the allocators of CUDA, ROCm and MPS, and CUDA's driver
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "Invalid buffer size",  # one tensor is larger than MPS allows
    "_STATUS_ALLOC_FAILED",  # cuBLAS and cuDNN
    "std::bad_alloc",
)
_LEAD = "To need less memory, "


def is_out_of_memory(error: BaseException | None) -> bool:
    """Only CUDA's allocator has an exception of its own. The others raise a plain RuntimeError."""
    if not isinstance(error, RuntimeError):
        return isinstance(error, MemoryError)
    return type(error).__name__ == "OutOfMemoryError" or any(sign in str(error) for sign in _SIGNS)


@dataclass(frozen=True)
class Advice:
    """A context that appends a line of advice to an out-of-memory error.

    The error keeps its class and its own message, by which programs recognise it. An outer context knows the
    caller's settings better, so its advice replaces an inner one's.
    """

    in_python: str
    on_command_line: str

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or not is_out_of_memory(error):
            return
        own = str(error).partition(_LEAD)[0].rstrip()
        message = f"{own}\n{_LEAD}{self.in_python}.".lstrip()
        if isinstance(error, MemoryError) and type(error) is not MemoryError:
            # NumPy's subclass words its message from a shape and a dtype, and takes no other.
            raise self._mark(MemoryError(), message) from error
        self._mark(error, message)

    def _mark(self, error: BaseException, message: str) -> BaseException:
        error.args, vars(error)["freesam_advice"] = (message,), self
        return error


MODEL = Advice("use a smaller model, or another device", "use a smaller model, or another --device")
IMAGE = Advice("use a smaller image or a smaller model", "use a smaller image or a smaller model")
IMAGES = Advice("pass fewer images at a time, or use a smaller model", MODEL.on_command_line)
PROMPTS = Advice(
    "pass fewer prompts at a time, or use a smaller image or model",
    "use fewer prompts, a smaller image or a smaller model",
)
POINTS = Advice(
    "lower points_per_batch, or use a smaller image or model",
    "lower --points-per-batch, or use --tile or a smaller model",
)
OBJECTS = Advice(*["track fewer objects at a time, or use a smaller model"] * 2)
MASKS = Advice("use output_mode='uncompressed_rle', or a smaller image", IMAGE.on_command_line)


def advice_of(error: BaseException) -> Advice | None:
    return vars(error).get("freesam_advice")


def out_of_memory_line(error: BaseException, otherwise: Advice) -> str:
    """The command line's message for such an error. `otherwise` is used if it has no advice yet."""
    return f"out of memory: {(advice_of(error) or otherwise).on_command_line}"
