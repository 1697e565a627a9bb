import base64
import io
import shutil
import socket
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

import freesam
from freesam.cli.main import app as cli
from freesam.data import SAMPLE_IMAGE
from freesam.server import images, network

pytest.importorskip("flask")
waitress = pytest.importorskip("waitress")

from freesam.server.app import create_app  # noqa: E402

BROWSER_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
CLICK = {"points": [[5, 5, 1]]}


@pytest.fixture(scope="module")
def sam(tiny_checkpoint):
    return freesam.load(tiny_checkpoint)


@pytest.fixture(scope="module")
def client(sam):
    return create_app(sam, "tiny", "127.0.0.1").test_client()


def noise(seed, shape=(30, 40, 3), dtype=np.uint8, kind="PNG", **options):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=dtype)).save(
        buffer, kind, **options
    )
    return buffer.getvalue()


def upload(client, data):
    return f"/pictures/{client.post('/pictures', data=data).json['key']}"


def best_mask(sam, path, *prompts, several=False):
    predictor = freesam.SamPredictor(sam)
    predictor.set_image(path)
    masks, scores, _ = predictor.predict(*prompts, multimask_output=several)
    assert 0 < masks[scores.argmax()].mean() < 1
    return masks[scores.argmax()] * np.uint8(255)


def test_each_tab_has_its_own_picture(client, sam, tmp_path):
    files = [noise(0), noise(1, (50, 20), np.uint16, "TIFF")]
    for data, url in [(data, upload(client, data)) for data in files]:
        (tmp_path / "image").write_bytes(data)
        wanted = best_mask(sam, tmp_path / "image", [[5, 5]], [1], several=True)
        assert np.array_equal(Image.open(io.BytesIO(client.post(f"{url}/mask.png", json=CLICK).data)), wanted)
        stencil = base64.b64decode(client.post(f"{url}/mask", json=CLICK).json["stencil"].split(",")[1])
        assert np.array_equal(Image.open(io.BytesIO(stencil)).convert("RGBA").getchannel("A"), wanted)


def test_the_least_recently_used_picture_goes(monkeypatch, sam):
    monkeypatch.setattr(images, "MAX_IMAGES", 2)
    client = create_app(sam, "tiny", "127.0.0.1").test_client()
    first, second = upload(client, noise(0)), upload(client, noise(1))
    client.post(f"{first}/mask", json=CLICK)
    upload(client, noise(2))
    assert client.post(f"{first}/mask", json=CLICK).status_code == 200
    assert "open it again" in client.post(f"{second}/mask", json=CLICK).json["error"]


@pytest.mark.parametrize("data", [b"", b"words", noise(0)[:200], noise(0, (1, 900))], ids=len)
def test_a_bad_file_gets_one_line_without_the_servers_path(client, data):
    answer = client.post("/pictures", data=data)
    assert answer.status_code == 400
    assert len(answer.json["error"].splitlines()) == 1 and "freesam-demo-" not in answer.json["error"]


def test_too_many_pixels_are_refused(client, monkeypatch):
    monkeypatch.setattr("freesam.server.app._MAX_PIXELS", 1000)
    assert client.post("/pictures", data=noise(0)).json["error"].endswith("over the limit of 1,000")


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
    assert cause in client.post(f"{upload(client, noise(0))}/mask", json=prompt).json["error"]


def test_any_prompt_gets_a_mask_or_a_message(client):
    url = upload(client, noise(0))
    values = st.recursive(st.none() | st.integers(0, 2) | st.floats(-99, 99) | st.just("a"), st.lists)

    @given(values | st.fixed_dictionaries({"points": values, "box": values}))
    def check(prompt):
        answer = client.post(f"{url}/mask", json=prompt)
        assert {200: "stencil", 400: "error"}[answer.status_code] in answer.json

    check()


@pytest.mark.parametrize(
    ("listening", "headers", "status"),
    [
        ("127.0.0.1", {"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ("127.0.0.1", {"Host": "[::1]:7860"}, 200),
        ("127.0.0.1", {"Host": "other.example"}, 403),
        ("127.0.0.1", {"Host": "192.0.2.1"}, 403),
        ("127.0.0.1", {"Origin": "http://other.example"}, 403),
        ("127.0.0.1", {"Origin": "http://localhost:1"}, 403),
        ("127.0.0.1", {"Origin": "null"}, 403),
        ("0.0.0.0", {"Host": "192.0.2.1:7860"}, 200),
        ("0.0.0.0", {"Host": "other.example"}, 403),
        ("lab.example", {"Host": "LAB.example:7860"}, 200),
    ],
)
def test_other_sites_are_refused(sam, listening, headers, status):
    client = create_app(sam, "tiny", listening).test_client()  # calls the app, with no socket
    assert client.get("/about", headers=headers).status_code == status


def test_a_taken_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(cli, ["demo", "--port", str(taken.getsockname()[1])])
    assert result.exit_code == 2 and result.output.count("\n") == 1 and "in use" in result.output


def test_a_missing_extra_is_one_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "flask", None)
    result = CliRunner().invoke(cli, ["demo", "--port", "0"])
    assert result.exit_code == 2 and result.output.count("\n") == 1 and "freesam[demo]" in result.output


@pytest.mark.parametrize("host", [None, "0.0.0.0"])
def test_only_another_host_warns(tiny_checkpoint, monkeypatch, host):
    monkeypatch.setattr(network, "build_server", lambda app, listener: SimpleNamespace(run=lambda: None))
    arguments = ["demo", "--model", str(tiny_checkpoint), "--port", "0", *(["--host", host] if host else [])]
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == 0 and "Open http://127.0.0.1:" in result.output
    assert ("no login" in result.output) == bool(host)


@pytest.fixture(scope="module")
def url(sam):
    listener = network.listen("127.0.0.1", 0)
    running = network.build_server(create_app(sam, "tiny", "127.0.0.1"), listener)
    thread = threading.Thread(target=running.run, daemon=True)
    thread.start()
    yield network.url_of(listener)
    running.task_dispatcher.shutdown()
    running.trigger.pull_trigger(lambda: waitress.wasyncore.close_all(running._map))
    thread.join(10)


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=BROWSER_FLAGS)


@pytest.fixture
def page(url, browser):
    """The page with its sample open. It must raise no error, and fetch nothing from elsewhere."""
    page, problems = browser.new_page(viewport={"width": 1000, "height": 700}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda sent: sent.url.startswith((url, "data:", "blob:")) or problems.append(sent.url))
    page.goto(url)
    page.wait_for_selector("#stage")
    yield page
    page.close()
    assert not problems


def drop(page, name, data):
    script = """([name, text]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    page.evaluate(script, [name, base64.b64encode(data).decode()])


def to_image(page, size, *places):
    shown = page.evaluate("document.querySelector('#picture').getBoundingClientRect().toJSON()")
    assert shown["width"] / shown["height"] == pytest.approx(size[0] / size[1], rel=0.01)
    return (np.array(places) - [shown["x"], shown["y"]]) / [shown["width"], shown["height"]] * size


def download(page):
    with page.expect_download() as started:
        page.click("#download")
    return started.value.suggested_filename, np.asarray(Image.open(started.value.path()))


def test_drop_click_drag_and_download(page, sam, tmp_path):
    path, exif = tmp_path / "turned.jpg", Image.Exif()
    exif[0x0112] = 6
    Image.open(SAMPLE_IMAGE).resize((2100, 1400)).save(path, exif=exif)
    drop(page, path.name, path.read_bytes())
    page.wait_for_selector("#size:text-is('1400 \u00d7 2100')")
    points = to_image(page, (1400, 2100), (480, 300), (550, 400), (420, 200))

    page.mouse.click(480, 300)
    name, mask = download(page)
    assert name == "turned-mask.png"
    assert np.array_equal(mask, best_mask(sam, path, points[:1], [1], several=True))
    assert page.is_visible("#mask") and page.inner_text("#area") == f"{np.count_nonzero(mask):,} px"
    assert page.inner_text("#encoder").endswith(" ms") and page.inner_text("#decoder").endswith(" ms")

    page.mouse.click(550, 400, button="right")
    page.keyboard.down("Shift")
    page.mouse.click(420, 200)
    page.keyboard.up("Shift")
    page.set_viewport_size({"width": 1000, "height": 900})
    page.mouse.move(600, 500)
    page.mouse.down()
    page.mouse.move(400, 150, steps=2)
    page.mouse.up()
    box = to_image(page, (1400, 2100), (400, 150), (600, 500)).ravel()
    assert np.array_equal(download(page)[1], best_mask(sam, path, points, [1, 0, 0], box))

    page.click("#undo")
    assert np.array_equal(download(page)[1], best_mask(sam, path, points, [1, 0, 0]))
    page.click("#clear")
    assert page.is_hidden("#mask") and page.is_disabled("#download")


def test_bad_input_is_a_message_and_names_stay_text(page):
    page.set_input_files("#file", {"name": "<b>a.png", "mimeType": "image/png", "buffer": noise(0)})
    page.wait_for_selector("#name:text-is('<b>a.png')")
    drop(page, "<b>notes.txt", b"words")
    assert (
        page.wait_for_selector("#message.error:has-text('notes')").inner_text().startswith("<b>notes.txt: ")
    )
    assert page.locator("b").count() == 0
    page.mouse.click(500, 300, button="right")
    page.wait_for_selector("#message:has-text('click on the object')")
    page.mouse.click(400, 300)
    assert download(page)[1].shape == (30, 40)


def test_a_late_answer_is_ignored(page):
    held = []
    page.route("**/mask", lambda route: held.append(route), times=1)
    page.mouse.click(500, 300)
    page.mouse.click(400, 350)
    area = page.wait_for_selector("#area:has-text('px')").inner_text()
    with page.expect_request_finished():
        held[0].fulfill(status=400, json={"error": "late"})
    assert f"{np.count_nonzero(download(page)[1]):,} px" == area == page.inner_text("#area")
    assert page.inner_text("#message") == ""


def test_a_large_upload_is_refused_before_it_is_sent(url):
    with socket.create_connection(("127.0.0.1", int(url.strip("/").split(":")[-1])), 10) as connection:
        connection.sendall(
            f"POST /pictures HTTP/1.1\r\nContent-Length: {network.MAX_UPLOAD + 1}\r\n\r\n".encode()
        )
        assert connection.makefile().readline().split()[1] == "413"
