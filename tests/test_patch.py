"""`freesam.patch`, for libraries that import segment-anything or sam2 themselves."""

import importlib
import importlib.util
import subprocess
import sys
import types
import warnings

import numpy as np
import pytest
import segment_anything
import torch
from places import ROOT
from segment_anything import SamPredictor as StockPredictor
from segment_anything.modeling import Sam
from tiny import tiny_sam

import freesam
from freesam.errors import FallbackWarning

BUILDERS = ("build_sam", "build_sam_vit_b", "build_sam_vit_h", "build_sam_vit_l")
HOMES = {
    "SamAutomaticMaskGenerator": "automatic_mask_generator",
    "SamPredictor": "predictor",
    **dict.fromkeys(("sam_model_registry", *BUILDERS), "build_sam"),
}
SAM2_HOMES = {
    "build_sam2_video_predictor": "sam2.build_sam",
    "SAM2VideoPredictor": "sam2.sam2_video_predictor",
    "SAM2AutomaticMaskGenerator": "sam2.automatic_mask_generator",
    "SAM2ImagePredictor": "sam2.sam2_image_predictor",
    **dict.fromkeys(("build_sam2", "build_sam2_hf"), "sam2.build_sam"),
}
LIBRARY = """
from segment_anything import SamPredictor, sam_model_registry
from segment_anything.utils.transforms import ResizeLongestSide

class Predictor(SamPredictor):
    def __init__(self, sam):  # without SamPredictor's own
        self.model, self.transform = sam, ResizeLongestSide(sam.image_encoder.img_size)

def predictor(checkpoint):
    return Predictor(sam_model_registry["vit_b"](checkpoint=checkpoint).to(device="cpu"))
"""
# Other test modules have imported the originals.
pytestmark = pytest.mark.filterwarnings("ignore:the original, slower names")


@pytest.fixture(autouse=True)
def unpatch_afterwards(monkeypatch):
    for name, home in HOMES.items():
        for module in (segment_anything, importlib.import_module(f"segment_anything.{home}")):
            monkeypatch.setattr(module, name, getattr(module, name))
    if getattr(importlib.util.find_spec("sam2"), "origin", None):  # not the folder tests/sam2
        for name, home in SAM2_HOMES.items():
            monkeypatch.setattr(f"{home}.{name}", getattr(importlib.import_module(home), name))
    yield
    for name, module in sys.modules.copy().items():
        if name.startswith("sam2") and getattr(module, "__name__", None) == f"freesam.{name}":
            del sys.modules[name]


def import_library(name, monkeypatch):
    module = types.ModuleType(name)
    monkeypatch.setitem(sys.modules, name, module)
    exec(LIBRARY, vars(module))
    return module


def test_every_import_path_gives_our_names():
    freesam.patch()
    for name, home in HOMES.items():
        for path in ("segment_anything", f"segment_anything.{home}"):
            assert getattr(importlib.import_module(path), name) is getattr(freesam, name)
    assert segment_anything.modeling.Sam is Sam
    assert freesam.SamPredictor.__base__ is StockPredictor is not freesam.SamPredictor


def test_a_library_gets_int8_and_freesams_masks(tmp_path, monkeypatch):
    torch.save(tiny_sam(depth=12, embed_dim=32).state_dict(), tmp_path / "sam.pth")
    image = np.random.default_rng(0).integers(0, 256, (96, 128, 3), dtype=np.uint8)

    def logits(predictor):
        predictor.set_image(image)
        return predictor.predict(box=np.array([10, 20, 80, 90]), return_logits=True)[0]

    wanted = logits(freesam.SamPredictor(freesam.load(tmp_path / "sam.pth", device="cpu")))
    freesam.patch()
    predictor = import_library("a_library", monkeypatch).predictor(tmp_path / "sam.pth")
    assert predictor.model.image_encoder.precision == "int8"
    assert np.array_equal(logits(predictor), wanted)


def test_freesam_still_builds_on_the_originals(monkeypatch):
    monkeypatch.setitem(segment_anything.sam_model_registry, "vit_b", tiny_sam)
    freesam.patch()
    sam = freesam.optimize(segment_anything.sam_model_registry["vit_b"]())
    settings = {"points_per_side": 2, "pred_iou_thresh": 0, "stability_score_thresh": 0}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*replaced", FallbackWarning)
        generator = segment_anything.SamAutomaticMaskGenerator(sam, **settings)
        records = generator.generate(np.zeros((48, 64, 3), np.uint8))
    assert sam.image_encoder.precision == "int8"
    assert {record["segmentation"].shape for record in records} == {(48, 64)}


def test_earlier_imports_are_named_once(monkeypatch):
    early = import_library("an_early_library", monkeypatch)
    monkeypatch.setitem(sys.modules, "only_the_package", types.ModuleType("only_the_package"))
    sys.modules["only_the_package"].segment_anything = segment_anything
    with pytest.warns(FallbackWarning, match=r"an_early_library.*call freesam\.patch\(\) before") as caught:
        freesam.patch()
    assert "only_the_package" not in str(caught[0].message) and "freesam.stock" not in str(caught[0].message)
    assert early.SamPredictor is StockPredictor
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        freesam.patch()
    assert segment_anything.SamPredictor is freesam.SamPredictor


def test_metas_sam2_gives_our_names_and_keeps_its_others(monkeypatch):
    metas = pytest.importorskip("sam2.build_sam")
    monkeypatch.setitem(sys.modules, "an_early_library", early := types.ModuleType("an_early_library"))
    early.build_sam2, table = metas.build_sam2, metas.HF_MODEL_ID_TO_FILENAMES
    with pytest.warns(FallbackWarning, match="an_early_library"):
        freesam.patch()
    for name, home in SAM2_HOMES.items():
        assert getattr(importlib.import_module(home), name).__module__ == f"freesam.{home}"
    assert metas.HF_MODEL_ID_TO_FILENAMES is table


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["sam2", "hydra"])
def test_sam2_can_be_imported_without_metas_package(missing):
    code = f"""
import sys
sys.modules["{missing}"] = None
import freesam
freesam.patch()
freesam.patch()
import sam2.automatic_mask_generator
from sam2.build_sam import build_sam2, build_sam2_video_predictor
from sam2.sam2_image_predictor import SAM2ImagePredictor
from sam2.sam2_video_predictor import SAM2VideoPredictor
from sam2.utils.misc import fill_holes_in_mask_scores
from sam2.utils.transforms import SAM2Transforms
generator = sam2.automatic_mask_generator.SAM2AutomaticMaskGenerator(build_sam2("sam2_hiera_t.yaml"))
assert type(generator.predictor) is SAM2ImagePredictor
assert type(generator.predictor._transforms) is SAM2Transforms
assert type(build_sam2_video_predictor("sam2_hiera_t.yaml")) is SAM2VideoPredictor
assert SAM2ImagePredictor.__module__ == "freesam.sam2.sam2_image_predictor"
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
