"""Each of transformers' SAM 3 models, optimized, against its float self."""

import copy

import pytest
import torch
from kernel_cases import DEVICE
from tiny_sam3 import sam3_model, sam3_processor, transformers
from tiny_vits import error, images, lively

import freesam

pytestmark = pytest.mark.filterwarnings("ignore:the Hopper kernels need")


def words():
    return sam3_processor()(text="a cup", return_tensors="pt").to(DEVICE)


def click():
    return torch.tensor([[[[20.0, 30.0]]]], device=DEVICE), torch.ones(
        1, 1, 1, dtype=torch.long, device=DEVICE
    )


def detect(model):
    return model(images(1, 56), **words()).pred_masks


def prompt(model):
    return model(images(1, 56), *click()).pred_masks


def track(model):
    kind = transformers.Sam3TrackerVideoInferenceSession
    session = kind(images(2, 56), 56, 56, DEVICE, DEVICE, DEVICE, torch.float32)
    points, labels = click()
    session.add_point_inputs(session.obj_id_to_idx(1), 0, {"point_coords": points, "point_labels": labels})
    session.obj_with_new_inputs = [1]
    return torch.cat([model(session, frame_idx=frame).pred_masks for frame in range(2)])


def detect_and_track(model):
    """Which objects are kept is a matter of thresholds, so this gives what the detector saw of each frame."""
    session = transformers.Sam3VideoInferenceSession(
        images(2, 56), 56, 56, DEVICE, DEVICE, DEVICE, torch.float32
    )
    number, tokens, seen = session.add_prompt("a cup"), words(), []
    session.prompt_input_ids[number] = tokens["input_ids"]
    session.prompt_attention_masks[number] = tokens["attention_mask"]
    with model.detector_model.register_forward_hook(
        lambda module, args, found: seen.append(found.pred_masks)
    ):
        assert [model(session, frame_idx=frame).frame_idx for frame in range(2)] == [0, 1]
    return torch.cat(seen)


@pytest.mark.parametrize(
    ("name", "run"),
    [
        ("Sam3Model", detect),
        ("Sam3TrackerModel", prompt),
        ("Sam3TrackerVideoModel", track),
        ("Sam3VideoModel", detect_and_track),
    ],
)
@torch.no_grad()
def test_it_matches_its_float_model_and_can_be_checked_and_restored(name, run, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock = lively(sam3_model(name))
    for key, bias in stock.named_parameters():
        if key.endswith("pred_obj_score_head.proj_out.bias"):
            bias.fill_(100)  # or the tracker may say that the object is hidden, and give a constant mask
    wanted = run(stock)
    exact, int8 = (freesam.optimize(copy.deepcopy(stock), precision) for precision in ("fp32", "int8"))
    assert len(int8.freesam_report.swapped) == 2 and not int8.freesam_report.left
    assert error(run(exact), wanted) < 1e-4
    assert 1e-4 < error(got := run(int8), wanted) < 0.03
    assert freesam.check(int8, reference=stock).passed
    restored = freesam.optimize(sam3_model(name).to(DEVICE), state_dict=int8.state_dict())
    assert torch.equal(run(restored), got)


@pytest.mark.parametrize("name", ["Sam3Model", "Sam3VideoModel"])
def test_load_names_a_saved_one(name, tmp_path):
    sam3_model(name).save_pretrained(tmp_path)
    with pytest.raises(freesam.FreesamError, match="this is a SAM 3 checkpoint"):
        freesam.load(tmp_path)
