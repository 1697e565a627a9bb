"""Small jobs on a loaded model, in the current folder."""

import os
from pathlib import Path

import numpy as np
from PIL import Image

import freesam

BOX = (4, 4, 30, 20)
# Each format's options, and a file that it writes for the image `a`.
FORMATS = {
    "png": ({"format": "png"}, "a/0.png"),
    "rle": ({"convert_to_rle": True}, "a.json"),
    "coco": ({"format": "coco"}, "annotations.json"),
    "yolo": ({"format": "yolo"}, "a.txt"),
    "labels": ({"format": "labels"}, "a.csv"),
    "embedding": (None, "a.safetensors"),
}


def save_image(path, seed=0):
    """All such BMP files have the same size and modification time."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    pixels = np.random.default_rng(seed).integers(0, 256, (3, 5, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    Image.fromarray(pixels).save(path)
    os.utime(path, (1_700_000_000, 1_700_000_000))


def run_job(sam, kind, images="in", output="out", **options):
    if kind == "embedding":
        return freesam.embed(images, output, model=sam, **options)
    prompts = {} if "prompts" in options else {"box": BOX}
    return freesam.segment(images, output, model=sam, **FORMATS[kind][0] | prompts | options)


def counts(report):
    return report.done, report.skipped, report.failed


def files_in(folder, *, records=False):
    found = (path for path in Path(folder).rglob("*") if path.is_file())
    kept = (path for path in found if records or ".freesam" not in path.parts)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in kept}


def write_later(path, content):
    """As a user would: later than the job, even by the file system's coarse clock."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    later = os.stat(path).st_mtime + 60
    os.utime(path, (later, later))


def flipped(content):
    """Other bytes of the same length."""
    return content[:-1] + bytes([content[-1] ^ 1])
