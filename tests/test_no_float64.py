"""Apple's MPS has no float64. Here the CPU stands in for it, on the kernels that MPS gets."""

import contextlib
import json

import numpy as np
import pytest
import torch
from kernel_cases import backend
from tiny import decisive_sam
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app
from freesam.data import SAMPLE_IMAGE
from freesam.errors import FallbackWarning
from freesam.kernels import dispatch

IMAGE = freesam.read_image(SAMPLE_IMAGE)[::5, ::5]
LOOSE = {"points_per_side": 2, "pred_iou_thresh": 0.0, "stability_score_thresh": 0.0}


class NoFloat64OnDevice(TorchFunctionMode):
    """Refuses a float64 result of a call that names a device, or whose first tensor may be on one.

    A tensor is known to be on the host if `.cpu()` gave it, or if it is float64 and so came from NumPy.
    The device is a `torch.device`, as a model gives it; the string "cpu" names the host.
    """

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.Tensor.cpu:
            result = result.view_as(result)
            result.on_host = True
        elif any(isinstance(x, torch.Tensor) and x.dtype == torch.float64 for x in tree_leaves(result)):
            given = tree_leaves((args, kwargs))
            first = next((x for x in given if isinstance(x, torch.Tensor)), None)
            on_host = first is None or first.dtype == torch.float64 or hasattr(first, "on_host")
            if not on_host or any(isinstance(x, torch.device) for x in given):
                raise AssertionError(f"{function.__name__} makes a float64 tensor on the device")
        return result


@contextlib.contextmanager
def like_mps():
    with dispatch.using(backend("aten")), NoFloat64OnDevice():
        yield


def run(line, checkpoint):
    arguments = [*line.split(), str(SAMPLE_IMAGE), "--model", str(checkpoint), "--device", "cpu"]
    with like_mps():
        return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_stand_in_tells_the_device_from_the_host():
    with like_mps():
        for make in (torch.ones(1).double, lambda: torch.as_tensor(np.ones(1), device=torch.device("cpu"))):
            with pytest.raises(AssertionError, match="float64"):
                make()
        assert torch.ones(1).cpu().double().item() == 1


@pytest.mark.parametrize(
    ("options", "prompt"),
    [
        ("--box 200,92,375,198", {"box": [200, 92, 375, 198], "multimask_output": False}),
        ("--point 290,145", {"point_coords": [[290, 145]], "point_labels": [1]}),
    ],
)
def test_a_job_writes_the_predictors_score(tmp_path, tiny_checkpoint, options, prompt):
    assert run(f"segment -o {tmp_path} --convert-to-rle {options}", tiny_checkpoint).exit_code == 0
    with like_mps():
        predictor = freesam.SamPredictor(freesam.load(tiny_checkpoint, device="cpu"))
        predictor.set_image(SAMPLE_IMAGE)
        masks, scores, _ = predictor.predict(**prompt)
    [record] = json.loads((tmp_path / "coffee.json").read_text())
    assert (record["predicted_iou"], record["area"]) == (float(scores.max()), masks[scores.argmax()].sum())


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("segment -o out --tile 400 --point 290,145 --point 9,9,0", "1 mask"),
        ("segment -o out --points-per-side 2 --crop-n-layers 1 --stability-score-thresh 0", "mask"),
        ("embed -o out", "embedding"),
        ("check --json", "embedding_error"),
    ],
)
def test_the_other_commands(tmp_path, monkeypatch, tiny_checkpoint, line, said):
    monkeypatch.chdir(tmp_path)
    result = run(line, tiny_checkpoint)
    assert said in result.stdout and "error:" not in result.stderr


def test_float64_prompts_for_a_decoder_with_a_hook():
    sam = decisive_sam()
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(IMAGE)
    prompts = [np.array([[[30.0, 40]]]), np.ones((1, 1)), np.array([[9.0, 9, 70, 60]])]
    prompts = [torch.from_numpy(part) for part in prompts]
    wanted = predictor.predict_torch(*prompts)[1]
    sam.mask_decoder.register_forward_hook(lambda *_: None)
    with like_mps(), pytest.warns(FallbackWarning, match="slower decoder"):
        torch.testing.assert_close(predictor.predict_torch(*prompts)[1], wanted)


def test_a_generator_that_falls_back_to_stocks():
    class Own(freesam.SamAutomaticMaskGenerator):
        def _process_batch(self, *args):
            return super()._process_batch(*args)

    sam = decisive_sam()
    with like_mps():
        wanted = freesam.SamAutomaticMaskGenerator(sam, **LOOSE).generate(IMAGE)
        with pytest.warns(FallbackWarning, match="slower mask generator"):
            got = Own(sam, **LOOSE).generate(IMAGE)
    assert wanted and [(r["point_coords"], r["area"]) for r in got] == [
        (r["point_coords"], r["area"]) for r in wanted
    ]
