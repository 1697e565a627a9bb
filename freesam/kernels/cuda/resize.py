"""Antialiased resizing of bytes. Pillow's is bit for bit: a pass along each axis, each rounded to
uint8. torch's is one pass in fp32.

The kernels work out the filter's weights themselves, so that a new size costs the host nothing.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import PIL
import torch
import triton
import triton.language as tl
from numpy.lib.stride_tricks import as_strided
from torch import Tensor

from freesam.kernels.cuda.launch import launch
from freesam.kernels.cuda.tiles import Tile
from freesam.kernels.plans import Planned
from freesam.kernels.transfer import to_device_together

_TILE = Tile(4, 128, 0, 4, 1)
_PILLOW = tuple(int(part) for part in PIL.__version__.split(".")[:2])


class _Image(NamedTuple):
    data: Tensor  # uint8, from the lowest address on
    size: tuple[int, int]
    strides: tuple[int, ...]  # of a row, a column and a channel; they may be negative


@triton.jit
def _first_byte(
    row_step: tl.tensor, column_step: tl.tensor, channel_step: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """The offset of the top left pixel's red from the image's lowest address."""
    offset = tl.maximum(-row_step, 0).to(tl.int64) * (height - 1)
    offset += tl.maximum(-column_step, 0).to(tl.int64) * (width - 1)
    return offset + tl.maximum(-channel_step, 0).to(tl.int64) * 2


@triton.jit
def _weight(
    at: tl.tensor, end: tl.tensor, centre: tl.tensor, slope: tl.tensor, CUBIC: tl.constexpr
) -> tl.tensor:
    x = tl.abs((at.to(tl.float64) - centre + 0.5) * slope)
    if CUBIC:  # Keys's, with a = -0.5
        weight = tl.where(x < 1.0, (1.5 * x - 2.5) * x * x + 1.0, (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5)
    else:
        weight = 1.0 - x
    return tl.where((at < end) & (x < (2.0 if CUBIC else 1.0)), weight, 0.0)


@triton.jit
def _filter(
    lines: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    step: tl.tensor,
    channel_step: tl.tensor,
    length: tl.tensor,
    new_length: tl.tensor,
    taps: tl.tensor,
    CUBIC: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Pixel `index` of each resized line. Every fp64 operation is one of Pillow's, in Pillow's order."""
    scale = length.to(tl.float32).to(tl.float64) / new_length.to(tl.float64)
    slope = 1.0 / tl.maximum(scale, 1.0)
    support = tl.maximum(scale, 1.0) * (2.0 if CUBIC else 1.0)
    centre = (index.to(tl.float64) + 0.5) * scale
    first = tl.maximum((centre - support + 0.5).to(tl.int32), 0)
    end = tl.minimum((centre + support + 0.5).to(tl.int32), length)
    total = tl.zeros(index.shape, tl.float64)
    for tap in range(taps):
        total += _weight(first + tap, end, centre, slope, CUBIC)
    total = tl.where(total > 0.0, total, 1.0)  # past the end of the line

    red = tl.full(inside.shape, 1 << 21, tl.int32)  # a half: the weights have 22 bits after the point
    green, blue = red, red
    for tap in range(taps):
        at = first + tap
        exact = _weight(at, end, centre, slope, CUBIC) / total * (1 << 22)
        weight = tl.where(exact < 0.0, exact - 0.5, exact + 0.5).to(tl.int32)
        pixel, used = lines + at.to(tl.int64) * step, inside & (at < end)
        red += tl.load(pixel, used, 0).to(tl.int32) * weight
        green += tl.load(pixel + channel_step, used, 0).to(tl.int32) * weight
        blue += tl.load(pixel + channel_step + channel_step, used, 0).to(tl.int32) * weight
    return red, green, blue


@triton.jit(do_not_specialize=range(2, 15))  # from `mean` to `taps`
def resize_kernel(
    x: tl.tensor,
    out: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    row_step: int,
    column_step: int,
    channel_step: int,
    height: int,
    width: int,
    new_height: int,
    new_width: int,
    out_height: int,
    out_width: int,
    vertical: int,
    taps: int,
    CUBIC: tl.constexpr,
    NORMALISE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    inside = (row < new_height) & (column < new_width)
    x += _first_byte(row_step, column_step, channel_step, height, width)
    if vertical != 0:
        columns = x + column.to(tl.int64) * column_step
        red, green, blue = _filter(
            columns, row, inside, row_step, channel_step, height, new_height, taps, CUBIC
        )
    else:
        rows = x + row.to(tl.int64) * row_step
        red, green, blue = _filter(
            rows, column, inside, column_step, channel_step, width, new_width, taps, CUBIC
        )

    acc = red, green, blue
    for channel in tl.static_range(3):
        value = tl.minimum(tl.maximum(acc[channel] >> 22, 0), 255)
        if NORMALISE:
            centred = value.to(tl.float32) - tl.load(mean + channel)
            value = tl.where(inside, tl.div_rn(centred, tl.load(std + channel)), 0.0)
        offset = (row + channel * out_height).to(tl.int64) * out_width + column
        tl.store(out + offset, value.to(out.dtype.element_ty), (row < out_height) & (column < out_width))


@triton.jit
def _reach(index: tl.tensor, length: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """The first source pixel under a filter, the filter's centre and its slope, and the source's length."""
    scale = tl.div_rn(length.to(tl.float32), SIDE * 1.0)
    support, centre = tl.maximum(scale, 1.0), (index.to(tl.float32) + 0.5) * scale
    return tl.maximum((centre - support + 0.5).to(tl.int32), 0), centre, 1.0 / support, length


@triton.jit
def _tap(reach: tl.tuple, tap: tl.tensor) -> tl.tuple:
    """A source pixel, which is always inside the image, and its weight."""
    first, centre, slope, length = reach
    at = first + tap
    weight = tl.maximum(1.0 - tl.abs((at.to(tl.float32) - centre + 0.5) * slope), 0.0)
    return tl.minimum(at, length - 1).to(tl.int64), tl.where(at < length, weight, 0.0)


# From `out` to `column_taps`. Aligned stores would put a change of layout inside the loop.
@triton.jit(do_not_specialize=range(1, 11))
def stretch_kernel(
    x: tl.tensor,
    out: tl.tensor,
    mean: tl.tensor,
    std: tl.tensor,
    row_step: int,
    column_step: int,
    channel_step: int,
    height: int,
    width: int,
    row_taps: int,
    column_taps: int,
    SIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pixel = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = pixel < SIDE * SIDE
    down = _reach(tl.minimum(pixel // SIDE, SIDE - 1), height, SIDE)
    across = _reach(pixel % SIDE, width, SIDE)
    x += _first_byte(row_step, column_step, channel_step, height, width)
    total = tl.zeros(pixel.shape, tl.float32)
    red, green, blue = total, total, total
    for i in range(row_taps):
        row, row_weight = _tap(down, i)
        for j in range(column_taps):
            column, column_weight = _tap(across, j)
            source, weight = x + row * row_step + column * column_step, row_weight * column_weight
            total += weight
            red += tl.load(source).to(tl.float32) * weight
            green += tl.load(source + channel_step).to(tl.float32) * weight
            blue += tl.load(source + channel_step + channel_step).to(tl.float32) * weight
    acc = red, green, blue
    for channel in tl.static_range(3):
        value = (acc[channel] / total - tl.load(mean + channel)) / tl.load(std + channel)
        tl.store(out + channel * SIDE * SIDE + pixel, value, inside)


def _as_stored(pixels: np.ndarray) -> tuple[np.ndarray, tuple[int, ...]]:
    """The bytes in the order that they have in memory, and the image's strides in a copy of those. NumPy is
    slow to reorder three at a time."""
    if pixels.flags.c_contiguous:
        return pixels, (3 * pixels.shape[1], 3, 1)
    signs = [-1 if stride < 0 else 1 for stride in pixels.strides]
    order = sorted(range(3), key=lambda axis: -abs(pixels.strides[axis]))
    view = pixels[:: signs[0], :: signs[1], :: signs[2]].transpose(order)
    (lines, middle, inner), strides = view.shape, view.strides
    span = (middle - 1) * strides[1] + (inner - 1) * strides[2] + 1
    if span <= 4 * middle * inner:  # small gaps, such as an alpha channel, are quicker to send than to close
        view, strides = as_strided(view, (lines, span), (strides[0], 1)), (span, *strides[1:])
    else:
        strides = (middle * inner, inner, 1)
    return view, tuple(signs[axis] * strides[order.index(axis)] for axis in range(3))


def _upload(images: Sequence[np.ndarray], device: torch.device) -> list[_Image]:
    views, strides = zip(*map(_as_stored, images), strict=True)
    sizes = [(pixels.shape[0], pixels.shape[1]) for pixels in images]
    return list(map(_Image, to_device_together(views, device), sizes, strides))


def _vertical_first(old: tuple[int, int], new: tuple[int, int]) -> bool:
    """The installed Pillow's order of passes, which shows in the rounding."""
    if new[0] >= old[0] or _PILLOW < (12, 2):
        return False
    return old[0] > 100 * old[1] if _PILLOW < (13, 0) else old[0] - new[0] > 2 * (old[1] - new[1])


def _pass(
    image: _Image, size: tuple[int, int], out: Tensor, mean: Tensor | None, std: Tensor | None, cubic: bool
) -> None:
    """Resize along the one axis where `size` differs. If neither does, the weights are 1 and 0: a copy.

    out: [1, 3, S, S] if there are statistics, and otherwise any tensor with room for the three planes.
    """
    extent = size if mean is None else out.shape[2:]
    vertical = size[0] != image.size[0]
    taps = 2 * math.ceil((1 + cubic) * max(image.size[0] / size[0], image.size[1] / size[1])) + 1
    grid = -(-extent[0] // _TILE.m), -(-extent[1] // _TILE.n)
    numbers = *image.strides, *image.size, *size, *extent, int(vertical), taps
    constants = {"CUBIC": cubic, "NORMALISE": mean is not None, "ROWS": _TILE.m, "COLUMNS": _TILE.n}
    # A fused multiply-add rounds once where Pillow rounds twice.
    launch(
        resize_kernel, grid, _TILE, image.data, out, mean, std, *numbers, **constants, enable_fp_fusion=False
    )


def _steps(old: tuple[int, int], new: tuple[int, int]) -> tuple[tuple[int, int], ...]:
    """An image's size before, between and after the two passes."""
    return old, (new[0], old[1]) if _vertical_first(old, new) else (old[0], new[1]), new


def _both_passes(
    data: Tensor,
    between: Tensor,
    out: Tensor,
    mean: Tensor | None,
    std: Tensor | None,
    strides: tuple[int, ...],
    steps: tuple[tuple[int, int], ...],
    cubic: bool,
) -> tuple[()]:
    old, half, new = steps
    _pass(_Image(data, old, strides), half, between, None, None, cubic)
    _pass(_Image(between, half, (half[1], 1, half[0] * half[1])), new, out, mean, std, cubic)
    return ()


_planned_passes = Planned(_both_passes)


def _resize_each(
    images: Sequence[_Image],
    sizes: Sequence[tuple[int, int]],
    out: Tensor,
    mean: Tensor | None,
    std: Tensor | None,
    cubic: bool,
) -> Tensor:
    """With no torch call for each image: every one lets another of a job's threads take the GIL."""
    steps = [_steps(image.size, (*size,)) for image, size in zip(images, sizes, strict=True)]
    between = out.new_empty(3 * max(math.prod(half) for _, half, _ in steps), dtype=torch.uint8)
    if len(images) == 1 and mean is not None and std is not None:  # the GPU is waiting for these launches
        _planned_passes((images[0].data, between, out, mean, std), images[0].strides, steps[0], cubic)
        return out
    for image, own_steps, own in zip(images, steps, out.split(1), strict=True):
        _both_passes(image.data, between, own, mean, std, image.strides, own_steps, cubic)
    return out


def resize(pixels: np.ndarray, size: tuple[int, int], device: torch.device, cubic: bool = False) -> Tensor:
    out = torch.empty((1, 3, *size), dtype=torch.uint8, device=device)
    return _resize_each(_upload([pixels], device), [size], out, None, None, cubic)


def encoder_input(
    images: Sequence[np.ndarray],
    sizes: Sequence[tuple[int, int]],
    mean: Tensor,
    std: Tensor,
    side: int,
    cubic: bool = False,
) -> Tensor:
    uploaded = _upload(images, mean.device)  # first, so that the rest overlaps with it
    out = mean.new_empty((len(images), 3, side, side))
    return _resize_each(uploaded, sizes, out, mean.contiguous(), std.contiguous(), cubic)


def stretch(pixels: np.ndarray, mean: Tensor, std: Tensor, side: int) -> Tensor:
    (image,), out = _upload([pixels], mean.device), mean.new_empty((1, 3, side, side))
    taps = (math.ceil(2 * max(length / side, 1)) for length in image.size)
    launch(
        stretch_kernel,
        (triton.cdiv(side * side, _TILE.m * _TILE.n),),
        _TILE,
        *(image.data, out, mean.contiguous(), std.contiguous(), *image.strides, *image.size, *taps),
        SIDE=side,
        BLOCK=_TILE.m * _TILE.n,
    )
    return out
