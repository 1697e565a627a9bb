"""The page, in Chromium."""

import base64
import json
import shutil
from contextlib import contextmanager

import numpy as np
import pytest
from PIL import Image
from serving import app_of, library_mask, noise, run_lengths_of, running

from freesam.data import SAMPLE_IMAGE
from freesam.server.images import ImageStore

BROWSER_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
DESKTOP = {"viewport": {"width": 1000, "height": 700}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "is_mobile": True}
SIZE = 30, 20
SAMPLE = noise(3, (20, 30, 3))  # in place of the real one: a random model's masks of that are slow to draw


@pytest.fixture(scope="module")
def url(sam, tmp_path_factory):
    (sample := tmp_path_factory.mktemp("page") / "sample").write_bytes(SAMPLE)
    with pytest.MonkeyPatch.context() as patch, running(app_of(sam)) as url:
        patch.setattr("freesam.server.page.SAMPLE_IMAGE", sample)
        yield url


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    program = shutil.which("chromium") or shutil.which("google-chrome") or pytest.skip("needs Chromium")
    with api.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=BROWSER_FLAGS)


@contextmanager
def visiting(browser, url, device):
    """The page must raise no error, and fetch nothing from elsewhere."""
    page, problems = browser.new_page(**device), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda sent: sent.url.startswith((url, "data:", "blob:")) or problems.append(sent.url))
    page.goto(url)
    yield page
    page.close()
    assert not problems


@pytest.fixture
def page(url, browser):
    with visiting(browser, url, DESKTOP) as page:
        yield showing(page, "coffee.jpg")


def showing(page, name):
    page.wait_for_selector(f"body:not(.loading) #name:text-is('{name}')")
    return page


def drop(page, name, data):
    script = """([name, text]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], name));
        document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
    }"""
    page.evaluate(script, [name, base64.b64encode(data).decode()])


def drag(page, start, end, **button):
    page.mouse.move(*start)
    page.mouse.down(**button)
    page.mouse.move(*end, steps=2)
    page.mouse.up(**button)


def touch(page, *moments):
    """Each moment has the place of each finger."""
    session = page.context.new_cdp_session(page)
    kinds = ["touchStart", *["touchMove"] * (len(moments) - 1), "touchEnd"]
    for kind, fingers in zip(kinds, [*moments, []], strict=True):
        points = [{"id": index, "x": x, "y": y} for index, (x, y) in enumerate(fingers)]
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    page.evaluate("new Promise(requestAnimationFrame)")


def shown(page):
    return page.evaluate("document.querySelector('#picture').getBoundingClientRect().toJSON()")


def to_image(page, *places, size=SIZE):
    box = shown(page)
    assert box["width"] / box["height"] == pytest.approx(size[0] / size[1], rel=0.01)
    return ((np.array(places) - [box["x"], box["y"]]) / [box["width"], box["height"]] * size).clip(0, size)


def download(page, button, press="click"):
    with page.expect_download() as started:
        getattr(page, press)(button)
    name, path = started.value.suggested_filename, started.value.path()
    return name, json.loads(path.read_text()) if name.endswith(".json") else np.asarray(Image.open(path))


def assert_downloads(page, sam, wanted, image=SAMPLE, press="click"):
    """wanted: each object's prompt, as the screen's geometry gives it. Returns the COCO file."""
    with page.expect_request("**/labels.png") as sent:
        _, labels = download(page, "#download-labels", press)
    masks = []
    for prompt, expected in zip(sent.value.post_data_json["prompts"], wanted, strict=True):
        given = {name: value for name, value in prompt.items() if value}
        assert given.keys() == expected.keys()
        assert all(np.allclose(given[name], expected[name], atol=0.001) for name in given)
        masks.append(library_mask(sam, image, **given))
    painted = np.zeros_like(labels)
    for index in np.argsort([mask.sum() for mask in masks], kind="stable")[::-1]:
        painted[masks[index]] = index + 1
    assert labels.dtype == np.uint16 and np.array_equal(labels, painted)
    _, dataset = download(page, "#download-coco", press)
    assert [one["segmentation"] for one in dataset["annotations"]] == list(map(run_lengths_of, masks))
    assert page.locator("#objects li").count() == page.locator("#masks g").count() == len(masks)
    return dataset


def test_three_objects_by_mouse(page, sam):
    drag(page, (300, 300), (306, 305))  # a click that slips
    page.mouse.click(400, 350, button="right")
    page.keyboard.down("Shift")
    page.mouse.click(200, 250)
    page.keyboard.up("Shift")
    first = {"points": to_image(page, (300, 300), (400, 350), (200, 250)), "labels": [1, 0, 0]}

    drag(page, (100, 400), (300, 401))
    assert "box is flat" in page.inner_text("#message")
    assert shown(page)["x"] > 5
    drag(page, (5, 500), (250, 200))  # from outside the picture, and without the first object's clicks
    second = {"box": to_image(page, (5, 200), (250, 500)).ravel()}
    page.fill("li:nth-child(2) .category", "saucer")
    page.click("#next")
    page.mouse.click(5, 300)  # outside
    page.mouse.click(500, 300)
    page.keyboard.press("Enter")

    under_pointer, width = to_image(page, (450, 400)), shown(page)["width"]
    page.mouse.move(450, 400)
    page.mouse.wheel(0, -500)
    page.wait_for_function(f"() => picture.getBoundingClientRect().width > {2 * width}")
    assert to_image(page, (450, 400)) == pytest.approx(under_pointer, abs=0.001)
    drag(page, (450, 400), (400, 380), button="right")
    page.mouse.click(400, 380)
    page.click("li:nth-child(3) .delete")
    page.click("#fit")
    assert shown(page)["width"] == pytest.approx(width)
    dataset = assert_downloads(page, sam, [first, second, {"points": under_pointer, "labels": [1]}])
    assert dataset["images"] == [{"id": 1, "file_name": "coffee.jpg", "width": 30, "height": 20}]
    assert [one["name"] for one in dataset["categories"]] == ["object", "saucer"]
    assert [(one["id"], one["category_id"]) for one in dataset["annotations"]] == [(1, 1), (2, 2), (3, 1)]

    page.click("#clear")
    assert page.locator("li, #masks g, #marks g").count() == 0 and page.is_disabled("#download-coco")
    page.click("#undo")
    assert download(page, "#download-coco") == ("coffee-coco.json", dataset)


def test_three_objects_by_touch_on_a_phone(url, browser, sam):
    with visiting(browser, url, PHONE) as page:
        showing(page, "coffee.jpg")
        touch(page, [(150, 230)], [(160, 236)])  # a tap that slips
        page.tap("#remove")
        page.touchscreen.tap(250, 300)
        first = {"points": to_image(page, (150, 230), (250, 300)), "labels": [1, 0]}
        page.tap("#next")
        page.touchscreen.tap(80, 280)
        second = {"points": to_image(page, (80, 280)), "labels": [1]}
        touch(page, [(8, 200)], [(100, 250)], [(200, 320)])
        third = {"box": to_image(page, (8, 200), (200, 320)).ravel()}

        width = shown(page)["width"]
        touch(page, [(150, 250), (210, 250)], [(120, 250), (240, 250)], [(90, 250), (270, 250)])
        assert shown(page)["width"] == pytest.approx(3 * width, rel=0.01)
        page.touchscreen.tap(120, 240)
        third |= {"points": to_image(page, (120, 240)), "labels": [1]}
        assert_downloads(page, sam, [first, second, third], press="tap")
        page.tap("li:nth-child(1) .delete")
        assert page.locator("#objects li").count() == 2
        buttons = page.locator("header button, nav button, #downloads button")
        boxes = buttons.evaluate_all("(all) => all.map((one) => one.getBoundingClientRect().toJSON())")
        assert all(0 <= box["left"] < box["right"] <= 360 and box["bottom"] <= 740 for box in boxes)


def test_a_turned_photo_and_how_its_mask_is_drawn(page, sam, tmp_path):
    path, exif = tmp_path / "turned.jpg", Image.Exif()
    exif[0x0112] = 6
    Image.open(SAMPLE_IMAGE).resize((90, 60)).save(path, exif=exif)
    drop(page, path.name, path.read_bytes())
    page.wait_for_selector("#size:text-is('60 \u00d7 90')")
    page.mouse.click(380, 300)
    name, mask = download(page, "#download")
    wanted = library_mask(sam, path, to_image(page, (380, 300), size=(60, 90)), [1])
    assert name == "turned-mask.png" and np.array_equal(mask, wanted * np.uint8(255))
    assert page.inner_text(".area") == f"{wanted.sum():,} px"
    assert page.inner_text("#encoder").endswith(" ms") and page.inner_text("#decoder").endswith(" ms")

    filled = """(path) => Array.from({ length: 60 * 90 }, (_, i) =>
        path.isPointInFill(new DOMPoint(i % 60 + 0.5, Math.floor(i / 60) + 0.5)))"""
    assert page.eval_on_selector(".inside", filled) == wanted.ravel().tolist()
    perimeter = sum(np.diff(np.pad(wanted, 1), axis=axis).sum() for axis in (0, 1))
    assert page.eval_on_selector("#masks .line", "(path) => path.getTotalLength()") == perimeter
    paint = "(all) => all.map((one) => [getComputedStyle(one).fill, getComputedStyle(one).stroke])"
    assert [fill for fill, _ in page.locator("#marks circle").evaluate_all(paint)] == ["none"] * 2
    (fill, _), *lines = page.locator("#masks path").evaluate_all(paint)
    assert fill.startswith("rgb(255, ")  # sky has little red
    assert [stroke for _, stroke in lines] == ["rgb(0, 0, 0)", "rgb(255, 255, 255)"]


def test_clicks_survive_a_reload_and_a_server_that_drops_the_picture(page, sam, monkeypatch):
    stores, add = [], ImageStore.add
    monkeypatch.setattr(ImageStore, "add", lambda store, image: stores.append(store) or add(store, image))
    drop(page, "noise.png", noise(1))
    showing(page, "noise.png").mouse.click(300, 300)
    page.wait_for_selector(".area:has-text('px')")
    stores[0]._images.clear()
    page.mouse.click(400, 350)
    page.wait_for_selector("#download:enabled")
    stores[0]._images.clear()
    page.reload()
    points = to_image(showing(page, "noise.png"), (300, 300), (400, 350), size=(40, 30))
    assert_downloads(page, sam, [{"points": points, "labels": [1, 1]}], noise(1))
    assert len(stores) == 3

    drop(page, "other.png", noise(2))
    assert showing(page, "other.png").locator("li").count() == 0
    drop(page, "again.png", noise(1))
    assert showing(page, "again.png").locator("#marks .object").count() == 2


def test_bad_input_is_a_message_and_cancels_nothing(page):
    held = []
    page.route("**/v1/images", lambda route: held.append(route), times=1)
    with page.expect_request("**/v1/images"):
        page.set_input_files("#file", {"name": "<b>a.png", "mimeType": "image/png", "buffer": noise(0)})
    drop(page, "<b>notes.txt", b"words")
    assert page.wait_for_selector("#message:has-text('notes')").inner_text().startswith("<b>notes.txt: ")
    assert page.inner_text("#waiting") == "Opening <b>a.png…"
    held[0].fallback()
    assert showing(page, "<b>a.png").locator("b:not(#help b)").count() == 0
    assert "notes" in page.inner_text("#message")
    page.mouse.click(500, 300, button="right")
    page.wait_for_selector("#message:has-text('click on the object')")
    page.mouse.click(400, 300)
    assert download(page, "#download")[1].shape == (30, 40)


def test_a_waiting_click_shows_and_its_late_answer_is_ignored(page):
    held = []
    page.route("**/masks", lambda route: held.append(route), times=1)
    page.mouse.click(500, 300)
    assert page.wait_for_selector("#waiting").inner_text() == "Finding the mask…"
    assert page.is_disabled("#download-labels")
    page.mouse.click(400, 350)
    area = page.wait_for_selector(".area:has-text('px')").inner_text()
    with page.expect_request_finished():
        held[0].fulfill(status=400, json={"error": "late"})
    assert f"{np.count_nonzero(download(page, '#download')[1]):,} px" == area == page.inner_text(".area")
    assert page.is_hidden("#message") and page.is_hidden("#waiting")


def test_the_page_asks_for_the_token(browser, sam):
    with running(app_of(sam, token="secret")) as url, visiting(browser, url, DESKTOP) as page:
        for token in ("wrong", "secret"):
            page.fill("#token", token)
            page.click("#login button")
        assert showing(page, "coffee.jpg").is_hidden("#login")
