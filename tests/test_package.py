import os
import shutil
import subprocess
import sys

import pytest
import typer
from places import ROOT
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app
from freesam.data import SAMPLE_IMAGE


def test_every_public_name_resolves_and_is_documented():
    manual = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in freesam.__all__:
        if name == "sam_model_registry":  # a dict, as segment-anything's is
            assert set(freesam.sam_model_registry) == {"default", "vit_b", "vit_l", "vit_h"}
        else:
            assert getattr(freesam, name).__name__ == name
        assert name in dir(freesam)
        assert f"## `{name}`" in manual


def test_an_unknown_name_is_an_attribute_error():
    with pytest.raises(AttributeError, match="lode"):
        _ = freesam.lode


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "freesam", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "segment" in result.stdout
    assert "typer" in imported
    assert not imported & {"torch", "numpy", "huggingface_hub"}


def test_the_version():
    assert CliRunner().invoke(app, ["--version"]).stdout == f"freesam {freesam.__version__}\n"


@pytest.mark.parametrize("name", ["segment", "track", "embed", "serve", "demo", "check", "convert"])
def test_help_has_groups_and_examples_that_parse(name):
    command = typer.main.get_command(app).commands[name]
    text = CliRunner().invoke(app, [name, "--help"]).stdout
    assert "\nModel:\n" in text and "<list" not in text
    examples = text.partition("\nExamples:\n")[2].splitlines()
    assert examples and all(command.make_context(name, line.split()[2:]) for line in examples)


def test_only_the_first_run_says_that_it_is_converting(tiny_checkpoint, tmp_path):
    words = ["embed", str(SAMPLE_IMAGE), "-o", str(tmp_path), "--overwrite", "--model", str(tiny_checkpoint)]
    first, second = (CliRunner().invoke(app, words).stderr for _ in range(2))
    assert "converting tiny.pth to int8" in first and "converting" not in second


@pytest.mark.parametrize("skip", ["pytest.importorskip('absent')", "def test(): pytest.skip('absent')"])
@pytest.mark.slow
def test_an_unexpected_skip_fails(tmp_path, skip):
    shutil.copy(ROOT / "tests" / "conftest.py", tmp_path)
    (tmp_path / "test_one.py").write_text(f"import pytest\n{skip}\n")
    command = [sys.executable, "-m", "pytest", "-p", "no:cacheprovider", "--only-skips"]
    plain = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # plugins take seconds to import
    for reason, outcome in (("CUDA", "an unexpected skip"), ("CUDA|absent", "1 skipped")):
        result = subprocess.run([*command, reason], cwd=tmp_path, env=plain, capture_output=True, text=True)
        assert outcome in result.stdout and (result.returncode in (1, 2)) == (reason == "CUDA")


@pytest.mark.slow
def test_the_program_ends_in_silence(tiny_checkpoint):
    """With Triton 3.9, anything that outlives the interpreter's last collection is listed as a leak."""
    words = ["info", "--device", "cpu", "--precision", "fp32", "--model", tiny_checkpoint]
    result = subprocess.run(
        [sys.executable, "-m", "freesam", *words], capture_output=True, text=True, cwd=ROOT
    )
    assert result.returncode == 0 and "leak" not in result.stderr
