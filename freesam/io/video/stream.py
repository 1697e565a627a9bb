"""Decoding a video file with PyAV, up to its first damage."""

import io
import os
import stat
import weakref
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from freesam.errors import FreesamError, first_line, prefixed
from freesam.io.video.frame import DEFAULT_DURATION, Frame
from freesam.io.video.pixels import Upright
from freesam.io.video.prefetch import prefetched
from freesam.io.video.structure import CUT_OFF, DAMAGED, first_flaw

if TYPE_CHECKING:
    from av import Packet, VideoFrame

# FFmpeg gets an open file and no protocol, so neither a name nor a playlist can make it open anything else.
_NO_PROTOCOLS = {"protocol_whitelist": "none"}
_MOST_B_FRAMES = 16  # in a row that refer to a later frame


def require_pyav(purpose: str) -> None:
    if find_spec("av") is None:
        raise FreesamError(f"{purpose} needs an extra: pip install 'freesam[video]'")


class _DamageError(Exception):
    def __init__(self, kind: str, pts: int | None = None) -> None:
        self.kind, self.pts = kind, pts


class VideoStream:
    """A file's main video stream. Not for several threads at once."""

    def __init__(self, source: Path | bytes) -> None:
        self.name = "the video" if isinstance(source, bytes) else str(source)
        opened = ExitStack()
        self.close = weakref.finalize(self, opened.close)
        try:
            with prefixed(self.name):
                self._open(opened.enter_context(_file(source)), opened)
        except BaseException:
            self.close()
            raise

    def _open(self, file: BinaryIO, opened: ExitStack) -> None:
        require_pyav("reading a video file")
        import av
        from av.stream import Disposition

        self._flaw, self._bytes = first_flaw(file), file.seek(0, os.SEEK_END)
        if not self._bytes:
            raise FreesamError("not a video: the file is empty")
        file.seek(0)
        # Before PyAV 19, a tag that is not UTF-8 is an error by default.
        lenient: Any = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
        try:
            container = av.open(file, "r", container_options=_NO_PROTOCOLS, **lenient)
        except (av.FFmpegError, OSError) as error:
            file.seek(4)
            if file.read(4) == b"ftyp":
                raise FreesamError(
                    "the video is cut off or damaged: its index of frames is missing"
                ) from error
            raise FreesamError("not a video, or damaged at its start; playlists are not read") from error
        self._container = opened.enter_context(container)
        streams = [one for one in container.streams.video if not one.disposition & Disposition.attached_pic]
        if not streams:
            raise FreesamError("the file has no video stream")
        self._stream = max(streams, key=lambda one: bool(one.disposition & Disposition.default))
        if (codec := self._stream.codec_context) is None:
            raise FreesamError("PyAV has no decoder for the video's codec")
        # With more threads, damage in the last frames would go unreported.
        codec.thread_count = 1
        if codec.name == "hevc":  # it does not mark a frame that it could not decode
            codec.options = {"err_detect": "explode"}
        self.stated_length = self._stream.frames or None

    def frames(self, ahead: int = 0) -> Generator[Frame, None, None]:
        """Every frame once. Closes the file at the end. ahead: as for `open_video`."""
        import av

        stream, upright, start, time = self._stream, None, None, None
        unit, rate, aspect = stream.time_base, stream.guessed_rate, stream.sample_aspect_ratio or Fraction(1)
        assert unit is not None
        duration = usual = 1 / rate if rate else DEFAULT_DURATION
        decoded = prefetched(self.decoded(), ahead)
        try:
            for frame in decoded:
                if upright is None:
                    upright, start = Upright(frame), frame.pts
                    aspect = 1 / aspect if upright.is_transposed else aspect
                stated = Fraction(0) if frame.pts is None or start is None else (frame.pts - start) * unit
                # Raw streams have no timestamps, and those of joined recordings start again.
                time = stated if time is None or stated > time else time + duration
                duration = frame.duration * unit if frame.duration > 0 else usual
                yield Frame(upright(frame), time, duration, aspect)
        except av.FFmpegError as error:
            raise FreesamError(f"{self.name}: cannot convert its colours: {first_line(error)}") from error
        finally:
            decoded.close()
            self.close()

    def decoded(self) -> Iterator["VideoFrame"]:
        """The decoder's frames from the start. Raises FreesamError after the last one before any damage."""
        from av.video.frame import PictureType

        count, last = 0, None
        waiting: deque[VideoFrame] = deque()  # B-frames, which are sound only if the next other frame is
        try:
            for last in self._decode():
                waiting.append(last)
                while len(waiting) > (_MOST_B_FRAMES if last.pict_type == PictureType.B else 0):
                    count += 1
                    yield waiting.popleft()
        except _DamageError as damage:
            waiting.extend(self._held_back(last, damage.pts))
            while damage.kind == DAMAGED and waiting and waiting[-1].pict_type == PictureType.B:
                waiting.pop()
            yield from waiting
            count += len(waiting)
            where = f"after {count} frame{'s' * (count != 1)}" if count else "before its first frame"
            raise FreesamError(f"{self.name}: the video is {damage.kind} {where}") from damage.__cause__
        yield from waiting
        if last is None:
            raise FreesamError(f"{self.name}: the video has no frames")

    def decoded_from(self, pts: int) -> Iterator["VideoFrame"]:
        """Frames from a keyframe near `pts`, until the end or any damage. Seeking may overshoot, or fail."""
        import av

        with suppress(av.FFmpegError, _DamageError):
            self._container.seek(pts, stream=self._stream)
            yield from self._decode()

    def _decode(self) -> Iterator["VideoFrame"]:
        import av

        packet = None
        try:
            for packet in self._packets():
                yield from _sound(self._stream.decode(packet))
            if self._flaw or self._lacks_packets():
                raise _DamageError(self._flaw.kind if self._flaw else CUT_OFF)
            yield from _sound(self._stream.decode(None))
        except av.error.MemoryError:
            raise
        except (av.FFmpegError, OSError) as error:
            raise _DamageError(DAMAGED, None if packet is None else packet.pts) from error

    def _packets(self) -> Iterator["Packet"]:
        has_begun = False  # a recording may begin with frames that refer to a keyframe before it
        for packet in self._container.demux(self._stream):
            if self._flaw and (packet.pos or 0) >= self._flaw.position:
                raise _DamageError(self._flaw.kind, packet.pts)
            if packet.is_corrupt:
                is_last = (packet.pos or 0) + packet.size >= self._bytes
                raise _DamageError(CUT_OFF if is_last else DAMAGED, packet.pts)
            has_begun |= packet.is_keyframe
            if packet.size and has_begun:
                yield packet

    def _lacks_packets(self) -> bool:
        """Whether an MP4's index lists a frame beyond the end of the file."""
        entries = self._stream.index_entries
        return len(entries) > 0 and entries[-1].pos + entries[-1].size > self._bytes

    def _held_back(self, last: "VideoFrame | None", limit: int | None) -> Iterator["VideoFrame"]:
        """The sound frames that the decoder still holds. As frames are stored out of order, it may also hold
        some that come after a lost one."""
        import av

        with suppress(av.FFmpegError):
            for frame in self._stream.decode(None):
                if frame.is_corrupt or frame.pts is None or (limit is not None and frame.pts >= limit):
                    return
                if last is not None and (last.pts is None or frame.pts - last.pts > 1.5 * last.duration):
                    return
                yield (last := frame)


def _sound(frames: list["VideoFrame"]) -> Iterator["VideoFrame"]:
    for frame in frames:
        if frame.is_corrupt:
            raise _DamageError(DAMAGED, frame.pts)
        yield frame


def _file(source: Path | bytes) -> BinaryIO:
    if isinstance(source, bytes):
        return io.BytesIO(source)
    try:
        mode = os.stat(source).st_mode
        file = io.FileIO(source) if stat.S_ISREG(mode) else None  # opening a pipe would wait for a writer
    except (OSError, ValueError) as error:
        raise FreesamError(f"cannot read the video: {first_line(error)}") from error
    if file is None:
        raise FreesamError("not a video file, but a pipe or a device")
    file.name = "video"  # by its name, FFmpeg would take a .txt file for a film of its text
    return io.BufferedReader(file)
