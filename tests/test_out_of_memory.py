"""Running out of memory names the setting to lower, and the error stays what programs catch today."""

import gc
import weakref

import numpy as np
import pytest
import torch
from serving import client_of
from tiny import decisive_sam
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app
from freesam.data import SAMPLE_IMAGE
from freesam.errors import FallbackWarning

IMAGE = freesam.read_image(SAMPLE_IMAGE)[::5, ::5]
DECODER = "freesam.models.decoder.network.run"
ENCODER = "freesam.models.sam.modules.FusedImageEncoder._encode"
LOADING = "freesam.models.sam.convert.convert_encoder"
LOOSE = {"points_per_side": 2, "pred_iou_thresh": 0.0, "stability_score_thresh": 0.0}


def raising(kind, message):
    def fail(*args, **kwargs):
        raise kind(message)

    return fail


FAILURES = {
    "cuda": raising(torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate 2.00 GiB."),
    "mps": raising(RuntimeError, "MPS backend out of memory (MPS allocated: 8.9 GiB)."),
    "mps buffer": raising(RuntimeError, "Invalid buffer size: 12.00 GiB"),
    "cpu": lambda *args, **kwargs: torch.empty(1 << 60, dtype=torch.uint8),
    "numpy": lambda *args, **kwargs: np.empty(1 << 60, np.uint8),
}


@pytest.fixture(scope="module")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint, device="cpu")


@pytest.fixture
def predictor(sam):
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(IMAGE)
    return predictor


def generate(predictor):
    return freesam.SamAutomaticMaskGenerator(predictor.model, **LOOSE).generate(IMAGE)


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize(
    ("place", "call", "advice"),
    [
        (ENCODER, lambda predictor: predictor.set_image(IMAGE), "use a smaller model"),
        ("freesam.kernels.cpu.Cpu.encoder_input", lambda p: p.set_image(IMAGE), "use a smaller image"),
        (DECODER, lambda predictor: predictor.predict(box=np.ones((3, 4))), "pass fewer prompts"),
        ("freesam.kernels.cpu.Cpu.enlarge", lambda p: p.predict_torch(None, None), "pass fewer prompts"),
        (ENCODER, lambda p: p.model.image_encoder(torch.zeros(2, 3, 128, 128)), "pass fewer images"),
        (ENCODER, generate, "use a smaller model"),
        (DECODER, generate, "lower points_per_batch"),
        ("freesam.segmentation.generators.to_mask", generate, "use output_mode='uncompressed_rle'"),
    ],
)
def test_the_error_keeps_its_class_and_words(monkeypatch, predictor, failure, place, call, advice):
    with pytest.raises((RuntimeError, MemoryError)) as bare:
        FAILURES[failure]()
    monkeypatch.setattr(place, FAILURES[failure])
    with pytest.raises(MemoryError if failure == "numpy" else bare.type) as caught:
        call(predictor)
    own, added = str(caught.value).split("\n")
    assert own == str(bare.value) and added.startswith(f"To need less memory, {advice}")


@pytest.mark.parametrize("place", [LOADING, "freesam.checkpoints.tensors._parse"])
def test_a_model_that_does_not_fit(monkeypatch, tiny_checkpoint, place):
    monkeypatch.setattr(place, FAILURES["cpu"])
    with pytest.raises(RuntimeError, match=r"can't allocate.*\n.*use a smaller model"):
        freesam.load(tiny_checkpoint, device="cpu")


def test_the_generators_fallback_names_its_setting_too():
    generator = freesam.SamAutomaticMaskGenerator(decisive_sam(), **LOOSE)
    generator.predictor.predict_torch = FAILURES["cuda"]
    with pytest.warns(FallbackWarning), pytest.raises(torch.OutOfMemoryError, match="lower points_per_batch"):
        generator.generate(IMAGE)


@pytest.mark.parametrize("failure", ["cuda", "numpy"])
def test_the_failed_calls_memory_is_free_for_a_retry(monkeypatch, predictor, failure):
    held = []

    def fail(*args, **kwargs):
        large = torch.ones(1)
        held.append(weakref.ref(large))
        FAILURES[failure]()

    monkeypatch.setattr(DECODER, fail)
    gc.disable()
    try:
        generate(predictor)
    except (torch.OutOfMemoryError, MemoryError):
        pass
    finally:
        alive = [tensor() is not None for tensor in held]
        gc.enable()
    assert alive == [False]


def run(line, checkpoint):
    arguments = [*line.split(), "--model", str(checkpoint), "--device", "cpu"]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.mark.parametrize("failure", ["cuda", "cpu"])
@pytest.mark.parametrize(
    ("place", "line", "advice"),
    [
        (DECODER, "segment -o out", "lower --points-per-batch"),
        (DECODER, "segment -o out --box 1,1,50,50", "use fewer prompts"),
        (ENCODER, "segment -o out", "use a smaller model"),
        (ENCODER, "segment -o out --box 1,1,50,50 --tile 64", "use a smaller model"),
        (ENCODER, "embed -o out", "use a smaller model"),
        (LOADING, "embed -o out", "use a smaller model"),
        (ENCODER, "check", "use a smaller model"),
        ("freesam.jobs.finishing.render", "segment -o out --box 1,1,50,50", "use a smaller image"),
    ],
)
def test_a_command_says_it_in_one_line(tmp_path, monkeypatch, tiny_checkpoint, failure, place, line, advice):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(place, FAILURES[failure])
    result = run(f"{line} {SAMPLE_IMAGE}", tiny_checkpoint)
    notices = "freesam: warning: ", "freesam: info: converting "
    [error] = [line for line in result.stderr.splitlines() if not line.startswith(notices)]
    assert result.exit_code == 1 and f"out of memory: {advice}" in error


@pytest.mark.parametrize(("failure", "status"), [("cuda", 507), ("mps", 507), ("cpu", 507), (None, 500)])
def test_the_demo_tells_it_from_a_bug(monkeypatch, sam, failure, status):
    monkeypatch.setattr(ENCODER, FAILURES.get(failure, raising(RuntimeError, "a bug")))
    response = client_of(sam).post("/sample")
    assert (response.status_code, "smaller" in response.json()["error"]) == (status, status == 507)


def test_other_errors_pass_unchanged(tmp_path, monkeypatch, predictor, tiny_checkpoint):
    monkeypatch.setattr(DECODER, raising(RuntimeError, "a bug"))
    with pytest.raises(RuntimeError, match=r"^a bug$"):
        generate(predictor)
    with pytest.raises(RuntimeError, match=r"^a bug$"):
        run(f"segment {SAMPLE_IMAGE} -o {tmp_path}", tiny_checkpoint)
