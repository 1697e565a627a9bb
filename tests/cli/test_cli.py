import csv
import json
import shutil
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from typer.main import get_command
from typer.testing import CliRunner

import freesam
import freesam.loader
from freesam.cli.main import app
from freesam.data import SAMPLE_IMAGE
from freesam.errors import FallbackWarning
from freesam.models.sam.family import SamFamily
from freesam.segmentation.settings import AutomaticSettings

TINY = "--model tiny.pth --device cpu"


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch, tiny_checkpoint):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLE_IMAGE, "a.jpg")
    shutil.copy(tiny_checkpoint, "tiny.pth")
    Path("text.jpg").write_text("not a picture")


def run(line):
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


def mask(path):
    with Image.open(path) as image:
        return np.asarray(image) == 255


def metadata(folder):
    return list(csv.DictReader(Path(folder, "metadata.csv").read_text().splitlines()))


def after_conversion(monkeypatch, action):
    """Call `action` on each int8 model that is loaded from now on."""
    convert = SamFamily.convert

    def convert_and_act(sam, **options):
        sam = convert(sam, **options)
        if options["precision"] == "int8":
            action(sam)
        return sam

    monkeypatch.setattr(SamFamily, "convert", staticmethod(convert_and_act))


def generator_with(monkeypatch, **settings):
    """Other defaults for the mask generator: the whole grid of points would take seconds."""
    with_grid = AutomaticSettings.with_grid
    monkeypatch.setattr(
        AutomaticSettings,
        "with_grid",
        lambda *grid, **rest: with_grid(*grid, **rest) if grid else with_grid(**settings | rest),
    )
    return partial(freesam.SamAutomaticMaskGenerator, **settings)


def test_no_prompt_finds_every_object(monkeypatch):
    generator = generator_with(monkeypatch, points_per_side=2, box_nms_thresh=1.0)
    result = run(f"segment a.jpg -o out {TINY}")
    records = generator(freesam.load("tiny.pth", device="cpu")).generate(freesam.read_image("a.jpg"))
    assert (result.exit_code, result.stdout) == (0, f"a.jpg: {len(records)} masks in {Path('out/a')}\n")
    assert len(records) > 1
    for record, row in zip(records, metadata("out/a"), strict=True):
        np.testing.assert_array_equal(mask(f"out/a/{row['id']}.png"), record["segmentation"])
        assert [float(row["point_input_x"]), float(row["point_input_y"])] == record["point_coords"][0]
    assert freesam.read_image("out/a/overlay.jpg").shape == (400, 600, 3)


def test_finding_no_object_is_a_success(monkeypatch):
    generator_with(monkeypatch, points_per_side=2, pred_iou_thresh=99)
    result = run(f"segment a.jpg -o out {TINY}")
    assert (result.exit_code, metadata("out/a")) == (0, [])


def test_embed_skips_bad_images_and_replaces_no_model():
    Image.new("RGB", (30, 20)).save("a.png")
    shutil.copy("a.png", "model.png")
    predictor = freesam.SamPredictor(freesam.load("tiny.pth", device="cpu"))
    Path("out").mkdir()
    freesam.save(predictor.model, "out/model.safetensors")
    result = run(f"embed text.jpg a.jpg model.png a.png -o out {TINY}")
    assert (result.exit_code, len(result.stdout.splitlines())) == (1, 2)
    assert [line.split(": ")[2] for line in result.stderr.splitlines()] == ["text.jpg", "model.png"]
    stored = freesam.SamPredictor(freesam.load("out/model.safetensors", device="cpu"))
    for image, name in [("a.jpg", "a"), ("a.png", "a-2")]:
        predictor.set_image(image)
        freesam.load_embedding(stored, f"out/{name}.safetensors")
        assert torch.equal(stored.features, predictor.features)
        assert stored.original_size == predictor.original_size


def test_each_box_gives_a_mask_and_so_do_the_points():
    result = run(f"segment a.jpg -o out --box 9,9,99,99 --box -5,0,700,50 --point 5,6,0 --point 70,80 {TINY}")
    assert (result.exit_code, result.stdout) == (0, f"a.jpg: 3 masks in {Path('out/a')}\n")
    predictor = freesam.SamPredictor(freesam.load("tiny.pth", device="cpu"))
    predictor.set_image("a.jpg")
    prompts = [
        {"box": [9, 9, 99, 99]},
        {"box": [-5, 0, 700, 50]},
        {"point_coords": [[5, 6], [70, 80]], "point_labels": [0, 1]},
    ]
    for prompt, row in zip(prompts, metadata("out/a"), strict=True):
        masks, scores, _ = predictor.predict(**prompt, multimask_output=False)
        np.testing.assert_array_equal(mask(f"out/a/{row['id']}.png"), masks[0])
        assert (int(row["area"]), float(row["predicted_iou"])) == (masks.sum(), scores[0])
    assert [row["point_input_x"] for row in metadata("out/a")] == ["", "", "70.0"]
    assert freesam.read_image("out/a/overlay.jpg").shape == (400, 600, 3)


def test_one_point_gives_the_best_of_three():
    assert run(f"segment a.jpg -o out --point 70,80 --precision fp32 {TINY}").exit_code == 0
    predictor = freesam.SamPredictor(freesam.load("tiny.pth", device="cpu", precision="fp32"))
    predictor.set_image("a.jpg")
    masks, scores, _ = predictor.predict([[70, 80]], [1])
    np.testing.assert_array_equal(mask("out/a/0.png"), masks[scores.argmax()])


def test_bad_images_are_skipped_and_equal_stems_kept_apart():
    Image.new("RGB", (30, 20)).save("a.png")
    Image.new("RGB", (3000, 2)).save("thin.png")
    result = run(f"segment text.jpg a.jpg thin.png a.png -o out --point 1,1 {TINY}")
    assert result.exit_code == 1
    first, converting, last = (line.split(": ")[2] for line in result.stderr.splitlines())
    assert (first, last) == ("text.jpg", "thin.png") and converting.startswith("converting")
    assert (mask("out/a/0.png").shape, mask("out/a-2/0.png").shape) == ((400, 600), (20, 30))


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("segment absent.jpg -o out --point 1,1", 1, "absent.jpg: cannot read the image: No such file"),
        ("segment text.jpg -o out --point 1,1", 1, "text.jpg: not an image"),
        ("segment a.jpg -o out --point 600,1", 1, "a.jpg: point 600,1 is outside the image"),
        ("segment a.jpg -o out --point -1,1", 1, "point -1,1 is outside"),
        ("segment a.jpg -o out --box 0,400,9,500", 1, "box 0,400,9,500 is outside"),
        ("segment a.jpg -o out --point 1,1 --model vit_x", 2, "unknown model 'vit_x'"),
        ("segment a.jpg -o out --point 1,1 --model absent.pth", 2, "absent.pth: no such checkpoint"),
        ("segment a.jpg -o out --point 1,1 --precision int4", 2, "unknown precision"),
        ("segment a.jpg -o out --point 1,1 --device gpu", 2, "unknown device"),
        ("segment a.jpg -o text.jpg/out --point 1,1", 2, "text.jpg is not a writable folder"),
        ("segment text.jpg -o out", 1, "text.jpg: not an image"),
        ("embed text.jpg -o out", 1, "text.jpg: not an image"),
        ("embed a.jpg -o text.jpg", 2, "text.jpg is not a writable folder"),
        ("embed a.jpg -o out --model vit_x", 2, "unknown model 'vit_x'"),
        ("embed a.jpg -o out --precision int4", 2, "unknown precision"),
        ("segment a.jpg -o out --point 1,nan", 2, "--point takes X,Y"),
        ("segment a.jpg -o out --point 1,1,2", 2, "--point takes X,Y"),
        ("segment a.jpg -o out --point 1,1,0", 2, "must have label 1"),
        ("segment a.jpg -o out --box 9,9,1,1", 2, "X0 < X1"),
        ("check a.jpg absent.jpg", 1, "absent.jpg"),
        ("check --model vit_x", 2, "unknown model"),
        ("info --device cuda:99", 2, "not available"),
    ],
)
def test_a_mistake_gives_one_line_before_any_model_is_loaded(monkeypatch, line, status, message):
    monkeypatch.setattr(freesam.loader, "locate", lambda source: pytest.fail("went on to load the model"))
    result = run(line)
    assert (result.exit_code, result.stdout) == (status, "")
    [error] = result.stderr.splitlines()
    assert error.startswith("freesam: error: ") and message in error
    assert not Path("out").exists()


def test_a_file_that_is_no_checkpoint_gives_one_line():
    result = run("segment a.jpg -o out --point 1,1 --model text.jpg")
    [error] = result.stderr.splitlines()
    assert result.exit_code == 1 and "neither a safetensors nor a PyTorch file" in error


@pytest.mark.parametrize("prompt", ["--point 1,1", ""])
def test_a_model_that_gives_nan_writes_no_masks(monkeypatch, prompt):
    generator_with(monkeypatch, points_per_side=2)
    after_conversion(monkeypatch, lambda sam: sam.mask_decoder.mask_tokens.weight.data.fill_(torch.nan))
    result = run(f"segment a.jpg -o out {prompt} {TINY}")
    assert result.exit_code == 1 and "NaN" in result.stderr
    assert not Path("out").exists()


def test_a_warning_is_one_line(monkeypatch):
    after_conversion(monkeypatch, lambda sam: warnings.warn("slow\npath", FallbackWarning, stacklevel=1))
    result = run(f"segment a.jpg -o out --point 1,1 {TINY}")
    assert result.exit_code == 0
    assert "freesam: warning: slow path" in result.stderr.splitlines()


def test_check_prints_json():
    result = run(f"check a.jpg --json {TINY}")
    report = json.loads(result.stdout)
    assert (result.exit_code, report["passed"], report["model"]["precision"]) == (0, True, "int8")


def test_check_fails_for_a_damaged_model(monkeypatch):
    def damage(sam):
        state = sam.state_dict()
        sam.load_state_dict({name: t // 2 if t.dtype == torch.int8 else t for name, t in state.items()})

    after_conversion(monkeypatch, damage)
    result = run(f"check {TINY}")
    assert result.exit_code == 1
    assert result.stdout.endswith("FAILED\n")


def test_info_names_the_kernels():
    from freesam.kernels.dispatch import describe

    result = run("info --device cpu")
    assert result.exit_code == 0
    for text in [torch.__version__, *(text for _, text in describe(torch.device("cpu")))]:
        assert text in result.stdout


@pytest.mark.weights
@pytest.mark.slow
def test_real_vit_b_segments_the_sample():
    result = run("segment a.jpg -o out --box 200,92,375,198 --box 322,62,428,328")
    assert result.exit_code == 0
    coffee, spoon = mask("out/a/0.png"), mask("out/a/1.png")
    assert coffee[145, 290] and not coffee[50, 290] and not coffee[285, 360]
    assert spoon[285, 360] and not spoon[50, 290] and not spoon[350, 550]
    assert all(float(row["predicted_iou"]) > 0.85 for row in metadata("out/a"))


def test_no_option_is_its_own_metavar():
    """Typer 0.27 would spell such an option in capitals."""
    options = [one for command in get_command(app).commands.values() for one in command.params]
    same = [one.name for one in options if one.opts[0][0] == "-" and (one.metavar or "").lower() == one.name]
    assert options and not same
