"""The latency, throughput, masks and memory of `freesam serve`, over loopback.

    python -m models.speed.server --coco DIR

The server and each client are separate processes. A client uploads a JPEG, asks for --clicks masks of it one
at a time, and starts again. Each upload has its own comment, so that the server must embed it. Meanwhile one
more client clicks on an image of its own, 10 ms after each answer. Needs psutil, and a system that can fork.

Rows:
    alone       only that last client, without pauses
    uploads     the others, uploading as fast as they can and not clicking. This fills the store.
    paced       the others, at --rate uploads a second in all
    flat out    the others, without pauses. With `paced`, at least --requests requests.

Columns:
    ms          of every client's clicks, from sending a request to reading its reply
    wrong       replies that are errors, or masks that differ in any pixel from SamPredictor's
    MiB         before / after: the server's resident memory, and the memory in use on the whole GPU
"""

import math
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from multiprocessing.pool import Pool
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from pycocotools import mask as coco

import freesam
from models.harness import cli, measure
from models.harness.http_clients import Case, Client, Tally

COLUMNS = (
    "load:8 requests uploads_per_s:.0f median_ms:.2f p99_ms:.2f max_ms:6.1f wrong host_mib:11 gpu_mib:11"
)


def cases_of(files: list[Path], model: torch.nn.Module) -> list[Case]:
    """For each image a click, a box, a box with a click, and three clicks, with the library's masks."""
    predictor, random, cases = freesam.SamPredictor(model), np.random.default_rng(0), []
    for file in files:
        predictor.set_image(pixels := freesam.read_image(file))
        places = random.uniform(0, 1, (3, 2)) * pixels.shape[1::-1]
        points, box = places.tolist(), np.sort(places[1:], 0).ravel().tolist()
        prompts: list[dict[str, Any]] = [
            {"points": points[:1], "labels": [1]},
            {"box": box},
            {"box": box, "points": points[:1], "labels": [0]},
            {"points": points, "labels": [1, 1, 0]},
        ]
        clicks = []
        for prompt in prompts:
            given = prompt.get("points"), prompt.get("labels"), prompt.get("box")
            masks, scores, _ = predictor.predict(*given, multimask_output=prompt is prompts[0])
            best = np.asfortranarray(masks[scores.argmax()], np.uint8)
            clicks.append((prompt, coco.encode(best)["counts"].decode()))
        cases.append(Case(file, clicks))
    return cases


def run(pool: Pool, client: Client, clients: int, uploads: int, clicks: int, rate: float) -> cli.Row:
    """uploads: by all the clients together."""
    with tempfile.TemporaryDirectory() as folder:
        stop, start, each = Path(folder, "stop"), time.time() + 0.2, math.ceil(uploads / clients)
        probe = pool.apply_async(client.click, (0.01, stop if clicks else Path(folder)))
        plans = [(index, start + index / rate, clients / rate, each, clicks) for index in range(clients)]
        try:
            tallies = pool.starmap(client.label, plans, chunksize=1)
            seconds = time.time() - start
        finally:
            stop.touch()
        tallies.append(probe.get())
    return row_of(tallies) | {"uploads_per_s": clients * each / seconds}


def row_of(tallies: list[Tally]) -> cli.Row:
    row: cli.Row = {name: sum(getattr(one, name) for one in tallies) for name in ("requests", "wrong")}
    if times := [ms for one in tallies for ms in one.click_ms]:
        row |= zip(
            ("median_ms", "p99_ms", "max_ms"), np.percentile(times, (50, 99, 100)).tolist(), strict=True
        )
    return row


def measure_all(args: Namespace, pool: Pool, server: "subprocess.Popen[str]") -> int:
    def memory() -> tuple[int, int | None]:
        free, total = torch.cuda.mem_get_info() if args.device.type == "cuda" else (0, 0)
        return psutil.Process(server.pid).memory_info().rss >> 20, (total - free) >> 20 or None

    machine, name = measure.use_device(args.device), Path(args.model).name.removesuffix(".safetensors")
    files = sorted((args.coco / "images").glob("*.jpg"))[: args.limit]
    cases = cases_of(files, freesam.load(args.model, device=args.device))
    if server.stdout is None or not (port := re.search(r":(\d+)/", server.stdout.readline())):
        sys.exit("the server did not start")
    client, cycles = Client(int(port[1]), cases), math.ceil(args.requests / (1 + args.clicks))
    loads = {
        "alone": lambda: row_of([pool.apply(client.click, (0, None, args.requests // 20))]),
        "uploads": lambda: run(pool, client, args.clients, args.requests // 20, 0, math.inf),
        "paced": lambda: run(pool, client, args.clients, cycles // 4, args.clicks, args.rate),
        "flat out": lambda: run(pool, client, args.clients, cycles - cycles // 4, args.clicks, math.inf),
    }
    settings = {key: getattr(args, key) for key in ("clients", "clicks", "rate")}
    report = cli.Report(args, COLUMNS, machine=machine, model=name, **settings)
    report.start_table(f"{name}, {args.clients} clients, {args.clicks} clicks per upload, {machine}")
    for load, work in loads.items():
        row: cli.Row = {"load": load}
        with measure.recording_failure(row):
            before, found, after = memory(), work(), memory()
            host, gpu = map(list, zip(before, after, strict=True))
            row |= found | {"host_mib": host, "gpu_mib": gpu if all(gpu) else None}
        report.add(row)
    return report.exit_status or int(any(row["wrong"] for row in report.rows))


def main() -> int:
    parser = cli.parser(__doc__, "--coco", "--model", "--device", "--limit", "--json")
    parser.set_defaults(limit=60)
    parser.add_argument("--clients", type=int, default=16, metavar="N")
    parser.add_argument("--clicks", type=int, default=2, metavar="N", help="after each upload")
    parser.add_argument("--rate", type=float, default=105, metavar="N", help="uploads a second, when paced")
    parser.add_argument("--requests", type=int, default=10_000, metavar="N")
    args = parser.parse_args()
    command = [sys.executable, "-m", "freesam", "serve", "--port", "0"]
    command += ["--model", args.model, "--device", str(args.device)]
    environment = os.environ | {"FREESAM_TOKEN": ""}
    with (
        multiprocessing.get_context("fork").Pool(
            args.clients + 1
        ) as pool,  # before this process uses the GPU
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server,
    ):
        try:
            return measure_all(args, pool, server)
        finally:
            server.kill()


if __name__ == "__main__":
    sys.exit(main())
