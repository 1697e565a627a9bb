"""`read_video` and `Frames`."""

import random
import socket
import sys
import wave
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from video_cases import number_of, numbered, packets_of, write_frames, write_video

import freesam
from freesam import FreesamError
from freesam.io.video import Frames, open_video, seeking, stream


def numbers(path):
    return [number_of(frame) for frame in freesam.read_video(path)]


def until_the_error(path, match):
    frames = []
    with pytest.raises(FreesamError, match=match) as caught:
        frames.extend(freesam.read_video(path))
    assert f"after {len(frames)} frame" in str(caught.value) and str(path) in str(caught.value)
    return frames


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".webm", ".mkv", ".avi", ".ts", ".h264"])
def test_every_frame_comes_once_and_in_any_order(tmp_path, monkeypatch, suffix):
    path = write_video(tmp_path / f"a{suffix}", 40)
    expected = list(freesam.read_video(path))
    assert list(map(number_of, expected)) == list(range(40))
    assert all(one.dtype == np.uint8 and one.flags.c_contiguous and one.flags.writeable for one in expected)
    monkeypatch.setattr(seeking, "_CACHE_BYTES", 30_000)
    for frames in Frames(path), Frames(path.read_bytes()):
        assert (len(frames), frames.size) == (40, (48, 64))
        for index in [*range(40), *range(-1, -41, -1), *random.Random(0).choices(range(40), k=40)]:
            assert np.array_equal(frames[index], expected[index])
        with pytest.raises(IndexError, match="no frame 40"):
            frames[40]


def test_a_tag_that_is_not_utf_8_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.mkv", 3, prepare=lambda stream: stream.metadata.update(title="cafe"))
    assert b"cafe" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"cafe", "café".encode("latin-1")))
    assert numbers(path) == [0, 1, 2]


def test_seeking_is_exact_where_frames_refer_across_a_keyframe(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", 40, options={"x264-params": "open-gop=1:b-adapt=0:scenecut=0"})
    monkeypatch.setattr(seeking, "_CACHE_BYTES", 0)
    frames, expected = Frames(path), list(freesam.read_video(path))
    assert all(np.array_equal(frames[index], expected[index]) for index in reversed(range(40)))


@pytest.mark.parametrize("order", [range(120), range(119, -1, -1)])
def test_neither_direction_decodes_a_frame_often(tmp_path, monkeypatch, order):
    monkeypatch.setattr(seeking, "_CACHE_BYTES", 150_000)
    frames, decoded, sound = Frames(write_video(tmp_path / "a.mp4", 120)), [], stream._sound
    monkeypatch.setattr(stream, "_sound", lambda found: decoded.extend(found) or sound(found))
    assert [number_of(frames[index]) for index in order] == list(order)
    assert len(decoded) < 150 and len(frames._video._cache) < 40


def test_a_folder_is_read_in_natural_order(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    folder = write_frames(tmp_path / "frames", 12, "frame_{}.png")
    (folder / "notes.txt").touch()
    (folder / ".hidden.png").touch()
    assert numbers(folder) == list(range(12))
    frames = Frames(folder)
    assert (len(frames), frames.size, number_of(frames[10])) == (12, (48, 64), 10)
    Image.new("RGB", (10, 20)).save(folder / "frame_3.png")
    with pytest.raises(FreesamError, match=r"frame_3.png: the frame is 10 x 20, but frame_0.png is 64 x 48"):
        numbers(folder)
    with pytest.raises(FreesamError, match=r"pip install 'freesam\[video\]'"):
        freesam.read_video(folder / "notes.txt")


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_the_display_matrix_is_applied(tmp_path, turns, mirrored):
    def prepare(stream):  # anticlockwise, and then the mirror
        stream.set_display_rotation(90 * turns, hflip=mirrored)

    plain = next(freesam.read_video(write_video(tmp_path / "plain.mp4", [numbered(5)])))
    path = write_video(tmp_path / "turned.mp4", [numbered(5)], prepare=prepare)
    expected = np.rot90(plain, turns)[:, :: -1 if mirrored else 1]
    assert np.array_equal(next(freesam.read_video(path)), expected)
    assert Frames(path).size == expected.shape[:2]


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv420p10le", "yuv444p"])
@pytest.mark.parametrize(("matrix", "tag"), [("itu709", 1), ("itu601", 6), ("bt2020", 9)])
@pytest.mark.parametrize("range_", [1, 2])
def test_colours_follow_the_files_matrix_and_range(tmp_path, pixels, matrix, tag, range_):
    def prepare(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = tag, range_

    colour = np.full((32, 32, 3), (30, 220, 60), np.uint8)
    how = {"pixels": pixels, "prepare": prepare, "dst_colorspace": matrix, "dst_color_range": range_}
    [frame] = freesam.read_video(write_video(tmp_path / "a.mp4", [colour], options={"qp": "0"}, **how))
    assert np.abs(frame.astype(int) - colour).max() <= 3


def test_odd_sizes_and_changes_of_size(tmp_path):
    odd = write_video(tmp_path / "odd.webm", [numbered(9, (45, 67))])
    assert [(one.shape, number_of(one)) for one in freesam.read_video(odd)] == [((45, 67, 3), 9)]
    parts = [[numbered(index, size) for index in range(3)] for size in ((48, 64), (96, 128))]
    joined = tmp_path / "joined.ts"
    joined.write_bytes(b"".join(write_video(tmp_path / "a.h264", part).read_bytes() for part in parts))
    frames = list(freesam.read_video(joined))
    assert [(one.shape, number_of(one)) for one in frames] == [((48, 64, 3), n) for n in (0, 1, 2) * 2]


@pytest.mark.parametrize("suffix", [".mp4", ".webm"])
def test_a_variable_frame_rate_keeps_its_frames_and_times(tmp_path, suffix):
    times = [0, 10, 20, 500, 533, 2000, 2001, 2100]
    frames = list(open_video(write_video(tmp_path / f"a{suffix}", 8, times=times))[0])
    assert [(number_of(one.pixels), one.time) for one in frames] == [
        (index, Fraction(time, 1000)) for index, time in enumerate(times)
    ]


@pytest.mark.parametrize("suffix", [".mp4", ".webm", ".mkv", ".avi"])
def test_a_cut_off_video_gives_the_frames_before_the_cut(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}", 30)
    whole, content, rng = list(freesam.read_video(path)), path.read_bytes(), random.Random(1)
    for count, (position, size) in list(enumerate(packets_of(path)))[6:]:
        for end in position, position + rng.randrange(1, size):
            path.write_bytes(content[:end])
            frames = until_the_error(path, "cut off")
            assert count - 4 <= len(frames) <= count and np.array_equal(frames, whole[: len(frames)])
    with pytest.warns(UserWarning, match="cut off after"):
        held = Frames(path)
    assert np.array_equal([held[index] for index in reversed(range(len(held)))], frames[::-1])


@pytest.mark.parametrize(
    ("suffix", "codec"), [(".mp4", None), (".mp4", "libx265"), (".webm", None), (".mkv", None)]
)
def test_a_damaged_video_gives_the_frames_before_the_damage(tmp_path, suffix, codec):
    path = write_video(tmp_path / f"a{suffix}", 40, codec=codec)
    whole, content, packets = list(freesam.read_video(path)), path.read_bytes(), packets_of(path)
    for count in range(8, 30, 3):
        start, end = packets[count][0], packets[count + 2][0]
        path.write_bytes(content[:start] + bytes(end - start) + content[end:])
        frames = until_the_error(path, "damaged")
        assert count - 6 <= len(frames) <= count and np.array_equal(frames, whole[: len(frames)])


def test_no_frame_is_given_that_refers_to_a_later_damaged_one(tmp_path):
    path = write_video(tmp_path / "a.mp4", 12)
    whole, content = list(freesam.read_video(path)), path.read_bytes()
    position, size = packets_of(path)[5]  # frame 8, which is stored before the three B-frames that need it
    path.write_bytes(content[: position + size // 2] + bytes(size - size // 2) + content[position + size :])
    assert np.array_equal(until_the_error(path, "damaged"), whole[:5])


def test_what_is_no_video_is_refused_at_once(tmp_path):
    with wave.open(str(tmp_path / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(1600))
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").write_text("some words\n" * 200)
    (tmp_path / "start.mp4").write_bytes(write_video(tmp_path / "a.mp4", 3).read_bytes()[:36])
    (tmp_path / "folder").mkdir()
    for name, cause in {
        "sound.wav": "no video stream",
        "empty.mp4": "the file is empty",
        "notes.txt": "not a video",
        "start.mp4": "cut off",
        "missing.mp4": "No such file",
        "folder": "holds no images",
    }.items():
        with pytest.raises(FreesamError, match=f"{name}: .*{cause}"):
            freesam.read_video(tmp_path / name)
    with pytest.raises(FreesamError, match="must be the path"):
        freesam.read_video(0)


def test_only_the_named_file_is_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "a.ts", 3)
    write_video(tmp_path / "concat:b.ts", 5)
    assert numbers("concat:b.ts") == list(range(5))
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.ts"
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for text in playlist.format(url), playlist.format("a.ts"), "ffconcat version 1.0\nfile a.ts\n":
            (tmp_path / "list.m3u8").write_text(text)
            with pytest.raises(FreesamError, match="playlists are not read"):
                numbers("list.m3u8")
        with pytest.raises(FreesamError, match="only local files"):
            numbers(url)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
