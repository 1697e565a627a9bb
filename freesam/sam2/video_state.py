"""The video predictor's state. It is a dict with Meta's keys, because other programs read and edit it."""

from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from freesam.models.sam2.video.recall import History

State = dict[str, Any]
Output = dict[str, Any]
"""One object on one frame: `pred_masks`, `obj_ptr`, `object_score_logits`, and the memory once it is made."""

PROMPTED, TRACKED = "cond_frame_outputs", "non_cond_frame_outputs"
_PER_OBJECT = (
    *("point_inputs_per_obj", "mask_inputs_per_obj"),
    *("output_dict_per_obj", "temp_output_dict_per_obj", "frames_tracked_per_obj"),
)


class VideoObject(NamedTuple):
    """One object's entries in a state. Each is by frame, or by PROMPTED and TRACKED and then by frame."""

    points: dict[int, dict[str, Tensor]]
    masks: dict[int, Tensor]
    settled: dict[str, dict[int, Output]]
    fresh: dict[str, dict[int, Output]]  # from prompts since the last propagation, without memories
    visited: dict[int, dict[str, bool]]  # whether propagation went through in `reverse`

    def output(self, frame: int, kind: str) -> Output | None:
        """The latest one. A fresh one only counts if it is of this kind."""
        places = self.fresh[kind], self.settled[PROMPTED], self.settled[TRACKED]
        return next((place[frame] for place in places if frame in place), None)


def history_of(settled: dict[str, dict[int, Output]]) -> History[Output]:
    return History(settled.get(PROMPTED, {}), settled.get(TRACKED, {}), _memory_of, itemgetter("obj_ptr"))


def _memory_of(output: Output) -> Tensor:
    return output["maskmem_features"].view(output["maskmem_features"].shape[1], -1).T


def new_state(
    images: Any, size: tuple[int, ...], device: torch.device, video_on_cpu: bool, state_on_cpu: bool
) -> State:
    state: State = {
        "images": images,
        "num_frames": len(images),
        "video_height": size[0],
        "video_width": size[1],
    }
    state |= {"offload_video_to_cpu": video_on_cpu, "offload_state_to_cpu": state_on_cpu}
    state |= {
        "device": device,
        "storage_device": torch.device("cpu") if state_on_cpu else device,
        "obj_ids": [],
    }
    return state | {
        key: {} for key in ("cached_features", "constants", "obj_id_to_idx", "obj_idx_to_id", *_PER_OBJECT)
    }


def objects_in(state: State) -> dict[Any, VideoObject]:
    indices = state["obj_id_to_idx"].items()
    return {name: VideoObject(*(state[key][index] for key in _PER_OBJECT)) for name, index in indices}


def set_objects(state: State, objects: dict[Any, VideoObject]) -> None:
    """Make these the state's objects, numbered in this order."""
    state["obj_ids"], state["obj_idx_to_id"] = list(objects), dict(enumerate(objects))
    state["obj_id_to_idx"] = {name: index for index, name in enumerate(objects)}
    for field, key in enumerate(_PER_OBJECT):
        state[key] = {index: one[field] for index, one in enumerate(objects.values())}


def object_named(state: State, name: Any) -> VideoObject:
    """A new id adds an object."""
    if name not in (objects := objects_in(state)):
        objects[name] = VideoObject({}, {}, {PROMPTED: {}, TRACKED: {}}, {PROMPTED: {}, TRACKED: {}}, {})
        set_objects(state, objects)
    return objects[name]
