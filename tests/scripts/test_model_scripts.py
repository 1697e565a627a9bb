"""The scripts in models/: the baselines compute what stock does, and the tables say what happened."""

import importlib
import json
import subprocess
import sys
from argparse import Namespace

import numpy as np
import pytest
import torch
from PIL import Image
from places import ROOT
from tiny import tiny_sam
from tiny_sam3 import DETECTOR

from freesam.data import SAMPLE_IMAGE
from freesam.io.images import read_image

CPU = torch.device("cpu")


@pytest.fixture
def script():
    with torch.no_grad():
        yield lambda name: importlib.import_module(f"models.{name}")


@pytest.fixture
def table(script, capsys):
    def table(results):
        report = script("harness.cli").Report(Namespace(json=None), script("speed.encoder").COLUMNS)
        for result in results:
            report.add(vars(result))
        return capsys.readouterr().out

    return table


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
    output = script("harness.routes").build(route, sam, CPU)(images())
    assert output.dtype == torch.float32
    assert error(output, sam.image_encoder(images())) < bound


@pytest.mark.parametrize("overrides", [{}, {"embed_dim": 160}, {"window_size": 4}, {"window_size": 1}])
def test_folded_encoder_agrees_with_stock(script, overrides):
    encoder = tiny_sam(**overrides).image_encoder
    folded = script("peers.baselines").FoldedEncoder(encoder)
    assert error(folded(folded.patches(images())), encoder(images())) < 1e-5


def test_folded_neck_survives_sums_beyond_fp16(script):
    encoder = tiny_sam().image_encoder
    encoder.pos_embed *= 5e4
    encoder.neck[0].weight *= 20
    folded = script("peers.baselines").FoldedEncoder(encoder).half()
    assert error(folded(folded.patches(images()).half()).float(), encoder(images())) < 3e-3


@pytest.mark.parametrize("batch", [1, 2])
def test_blocks_share_two_compiled_graphs(script, batch):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    baselines = script("peers.baselines")
    encoder = tiny_sam(depth=12, global_attn_indexes=(2, 11)).image_encoder
    folded = baselines.FoldedEncoder(encoder)
    output = folded(folded.patches(images(batch)), baselines.compile_blocks(backend))
    assert len(graphs) == 2
    assert error(output, encoder(images(batch))) < 1e-5


@pytest.mark.gpu
def test_compiled_baseline_agrees_with_stock(script):
    sam = tiny_sam()
    compiled = script("harness.routes").build("compiled", sam, torch.device("cuda"))
    first, second = compiled(images().cuda()), compiled(-images().cuda())
    assert error(first.cpu(), sam.image_encoder(images())) < 3e-3
    assert error(second.cpu(), sam.image_encoder(-images())) < 3e-3


def test_a_failing_route_keeps_the_other_results(script, table):
    benchmark = script("speed.encoder")
    results = benchmark.compare("tiny", tiny_sam(), images(), ["compiled", "stock-fp16", "stock-fp32"], 2)
    fp32, fp16, compiled = results
    assert (fp32.speed, fp32.error, len(fp32.rounds_ms)) == (1, 0, 2)
    assert 0 < fp16.error < 3e-3
    assert compiled.ms is None
    assert "FAILED: ValueError: the compiled baseline needs a CUDA device" in table(results)


def require_peer(script, route):
    # Not importorskip: cpu_runtimes must turn off the packages' telemetry before they are imported.
    peer = script("peers.cpu_runtimes").PEERS[route]
    if peer.missing():
        pytest.skip("needs the extra `peers`")
    return peer


# Where the CPU has bf16, OpenVINO uses it. NNCF has one fixed scale for each tensor.
@pytest.mark.parametrize(
    ("route", "bound"), [("openvino", 0.02), ("openvino-int8", 0.1), ("onnxruntime-int8", 0.03)]
)
def test_peers_agree_with_stock_and_convert_once(script, route, bound, tmp_path, monkeypatch):
    peer, routes, sam = require_peer(script, route), script("harness.routes"), tiny_sam()
    photograph = read_image(SAMPLE_IMAGE)
    inputs = torch.cat([routes.encoder_input(sam, image) for image in (photograph, photograph[::-1].copy())])
    first = routes.build(route, sam, CPU, peer_cache=tmp_path)
    output = first(inputs)
    assert output.dtype == torch.float32
    assert error(output, sam.image_encoder(inputs)) < bound
    assert f"{torch.get_num_threads()} threads" in first.describe()

    monkeypatch.setattr(peer, "convert", lambda *_: pytest.fail("converted again"))
    second = routes.build(route, sam, CPU, peer_cache=tmp_path)
    assert torch.equal(second(inputs), output)
    assert first.saved_s == 0 < second.saved_s


def test_peer_cache_tells_models_apart_and_keeps_no_failed_conversion(script, tmp_path):
    class Recorder(script("peers.cpu_runtimes").Peer):
        packages = ("numpy",)

        def convert(self, folder):
            (folder / "model").touch()
            if len(self.calibration) > 1:
                raise MemoryError

        def open(self, folder, threads):
            return np.negative

    one, other = tiny_sam().image_encoder, tiny_sam(seed=1).image_encoder
    cases = [(one, [], 1), (one, [], 1), (other, [], 2), (one, [images(1)], 3), (one, [-images(1)], 4)]
    for encoder, calibration, entries in cases:
        assert torch.equal(Recorder(encoder, calibration, tmp_path)(images()), -images())
        assert len(list(tmp_path.iterdir())) == entries
    with pytest.raises(MemoryError):
        Recorder(one, images().split(1), tmp_path)(images())
    assert len(list(tmp_path.iterdir())) == 4


def test_a_missing_peer_is_named(script, table, monkeypatch, capsys):
    benchmark = script("speed.encoder")
    monkeypatch.setattr(benchmark.PEERS["openvino"], "packages", ("not_installed",))
    assert "openvino" not in benchmark.default_routes(CPU)
    assert "leaving out openvino" in capsys.readouterr().err
    results = benchmark.compare("tiny", tiny_sam(), images(), ["stock-fp32", "openvino"], 1)
    assert results[0].ms > 0
    assert "needs not_installed: pip install 'freesam[peers]'" in table(results)


def test_benchmark_takes_a_photograph_but_not_one_that_it_calibrates_on(
    script, tmp_path, monkeypatch, capsys
):
    benchmark = script("speed.encoder")
    monkeypatch.setattr(benchmark.routes, "real_sam", lambda source: tiny_sam())
    arguments = ["encoder.py", "--device", "cpu", "--weights", "tiny", "--image", str(SAMPLE_IMAGE)]
    arguments += ["--rounds", "1", "--json", str(tmp_path / "out.json"), "--routes"]
    monkeypatch.setattr("sys.argv", [*arguments, "stock-fp16"])
    assert benchmark.main() == 0
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["input"] == SAMPLE_IMAGE.name and 0 < report["results"][0]["error"] < 3e-3

    monkeypatch.setattr("sys.argv", [*arguments, "openvino-int8"])
    with pytest.raises(SystemExit):
        benchmark.main()
    assert "openvino-int8 is calibrated on" in capsys.readouterr().err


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
    accuracy, sam = script("accuracy.encoder"), tiny_sam()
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
    accuracy, names = (
        script("accuracy.encoder"),
        ["plain-w8a8", "llm-int8", "freesam-int8", "freesam-calibrated"],
    )
    monkeypatch.setattr(accuracy.routes, "real_sam", lambda source: tiny_sam())
    folders = ["--coco", coco, "--others", coco / "images", "--calibration", coco / "images"]
    arguments = ["encoder.py", *folders, "--json", coco / "out.json", "--routes", *names]
    monkeypatch.setattr("sys.argv", list(map(str, arguments)))
    assert accuracy.main() == 0
    stock, *rows = json.loads((coco / "out.json").read_text())["results"]
    assert stock["mean_error"] == 0 and [row["route"] for row in rows] == names
    assert all(0 < row[key] < 0.03 for row in rows for key in ("mean_error", "other_error"))


def test_the_order_rotates_between_rounds(script):
    interleaved = script("harness.measure").interleaved
    assert "".join(name for _, name in interleaved(list("abc"), 4)) == "abcbcacababc"
    assert list(interleaved(["a", "b"], 2)) == [(0, "a"), (0, "b"), (1, "b"), (1, "a")]


def test_merging_keeps_other_rows_and_refuses_another_machine(script, tmp_path):
    file = tmp_path / "out.json"

    def save(merge, machine="one", **times):
        args = Namespace(json=file, merge=merge)
        report = script("harness.cli").Report(args, "route ms", ["route"], machine=machine, size=(4, 3))
        for route, ms in times.items():
            report.add({"route": route, "ms": ms})
        return [(row["route"], row["ms"]) for row in json.loads(file.read_text())["results"]]

    assert save(True, a=1, b=2) == [("a", 1), ("b", 2)]
    assert save(True, b=3, c=4) == [("a", 1), ("b", 3), ("c", 4)]
    with pytest.raises(SystemExit, match="its machine is one, not another"):
        save(True, "another", a=5)
    assert save(False, "another", a=5) == [("a", 5)]


def test_scripts_that_measure_a_new_process_do_not_import_torch():
    code = "import sys, models.speed.startup; assert 'freesam' not in sys.modules; "
    code += "import models.speed.cpu_memory; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_a_script_runs_on_an_imitated_gpu():
    command = [sys.executable, "kernels/imitate.py", "t4", "-m", "models.speed.encoder", "--help"]
    assert "--routes" in subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("model", "config"),
    [("dinov3_vit_l", {"image_size": 32, "hidden_size": 64, "num_hidden_layers": 1}), ("sam3", DETECTOR)],
)
def test_the_vit_benchmark(script, monkeypatch, tmp_path, model, config):
    monkeypatch.setattr(torch.nn.Module, "compile", lambda *args, **options: None)  # which takes a minute
    words = ["--model", model, "--config", json.dumps(config), "--batch", "2", "--rounds", "1"]
    monkeypatch.setattr(sys, "argv", ["timm_vit", *words, "--device", "cpu", "--json", str(tmp_path / "out")])
    assert script("speed.timm_vit").main() == 0
    results = {row["route"]: row for row in json.loads((tmp_path / "out").read_text())["results"]}
    assert 0 < results.pop("freesam-int8")["error"] < 0.03
    assert all(row["error"] < 1e-5 for row in results.values())
    assert results["stock" if model == "sam3" else "compiled"]["speed"] == 1
