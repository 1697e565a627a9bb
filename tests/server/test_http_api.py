import hashlib
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pycocotools import mask as coco
from serving import client_of, library_mask, noise, run_lengths_of, upload
from tiny_sam2 import TINY, decisive_sam2

import freesam
from freesam.data import SAMPLE_IMAGE
from freesam.models.sam2.sizes import SIZES
from freesam.server.service import Service

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")

JSON = {"Content-Type": "application/json"}
PROMPTS = [
    {"points": [[5, 5]], "labels": [1]},
    {"box": [-4, 4, 30.5, 20]},
    {"points": [[5, 5], [20, 9]], "labels": [1, 0]},
    {"box": [4, 4, 30, 20], "points": [[9, 9]], "labels": [0]},
    {"points": [[30, 20]], "labels": [1]},
]


@pytest.fixture(params=["sam", "sam2"])
def model(request, sam, monkeypatch, tmp_path):
    if request.param == "sam":
        return sam
    monkeypatch.setitem(SIZES, "for tests", TINY)
    torch.save(decisive_sam2(seed=1).state_dict(), tmp_path / "sam2.pth")
    return freesam.load(tmp_path / "sam2.pth")


def test_health(client, sam):
    wanted = {"model": "tiny", "device": str(sam.device), "version": freesam.__version__}
    assert client.get("/health").json() == wanted


def test_the_id_is_the_files_hash(client):
    wanted = {"id": hashlib.sha256(noise(0)).hexdigest(), "width": 40, "height": 30}
    assert [client.post("/v1/images", content=noise(0)).json() for _ in range(2)] == [wanted] * 2


def test_masks_and_the_embedding_are_the_librarys(model, tmp_path):
    client = client_of(model)
    url = upload(client, noise(0))
    masks = client.post(f"{url}/masks", json={"prompts": PROMPTS}).json()["masks"]
    for found, prompt in zip(masks, PROMPTS, strict=True):
        assert np.array_equal(coco.decode(found["segmentation"]), library_mask(model, noise(0), **prompt))
        assert found["bbox"] == coco.toBbox(found["segmentation"]).tolist()
        assert found["area"] == coco.area(found["segmentation"])
    assert client.post(f"{url}/masks", json={"prompts": PROMPTS * 4}).json()["masks"] == masks * 4

    (tmp_path / "image.png").write_bytes(noise(0))
    predictor = freesam.SamPredictor(model)
    predictor.set_image(tmp_path / "image.png")
    freesam.save_embedding(predictor, tmp_path / "embedding")
    assert client.get(f"{url}/embedding").content == (tmp_path / "embedding").read_bytes()


def test_labels_default_to_the_object_and_no_prompts_give_no_masks(client):
    url = f"{upload(client, noise(0))}/masks"
    one, other = client.post(url, json={"prompts": [{"points": [[5, 5]]}, PROMPTS[0]]}).json()["masks"]
    assert one == other and client.post(url, json={"prompts": []}).json() == {"masks": []}


def test_objects_are_the_generators(client, sam):
    settings = {"points_per_side": 2, "stability_score_thresh": 0, "box_nms_thresh": 1, "crop_n_layers": 1}
    records = freesam.SamAutomaticMaskGenerator(sam, **settings).generate(SAMPLE_IMAGE)
    masks = client.post(f"{upload(client, SAMPLE_IMAGE.read_bytes())}/objects", json=settings).json()["masks"]
    assert records and [(one["segmentation"], one["predicted_iou"]) for one in masks] == [
        (run_lengths_of(one["segmentation"]), one["predicted_iou"]) for one in records
    ]


def test_warming_up_stores_nothing(sam, monkeypatch):
    service, shapes = Service(sam, "tiny"), []
    decode = service.segmenter.decode
    monkeypatch.setattr(service.segmenter, "decode", lambda *a: shapes.append(a[1][0].tokens()) or decode(*a))
    service.warm_up()
    assert shapes == [2, 2, 5] and "" not in service.images


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        ("masks", "{", 422, "not valid JSON"),
        ("masks", "", 422, "the body: Field required"),
        ("masks", {"box": [1, 1, 9, 9]}, 422, "prompts: Field required"),
        ("masks", [{"bbox": [1, 1, 9, 9]}], 422, "prompts[0].bbox: Extra"),
        ("masks", [{"box": [1, 1, 9]}], 422, "prompts[0].box[3]"),
        ("masks", [{"points": [[float("nan"), 1]]}], 422, "finite"),
        ("masks", [{"points": [["1", 1]]}], 422, "valid number"),
        ("masks", [{"points": [[1, 1]], "labels": [2]}], 422, "0 or 1"),
        ("masks", [{"points": [[1, 1]], "labels": [1, 0]}], 422, "one label per point, not 2 for 1"),
        ("masks", [{"points": [[1, 1]] * 65}], 422, "at most 64"),
        ("masks", [PROMPTS[0]] * 1025, 422, "at most 1024"),
        ("masks", [PROMPTS[0], {}], 400, "prompts[1]: a prompt needs a box, or a click"),
        ("masks", [{"box": [1, 5, 9, 5]}], 400, "Y0 < Y1"),
        ("masks", [{"box": [1, 1, 9, 1e300]}], 400, "too far outside"),
        ("masks", [{"box": [40, 1, 50, 9]}], 400, "box 40,1,50,9 is outside the image"),
        ("masks", [{"points": [[1, 31]]}], 400, "40 pixels wide and 30 high"),
        ("objects", {"points_per_side": 0}, 422, "points_per_side"),
        ("objects", {"points_per_side": 128, "crop_n_layers": 1}, 400, "81,920 points"),
        ("objects", {"crop_n_layers": 1, "crop_n_points_downscale_factor": 33}, 400, "without points"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_names_its_cause(client, route, body, status, cause):
    text = (
        body if isinstance(body, str) else json.dumps({"prompts": body} if isinstance(body, list) else body)
    )
    answer = client.post(f"{upload(client, noise(0))}/{route}", content=text, headers=JSON)
    assert answer.status_code == status and cause in answer.json()["error"]


def test_a_form_or_an_unknown_image_gets_advice(client):
    assert "not a form" in client.post("/v1/images", files={"file": noise(0)}).json()["error"]
    form = client.post(f"{upload(client, noise(0))}/masks", data={"prompts": "[]"})
    assert form.status_code == 422 and "Content-Type: application/json" in form.json()["error"]
    unknown = client.post("/v1/images/0/masks", json={"prompts": []})
    assert unknown.status_code == 404 and "upload it again" in unknown.json()["error"]


def test_any_numbers_get_a_reply_that_the_schema_lists(client):
    url, number = upload(client, noise(0)), st.floats() | st.floats(0, 30) | st.integers()
    listed = client.get("/openapi.json").json()["paths"]["/v1/images/{id}/masks"]["post"]["responses"]
    parts = {"box": st.tuples(*[number] * 4), "points": st.lists(st.tuples(number, number), max_size=2)}

    @given(st.fixed_dictionaries({}, optional=parts))
    def check(prompt):
        answer = client.post(f"{url}/masks", content=json.dumps({"prompts": [prompt]}), headers=JSON)
        model = listed[str(answer.status_code)]["content"]["application/json"]["schema"]["$ref"]
        assert list(answer.json()) == [model.rpartition("/")[2].lower()]

    check()
