"""What our SAM 2 predictor and generator do beyond Meta's, and their errors."""

import copy
import pickle

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE
from PIL import Image
from tiny import tiny_sam
from tiny_sam2 import decisive_sam2

import freesam
from freesam.errors import FreesamError
from freesam.models.family import family_of
from freesam.sam2.automatic_mask_generator import SAM2AutomaticMaskGenerator
from freesam.sam2.sam2_image_predictor import SAM2ImagePredictor

IMAGE = np.random.default_rng(0).integers(0, 256, (50, 70, 3), np.uint8)
BOX = [5, 8, 50, 40]


@pytest.fixture(scope="module")
def model():
    model = decisive_sam2()
    return family_of(model).convert(model, precision="int8", device=DEVICE)


def predictor_of(model, image=IMAGE, kind=SAM2ImagePredictor):
    predictor = kind(model)
    predictor.set_image(image)
    return predictor


def assert_equal(got, wanted):
    assert all(np.array_equal(*pair) for pair in zip(got, wanted, strict=True))


def test_autocast_and_inference_mode_change_nothing(model):
    def results():
        predictor = predictor_of(model)
        first = predictor.predict([[9, 9]], [1], multimask_output=False)
        settings = {"pred_iou_thresh": 0, "stability_score_thresh": 0, "min_mask_region_area": 4}
        records = SAM2AutomaticMaskGenerator(model, 2, use_m2m=True, **settings).generate(IMAGE)
        masks = [record["segmentation"] for record in records]
        return *first, *predictor.predict(box=BOX, mask_input=first[2]), masks

    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16):
        inside = results()
    assert_equal(inside, results())


def test_a_result_depends_on_no_other_image_or_prompt_and_is_never_overwritten(model):
    alone = predictor_of(model).predict(box=BOX, multimask_output=False)
    kept, predictor = copy.deepcopy(alone), SAM2ImagePredictor(model)
    predictor.set_image_batch([IMAGE[::-1], IMAGE, IMAGE[:9]])
    results = predictor.predict_batch(box_batch=[BOX, [[1, 2, 30, 30], BOX], BOX], multimask_output=False)
    assert_equal([each[1][1] for each in results], kept)
    assert_equal(alone, kept)


def test_other_kinds_of_image(model, tmp_path):
    wanted = predictor_of(model).predict(box=BOX)
    turned = Image.Exif()
    turned[0x112] = 6
    Image.fromarray(IMAGE).save(tmp_path / "plain.png")
    Image.fromarray(IMAGE).save(tmp_path / "turned.png", exif=turned)
    with Image.open(tmp_path / "turned.png") as as_stored:
        for image in (
            tmp_path / "plain.png",
            as_stored,
            np.dstack([IMAGE, np.full_like(IMAGE[..., 0], 255)]),
        ):
            assert_equal(predictor_of(model, image).predict(box=BOX), wanted)


def test_no_boxes_give_no_masks(model):
    for boxes in ([], np.zeros((0, 4))):
        results = predictor_of(model).predict(box=boxes, multimask_output=False)
        assert [x.shape for x in results] == [(0, 1, 50, 70), (0, 1), (0, 1, 32, 32)]


def test_a_subclass_keeps_its_steps(model):
    class Own(SAM2ImagePredictor):
        def _predict(self, *prompts, **options):
            assert prompts[2].device == self.device
            masks, scores, logits = super()._predict(*prompts, **options)
            return masks, -scores, logits

    predictor, wanted = predictor_of(model, kind=Own), predictor_of(model).predict(box=BOX)
    assert_equal(predictor.predict(box=BOX), (wanted[0], -wanted[1], wanted[2]))
    predictor._transforms.postprocess_masks = lambda masks, size: masks.new_ones((1, 3, *size))
    assert predictor.predict(box=BOX)[0].all()

    class Flipping(type(predictor._transforms)):
        def __call__(self, image):
            return super().__call__(image[::-1])

    predictor._transforms = Flipping(128, 0.0)
    predictor.set_image(IMAGE[::-1])
    torch.testing.assert_close(predictor._features, predictor_of(model)._features, atol=0.05, rtol=0)


def test_a_used_predictor_can_be_copied_and_pickled(model):
    for predictor in (predictor_of(model), predictor_of(model, kind=freesam.SamPredictor)):
        wanted = predictor.predict(box=BOX)
        for other in (copy.deepcopy(predictor), pickle.loads(pickle.dumps(predictor))):
            assert_equal(other.predict(box=BOX), wanted)


def test_embedding_files(model, tmp_path):
    first, second, path = predictor_of(model), SAM2ImagePredictor(model), tmp_path / "image.safetensors"
    with pytest.raises(FreesamError, match="no image to save"):
        freesam.save_embedding(second, path)
    freesam.save_embedding(first, path)
    freesam.load_embedding(second, path)
    assert_equal(second.predict(box=BOX), first.predict(box=BOX))
    freesam.load_embedding(other := freesam.SamPredictor(model), path)
    assert_equal(other.predict(box=BOX), predictor_of(model, kind=freesam.SamPredictor).predict(box=BOX))
    tuned = copy.deepcopy(model)
    tuned.no_mem_embed.data += 1
    for wrong in (tuned, tiny_sam()):
        with pytest.raises(FreesamError, match="from another model"):
            freesam.load_embedding(freesam.SamPredictor(wrong), path)
    first.set_image_batch([IMAGE, IMAGE])
    with pytest.raises(FreesamError, match=r"shape \[2, 32, 8, 8\] and"):
        freesam.save_embedding(first, path)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ({"point_coords": [[1, 2]]}, "needs point_labels"),
        ({"point_coords": [1, 2], "point_labels": [1]}, "must be N x 2"),
        ({"point_coords": [[1, 2]], "point_labels": [1, 0]}, r"point_labels must have shape \(1,\)"),
        ({"point_coords": [[1, np.nan]], "point_labels": [1]}, "point_coords holds NaN"),
        ({"box": [1, 2, 3]}, "box must be X0"),
        ({"box": "big"}, "box must be an array of numbers"),
        ({"box": [BOX, BOX], "point_coords": [[1, 2]], "point_labels": [1]}, "one for each prompt"),
        ({"mask_input": np.zeros((1, 9, 9))}, r"must have shape \(1, 1, 32, 32\)"),
    ],
)
def test_a_bad_prompt_is_named(model, call, message):
    with pytest.raises(FreesamError, match=message):
        predictor_of(model).predict(**call)


def test_calls_out_of_order_are_named(model):
    predictor = predictor_of(model)
    with pytest.raises(RuntimeError, match="call set_image_batch"):
        predictor.predict_batch()
    predictor._features["high_res_feats"].pop()
    with pytest.raises(FreesamError, match="finer levels must have the shapes"):
        predictor.predict()
    predictor.set_image_batch([IMAGE])
    with pytest.raises(FreesamError, match="1 images are set, and a list of prompts has 2"):
        predictor.predict_batch(box_batch=[BOX, BOX])
    with pytest.raises(FreesamError, match="divide it by 255"):
        predictor.set_image(IMAGE.astype(float))
    with pytest.raises(RuntimeError, match="call set_image first"):
        predictor.predict(box=BOX)


def test_other_models_and_bad_settings_are_named(model):
    with pytest.raises(FreesamError, match=r"must be a SAM 2 .* not a segment_anything"):
        SAM2ImagePredictor(tiny_sam())
    with pytest.raises(FreesamError, match="output_mode must be one of"):
        SAM2AutomaticMaskGenerator(model, output_mode="png")

    class Own(SAM2AutomaticMaskGenerator):
        def _process_batch(self):
            pass

    with pytest.raises(FreesamError, match=r"Own\._process_batch would be ignored"):
        Own(model).generate(IMAGE)
