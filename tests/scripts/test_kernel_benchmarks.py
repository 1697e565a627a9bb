"""The kernel benchmarks on tiny cases on the CPU: that they compare like with like, record and draw."""

import importlib
import json

import pytest
import torch
from PIL import Image
from places import ROOT


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "kernels")
    torch.manual_seed(0)
    return importlib.import_module


def tiny_run(script, name):
    bench = script(f"bench_{name}")
    if name == "attention":
        return bench, bench.measure([(32, 64), (48, 64), (32, 128)], "cpu")
    if name == "attention_rel":
        return bench, bench.measure({"tiny": bench.Case(2, 2, 3, 16, torch.float32, 0.5)}, "cpu", ["flex"])
    return bench, bench.measure({"tiny": (32, 64, 128)}, "cpu") if name == "int8" else bench.measure(128, 64)


@pytest.mark.parametrize(
    ("name", "contenders", "tolerance", "pictures"),
    [
        ("attention", {"freesam", "math", "flash"}, 4e-3, ["fwd_scan_D.png", "fwd_scan_N.png"]),
        ("attention_rel", {"freesam", "classic", "sdpa", "sdpa_prebuilt"}, 1e-5, ["attention_rel.png"]),
        ("int8", {"freesam", "cublas_fp16", "int_mm", "igemmlt"}, 1e-2, ["int8.png"]),
        ("cpu_linear", {"freesam", "torch_fp32", "torch_fp16", "torch_bf16"}, 5e-2, ["cpu_linear.png"]),
    ],
)
def test_a_benchmark_records_and_draws(name, contenders, tolerance, pictures, script, tmp_path, monkeypatch):
    bench, rows = tiny_run(script, name)
    script("contest").record(tmp_path / f"{name}.json", "cpu", bench.COLUMNS, rows)
    rows = [
        row for row in json.loads((tmp_path / f"{name}.json").read_text())["rows"] if "failure" not in row
    ]
    assert {row["contender"] for row in rows} >= contenders
    assert max(row["max_error"] for row in rows) < tolerance
    pytest.importorskip("matplotlib")
    monkeypatch.setattr("sys.argv", ["plots.py", str(tmp_path)])
    script("plots").main()
    assert sorted(path.name for path in tmp_path.glob("*.png")) == pictures
    with Image.open(tmp_path / pictures[0]) as picture:
        assert picture.convert("L").getextrema() == (0, 255)


def test_a_contender_that_fails_is_reported(script):
    row = script("contest").race("broken", lambda: torch.ones(2) @ torch.ones(3), torch.ones(1), 1)
    assert row["contender"] == "broken"
    assert row["failure"].startswith("RuntimeError")
