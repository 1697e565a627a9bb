"""The scripts in models/: the baselines compute what stock does, and the tables say what happened."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tiny import tiny_sam

CPU = torch.device("cpu")


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "models")
    with torch.no_grad():
        yield importlib.import_module


def error(value, reference):
    assert value.shape == reference.shape
    return float((value - reference).norm() / reference.norm())


def images(batch=2):
    return torch.randn(batch, 3, 128, 128, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("route", "bound"), [("stock-fp32", 1e-6), ("stock-fp16", 3e-3), ("transformers", 1e-5)]
)
def test_baselines_agree_with_stock(script, route, bound):
    if route == "transformers":
        pytest.importorskip("transformers")
    sam = tiny_sam()
    output = script("routes").build(route, sam, CPU)(images())
    assert output.dtype == torch.float32
    assert error(output, sam.image_encoder(images())) < bound


@pytest.mark.parametrize("overrides", [{}, {"embed_dim": 160}, {"window_size": 4}, {"window_size": 1}])
def test_folded_encoder_agrees_with_stock(script, overrides):
    encoder = tiny_sam(**overrides).image_encoder
    folded = script("baselines").FoldedEncoder(encoder)
    assert error(folded(folded.patches(images())), encoder(images())) < 1e-5


def test_folded_neck_survives_sums_beyond_fp16(script):
    encoder = tiny_sam().image_encoder
    encoder.pos_embed *= 5e4
    encoder.neck[0].weight *= 20
    folded = script("baselines").FoldedEncoder(encoder).half()
    assert error(folded(folded.patches(images()).half()).float(), encoder(images())) < 3e-3


@pytest.mark.parametrize("batch", [1, 2])
def test_blocks_share_two_compiled_graphs(script, batch):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    baselines = script("baselines")
    encoder = tiny_sam(depth=12, global_attn_indexes=(2, 11)).image_encoder
    folded = baselines.FoldedEncoder(encoder)
    output = folded(folded.patches(images(batch)), baselines.compile_blocks(backend))
    assert len(graphs) == 2
    assert error(output, encoder(images(batch))) < 1e-5


@pytest.mark.gpu
def test_compiled_baseline_agrees_with_stock(script):
    sam = tiny_sam()
    compiled = script("routes").build("compiled", sam, torch.device("cuda"))
    first, second = compiled(images().cuda()), compiled(-images().cuda())
    assert error(first.cpu(), sam.image_encoder(images())) < 3e-3
    assert error(second.cpu(), sam.image_encoder(-images())) < 3e-3


def test_a_failing_route_keeps_the_other_results(script):
    benchmark = script("benchmark")
    results = benchmark.compare("tiny", tiny_sam(), images(), ["compiled", "stock-fp16", "stock-fp32"], 2)
    fp32, fp16, compiled = results
    assert (fp32.speed, fp32.error, len(fp32.rounds_ms)) == (1, 0, 2)
    assert 0 < fp16.error < 3e-3
    assert compiled.ms is None
    assert "FAILED: ValueError: the compiled baseline needs a CUDA device" in benchmark.format_table(results)


@pytest.fixture
def coco(tmp_path):
    (tmp_path / "images").mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (48, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "images/a.png")
    outline = {"image_id": 2, "bbox": [4, 6, 20, 30], "segmentation": [[4, 6, 24, 6, 24, 36, 4, 36]]}
    document = {
        "images": [
            {"id": 1, "file_name": "unlabelled.png"},
            {"id": 2, "file_name": "a.png", "height": 48, "width": 64},
        ],
        "annotations": [outline | {"iscrowd": crowd} for crowd in (0, 1)],
    }
    (tmp_path / "instances.json").write_text(json.dumps(document))
    return tmp_path


@torch.no_grad()
def test_accuracy_skips_crowds_and_notices_a_wrong_encoder(script, coco):
    accuracy, sam = script("accuracy"), tiny_sam()
    samples = accuracy.read_samples(sam, coco)
    assert [sample.objects.boxes.tolist() for sample in samples if sample.objects] == [[[8, 12, 48, 72]]]

    references = [accuracy.segment(sam, sam.image_encoder, sample) for sample in samples]
    same = accuracy.score(samples, references, references)
    assert (same["worst_error"], same["worst_iou"]) == (0, 1)
    results = [accuracy.segment(sam, lambda x: -sam.image_encoder(x), sample) for sample in samples]
    negated = accuracy.score(samples, results, references)
    assert negated["mean_error"] == pytest.approx(2)
    assert negated["mean_iou"] < 1


def test_accuracy_scores_each_int8_recipe(script, coco, monkeypatch):
    accuracy, names = script("accuracy"), ["plain-w8a8", "llm-int8", "freesam-int8", "freesam-calibrated"]
    monkeypatch.setattr(accuracy.routes, "real_sam", lambda source: tiny_sam())
    # The script turns this off; monkeypatch puts it back afterwards.
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", torch.backends.cudnn.allow_tf32)
    folders = ["--coco", coco, "--others", coco / "images", "--calibration", coco / "images"]
    arguments = ["accuracy.py", *folders, "--json", coco / "out.json", "--routes", *names]
    monkeypatch.setattr("sys.argv", list(map(str, arguments)))
    assert accuracy.main() == 0
    stock, *rows = json.loads((coco / "out.json").read_text())["results"]
    assert stock["mean_error"] == 0 and [row["route"] for row in rows] == names
    assert all(0 < row[key] < 0.03 for row in rows for key in ("mean_error", "other_error"))
