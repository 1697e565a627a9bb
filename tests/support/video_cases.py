"""Small videos whose frames say which they are."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4"}


def numbered(index, size=(48, 64)):
    """Stripes that spell `index` in binary, above noise, which gives each packet some bytes."""
    frame = np.random.default_rng(index).integers(96, 160, (*size, 3), np.uint8)
    frame[: size[0] // 2] = 255 * ((index >> (np.arange(size[1]) * 8 // size[1])) & 1)[:, None]
    return frame


def number_of(frame):
    row = frame[frame.shape[0] // 4, :, 1]
    return sum(int(row[(2 * bit + 1) * len(row) // 16] > 127) << bit for bit in range(8))


def write_video(
    path, frames, *, codec=None, times=None, pixels="yuv420p", options=None, prepare=None, **conversion
):
    """frames: arrays, or how many numbered ones. times: in milliseconds. prepare: is given the stream."""
    frames = [numbered(index) for index in range(frames)] if isinstance(frames, int) else frames
    path.parent.mkdir(parents=True, exist_ok=True)
    index_first = {"movflags": "faststart"} if path.suffix in (".mp4", ".mov") else {}
    with av.open(f"file:{path}", "w", container_options=index_first) as container:
        codec = codec or CODECS.get(path.suffix, "libx264")
        usual = {"g": "12", "threads": "1", "x265-params": "log-level=none"}
        usual |= {"x264-params": "b-adapt=0:scenecut=0", "cpu-used": "8"}
        stream = container.add_stream(codec, 25, options=usual | (options or {}))
        (stream.height, stream.width), stream.pix_fmt = frames[0].shape[:2], pixels
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index, array in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(array).reformat(format=pixels, **conversion)
            frame.pts, frame.time_base = times[index] if times else 40 * index, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_frames(folder, count, name="{}.png"):
    folder.mkdir(parents=True)
    for index in range(count):
        Image.fromarray(numbered(index)).save(folder / name.format(index))
    return folder


def packets_of(path):
    """The position and size of each, in the file's order."""
    with av.open(str(path)) as container:
        return [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]
