import numpy as np
import pytest
import torch
from tiny import tiny_sam

import freesam

hq = pytest.importorskip("segment_anything_hq")


def tiny_hq():
    parts = hq.modeling
    torch.manual_seed(0)
    shape = {"embed_dim": 128, "depth": 3, "num_heads": 2, "window_size": 3, "global_attn_indexes": (1, 2)}
    encoder = parts.ImageEncoderViT(img_size=128, out_chans=32, use_rel_pos=True, **shape)
    encoder.load_state_dict(tiny_sam(**shape).image_encoder.state_dict())
    transformer = parts.TwoWayTransformer(depth=2, embedding_dim=32, num_heads=8, mlp_dim=64)
    decoder = parts.MaskDecoderHQ(transformer_dim=32, transformer=transformer, vit_dim=128)
    return parts.Sam(encoder, parts.PromptEncoder(32, (8, 8), (128, 128), 16), decoder).eval()


def outputs(sam):
    predictor = hq.SamPredictor(sam)
    predictor.set_image(np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8))
    logits, _, _ = predictor.predict(box=np.array([10, 20, 80, 90]), hq_token_only=True, return_logits=True)
    return [predictor.features, *predictor.interm_features, torch.from_numpy(logits)]


@pytest.mark.parametrize(("precision", "error"), [("fp32", 1e-5), ("int8", 0.02)])
def test_optimize_keeps_the_intermediate_outputs(precision, error):
    sam = tiny_hq()
    before = outputs(sam)
    after = outputs(freesam.optimize(sam, precision))
    assert sam.freesam_report.swapped == [f"image_encoder.blocks.{i}" for i in range(3)]
    assert len(after) == 4
    for found, expected in zip(after, before, strict=True):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        assert (found - expected).norm() / expected.norm() < error


def test_load_says_what_to_do_with_the_file(tmp_path):
    torch.save(tiny_hq().state_dict(), tmp_path / "sam_hq.pth")
    with pytest.raises(freesam.FreesamError, match=r"SAM-HQ.*segment-anything-hq.*freesam\.optimize"):
        freesam.load(tmp_path / "sam_hq.pth")


def test_a_job_gives_the_hq_decoders_mask(tmp_path):
    sam, box = freesam.optimize(tiny_hq()), [10, 20, 80, 90]
    image = np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8)
    predictor = hq.SamPredictor(sam)
    predictor.set_image(image)
    (wanted,), _, _ = predictor.predict(box=np.array(box), multimask_output=False)
    with pytest.warns(UserWarning, match="SAM-HQ's own decoder"):
        assert freesam.segment({"a": image}, tmp_path, model=sam, box=box).done == 1
    got = freesam.read_image(tmp_path / "a" / "0.png")[..., 0] > 0
    assert 0 < wanted.mean() < 1 and (got != wanted).sum() <= 2
