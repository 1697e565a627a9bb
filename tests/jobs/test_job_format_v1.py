"""A job's record in format version 1 must resume in every later release. Never change these texts."""

import os
from pathlib import Path

from freesam.jobs.ledger import Ledger
from freesam.jobs.runner import describe
from freesam.jobs.work import Item, Settings
from freesam.masks.records import Prompt

FILES = {
    "in/a.jpg": ("image"),
    "out/.freesam/done/ca/978112ca1bbdcafac231b39a23dc4d.json": (
        '{"name": "a", "source": "/data/in/a.jpg", "stamp": "06f16d776d6f190d5ae1401ad0490cf8", '
        '"files": {"a.txt": 13}, "summary": "1 mask", "part": "", "errors": [], "warnings": ["a '
        'warning"]}'
    ),
    "out/.freesam/job.json": (
        '{"version": 1, "casual": false, "settings": {"format": "yolo", "model": "facebook/sam-vit-'
        'base", "precision": "int8", "polygons": false, "overlay": false, "bands": null, "tile": '
        'null, "tile_overlap": null, "page": null, "prompts": "boxes.csv"}}'
    ),
    "out/a.txt": ("0 0 0 1 0 1 1"),
}


def test_a_finished_image_is_recalled(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    os.utime("in/a.jpg", (1, 1))
    settings = describe(Settings("yolo"), [Path("in")], Path("boxes.csv"), None)
    ledger = Ledger(Path("out"), settings, replace_existing=False, overwrite=False)
    outcome = ledger.recall(Item(Path("in/a.jpg"), "a", "a.jpg", 1, (Prompt((1.0, 2.0, 3.0, 4.0), id=7),)))
    ledger.close()
    assert (outcome.summary, outcome.warnings) == ("1 mask", ("a warning",))
