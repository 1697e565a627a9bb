import subprocess
import sys
from pathlib import Path

import pytest

import freesam

ROOT = Path(__file__).parents[1]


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
