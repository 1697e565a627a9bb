"""From low-resolution logits [M, h, w] to masks, their measures and their runs."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from freesam.kernels.mask_frame import Frame, Place
from freesam.masks.edges import MASK_BIT

_PIXELS = 1 << 24  # enlarged at a time


def _pieces(logits: Tensor, frame: Frame) -> Iterator[Tensor]:
    """The enlarged logits, a few masks at a time."""
    frame = frame.for_logits(logits)
    count = max(1, _PIXELS // max(frame.side**2, frame.size[0] * frame.size[1]))
    height, width = frame.input_size
    for piece in logits.float().split(count):
        square = F.interpolate(piece[:, None], (frame.side, frame.side), mode="bilinear")
        yield F.interpolate(square[..., :height, :width], tuple(frame.size), mode="bilinear")[:, 0]


def enlarge(logits: Tensor, frame: Frame, threshold: float | None) -> Tensor:
    """[M, H, W]: bool, true above `threshold`, or with None the fp32 logits."""
    return torch.cat([piece if threshold is None else piece > threshold for piece in _pieces(logits, frame)])


def _ends(used: Tensor) -> tuple[Tensor, Tensor]:
    """The first and last true index in each row of [M, N], or zeros."""
    first, last = used.int().argmax(1), used.shape[1] - 1 - used.flip(1).int().argmax(1)
    return first, last * used.any(1)


def measure(
    logits: Tensor, frame: Frame, threshold: float, offset: float, wanted: Tensor | None = None
) -> Tensor:
    """int64 [M, 7]: how many pixels are above threshold + offset, threshold and threshold - offset, then the
    least and greatest X and Y above threshold as X0, Y0, X1, Y1, or zeros if there is no such pixel.

    wanted: bool [M]. The logits of the other masks are not read, and their rows are zeros.
    """
    if wanted is not None:
        out = logits.new_zeros((len(logits), 7), dtype=torch.int64)
        if wanted.any():  # several of MPS's operators refuse an empty tensor
            out[wanted] = measure(logits[wanted], frame, threshold, offset)
        return out
    rows = []
    for piece in _pieces(logits, frame):
        areas = [(piece > level).sum((1, 2)) for level in (threshold + offset, threshold, threshold - offset)]
        mask = piece > threshold
        (left, right), (top, bottom) = _ends(mask.any(1)), _ends(mask.any(2))
        rows.append(torch.stack([*areas, left, top, right, bottom], 1))
    return torch.cat(rows)


def edges(
    logits: Tensor, frame: Frame, threshold: float, offset: float, place: Place, capacity: int | None = None
) -> Tensor:
    """Where the masks' runs begin and end in the larger image, and how many pixels are above threshold +
    offset and threshold - offset, as `masks.edges` lays them out.

    capacity: the room for edges, so that the host need not wait for a GPU. They may then come in any order,
        and spare room is undefined. Their number is always complete: if it is more, call again.
    """
    found, areas, first = [], [], 0
    for piece in _pieces(logits, frame):
        columns = F.pad(piece.mT > threshold, (1, 1))
        mask, x, y = (columns[..., 1:] != columns[..., :-1]).nonzero().unbind(1)
        found.append((first + mask) * 2**MASK_BIT + (x + place.left) * place.height + y + place.top)
        above = [(piece > level).sum((1, 2)) for level in (threshold + offset, threshold - offset)]
        areas.append(torch.stack(above, 1).flatten())
        first += len(piece)
    joined = torch.cat(found)
    kept = joined if capacity is None else F.pad(joined, (0, capacity - len(joined)))
    return torch.cat([joined.new_tensor([len(joined)]), *areas, kept])
