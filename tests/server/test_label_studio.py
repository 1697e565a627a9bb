"""Label Studio's requests, as its ml/api_connector.py and its editor make them, against a stand-in for it."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from serving import client_of, library_mask, noise

from freesam.errors import FreesamError
from freesam.masks.rle import from_mask
from freesam.server import limits
from freesam.server.label_studio.brush import to_brush
from freesam.server.label_studio.client import LabelStudio

CONFIG = """<View>
  <Image name="image" value="$photo" zoom="true"/>
  <BrushLabels name="brush" toName="image"><Label value="Cup"/><Label value="Spoon"/></BrushLabels>
  <KeyPointLabels name="click" toName="image" smart="true"><Label value="Spoon"/></KeyPointLabels>
  <RectangleLabels name="box" toName="image" smart="true"><Label value="Other"/></RectangleLabels>
</View>"""
LINK = "/data/upload/1/0a1b2c3d-noise.png"
PERSONAL_TOKEN = "head.claims.signature"


def region(id, kind, label, **value):
    drawn = {"original_width": 40, "original_height": 30, "image_rotation": 0, "origin": "manual"}
    names = {"id": id, "from_name": "click" if kind == "keypointlabels" else "box", "to_name": "image"}
    return drawn | names | {"type": kind, "value": value | {kind: [label]}}


def keypoint(id, x, y, is_positive=True):
    drawn = region(id, "keypointlabels", "Spoon", x=x, y=y, width=0.3, labels=["Spoon"])
    return drawn | {"is_positive": is_positive}


CLICK, AWAY = keypoint("a", 25, 50), keypoint("b", 75, 20, is_positive=False)
BOX = region("c", "rectanglelabels", "Other", x=10, y=20, width=50, height=60, rotation=0)


def request(regions, link=LINK, **changes):
    task = {
        "id": 7,
        "data": {"photo": link},
        "project": 1,
        "annotations": [],
        "drafts": [],
        "predictions": [],
    }
    params = {"login": None, "password": None, "context": None if regions is None else {"result": regions}}
    return {"tasks": [task], "project": "1.1700000000", "label_config": CONFIG, "params": params} | changes


def read_brush(rle):
    bits, place = "".join(f"{byte:08b}" for byte in rle), 0

    def take(count):
        nonlocal place
        place += count
        return int(bits[place - count : place], 2)

    total, word, widths, values = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)], []
    while len(values) < total:
        repeats, length = take(1), take(widths[take(2)]) + 1
        values += [take(word)] * length if repeats else [take(word) for _ in range(length)]
    return np.array(values)


@contextmanager
def stand_in(elsewhere=None):
    """Gives its address, and the paths that it was asked for."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def reply(self, status, body=b"", **headers):
            seen.append(self.path)
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            valid = (self.path, body) == ("/api/token/refresh/", {"refresh": PERSONAL_TOKEN})
            self.reply(200 if valid else 401, b'{"access": "short-lived"}')

        def do_GET(self):
            if self.headers["Authorization"] not in ("Token legacy", "Bearer short-lived"):
                self.reply(401)
            elif self.path == "/moved":
                self.reply(302, Location=elsewhere + LINK)
            else:
                self.reply(200 if self.path == LINK else 404, noise(0))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", seen
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def backend(sam):
    with stand_in() as (address, _):
        yield client_of(sam, studio=LabelStudio(address, "legacy"))


def test_the_reader_of_these_tests_agrees_with_the_sdk():
    mask = [[1, 1, 0, 0, 0], [0, 1, 1, 0, 1], [1, 0, 0, 0, 1]]
    # From `mask2rle` of label-studio-sdk 2.1.6.
    written = [0, 0, 0, 60, 57, 27, 252, 255, 247, 192, 39, 255, 140, 2, 127, 251, 96, 17, 255, 128]
    assert np.array_equal(read_brush(written), 255 * np.repeat(mask, 4))


@pytest.mark.parametrize("rows", [np.s_[:0], np.s_[:], np.s_[:128], np.s_[3:290]], ids=str)
def test_long_runs_are_split(rows):
    mask = np.zeros((300, 128), bool)
    mask[rows] = True
    assert np.array_equal(read_brush(to_brush(from_mask(mask), mask.shape)), 255 * mask.repeat(4))


@pytest.mark.parametrize("key", ["legacy", PERSONAL_TOKEN])
def test_a_session(sam, key):
    steps = [
        ([CLICK], {"points": [[10, 15]], "labels": [1]}, "Spoon"),
        ([CLICK, AWAY], {"points": [[10, 15], [30, 6]], "labels": [1, 0]}, "Spoon"),
        ([BOX], {"box": [4, 6, 24, 24]}, "Cup"),
        ([BOX, AWAY, AWAY], {"box": [4, 6, 24, 24], "points": [[30, 6]], "labels": [0]}, "Spoon"),
    ]
    with stand_in() as (address, seen):
        client = client_of(sam, studio=LabelStudio(address, key), token="secret")
        client.auth = "label-studio", "secret"
        assert client.get("/label-studio/health").json()["status"] == "UP"
        setup = {"project": "1.1700000000", "schema": CONFIG, "hostname": "", "access_token": "unused"}
        assert client.post("/label-studio/setup", json=setup).json()["model_version"] == "freesam tiny"
        assert client.post("/label-studio/predict", json=request(None)).json() == {"results": []}
        for regions, prompt, label in steps:
            (prediction,) = client.post("/label-studio/predict", json=request(regions)).json()["results"]
            (brush,) = prediction["result"]
            fields = "type", "from_name", "to_name", "original_width", "original_height"
            assert [brush[name] for name in fields] == ["brushlabels", "brush", "image", 40, 30]
            assert (brush["value"]["format"], brush["value"]["brushlabels"]) == ("rle", [label])
            alpha = read_brush(brush["value"]["rle"]).reshape(30, 40, 4)[..., 3]
            assert np.array_equal(alpha, 255 * library_mask(sam, noise(0), **prompt))
        (nothing,) = client.post("/label-studio/predict", json=request([AWAY])).json()["results"]
        assert nothing["result"] == []
        assert client.post("/label-studio/webhook", json={"action": "ANNOTATION_CREATED"}).is_success
    assert seen == ["/api/token/refresh/"] * (key != "legacy") + [LINK]


def test_images_come_only_from_the_operators_address(sam, monkeypatch):
    with stand_in() as (other, seen_by_other), stand_in(other) as (address, _):
        monkeypatch.setenv("http_proxy", other)
        client, place = client_of(sam, studio=LabelStudio(address, "legacy")), other.removeprefix("http://")
        client.post("/label-studio/setup", json={"hostname": other, "access_token": "legacy"})
        for link, status in [
            (address + LINK, 200),
            (other + LINK, 400),
            (f"//{place}{LINK}", 400),
            (f"{address}@{place}{LINK}", 400),
            (f"file://{LINK}", 400),
            ("/moved", 424),
        ]:
            assert client.post("/label-studio/predict", json=request([CLICK], link)).status_code == status
    assert seen_by_other == []


def test_an_address_may_have_a_prefix():
    studio = LabelStudio("http://localhost:8080/studio", None)
    links = "/data/local-files/?d=a%20b.jpg", "/studio/data/local-files/?d=a b.jpg"
    assert {str(studio.locate(link)) for link in links} == {f"http://localhost:8080/studio{links[0]}"}
    with pytest.raises(FreesamError, match="only from"):
        studio.locate("https://localhost:8080/studio/a.jpg")


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (request([CLICK], "/gone.png"), 424, "404 for /gone.png"),
        (request([CLICK], None), 400, "no image URL under 'photo'"),
        (request([CLICK], label_config="<View>"), 400, "not valid XML"),
        (request([CLICK], label_config="<View/>"), 400, "needs a BrushLabels"),
        (request([CLICK | {"original_width": 41}]), 400, "regions are for 41 x 30"),
        (request([CLICK | {"original_width": None}]), 400, "original_width"),
        (request([keypoint("a", "left", 1)]), 400, "must be a number"),
        (request([{}]), 422, "params.context.result[0].value"),
    ],
)
def test_a_failure_names_its_cause(backend, body, status, cause):
    answer = backend.post("/label-studio/predict", json=body)
    assert answer.status_code == status and cause in answer.json()["error"]


def test_a_faulty_set_up_names_its_cause(sam, client, monkeypatch):
    def failure(key):
        client = client_of(sam, studio=LabelStudio(address, key))
        return client.post("/label-studio/predict", json=request([CLICK])).json()["error"]

    assert "--label-studio" in client.get("/label-studio/health").json()["error"]
    with stand_in() as (address, _):
        assert "set LABEL_STUDIO_API_KEY" in failure(None)
        monkeypatch.setattr(limits, "MAX_UPLOAD", 99)
        assert "image is over the limit" in failure("legacy")
    assert "no answer from Label Studio" in failure("legacy")
