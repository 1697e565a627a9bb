"""`freesam.Tracker`, and what tests/sam2 cannot compare with Meta's code."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE, assert_near, backend, on_gpu
from tiny_sam2 import tiny_sam2
from tracking_cases import (
    BOX,
    DISC,
    OTHER_BOX,
    POINT,
    POINTS,
    SIZE,
    SMALL,
    checkpoint_of,
    clip,
    metas_tracker,
    our_tracker,
)

import freesam
from freesam import FreesamError, Tracker
from freesam.errors import FallbackWarning
from freesam.kernels import dispatch
from freesam.sam2.build_sam import build_sam2
from freesam.sam2.sam2_video_predictor import SAM2VideoPredictor

pytest.importorskip("sam2.build_sam")
import metas_sam2 as meta

pytestmark = pytest.mark.filterwarnings(
    "error::freesam.errors.FallbackWarning", "ignore:the Hopper kernels need"
)
ONE = {0: {1: {"box": BOX}}}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return checkpoint_of(metas_tracker(), tmp_path_factory.mktemp("video"))


@pytest.fixture(scope="module", params=["cpu", on_gpu("cuda")])
def model(checkpoint, request):
    return our_tracker(checkpoint, request.param, "int8")


@pytest.fixture(scope="module")
def alone(model):
    masks = [one[1] for one in Tracker(model).track(clip(5), ONE)]
    assert all(mask.shape == SIZE and mask.dtype == bool and 0 < mask.mean() < 1 for mask in masks)
    return masks


def test_a_path_is_refused_and_a_prompt_past_the_end_is_pointed_out(model):
    with pytest.raises(FreesamError, match="read_video"):
        Tracker(model).track("clip.mp4", ONE)
    with pytest.warns(UserWarning, match="for frame 2, but the video has only 2 frames"):
        assert list(Tracker(model).track(clip(2), {2: ONE[0]})) == [{}, {}]


def test_an_object_does_not_depend_on_the_others(model, alone):
    tracker, crowd = Tracker(model), {name: {"box": np.add(OTHER_BOX, name)} for name in range(2, 11)}
    prompts = [{"first": {"mask": DISC}} | ONE[0], {"first": POINT}, crowd, None, None]
    for index, (frame, given) in enumerate(zip(clip(5), prompts, strict=True)):
        if index == 4:
            tracker.remove("first")
        masks = tracker.step(frame, given)
        assert np.array_equal(masks[1], alone[index])
    assert list(masks) == [1, *crowd]


def test_frames_before_a_prompt_have_no_masks_and_a_reset_forgets(model, alone):
    tracker = Tracker(model)
    tracker.step(clip(5)[3], {2: POINTS})
    tracker.reset()
    empty, *results = tracker.track([clip(5)[4], *clip(5)], {1: ONE[0]})
    assert empty == {} and [list(masks) for masks in results] == [[1]] * 5
    assert np.array_equal([masks[1] for masks in results], alone)


def test_the_masks_before_an_error_come_first_and_a_removal_counts_at_once(model, alone):
    def frames():
        yield from clip(3)
        raise OSError("the camera is gone")

    tracker = Tracker(model)
    results = tracker.track(frames(), {0: ONE[0] | {2: POINT}})
    assert list(next(results)) == [1, 2]
    tracker.remove(2)
    assert list(next(results)) == [1] and np.array_equal(next(results)[1], alone[2])
    with pytest.raises(OSError, match="camera"):
        next(results)


def test_memory_is_bounded_whatever_the_length_and_the_corrections(model):
    def tensors():
        gc.collect()
        return sum(type(x) is torch.Tensor for x in gc.get_objects())

    tracker, counts = Tracker(model), []
    for index, frame in enumerate(clip(49)):
        tracker.step(frame, {1: POINT} if index % 4 == 0 else None)
        if index in (32, 48):
            counts.append(tensors())
    assert counts[0] == counts[1]


def test_torchs_state_and_other_threads_change_nothing(model, alone):
    def run(_):
        with torch.inference_mode(), torch.autocast(model.device.type, torch.bfloat16):
            return [masks[1] for masks in Tracker(model).track(clip(5), ONE)]

    with ThreadPoolExecutor(2) as pool:
        assert np.array_equal(list(pool.map(run, range(2))), [alone] * 2)


def test_a_converted_file_tracks_alike_and_changed_weights_count(checkpoint, model, alone, tmp_path):
    freesam.save(
        build_sam2(meta.CONFIG, checkpoint, model.device, "eval", meta.overrides_for(SMALL)),
        tmp_path / "model.safetensors",
    )
    loaded = freesam.load(tmp_path / "model.safetensors", device=model.device)
    assert np.array_equal([masks[1] for masks in Tracker(loaded).track(clip(5), ONE)], alone)
    with torch.no_grad():
        loaded.memory_attention.norm.weight.neg_()
    assert not np.array_equal([masks[1] for masks in Tracker(loaded).track(clip(5), ONE)][1], alone[1])
    gone = weakref.ref(loaded)
    del loaded
    assert gone() is None


def logits_of(predictor, **options):
    state = predictor.init_state(clip(3), **options)
    predictor.add_new_points_or_box(state, 0, 1, box=BOX)
    predictor.add_new_mask(state, 0, 2, DISC)
    return torch.stack([logits for *_, logits in predictor.propagate_in_video(state)]).cpu()


@pytest.fixture(scope="module")
def exact(checkpoint):
    return logits_of(our_tracker(checkpoint, "cpu", apply_postprocessing=False))


@pytest.mark.parametrize(
    ("name", "precision", "error"),
    [
        ("aten", "fp16", 0.02),
        on_gpu("cuda", "int8", 0.1),
        *(on_gpu(None, *row) for row in [("fp32", 1e-3), ("fp16", 0.02), ("bf16", 0.15), ("int8", 0.1)]),
    ],
)
def test_every_backend_and_precision_is_near_fp32(checkpoint, exact, name, precision, error):
    predictor = our_tracker(checkpoint, DEVICE, precision, apply_postprocessing=False)
    with dispatch.using(backend(name) if name else dispatch.backend(DEVICE)):
        got = logits_of(predictor, offload_state_to_cpu=True)
    assert_near(got, exact, error, 10 * error)


@pytest.mark.gpu
def test_more_objects_compile_nothing(checkpoint, monkeypatch):
    import triton

    tracker, compiled = Tracker(our_tracker(checkpoint, DEVICE, "int8")), []
    list(tracker.track(clip(2), ONE))
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **about: compiled.append(about["repr"])
    )
    list(tracker.track(clip(10), {index: {index + 2: {"box": BOX}} for index in range(9)}))
    assert compiled == []


def test_a_hooked_decoder_runs_as_modules_and_says_so(checkpoint, exact):
    predictor = our_tracker(checkpoint, "cpu", apply_postprocessing=False)
    predictor.sam_mask_decoder.transformer.register_forward_hook(lambda *_: None)
    with pytest.warns(FallbackWarning, match="slower torch decoder"):
        assert_near(logits_of(predictor), exact, 1e-3)


def test_memories_near_a_correction_can_be_cleared(checkpoint):
    """Meta's code raises with this setting."""
    predictor = our_tracker(checkpoint, "cpu", settings=["++model.clear_non_cond_mem_around_input=true"])
    state = predictor.init_state(clip(12))
    predictor.add_new_points_or_box(state, 0, 1, box=BOX)
    list(predictor.propagate_in_video(state))
    predictor.add_new_points_or_box(state, 10, 1, **POINT)
    predictor.propagate_in_video_preflight(state)
    assert sorted(state["output_dict_per_obj"][0]["non_cond_frame_outputs"]) == [1, 2, 10]


@pytest.mark.parametrize(
    ("prompts", "cause"),
    [
        ([BOX], "dict by object id"),
        ({2: BOX}, "object 2: a prompt must be a dict"),
        ({2: {}}, "needs a box, points and labels, or a mask"),
        ({2: {"points": [], "labels": []}}, "list of points is empty"),
        ({2: {"bbox": BOX}}, "not 'bbox'"),
        ({2: {"box": BOX[:3]}}, "not 3 numbers"),
        ({2: {"box": [0, 0, np.nan, 9]}}, "NaN"),
        ({2: {"points": [[1, 2]]}}, "points and labels must be given together"),
        ({2: {"points": [[1, 2, 3], [4, 5, 6]], "labels": [1, 1, 1]}}, "N x 2"),
        ({2: {"points": [[1, 2]], "labels": [1, 0]}}, "1 points and 2 labels"),
        ({2: {"points": [[1, 2]], "labels": [5]}}, r"not \[5.0\]"),
        ({2: {"mask": DISC.T}}, r"\(90, 60\), and the frame's \(60, 90\)"),
        ({2: {"mask": DISC[..., None]}}, "must be H x W"),
        ({2: {"mask": DISC, "box": BOX}}, "cannot come with a box"),
    ],
)
def test_a_bad_prompt_names_its_cause_and_loses_nothing(model, alone, prompts, cause):
    tracker = Tracker(model)
    tracker.step(clip(5)[0], ONE[0])
    with pytest.raises(FreesamError, match=cause):
        tracker.step(clip(5)[1], {3: POINT} | prompts if isinstance(prompts, dict) else prompts)
    masks = tracker.step(clip(5)[1])
    assert list(masks) == [1] and np.array_equal(masks[1], alone[1])


def test_other_mistakes_name_their_cause(model, tiny_checkpoint):
    state = model.init_state(clip(2))
    calls = {
        "tracking needs a SAM 2": lambda: Tracker(freesam.load(tiny_checkpoint, precision="fp32")),
        "cannot track: its checkpoint has no memory_attention": lambda: Tracker(tiny_sam2()),
        "no object 4": lambda: Tracker(model).remove(4),
        "dict by frame index": lambda: Tracker(model).track(clip(2), {"1": {}}),
        "no frame 2: the video's are 0 to 1": lambda: model.add_new_mask(state, 2, 1, DISC),
        "needs clear_old_points": lambda: model.add_new_points(state, 0, 1, box=BOX, clear_old_points=False),
        "nothing to track": lambda: next(model.propagate_in_video(state)),
        "no object 1": lambda: model.remove_object(state, 1, strict=True),
        "no frames": lambda: model.init_state([]),
        "fill_holes is not one of": lambda: SAM2VideoPredictor(model, fill_holes=8),
        "must be a whole number from 1": lambda: SAM2VideoPredictor(model, memory_temporal_stride_for_eval=0),
    }
    for cause, call in calls.items():
        with pytest.raises(FreesamError, match=cause):
            call()
