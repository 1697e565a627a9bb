"""A job's videos, and the names of their results."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from freesam.errors import FreesamError, SettingError, first_line
from freesam.io.video.folders import is_frame_name, natural_key
from freesam.io.walking import walk
from freesam.jobs.inputs.index import Index
from freesam.jobs.inputs.listing import claim_name, stem_of
from freesam.jobs.records import FOLDER
from freesam.jobs.report import JobReport, log, note_error
from freesam.jobs.work import Video

_SUFFIXES = frozenset(
    """.3g2 .3gp .asf .avi .dv .flv .h264 .h265 .hevc .ivf .m2ts .m4v .mjpeg .mkv .mov .mp4 .mpeg .mpg .mts
    .mxf .ogv .qt .ts .vob .webm .wmv .y4m""".split()  # noqa: SIM905
)


def list_videos(inputs: list[Path], output: Path, report: JobReport) -> list[Video]:
    found: dict[str, tuple[Path, str]] = {}
    for given in inputs:
        for path, inside in _search(given, output, report) if os.path.isdir(given) else [(given, given.name)]:
            found.setdefault(os.path.abspath(path), (path, inside))
    videos = []
    with closing(Index()) as names:
        for number, (path, inside) in enumerate(found.values(), 1):
            name = claim_name(names, stem_of(inside, strip=not os.path.isdir(path)), own=False)
            videos.append(Video(path, name, inside, number))
    folders = {
        os.path.realpath(path): path
        for path in (*inputs, *(one.path for one in videos))
        if os.path.isdir(path)
    }
    for place in (output, *(output / video.name for video in videos)):
        if folder := folders.get(os.path.realpath(place)):
            raise SettingError(f"results in {folder} would be taken for frames: choose another output folder")
    return videos


def _is_video_name(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _SUFFIXES


def _search(folder: Path, output: Path, report: JobReport) -> Iterator[tuple[Path, str]]:
    """The video files, and the folders that hold images and no video file, each with its path in `folder`."""
    real_output, files, images = os.path.realpath(output), list[str](), dict[str, int]()

    def is_output(path: str) -> bool:
        return os.path.lexists(os.path.join(path, FOLDER)) or os.path.realpath(path) == real_output

    for inside, error in walk(folder, lambda path: True, is_output):
        parent, name = posixpath.split(inside)
        if error is not None:
            note_error(report, f"cannot read {folder / inside}: {first_line(error)}")
        elif _is_video_name(name):
            files.append(inside)
        elif is_frame_name(name):
            images[parent] = images.get(parent, 0) + 1
    for parent in sorted(images.keys() & set(map(posixpath.dirname, files))):
        count = images.pop(parent)
        log.warning("left out %d image%s beside the videos in %s", count, "s" * (count > 1), folder / parent)
    if not files and not images:
        raise FreesamError(f"{folder}: the folder holds no videos and no frames")
    for inside in sorted([*files, *images], key=lambda inside: [*map(natural_key, inside.split("/"))]):
        yield folder / inside, inside or os.path.basename(os.path.abspath(folder))
