"""A video with its masks drawn on it, as H.264 in an MP4 file."""

import os
import threading
from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter
from PIL import ImageColor

from freesam.errors import FreesamError
from freesam.io.outputs.overlay import COLOURS
from freesam.io.video.frame import Frame

_TICK = Fraction(1, 90_000)
# The bytes depend on the number of threads, so it is fixed. Without B-frames, frames stay in their order.
_ENCODER = {"preset": "superfast", "crf": "23", "bf": "0", "threads": "4", "thread_type": "frame"}
_BT709 = 1  # FFmpeg's number for the colour matrix


class OverlayVideo:
    def __init__(self, path: Path, first: Frame) -> None:
        height, width, _ = first.pixels.shape
        self._padding = (0, height % 2), (0, width % 2)  # players need even sides
        self._line, self._local = max(1, round(max(height, width) / 600)), threading.local()
        swatches = np.array([[ImageColor.getrgb(colour) for colour in COLOURS]], np.uint8)
        y, u, v = _planes(self._to_yuv(swatches.repeat(16, 0).repeat(16, 1)))
        self._colours = np.stack([y[8, 8::16], u[4, 4::8], v[4, 4::8]], 1)

        self._durations: dict[int, int] = {}  # of the frames inside the encoder, by their times
        self._last = -1
        options = {"movflags": "faststart"}
        self._container = av.open(f"file:{os.path.abspath(path)}", "w", "mp4", container_options=options)
        rate = max((1 / first.duration).limit_denominator(1001), Fraction(1))
        self._stream = self._container.add_stream("libx264", rate, _ENCODER)
        codec = self._stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height + height % 2, width + width % 2, "yuv420p"
        codec.time_base, codec.sample_aspect_ratio = _TICK, first.aspect
        codec.colorspace, codec.color_range = _BT709, ColorRange.MPEG
        codec.color_primaries, codec.color_trc = ColorPrimaries.BT709, ColorTrc.BT709

    def paint(self, frame: Frame, masks: Mapping[int, np.ndarray]) -> av.VideoFrame:
        """Tint and outline each mask, with the lowest id on top. Any thread may call this.

        It paints in YUV, which has half the samples of RGB, and only within each mask's box.
        """
        is_odd = self._padding != ((0, 0), (0, 0))
        pixels = np.pad(frame.pixels, (*self._padding, (0, 0)), "edge") if is_odd else frame.pixels
        picture = self._to_yuv(pixels)
        picture.pts, picture.duration = round(frame.time / _TICK), max(1, round(frame.duration / _TICK))
        planes = _planes(picture)
        for number in sorted(masks, reverse=True):
            mask = np.pad(masks[number], self._padding, "edge") if is_odd else masks[number]
            _paint(planes, mask, self._colours[(number - 1) % len(COLOURS)], self._line)
        return picture

    def add(self, picture: av.VideoFrame) -> None:
        """The next frame, from `paint`."""
        picture.pts = self._last = max(picture.pts or 0, self._last + 1)
        picture.time_base, self._durations[self._last] = _TICK, picture.duration
        self._encode(picture)

    def finish(self) -> None:
        self._encode(None)

    def close(self) -> None:
        self._container.close()

    def _encode(self, picture: av.VideoFrame | None) -> None:
        try:
            packets = self._stream.encode(picture)
        except av.error.ExternalError as error:
            raise FreesamError("H.264 cannot hold frames of this size: use --no-overlay") from error
        for packet in packets:
            packet.duration = self._durations.pop(packet.pts or 0)
            self._container.mux_one(packet)

    def _to_yuv(self, pixels: np.ndarray) -> av.VideoFrame:
        reformatter = vars(self._local).setdefault("reformatter", VideoReformatter())
        source = av.VideoFrame.from_numpy_buffer(pixels, "rgb24")
        colours = {"dst_colorspace": Colorspace.ITU709, "dst_color_range": ColorRange.MPEG}
        return reformatter.reformat(source, format="yuv420p", threads=1, **colours)


def _planes(picture: av.VideoFrame) -> list[np.ndarray]:
    """Views of Y, U and V."""
    return [
        np.ndarray((one.height, one.width), np.uint8, memoryview(one), 0, (one.line_size, 1))
        for one in picture.planes
    ]


def _paint(planes: list[np.ndarray], mask: np.ndarray, colour: np.ndarray, line: int) -> None:
    if not len(rows := np.flatnonzero(mask.any(1))):
        return
    top, bottom = rows[0] & ~1, (rows[-1] | 1) + 1
    columns = np.flatnonzero(mask[top:bottom].any(0))
    left, right = columns[0] & ~1, (columns[-1] | 1) + 1
    shape = mask[top:bottom, left:right]
    inner = np.zeros(shape.shape, bool)
    above, below = shape[: -2 * line, line:-line], shape[2 * line :, line:-line]
    inner[line:-line, line:-line] = (
        above & below & shape[line:-line, : -2 * line] & shape[line:-line, 2 * line :]
    )
    edge = shape > inner
    for plane, value, step in zip(planes, colour, (1, 2, 2), strict=True):
        part = plane[top // step : bottom // step, left // step : right // step]
        np.copyto(part, (part >> 1) + (value >> 1), where=shape[::step, ::step])
        np.copyto(part, value, where=edge[::step, ::step])
