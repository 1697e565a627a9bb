"""The mask decoder's steps: the twins, with our own product, so that a job's files are the same on any number
of threads."""

from functools import partial

from torch import Tensor

from freesam.kernels.cpu.native import floats, library
from freesam.kernels.reference import decoder as twins


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    built = library.current()
    return a @ b if built is None else floats.matmul(built, a, b)


def _linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return _matmul(x, weight.T).contiguous() + bias


embed = twins.embed
project = partial(twins.project, linear=_linear)
attend_among_tokens = twins.attend_among_tokens
attend_to_image = partial(twins.attend_to_image, matmul=_matmul)
attend_to_tokens = partial(twins.attend_to_tokens, matmul=_matmul)
upscale = partial(twins.upscale, matmul=_matmul)
