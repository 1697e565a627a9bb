"""Reading the few settings of Meta's hydra configs that matter, without hydra."""

import importlib.util
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from freesam.errors import FreesamError, first_line, prefixed
from freesam.models.sam2.hiera import HieraShape
from freesam.models.sam2.sizes import SIZES, shape_from

Config = dict[str, Any]
"""Settings by their dotted names under `model`."""

DECODER = "sam_mask_decoder_extra_args."
STABILITY = {
    "dynamic_multimask_via_stability": False,
    "dynamic_multimask_stability_delta": 0.05,
    "dynamic_multimask_stability_thresh": 0.98,
}

_NAME = re.compile(r"sam2(?:[._]1)?_hiera_(t|s|b\+|l|tiny|small|base_plus|large)_?(\d+)?(?:\.ya?ml)?")
_OVERRIDE = re.compile(r"\+{0,2}model\.([\w.]+)=(.*)")
_TRUNK = "image_encoder.trunk."
# By the fields of HieraShape: the setting, and its value if a file leaves it out.
_SHAPE = {
    "image_size": ("image_size", 512),
    "width": (_TRUNK + "embed_dim", 96),
    "heads": (_TRUNK + "num_heads", 1),
    "stages": (_TRUNK + "stages", (2, 3, 16, 3)),
    "windows": (_TRUNK + "window_spec", (8, 4, 14, 7)),
    "global_blocks": (_TRUNK + "global_att_blocks", (12, 16, 20)),
    "position_side": (_TRUNK + "window_pos_embed_bkg_spatial_size", 14),
    "channels": ("image_encoder.neck.d_model", 256),
}
_FIXED = {
    "backbone_stride": 16,
    "directly_add_no_mem_embed": True,
    "image_encoder.neck.fpn_interp_model": "nearest",
    "image_encoder.neck.fpn_top_down_levels": [2, 3],
    "image_encoder.neck.fuse_type": "sum",
    "image_encoder.scalp": 1,
    "iou_prediction_use_sigmoid": True,
    "pred_obj_scores": True,
    "use_high_res_features_in_sam": True,
    _TRUNK + "q_stride": [2, 2],
}
VIDEO_FIXED = {
    "fixed_no_obj_ptr": True,
    "max_obj_ptrs_in_encoder": 16,
    "memory_attention.layer.activation": "relu",
    "memory_attention.layer.cross_attention.num_heads": 1,
    "memory_attention.layer.self_attention.num_heads": 1,
    "multimask_max_pt_num": 1,
    "multimask_min_pt_num": 0,
    "multimask_output_for_tracking": True,
    "multimask_output_in_sam": True,
    "num_maskmem": 7,
    "only_obj_ptrs_in_the_past_for_eval": True,
    "sigmoid_bias_for_mem_enc": -10,
    "sigmoid_scale_for_mem_enc": 20,
    "soft_no_obj_ptr": False,
    "use_mask_input_as_output_without_sam": True,
    "use_multimask_token_for_obj_ptr": True,
    "use_obj_ptrs_in_encoder": True,
}
_KNOWN = {*_FIXED, *(key for key, _ in _SHAPE.values()), *(DECODER + name for name in STABILITY)}
# Settings for video, for training or for speed, and those that follow from others.
_NO_EFFECT = re.compile(r"mem|obj|frame|hole|overlap|compile|^multimask|mask_input|drop_path|neck\.[bp]")


def read_config(config_file: str | os.PathLike[str] | None) -> Config:
    """A file's settings, or else those that a released config's name stands for. None has none."""
    if config_file is None:
        return {}
    if not isinstance(config_file, str | os.PathLike):
        raise FreesamError(f"config_file must be a name or a path, not {type(config_file).__name__}")
    for path in filter(os.path.isfile, _places(Path(config_file).expanduser())):
        with prefixed(path):
            if (config := _read_file(path)) is not None:
                return config
    if (match := _NAME.fullmatch(Path(config_file).name)) is None:
        raise FreesamError(
            f"unknown config {str(config_file)!r}: give a YAML file, or a name such as "
            "configs/sam2.1/sam2.1_hiera_t.yaml (t, s, b+ or l)"
        )
    shape = next(shape for name, shape in SIZES.items() if name[0] == match[1][0])
    fields = asdict(shape) | ({"image_size": int(match[2])} if match[2] else {})
    return {key: fields[field] for field, (key, _) in _SHAPE.items()}


def with_overrides(config: Config, overrides: Iterable[str]) -> Config:
    """Each is as in `++model.image_size=512`."""
    config = dict(config)
    for override in overrides:
        match = _OVERRIDE.fullmatch(str(override))
        if match is None or not (match[1] in _KNOWN or _NO_EFFECT.search(match[1])):
            raise FreesamError(f"the override {override!r} is not one that freesam knows")
        with prefixed(override):
            config[match[1]] = _parse(match[2])
    require(config, _FIXED)
    return config


def require(config: Config, fixed: Config) -> None:
    for key, wanted in fixed.items():
        if config.get(key, wanted) != wanted:
            raise FreesamError(f"the config's {key} is {config[key]!r}, and freesam only runs {wanted!r}")


def stated_in(config: Config) -> dict[str, Any]:
    """Those fields of HieraShape that the config has."""
    stated = {field: config[key] for field, (key, _) in _SHAPE.items() if key in config}
    stated = {field: tuple(x) if isinstance(x, list) else x for field, x in stated.items()}
    if isinstance(sides := stated.get("position_side"), tuple) and sides:
        stated["position_side"] = sides[0]
    return stated


def shape_of(config: Config) -> HieraShape | None:
    """None unless it is a whole config."""
    stated = stated_in(config)
    return shape_from(stated) if stated.keys() == _SHAPE.keys() else None


def _places(path: Path) -> Iterator[Path]:
    """Hydra only looks inside Meta's package, so that is where people edit configs and add their own."""
    spec = importlib.util.find_spec("sam2")
    for folder in ("", *((spec and spec.submodule_search_locations) or ())):
        yield from (Path(folder, f"{path}{suffix}") for suffix in ("", ".yaml"))


def _parse(text: str | bytes) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise FreesamError(f"not YAML: {first_line(error)}") from error


def _read_file(path: Path) -> Config | None:
    """None for a symbolic link that was checked out as text, as Meta's top-level configs may be."""
    content = _parse(path.read_bytes())
    if isinstance(content, str):
        return None
    flat = dict(_flattened(content, ""))
    prefix = "trainer.model." if any(key.startswith("trainer.model.") for key in flat) else "model."
    config = {
        key.removeprefix(prefix): flat.get(value[2:-1], value) if str(value).startswith("${") else value
        for key, value in flat.items()
        if key.startswith(prefix)
    }
    if not str(config.get(_TRUNK + "_target_")).endswith(".Hiera"):
        raise FreesamError("this is not the config of a SAM 2 with a Hiera encoder")
    return dict(_SHAPE.values()) | config


def _flattened(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, dict):
        for key, child in node.items():
            yield from _flattened(child, f"{name}.{key}")
    else:
        yield name[1:], node
