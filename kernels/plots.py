"""Draw the plots of the kernel benchmarks from their JSON records, next to them. Needs no GPU and no torch.

python kernels/plots.py [FOLDER]
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Row = dict[str, Any]

TITLES = {
    "attention_rel": "Attention with a relative-position bias",
    "int8": "Matmuls of a ViT-H block",
    "cpu_linear": "One row through a linear layer",
}
MEASURES = {
    "tflops": ("TFLOP/s", "linear"),
    "peak_mib": ("peak memory beyond the inputs, MiB", "log"),
    "max_error": ("largest difference from fp32 math", "log"),
}
SCANNED_LENGTH = 4096


def _read(path: Path) -> tuple[str, list[Row], dict[str, str]]:
    """The machine, the rows, and each contender's colour."""
    record = json.loads(path.read_text())
    machine, rows = record["machine"], record["rows"]
    colours = {name: f"C{i}" for i, name in enumerate(dict.fromkeys(row["contender"] for row in rows))}
    return f"{machine['device']}, torch {machine['torch']}", rows, colours


def _scan(path: Path, title: str, axis: str, panels: dict[str, list[Row]], colours: dict[str, str]) -> None:
    columns = [(label, rows, causal) for label, rows in panels.items() for causal in (False, True)]
    figure = Figure(figsize=(max(10, 4 * len(columns)), 9), layout="constrained")
    grid = figure.subplots(len(MEASURES), len(columns), sharex=True, sharey="row", squeeze=False)
    for (label, rows, causal), column in zip(columns, grid.T, strict=True):
        for axes, (measure, (_, scale)) in zip(column, MEASURES.items(), strict=True):
            for name, colour in colours.items():
                mine = [row for row in rows if row["contender"] == name and row["causal"] == causal]
                # A case that a contender cannot run is a gap in its line.
                points = sorted((row[axis], row.get(measure, float("nan"))) for row in mine)
                marker = "o" if name == "freesam" else "."
                axes.plot([x for x, _ in points], [y for _, y in points], marker=marker, c=colour, label=name)
            axes.set_yscale(scale)
            axes.grid(alpha=0.3)
        column[0].set_title(label + (", causal" if causal else ""))
        column[-1].set_xlabel(axis)
    for axes, (text, _) in zip(grid[:, 0], MEASURES.values(), strict=True):
        axes.set_ylabel(text)
    grid[0, 0].set_ylim(bottom=0)
    grid[0, 0].legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=90)


def draw_scans(folder: Path) -> None:
    machine, rows, colours = _read(folder / "attention.json")
    title = f"Attention, fp16, batch 1, 24 heads: {machine}"
    by_size = {f"D = {size}": [row for row in rows if row["D"] == size] for size in (64, 128)}
    _scan(folder / "fwd_scan_N.png", title, "N", by_size, colours)
    one_length = {f"N = {SCANNED_LENGTH}": [row for row in rows if row["N"] == SCANNED_LENGTH]}
    _scan(folder / "fwd_scan_D.png", title, "D", one_length, colours)


def draw_bars(folder: Path, name: str) -> None:
    machine, rows, colours = _read(folder / f"{name}.json")
    cases = list(dict.fromkeys(row["case"] for row in rows))
    figure = Figure(figsize=(max(7, 3.2 * len(cases)), 3), layout="constrained")
    for axes, case in zip(figure.subplots(1, len(cases), squeeze=False)[0], cases, strict=True):
        mine = [row for row in rows if row["case"] == case]
        names = [row["contender"] for row in mine]
        bars = axes.barh(names, [row.get("us", 0) for row in mine], color=[colours[name] for name in names])
        axes.bar_label(bars, [f"{row['us']:.0f}" if "us" in row else "failed" for row in mine], padding=2)
        axes.set(title=case, xlabel="µs per call")
        axes.margins(x=0.25)
        axes.invert_yaxis()
    figure.suptitle(f"{TITLES[name]}: {machine}")
    figure.savefig(folder / f"{name}.png", dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).with_name("results"))
    folder = parser.parse_args().folder
    found = {path.stem for path in folder.glob("*.json")} & {"attention", *TITLES}
    if not found:
        parser.error(f"{folder} holds no benchmark results")
    if "attention" in found:
        draw_scans(folder)
    for name in found - {"attention"}:
        draw_bars(folder, name)


if __name__ == "__main__":
    main()
