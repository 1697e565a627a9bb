"""The routes under /pictures, which `freesam demo` has had since 0.1."""

import base64
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from serving import client_of, library_mask, noise

from freesam.server import limits

CLICK = {"points": [[5, 5, 1]]}


def upload(client, data):
    return f"/pictures/{client.post('/pictures', content=data).json()['key']}"


def test_each_tab_has_its_own_picture(client, sam, tmp_path):
    files = [noise(0), noise(1, (50, 20), np.uint16, "TIFF")]
    for data, url in [(data, upload(client, data)) for data in files]:
        (tmp_path / "image").write_bytes(data)
        wanted = library_mask(sam, tmp_path / "image", [[5, 5]], [1]) * np.uint8(255)
        png = client.post(f"{url}/mask.png", json=CLICK).content
        assert np.array_equal(Image.open(io.BytesIO(png)), wanted)
        stencil = base64.b64decode(client.post(f"{url}/mask", json=CLICK).json()["stencil"].split(",")[1])
        assert np.array_equal(Image.open(io.BytesIO(stencil)).convert("RGBA").getchannel("A"), wanted)


def test_the_least_recently_used_picture_goes(sam):
    client = client_of(sam, store_mib=30_000 / limits.MIB)  # an embedding has 8 kB, and a file 4
    first, second = upload(client, noise(0)), upload(client, noise(1))
    client.post(f"{first}/mask", json=CLICK)
    upload(client, noise(2))
    assert client.post(f"{first}/mask", json=CLICK).status_code == 200
    dropped = client.post(f"{second}/mask", json=CLICK)
    assert dropped.status_code == 400 and "open it again" in dropped.json()["error"]


@pytest.mark.parametrize("route", ["/pictures", "/v1/images"])
@pytest.mark.parametrize("data", [b"", b"words", noise(0)[:200], noise(0, (1, 900))], ids=len)
def test_a_bad_file_gets_one_line_without_the_servers_path(client, route, data):
    answer = client.post(route, content=data)
    assert answer.status_code == 400
    assert len(answer.json()["error"].splitlines()) == 1 and "freesam-upload-" not in answer.text


@pytest.mark.parametrize(("route", "status"), [("/pictures", 400), ("/v1/images", 413)])
def test_too_many_pixels_are_refused(sam, monkeypatch, route, status):
    monkeypatch.setattr(limits, "MAX_PIXELS", 1000)
    answer = client_of(sam).post(route, content=noise(0))
    assert answer.status_code == status and answer.json()["error"].endswith("over the limit of 1,000")


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ({"points": [[1, 1, 0]]}, "click on the object"),
        ({"points": [[1, 1, 2]]}, "0 or 1"),
        ({"points": [[float("nan"), 1, 1]]}, "NaN"),
        ({"points": [[1, 1, 1]] * 65}, "64 points"),
        ({"box": [9, 9, 1, 1]}, "X0 < X1"),
    ],
)
def test_a_bad_prompt_names_its_cause(client, prompt, cause):
    assert (
        cause in client.post(f"{upload(client, noise(0))}/mask", content=json.dumps(prompt)).json()["error"]
    )


def test_any_prompt_gets_a_mask_or_a_message(client):
    url = upload(client, noise(0))
    values = st.recursive(st.none() | st.integers(0, 2) | st.floats(-99, 99) | st.just("a"), st.lists)

    @given(values | st.fixed_dictionaries({"points": values, "box": values}))
    def check(prompt):
        answer = client.post(f"{url}/mask", json=prompt)
        assert {200: "stencil", 400: "error"}[answer.status_code] in answer.json()

    check()


def test_a_preview_is_shrunk_to_its_side(client):
    url = upload(client, noise(0, (30, 2100)))
    previews = (client.get(f"{url}/preview.jpg{query}").content for query in ("", "?side=4096"))
    assert [Image.open(io.BytesIO(one)).width for one in previews] == [2048, 2100]
