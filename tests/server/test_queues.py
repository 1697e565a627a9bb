"""The limits, and who waits for whom. The encoder is held back by an event, so nothing here is timed."""

import asyncio
import http.client
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

import httpx2
import pytest
from serving import app_of, client_of, noise, running, upload

from freesam.kernels.transfer import Download
from freesam.masks.records import Prompt
from freesam.models.sam.segmenter import SamSegmenter
from freesam.server import limits, network, service

CLICK = {"prompts": [{"points": [[5, 5]]}]}
HANG = 60  # seconds


@contextmanager
def held(monkeypatch, method):
    """Calls of the segmenter's method wait until the block ends. Gives a semaphore that counts them."""
    calls, free, original = threading.Semaphore(0), threading.Event(), getattr(SamSegmenter, method)

    def waiting(*arguments):
        calls.release()
        free.wait(HANG)
        return original(*arguments)

    monkeypatch.setattr(SamSegmenter, method, waiting)
    try:
        yield calls
    finally:
        free.set()


@pytest.mark.parametrize(
    ("limit", "slow"), [("QUEUED_UPLOADS", "uploads"), ("QUEUED_BATCHES", "objects")], ids=str
)
def test_a_click_passes_a_full_queue_that_refuses_more(sam, monkeypatch, limit, slow):
    monkeypatch.setattr(limits, limit, 3)
    with client_of(sam) as client, ThreadPoolExecutor(4) as pool:
        url = upload(client, noise(0))

        def ask(seed):
            if slow == "uploads":
                return client.post("/v1/images", content=noise(seed))
            return client.post(f"{url}/objects", json={"points_per_side": 1})

        with held(monkeypatch, "embed"):
            asked = [pool.submit(ask, seed) for seed in range(1, 5)]
            refused = next(as_completed(asked, HANG)).result()
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert "limit of 3 waiting" in refused.json()["error"]
            assert client.post(f"{url}/masks", json=CLICK).status_code == 200
            assert sum(one.done() for one in asked) == 1
        assert sorted(one.result().status_code for one in asked) == [200, 200, 200, 429]
        assert ask(5).status_code == 200


def test_clicks_have_a_limit_and_do_not_starve_uploads(sam, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_CLICKS", 1)
    with client_of(sam) as client, ThreadPoolExecutor(1) as pool:
        url = upload(client, noise(0))
        with held(monkeypatch, "decode") as calls:
            first = pool.submit(client.post, f"{url}/masks", json=CLICK)
            assert calls.acquire(timeout=HANG)
            assert client.post(f"{url}/masks", json=CLICK).status_code == 429
            assert client.post("/v1/images", content=noise(1)).status_code == 200
        assert first.result().status_code == 200


@pytest.mark.parametrize(("queued", "passing"), [(1, 0), (3, 2), (9, 4)])
def test_the_encoder_gives_way_until_no_click_is_queueing_or_it_is_its_turn(monkeypatch, queued, passing):
    quota, finished = limits.Quota(9, "clicks"), []
    with ExitStack() as stack:
        clicks = [stack.enter_context(ExitStack()) for _ in range(queued)]
        for click in clicks:
            click.enter_context(quota.take())
        monkeypatch.setattr(threading.Condition, "wait", lambda *_: finished.append(clicks.pop().close()))
        quota.give_way(4, HANG)
    assert len(finished) == passing


def test_a_loop_that_feeds_the_device_answers_others_while_it_waits(sam, monkeypatch):
    with client_of(sam) as client:
        wanted = client.post(f"{upload(client, noise(0))}/masks", json=CLICK).json()
    monkeypatch.setattr(service, "feeds_from_loop", lambda device: True)
    polled, done = threading.Event(), threading.Event()
    with client_of(sam) as client, ThreadPoolExecutor(1) as pool:
        url = upload(client, noise(0))
        monkeypatch.setattr(Download, "is_done", lambda _: polled.set() or done.is_set())
        click = pool.submit(client.post, f"{url}/masks", json=CLICK)
        try:
            assert polled.wait(HANG) and client.get("/health").status_code == 200 and not click.done()
        finally:
            done.set()
        assert click.result().json() == wanted


def test_the_loop_leaves_long_prompts_and_pictures_to_threads(sam, monkeypatch):
    monkeypatch.setattr(service, "feeds_from_loop", lambda device: True)
    served, decode, threads = service.Service(sam, "tiny"), SamSegmenter.decode, []
    monkeypatch.setattr(SamSegmenter, "decode", lambda *given: note() or decode(*given))

    def note(*_):
        threads.append("loop" if threading.current_thread() is threading.main_thread() else "thread")

    async def clicks():
        image = await served._stored("", bytearray(noise(0)))
        for points, is_quick in (7, True), (7, False), (8, True):
            await served.masks(image, [Prompt(None, ((5, 5, 1),) * points)], note, is_quick=is_quick)

    asyncio.run(clicks())
    assert threads == ["loop", "loop", "loop", "thread", "thread", "thread"]


def test_a_search_ends_when_its_client_leaves(sam, monkeypatch):
    with running(app_of(sam)) as url, httpx2.Client(base_url=url, timeout=HANG, trust_env=False) as client:
        route = f"{upload(client, noise(0))}/objects"
        with held(monkeypatch, "decode") as calls:
            leaving = http.client.HTTPConnection("127.0.0.1", urlsplit(url).port)
            leaving.request("POST", route)
            assert calls.acquire(timeout=HANG)
            leaving.close()
            assert client.get("/health").status_code == 200  # so the loop has seen it
            assert client.get("/health").status_code == 200
        assert client.post(route, json={"points_per_side": 1}).status_code == 200
        assert [calls.acquire(blocking=False) for _ in range(2)] == [True, False]


def test_the_same_bytes_are_embedded_once(sam, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_UPLOADS", 2)
    with client_of(sam) as client, ThreadPoolExecutor(3) as pool:
        with held(monkeypatch, "embed") as calls:
            asked = [pool.submit(client.post, "/v1/images", content=noise(0)) for _ in range(3)]
            assert next(as_completed(asked, HANG)).result().status_code == 429  # so two are under way
        assert sorted(one.result().status_code for one in asked) == [200, 200, 429]
        upload(client, noise(0))
        assert [calls.acquire(blocking=False) for _ in range(2)] == [True, False]


def test_waiting_uploads_are_bounded_in_bytes(sam, monkeypatch):
    monkeypatch.setattr(limits, "QUEUED_UPLOAD_MIB", 1)
    client = client_of(sam)
    assert client.post("/v1/images", content=bytes(limits.MIB + 1)).status_code == 429
    assert client.post("/v1/images", content=noise(0)).status_code == 200


def test_an_image_that_is_larger_than_the_store_is_refused(sam):
    answer = client_of(sam, store_mib=0.01).post("/v1/images", content=noise(0))
    assert answer.status_code == 413 and "the store has 0.01 MiB" in answer.json()["error"]


@pytest.mark.parametrize("route", ["/v1/images", "/v1/images/0/masks"])
def test_a_body_of_no_stated_length_is_cut_off(client, monkeypatch, route):
    monkeypatch.setattr(limits, "MAX_UPLOAD", limits.MIB)
    answer = client.post(route, content=iter([bytes(limits.MIB), b" "]))
    assert answer.status_code == 413 and answer.json()["error"].endswith("over the limit of 1 MiB")


def test_an_upload_that_is_too_large_or_stalls_is_refused_before_it_is_sent(sam, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.01)
    too_large = limits.MAX_UPLOAD + 1
    cases = ("/pictures", too_large, "413"), ("/v1/images", too_large, "413"), ("/v1/images", 9, "408")
    with running(app_of(sam)) as url:
        for route, length, status in cases:
            with socket.create_connection(("127.0.0.1", urlsplit(url).port), HANG) as connection:
                head = f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n"
                connection.sendall(head.encode())
                assert connection.makefile().readline().split()[1] == status


def test_a_reply_does_not_wait_for_an_acknowledgement():
    with (
        network.listen("127.0.0.1", 0) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert accepted.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
