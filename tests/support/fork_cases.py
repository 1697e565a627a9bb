"""Run by test_forks.py, in a process whose `segment_anything` is SAM-HQ."""

import copy
import pickle

import numpy as np
import pytest
import segment_anything as fork
import torch
from kernel_cases import DEVICE
from tiny import decisive_sam
from tiny_vits import error

import freesam
from freesam.errors import FallbackWarning

IMAGE = np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8)
BOX = np.array([10, 20, 80, 90])
EVERY_MASK = {"points_per_side": 2, "pred_iou_thresh": -9, "stability_score_thresh": 0, "box_nms_thresh": 1}
pytestmark = pytest.mark.filterwarnings("ignore::freesam.errors.FallbackWarning")


def plain():
    """With ViT-B's number of blocks, for the registry."""
    return decisive_sam(depth=12, embed_dim=32, global_attn_indexes=(2, 11))


def hq():
    sam = plain()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        sam.mask_decoder = fork.modeling.MaskDecoderHQ(
            transformer_dim=32, transformer=sam.mask_decoder.transformer, vit_dim=32
        )
    return sam.eval()


def saved(sam, folder):
    torch.save(sam.state_dict(), folder / "sam.pth")
    return folder / "sam.pth"


def logits(predictor, **options):
    predictor.set_image(IMAGE)
    return torch.from_numpy(predictor.predict(box=BOX, return_logits=True, **options)[0])


def assert_gives_the_forks_tuple(sam, original):
    x = torch.randn(2, 3, 128, 128, generator=torch.Generator().manual_seed(0))
    got, wanted = sam.image_encoder(x.to(sam.device)), original.image_encoder(x)
    assert (type(got), type(got[1]), len(got[1])) == (tuple, list, 2)
    for ours, theirs in zip((got[0], *got[1]), (wanted[0], *wanted[1]), strict=True):
        assert ours.dtype == theirs.dtype and error(ours.cpu(), theirs) < 0.03


@pytest.mark.parametrize("build", [plain, hq])
def test_optimize_keeps_the_tuple(build, caplog):
    sam = freesam.optimize(build().to(DEVICE))
    assert sam.freesam_report.swapped == [f"image_encoder.blocks.{i}" for i in range(12)]
    assert "only the blocks of this image encoder, because it returns a tuple" in caplog.text
    assert_gives_the_forks_tuple(sam, build())
    assert error(logits(fork.SamPredictor(sam)), logits(fork.SamPredictor(build()))) < 0.03


@pytest.mark.parametrize("build", [plain, hq])
def test_check(build):
    report = freesam.check(freesam.optimize(build().to(DEVICE)), IMAGE, reference=build())
    assert 0 < report.embedding_error < 0.03 and len(report.worst_layers) == 5
    assert (report.model.precision, report.reference.precision) == ("int8", "fp32")


@pytest.mark.parametrize("build", [plain, hq])
@pytest.mark.parametrize("options", [{}, {"hq_token_only": True, "multimask_output": False}])
def test_our_predictor_gives_the_forks_masks(build, options):
    got, wanted = (logits(kind(build()), **options) for kind in (freesam.SamPredictor, fork.SamPredictor))
    assert error(got, wanted) < 1e-4


@pytest.mark.parametrize("build", [plain, hq])
@pytest.mark.parametrize("multimask", [True, False])
def test_our_generator_gives_the_forks_masks(build, multimask):
    kinds = freesam.SamAutomaticMaskGenerator, fork.SamAutomaticMaskGenerator
    got, wanted = (kind(build(), **EVERY_MASK).generate(IMAGE, multimask_output=multimask) for kind in kinds)
    assert len(got) == len(wanted) > 0
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours["segmentation"] == theirs["segmentation"]).mean() > 0.999


def test_no_boxes_give_no_hq_masks():
    predictor = freesam.SamPredictor(hq())
    predictor.set_image(IMAGE)
    two, none = (predictor.predict(box=boxes) for boxes in (np.stack([BOX, BOX]), np.zeros((0, 4))))
    assert [part.shape for part in none] == [(0, *part.shape[1:]) for part in two]


def test_load_gives_one_tensor_as_everywhere(tmp_path):
    sam = freesam.load(saved(plain(), tmp_path), device=DEVICE)
    assert sam.image_encoder(torch.zeros(1, 3, 128, 128, device=DEVICE)).shape == (1, 32, 8, 8)
    assert 0 < freesam.check(sam, IMAGE).embedding_error < 0.03
    predictor, wanted = freesam.SamPredictor(sam), logits(fork.SamPredictor(plain()))
    assert error(logits(predictor), wanted) < 0.03
    features = predictor.features
    predictor.set_torch_image(torch.tensor(IMAGE, device=DEVICE).permute(2, 0, 1)[None], (96, 128))
    assert torch.equal(predictor.features, features)
    sam.mask_decoder.register_forward_hook(lambda *args: None)
    with pytest.warns(FallbackWarning, match="slower decoder"):
        assert error(logits(predictor), wanted) < 0.03


@pytest.mark.parametrize("trained", [True, False])
@pytest.mark.parametrize("build", [plain, hq])
def test_the_registry_serves_both_predictors(build, trained, tmp_path, monkeypatch):
    monkeypatch.setitem(fork.sam_model_registry, "vit_b", build)
    original = build()
    original.image_encoder.pos_embed.data *= -3
    if trained:
        sam = freesam.sam_model_registry["vit_b"](saved(original, tmp_path))
    else:
        sam = freesam.build_sam_vit_b()
        sam.load_state_dict(original.state_dict())
        freesam.optimize(sam)
    assert sam.to(DEVICE).image_encoder.blocks[0].attn.qkv.weight.dtype == torch.int8
    for twin in (sam, copy.deepcopy(sam), pickle.loads(pickle.dumps(sam))):
        assert_gives_the_forks_tuple(twin, original)
    for kind in (fork.SamPredictor, freesam.SamPredictor):
        assert error(logits(kind(sam)), logits(fork.SamPredictor(original))) < 0.03


def test_a_model_of_the_registry_is_called_and_saved_as_one_of_load(tmp_path):
    sam = freesam.build_sam_vit_b(saved(plain(), tmp_path))
    freesam.save(sam, tmp_path / "int8.safetensors")
    image, boxes = torch.tensor(IMAGE).permute(2, 0, 1), torch.tensor(BOX)[None]
    batch = [{"image": image, "original_size": (96, 128), "boxes": boxes}]
    (got,), (wanted,) = (
        sam(batch, False, hq_token_only=False),
        freesam.load(tmp_path / "int8.safetensors", device="cpu")(batch, False),
    )
    assert torch.equal(got["low_res_logits"], wanted["low_res_logits"])


def test_the_registry_takes_back_the_state_dict_of_its_sam_hq(tmp_path, monkeypatch):
    monkeypatch.setitem(fork.sam_model_registry, "vit_b", hq)
    original = hq()
    original.image_encoder.blocks[0].attn.qkv.weight.data *= -3
    state = freesam.build_sam_vit_b(saved(original, tmp_path)).state_dict()
    torch.save({"model": {f"sam.{name}": tensor for name, tensor in state.items()}}, tmp_path / "own.pth")
    read = freesam.build_sam_vit_b(tmp_path / "own.pth")
    torch.testing.assert_close(read.state_dict(), state, rtol=0, atol=0)


def test_the_registry_refuses_a_sam_hq_of_another_size(tmp_path, monkeypatch):
    monkeypatch.setitem(fork.sam_model_registry, "vit_b", hq)
    other = hq()
    del other.image_encoder.blocks[6:]
    with pytest.raises(freesam.FreesamError, match=r"as vit_b, but it is another SAM-HQ.*Missing"):
        freesam.build_sam_vit_b(saved(other, tmp_path))


@pytest.mark.filterwarnings("ignore:the original, slower names")
def test_patch_keeps_what_only_the_fork_has():
    """Last, since there is no way back."""
    tiny, baseline = fork.sam_model_registry["vit_tiny"], fork.sam_model_registry_baseline
    freesam.patch()
    assert fork.sam_model_registry == freesam.sam_model_registry | {"vit_tiny": tiny}
    assert fork.sam_model_registry_baseline is baseline and fork.SamPredictor is freesam.SamPredictor
