"""Decoders that give other than three masks for a point."""

import json

import numpy as np
import pytest
import segment_anything
import torch
from automatic_cases import assert_same, both, picture
from serving import client_of, upload
from tiny import decisive_sam
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app
from freesam.data import SAMPLE_IMAGE
from freesam.errors import FallbackWarning


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("filtered", [False, True])
def test_automatic_records_are_stocks(count, filtered):
    sam, settings = decisive_sam(multimask_outputs=count), {"box_nms_thresh": 1.0, "points_per_batch": 4}
    got, want = both(sam, picture(), **settings)
    assert len(want) == 9 * count
    if filtered:
        middle = [record["predicted_iou"] for record in want[3:5]]
        got, want = both(sam, picture(), pred_iou_thresh=np.mean(middle), **settings)
        assert len(want) == 4
    assert_same(got, want)


def test_a_decoder_that_gives_fewer_masks_than_it_has_tokens():
    sam = decisive_sam()
    sam.mask_decoder.register_forward_hook(lambda _, __, results: tuple(part[:, :1] for part in results))
    with pytest.warns(FallbackWarning):
        got, want = both(sam, picture(), box_nms_thresh=1.0)
    assert len(want) == 9
    assert_same(got, want)


@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_a_click_gives_stocks_best_mask_everywhere(tmp_path, monkeypatch, count):
    monkeypatch.chdir(tmp_path)
    torch.save(decisive_sam(multimask_outputs=count).state_dict(), "sam.pth")
    freesam.save(freesam.load("sam.pth", device="cpu"), "sam.safetensors")
    sam, image = freesam.load("sam.safetensors", device="cpu"), freesam.read_image(SAMPLE_IMAGE)
    results = []
    for predictor in (segment_anything.SamPredictor(sam), freesam.SamPredictor(sam)):
        predictor.set_image(image)
        results.append(predictor.predict(np.array([[290, 145]]), np.array([1]), multimask_output=count > 0))
    (masks, scores, _), ours = results
    assert ours[0].shape == masks.shape == (count or 1, 400, 600)
    np.testing.assert_allclose(ours[1], scores, atol=1e-5)
    best = pytest.approx(scores.max(), abs=1e-5), pytest.approx(masks[scores.argmax()].sum(), abs=2)

    client, click = client_of(sam), {"prompts": [{"points": [[290, 145]]}]}
    [served] = client.post(f"{upload(client, SAMPLE_IMAGE.read_bytes())}/masks", json=click).json()["masks"]
    assert (served["predicted_iou"], served["area"]) == best

    line = "segment -o out --point 290,145 --convert-to-rle --model sam.safetensors --device cpu"
    assert CliRunner().invoke(app, [*line.split(), str(SAMPLE_IMAGE)], catch_exceptions=False).exit_code == 0
    [record] = json.loads((tmp_path / "out/coffee.json").read_text())
    assert (record["predicted_iou"], record["area"]) == best


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_check_finds_objects(count):
    sam = decisive_sam(multimask_outputs=count)
    report = freesam.check(sam, reference=sam)
    assert report.masks > 0 and report.worst_iou == 1


def test_a_decoder_without_candidates_says_so_and_finds_objects_by_its_one_mask():
    generator = freesam.SamAutomaticMaskGenerator(decisive_sam(multimask_outputs=0), 1, 64, 0, 0)
    [record], predictor = generator.generate(picture()), generator.predictor
    predictor.set_image(picture())
    (mask,), _, _ = predictor.predict(record["point_coords"], [1], multimask_output=False)
    assert np.array_equal(record["segmentation"], mask)
    with pytest.raises(freesam.FreesamError, match="num_multimask_outputs is 0"):
        predictor.predict(record["point_coords"], [1])
