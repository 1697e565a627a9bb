"""Who may connect, and the two commands."""

import socket
import sys

import pytest
from fastapi.testclient import TestClient
from serving import client_of
from typer.testing import CliRunner

from freesam.cli.main import app as cli
from freesam.server import network

BEARER = {"Authorization": "Bearer secret"}
SITE = "https://label.example"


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
    assert client_of(sam, host=listening).get("/about", headers=headers).status_code == status


def test_a_token_guards_everything_but_the_page(sam):
    client = client_of(sam, token="secret")
    for path in ("/health", "/openapi.json", "/about", "/v1/images/0/embedding", "/label-studio/health"):
        for header in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Basic !"}):
            answer = client.get(path, headers=header)
            assert (answer.status_code, answer.headers["WWW-Authenticate"]) == (401, "Bearer")
    assert client.get("/health", auth=("", "secret")).status_code == 401  # only for Label Studio
    assert client.get("/").status_code == client.get("/static/page.js").status_code == 200
    schema = client.get("/openapi.json", headers=BEARER | {"Host": "proxy.example"}).json()
    assert schema["security"] == [{"token": []}]


def test_only_named_origins_may_call(sam):
    client = client_of(sam, token="secret", origins=(SITE,))
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization,content-type",
    }
    for origin, allowed in ((SITE, SITE), (f"{SITE}.org", None)):
        preflight = client.options("/v1/images", headers=asking | {"Origin": origin})
        answer = client.get("/health", headers=BEARER | {"Origin": origin})
        assert [one.headers.get("Access-Control-Allow-Origin") for one in (preflight, answer)] == [
            allowed
        ] * 2
        assert (preflight.status_code, answer.status_code) == ((200, 200) if allowed else (400, 403))


@pytest.fixture
def started(monkeypatch):
    """The applications that the commands would have served."""
    apps = []
    monkeypatch.delenv("FREESAM_TOKEN", raising=False)
    monkeypatch.setattr(network, "run", lambda app, listener: apps.append(app))
    return apps


@pytest.mark.parametrize("host", [None, "0.0.0.0"])
def test_only_another_host_warns(tiny_checkpoint, started, host):
    arguments = ["demo", "--model", str(tiny_checkpoint), "--port", "0", *(["--host", host] if host else [])]
    result = CliRunner().invoke(cli, arguments)
    assert result.exit_code == 0 and "Open http://127.0.0.1:" in result.output
    assert ("no login" in result.output) == bool(host) and len(started) == 1


def test_serve_takes_its_token_from_the_environment(tiny_checkpoint, started):
    line = (
        f"serve --port 0 --host 0.0.0.0 --allow-origin {SITE.upper()}:443/ --label-studio http://localhost:1"
    )
    words = [*line.split(), "--model", str(tiny_checkpoint)]
    result = CliRunner().invoke(cli, words, env={"FREESAM_TOKEN": "secret\n"})
    assert result.exit_code == 0 and "http://127.0.0.1:" in result.output and "secret" not in result.output
    client = TestClient(started[0], headers={"Origin": SITE})
    assert client.get("/health").status_code == 401
    assert client.get("/health", headers=BEARER).json()["model"] == "tiny.pth"
    assert client.get("/label-studio/health", auth=("anyone", "secret")).json()["status"] == "UP"


@pytest.mark.parametrize(
    ("options", "token", "cause"),
    [
        ("--host 0.0.0.0", None, "set FREESAM_TOKEN"),
        ("--host 0.0.0.0", " ", "set FREESAM_TOKEN"),
        ("", "two words", "without spaces"),
        ("--allow-origin *", None, "takes one site"),
        (f"--allow-origin {SITE}/app", None, "takes one site"),
        ("--label-studio localhost:8080", None, "such as http://"),
    ],
)
def test_a_bad_setting_is_one_line(started, options, token, cause):
    result = CliRunner().invoke(cli, f"serve --port 0 {options}".split(), env={"FREESAM_TOKEN": token})
    assert result.exit_code == 2 and result.output.count("\n") == 1 and cause in result.output


@pytest.mark.parametrize("command", ["demo", "serve"])
def test_a_taken_port_is_one_line(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = CliRunner().invoke(cli, [command, "--port", str(taken.getsockname()[1])])
    assert result.exit_code == 2 and result.output.count("\n") == 1 and "in use" in result.output


@pytest.mark.parametrize("command", ["demo", "serve"])
def test_a_missing_extra_is_one_line(monkeypatch, command):
    monkeypatch.setitem(sys.modules, "fastapi", None)
    result = CliRunner().invoke(cli, [command, "--port", "0"])
    assert result.exit_code == 2 and result.output.count("\n") == 1 and f"freesam[{command}]" in result.output
