"""Forks that are installed under the name `segment_anything`."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import segment_anything
import torch
from places import ROOT
from segment_anything.modeling import ImageEncoderViT
from tiny import tiny_sam
from tiny_vits import error

import freesam
import freesam.registry


@pytest.mark.slow
def test_under_sam_hq(tmp_path):
    if (spec := importlib.util.find_spec("segment_anything_hq")) is None:
        pytest.skip("needs segment-anything-hq")
    shutil.copytree(Path(spec.origin).parent, tmp_path / "segment_anything")
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        ROOT / "tests/support/fork_cases.py",
    ]
    result = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


CHANGES = {
    "it returns a dict": lambda y: {"embedding": y},
    "its output differs from a standard SAM encoder": lambda y: 1.1 * y,
    "it cannot be compared": lambda y: y.view(-1, 32, 12, 12),
}


@pytest.mark.parametrize("reason", CHANGES)
def test_an_encoder_with_other_code_keeps_it(reason, monkeypatch, caplog):
    released = ImageEncoderViT.forward
    monkeypatch.setattr(ImageEncoderViT, "forward", lambda self, x: CHANGES[reason](released(self, x)))
    encoder, x = tiny_sam(img_size=192).image_encoder, torch.randn(1, 3, 192, 192)
    wanted = encoder(x)
    got = freesam.optimize(encoder, "fp32")(x)
    assert encoder.freesam_report.swapped == ["blocks.0", "blocks.1"] and reason in caplog.text
    torch.testing.assert_close(got, wanted, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_released_encoder_is_replaced_whole_and_its_hooks_see_no_comparison(dtype, caplog):
    encoder, x, seen = tiny_sam(img_size=192).image_encoder, torch.randn(1, 3, 192, 192), []
    wanted = encoder(x)
    encoder.register_forward_hook(lambda module, args, output: seen.append(output.shape))
    assert error(freesam.optimize(encoder.to(dtype))(x.to(dtype)), wanted) < 0.03
    assert "neck" in encoder.freesam_report.swapped and not caplog.text
    assert seen == [(1, 32, 12, 12)]


@pytest.mark.parametrize("name", ["vit_b", "vit_l", "vit_h"])
@pytest.mark.slow
def test_the_registry_does_without_a_builder_that_needs_a_checkpoint(name, monkeypatch):
    def layout(sam):
        return (
            str(sam),
            {key: tensor.shape for key, tensor in sam.state_dict().items()},
            [(block.window_size, block.attn.num_heads) for block in sam.image_encoder.blocks],
        )

    with torch.device("meta"):
        wanted = layout(segment_anything.sam_model_registry[name]())
        monkeypatch.setitem(
            segment_anything.sam_model_registry, name, lambda checkpoint=None: Path(checkpoint)
        )
        assert layout(freesam.registry._untrained(name)) == wanted
