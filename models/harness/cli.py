"""The common options, Markdown tables and JSON result files.

Importing this module must not import torch or freesam: that would distort the startup and CPU memory figures.
"""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

OPTIONS: dict[str, dict[str, Any]] = {
    "--coco": {"type": Path, "required": True, "metavar": "DIR", "help": "holds images/ and instances.json"},
    "--model": {"default": "vit_b", "metavar": "SOURCE", "help": "a model name or a file"},
    "--limit": {"type": int, "metavar": "N", "help": "prompt only the first N COCO images"},
    "--points-per-side": {"type": int, "default": 32, "metavar": "N", "help": "for automatic masks"},
    "--boxes": {
        "nargs": "+",
        "required": True,
        "metavar": "X0,Y0,X1,Y1",
        "type": lambda text: list(map(float, text.split(","))),
    },
    "--json": {"type": Path, "metavar": "FILE", "help": "write the results to this file"},
    "--merge": {"action": "store_true", "help": "keep the rows of --json that this run does not measure"},
}


def parser(description: str | None, *common: str) -> argparse.ArgumentParser:
    """A parser with the named common options: any of OPTIONS, and --device."""
    result = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    for name in common:
        result.add_argument(name, **(_device_option() if name == "--device" else OPTIONS[name]))
    return result


def _device_option() -> dict[str, Any]:
    import torch

    return {"type": torch.device, "default": "cuda" if torch.cuda.is_available() else "cpu"}


def print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_header(caption: str, titles: Sequence[str]) -> None:
    print(f"\n{caption}\n")
    print_row(*titles)
    print_row(*("-" * len(title) for title in titles))


class Report:
    """Prints each row and saves it to --json at once, so that an interrupted run keeps what it measured.

    columns: the fields to print, each with an optional format, as in "route:16 ms:9.2f".
    key: the fields that identify a row, for --merge.
    setup: the machine and the settings, which head the file.
    """

    def __init__(self, args: argparse.Namespace, columns: str, key: Sequence[str] = (), **setup: Any) -> None:
        self.formats = {name: spec for name, _, spec in (one.partition(":") for one in columns.split())}
        self.file, self.key, self.setup, self.exit_status = args.json, key, setup, 0
        self.rows: list[Row] = []
        if key and args.merge and self.file and self.file.exists():
            saved = json.loads(self.file.read_text())
            self.rows = saved.pop("results")
            for name, value in saved.items():
                if json.dumps(value) != json.dumps(setup.get(name)):
                    sys.exit(f"cannot merge into {self.file}: its {name} is {value}, not {setup.get(name)}")

    def start_table(self, caption: str) -> None:
        print_header(caption, [self._title(name) for name in self.formats])

    def add(self, row: Row) -> None:
        cells = [self._cell(name, row.get(name)) for name in self.formats]
        if row.get("failure"):
            self.exit_status = 1
            cells = [" | ".join(cells).rstrip("|- "), f"FAILED: {row['failure']}"]
        print_row(*cells)
        kept = [old for old in self.rows if not self.key or any(old[name] != row[name] for name in self.key)]
        self.rows = [*kept, row]
        if self.file:
            self.file.write_text(json.dumps(self.setup | {"results": self.rows}, indent=1) + "\n")

    def _title(self, name: str) -> str:
        width = int(self.formats[name].partition(".")[0] or 0)
        return name.replace("_", " ").replace("mib", "MiB").replace("iou", "IoU").ljust(width)

    def _cell(self, name: str, value: Any) -> str:
        value = " / ".join(map(str, value)) if isinstance(value, list) else value
        return ("-" if value is None else format(value, self.formats[name])).rjust(len(self._title(name)))
