"""The speed and the memory of `Tracker` and of `freesam track` over a long video, decoding included.

    python -m models.speed.long_video clip.mp4 --boxes 143,134,294,407 --model sam2.1_hiera_base_plus

The clip is played back and forth into an H.264 file of --frames frames. The job writes DAVIS pictures and the
overlay. Needs PyAV and psutil.

Columns:
    frames/s    from the tenth of the frames to the end, when the job has written its last file
    MiB         at the tenth of the frames / at the last: what torch reserves on the GPU, and resident memory
"""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import av
import psutil
import torch

import freesam
from models.harness import cli, measure

COLUMNS = "route:7 objects frames_per_s:.0f gpu_mib:11 host_mib:11"


def lengthen(clip: Path, count: int, path: Path) -> None:
    frames = [
        av.VideoFrame.from_ndarray(x, "rgb24").reformat(format="yuv420p") for x in freesam.read_video(clip)
    ]
    with av.open(path, "w") as file:
        stream = file.add_stream(
            "h264", 30, {"preset": "veryfast"}, width=frames[0].width, height=frames[0].height
        )
        assert isinstance(stream, av.VideoStream)
        for number, frame in zip(range(count), itertools.cycle(frames + frames[-2:0:-1])):
            frame.pts = number
            file.mux(stream.encode(frame))
        file.mux(stream.encode())


def run(route: str, model: torch.nn.Module, video: Path, boxes: list[list[float]], count: int) -> cli.Row:
    samples = []

    def sample(_: object, done: int, total: object = None) -> None:
        if done in (count // 10, count):
            sizes = torch.cuda.memory_reserved(), psutil.Process().memory_info().rss
            samples.append((time.perf_counter(), *(size >> 20 for size in sizes)))

    if route == "Tracker":
        prompts = {0: {name: {"box": box} for name, box in enumerate(boxes)}}
        for done, masks in enumerate(freesam.Tracker(model).track(freesam.read_video(video), prompts), 1):
            sample(masks, done)
    elif freesam.track(
        video, video.parent / str(len(boxes)), model=model, box=boxes, overwrite=True, frame_progress=sample
    ).failed:
        raise RuntimeError("the job failed")
    (start, _), gpu, host = zip(*samples, strict=True)
    rate = (count - count // 10) / (time.perf_counter() - start)
    return {"frames_per_s": rate, "gpu_mib": list(gpu), "host_mib": list(host)}


def main() -> int:
    parser = cli.parser(__doc__, "--model", "--device", "--json", "--boxes")
    parser.set_defaults(model="sam2.1_hiera_base_plus")
    parser.add_argument("video", type=Path)
    parser.add_argument("--frames", type=int, default=3000)
    args = parser.parse_args()
    machine, name = measure.use_device(args.device), Path(args.model).name.removesuffix(".safetensors")
    report = cli.Report(args, COLUMNS, machine=machine, model=name, frames=args.frames)
    model = freesam.load(args.model, device=args.device)
    with tempfile.TemporaryDirectory() as folder:
        lengthen(args.video, args.frames, video := Path(folder, "long.mp4"))
        first = itertools.islice(freesam.read_video(video), 2)
        list(freesam.Tracker(model).track(first, {0: {0: {"box": args.boxes[0]}}}))  # compiles
        report.start_table(f"{name}, {args.frames} frames, {machine}")
        cases = list(dict.fromkeys([("job", 1), ("job", len(args.boxes)), ("Tracker", len(args.boxes))]))
        for _, (route, objects) in measure.interleaved(cases, 1):
            row: cli.Row = {"route": route, "objects": objects}
            with measure.recording_failure(row):
                row |= run(route, model, video, args.boxes[:objects], args.frames)
            report.add(row)
    return report.exit_status


if __name__ == "__main__":
    sys.exit(main())
