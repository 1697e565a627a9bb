"""The video predictor and `Tracker` against Meta's code in fp32, call by call."""

import copy
import inspect

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE
from PIL import Image
from tracking_cases import (
    BOX,
    DISC,
    OTHER_BOX,
    POINT,
    POINTS,
    checkpoint_of,
    clip,
    metas_tracker,
    our_tracker,
)

import freesam
from freesam.loader import read_float
from freesam.sam2.sam2_video_predictor import SAM2VideoPredictor
from freesam.sam2.utils.misc import fill_holes_in_mask_scores

pytest.importorskip("sam2.build_sam")
import metas_sam2 as meta

pytestmark = pytest.mark.filterwarnings(
    "error::freesam.errors.FallbackWarning", "ignore:the Hopper kernels need"
)
KEEP = "++model.add_all_frames_to_correct_as_cond=true"


@pytest.fixture(autouse=True)
def exact(monkeypatch):
    monkeypatch.setattr("sam2.utils.misc.get_connected_components", meta.connected_components)


def folder_of(frames, folder):
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{index}.jpg", quality=95)
    return str(folder)


def assert_same(ours, theirs, tolerance=1e-3):
    """Rounding memories to bf16 magnifies fp32's last bit, which may also decide whether a hole is filled."""
    if isinstance(theirs, torch.Tensor):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        for mine, wanted in zip(ours.cpu(), theirs, strict=True):
            errors = (mine - wanted).abs().flatten() / wanted.square().mean().sqrt()
            assert errors.quantile(0.98) <= tolerance
    elif isinstance(theirs, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair, tolerance)
    else:
        assert ours == theirs


class Both:
    """Makes each call on both predictors, compares the results, and gives ours."""

    def __init__(self, ours, theirs, video):
        self.predictors = ours, theirs
        self.states = [one.init_state(video) for one in self.predictors]

    def __getattr__(self, name):
        def call(*arguments, **options):
            pairs = zip(self.predictors, self.states, strict=True)
            results = [getattr(one, name)(state, *arguments, **options) for one, state in pairs]
            results = [list(x) if inspect.isgenerator(x) else x for x in results]
            assert_same(*results)
            assert_same(*map(outline, self.states))
            return results[0]

        return call


def outline(state):
    """Which frames the state has, for each object and in each of its places."""

    def keys(entries):
        return {key: sorted(value) if isinstance(key, str) else None for key, value in entries.items()}

    per_object = {
        key: {i: keys(x) for i, x in state[key].items()} for key in state if key.endswith("_per_obj")
    }
    return (
        sorted(state),
        per_object,
        dict(state["obj_id_to_idx"]),
        dict(state["obj_idx_to_id"]),
        state["obj_ids"],
    )


@pytest.fixture
def both(tmp_path):
    def make(*settings, frames=6, config=None, change=lambda model: None, **options):
        change(theirs := metas_tracker(config, settings=settings, **options))
        ours = our_tracker(checkpoint_of(theirs, tmp_path), DEVICE, settings=settings, **options)
        return Both(ours, theirs, folder_of(clip(frames), tmp_path))

    return make


def test_a_box_points_and_a_mask_past_the_oldest_pointer(both):
    video = both(frames=19)
    video.add_new_points_or_box(0, "box", box=BOX)
    video.add_new_points(0, 7, **POINT)
    video.add_new_points_or_box(0, 7, **POINTS, clear_old_points=False)
    video.add_new_mask(0, 2, DISC)
    frames = video.propagate_in_video()
    assert len(frames) == 19 and all(0.02 < (logits > 0).float().mean() < 0.98 for *_, logits in frames)


@pytest.mark.parametrize(
    "options", [{"config": "configs/sam2/sam2_hiera_t.yaml"}, {"apply_postprocessing": False}]
)
def test_version_2_0_and_no_postprocessing(both, options):
    video = both(**options)
    video.add_new_points_or_box(
        1, 1, box=[0.1, 0.2, 0.6, 0.9], normalize_coords=False, points=[[0.3, 0.4]], labels=[1]
    )
    video.add_new_mask(1, 2, torch.from_numpy(DISC[::2, ::2].copy()))
    assert [frame for frame, *_ in video.propagate_in_video(max_frame_num_to_track=3)] == [1, 2, 3, 4]


def test_an_object_added_midway_reverse_and_removal(both):
    video = both("++model.non_overlap_masks=true", frames=8)
    video.add_new_points_or_box(2, 1, box=BOX)
    video.propagate_in_video(max_frame_num_to_track=2)
    assert (video.add_new_points_or_box(5, 2, box=OTHER_BOX)[2][0] == -1024).all()
    video.propagate_in_video(4)
    video.propagate_in_video(5, reverse=True)
    assert video.propagate_in_video(0, reverse=True) == []
    video.add_new_mask(0, 3, DISC)
    video.remove_object(9)
    assert video.remove_object(1)[0] == [2, 3]
    video.propagate_in_video()
    video.clear_all_prompts_in_frame(0, 3)
    video.remove_object(3, need_output=False)
    video.remove_object(2)
    video.add_new_points_or_box(3, 1, **POINT)
    video.reset_state()


def test_odd_ranges_no_points_and_an_object_added_inside_the_loop(both):
    video = both(frames=4)
    video.add_new_points_or_box(0, 1, box=BOX)
    video.add_new_points_or_box(0, 2, np.zeros((0, 2)), np.zeros(0))
    assert len(video.propagate_in_video(max_frame_num_to_track=float("inf"))) == 4
    assert video.propagate_in_video(4) == []
    results = []
    for predictor, state in zip(video.predictors, video.states, strict=True):
        for frame, ids, logits in predictor.propagate_in_video(state):
            results.append((frame, ids, logits))
            if frame == 1:
                predictor.add_new_mask(state, 1, 3, DISC)
    assert_same(results[:4], results[4:])
    assert video.propagate_in_video()[-1][1] == [1, 2, 3]


def test_a_correction_is_overwritten_as_by_metas_but_with_a_warning(both):
    video = both()
    video.add_new_points_or_box(0, 1, box=BOX)
    video.propagate_in_video()
    video.add_new_points_or_box(3, 1, **POINT)
    video.add_new_points_or_box(3, 1, **POINTS, clear_old_points=False)
    video.propagate_in_video(4)
    with pytest.warns(UserWarning, match="overwrites a correction: set add_all_frames_to_correct_as_cond"):
        video.propagate_in_video()


def test_kept_corrections_with_a_stride_and_a_limit(both):
    video = both(
        KEEP, "++model.max_cond_frames_in_attn=2", "++model.memory_temporal_stride_for_eval=2", frames=10
    )
    video.add_new_points_or_box(0, 1, box=BOX)
    video.propagate_in_video()
    for frame in (2, 3):
        video.add_new_points_or_box(frame, 1, **POINTS)
    video.add_new_mask(8, 1, DISC)
    video.propagate_in_video(9, reverse=True)
    video.add_new_points_or_box(5, 1, **POINT)
    video.propagate_in_video()


def test_an_object_that_vanishes_and_returns(both):
    video = both(frames=8)
    video.add_new_points_or_box(0, 1, box=BOX)
    video.add_new_mask(0, 2, np.zeros_like(DISC))
    for start, presence in ((0, 3), (3, -3), (5, 3)):
        for predictor in video.predictors:
            with torch.no_grad():
                predictor.sam_mask_decoder.pred_obj_score_head.layers[-1].bias.fill_(presence)
        *_, (_, _, logits) = video.propagate_in_video(start, 2 if presence > 0 else 1)
        assert torch.allclose(logits, torch.tensor(-1024.0)) == (presence < 0)


def test_label_studios_own_frames_and_what_it_reads(both):
    video = both()
    ours, theirs = video.states
    assert_same(ours["images"][2], theirs["images"][2], 1e-5)
    for state in video.states:
        state.update(
            images=list(theirs["images"].flip(0)[:4]), num_frames=4, cached_features={}, video_height=33
        )
    video.add_new_points_or_box(0, 1, box=BOX)
    video.propagate_in_video()
    outputs = [state["output_dict_per_obj"][0]["non_cond_frame_outputs"][3] for state in video.states]
    assert outputs[0].keys() == outputs[1].keys()
    for key in ("object_score_logits", "obj_ptr", "pred_masks", "maskmem_pos_enc"):
        assert_same(*(output[key] for output in outputs))
    assert copy.deepcopy(ours)["obj_ids"] == [1]


def test_cvats_calls_without_a_state(both):
    video, results = both(), []
    for predictor in video.predictors:
        outputs = {"cond_frame_outputs": {}, "non_cond_frame_outputs": {}}
        mask = torch.nn.functional.interpolate(
            torch.tensor(DISC)[None, None].float(), (predictor.image_size,) * 2
        )
        click = {"point_coords": torch.tensor([[[40.0, 50]]]), "point_labels": torch.tensor([[1]])}
        for index, image in enumerate(video.states[1]["images"]):
            with torch.inference_mode():
                levels = predictor.forward_image(image[None].to(predictor.device))
                _, features, positions, sizes = predictor._prepare_backbone_features(levels)
                prompts = click if index == 3 else None, None if index else mask
                output = predictor.track_step(
                    index, not index, features, positions, sizes, *prompts, outputs, index + 1
                )
            output["maskmem_features"] = output["maskmem_features"].bfloat16().float().contiguous()
            outputs["non_cond_frame_outputs" if index else "cond_frame_outputs"][index] = output
            results.append([output[key] for key in ("pred_masks", "pred_masks_high_res", "obj_ptr")])
    assert_same(results[:6], results[6:])
    assert (video.predictors[0].num_maskmem, video.predictors[0].fill_hole_area) == (7, 8)
    from sam2.utils.misc import fill_holes_in_mask_scores as metas

    logits = results[-1][0]
    assert (
        torch.equal(filled := fill_holes_in_mask_scores(logits, 8), metas(logits, 8))
        and (filled != logits).any()
    )


def test_the_tracker_is_the_predictor_that_keeps_corrections(both, tmp_path):
    """The clip is long enough for both to scale the pointers' ages alike."""
    video = both(KEEP, frames=18)
    prompts = {0: {1: {"box": BOX}}, 2: {2: {"mask": DISC}}, 4: {1: POINT}}
    got = list(freesam.Tracker(video.predictors[0]).track(freesam.read_video(tmp_path), prompts))
    theirs, state = video.predictors[1], video.states[1]
    theirs.add_new_points_or_box(state, 0, 1, box=BOX)
    wanted = list(theirs.propagate_in_video(state, 0, 1))
    theirs.add_new_mask(state, 2, 2, DISC)
    wanted += list(theirs.propagate_in_video(state, 2, 2))[:-1]
    theirs.add_new_points_or_box(state, 4, 1, **POINT)
    theirs.propagate_in_video_preflight(state)
    wanted += theirs.propagate_in_video(state, 4)
    for masks, (_, ids, logits) in zip(got, wanted, strict=True):
        assert list(masks) == ids
        assert (np.stack(list(masks.values())) != (logits[:, 0] > 0).numpy()).mean() < 1e-3


def test_every_public_method_has_metas_arguments():
    from sam2.sam2_video_predictor import SAM2VideoPredictor as Metas

    names = {name for name in vars(Metas) if not name.startswith("_")} - {"add_new_points"} | {"track_step"}
    for name in names:
        ours, theirs = (
            inspect.signature(getattr(kind, name)).parameters for kind in (SAM2VideoPredictor, Metas)
        )
        assert [(x.name, x.default) for x in ours.values()] == [(x.name, x.default) for x in theirs.values()]


@pytest.mark.slow
@pytest.mark.weights
def test_real_weights_at_a_small_size(tmp_path):
    from freesam.sam2.build_sam import build_sam2_video_predictor

    smaller = ["++model.image_size=256"]
    ours = build_sam2_video_predictor(
        meta.CONFIG, "sam2.1_hiera_tiny", DEVICE, "eval", smaller, precision="fp32"
    )
    theirs = meta.metas_copy_of(read_float("sam2.1_hiera_tiny"), video=True, settings=smaller)
    video = Both(ours, theirs, folder_of(clip(4), tmp_path))
    video.add_new_points_or_box(0, 1, box=BOX)
    video.add_new_mask(0, 2, DISC)
    assert (video.propagate_in_video()[-1][2] > 0).any()
