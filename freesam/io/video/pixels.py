"""From a decoder's frames to upright RGB arrays of one size."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from av import VideoFrame


class Upright:
    """The first frame sets the size and the orientation of all."""

    def __init__(self, first: "VideoFrame") -> None:
        from av.video.reformatter import VideoReformatter

        self._reformatter, self._stored = VideoReformatter(), (first.width, first.height)
        # The display matrix shows the stored pixel (x, y) at (a x + c y, b x + d y).
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (
            (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        )
        self.is_transposed = abs(b) + abs(c) > abs(a) + abs(d)
        self._steps = [-1 if sign < 0 else 1 for sign in ((b, c) if self.is_transposed else (d, a))]
        self.size = self._stored if self.is_transposed else self._stored[::-1]  # height and width

    def __call__(self, frame: "VideoFrame") -> np.ndarray:
        """FFmpeg converts by the frame's own colour matrix and range."""
        converted = self._reformatter.reformat(frame, *self._stored, "rgb24", threads=1)
        pixels = converted.to_ndarray()
        pixels = pixels.transpose(1, 0, 2) if self.is_transposed else pixels
        pixels = pixels[:: self._steps[0], :: self._steps[1]]
        # A frame that was RGB already is still the decoder's.
        return pixels.copy() if converted is frame else np.ascontiguousarray(pixels)
