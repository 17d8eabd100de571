import socket

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from stepscope.access import Access, Guard
from stepscope.errors import InputError
from stepscope.ui.server.app import serve
from stepscope.ui.server.content_policy import CONTENT_POLICY, WithContentPolicy

OURS = "127.0.0.1:8501"


async def greet(websocket):
    await websocket.accept()
    await websocket.send_text("hello")


def guarded(token=None):
    strict = PlainTextResponse("", headers={"Content-Security-Policy": "default-src 'none'"})
    routes = [Route("/", PlainTextResponse("")), Route("/own", strict), WebSocketRoute("/", greet)]
    app = Guard(WithContentPolicy(Starlette(routes=routes)), Access("bench.invalid", token))
    return TestClient(app, f"http://{OURS}")


@pytest.fixture
def client():
    return guarded()


@pytest.mark.parametrize("host", [OURS, "localhost:9000", "[::1]:8501", "[::1]", "Bench.invalid"])
def test_the_page_may_call_itself(client, host):
    headers = {"host": host, "origin": f"http://{host}"}
    assert client.post("/", headers=headers).status_code == 200
    with client.websocket_connect("/", headers=headers) as connection:
        assert connection.receive_text() == "hello"


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "other.invalid:8501"},
        {"host": "other.invalid", "origin": "http://other.invalid"},
        {"host": "127.0.0.1.other.invalid"},
        {"host": OURS, "origin": "http://other.invalid"},
        {"host": OURS, "origin": "http://127.0.0.1:8502"},
        {"host": OURS, "origin": "null"},
    ],
)
def test_other_sites_are_refused(client, headers):
    assert client.post("/", headers=headers).status_code == 403
    with pytest.raises(WebSocketDisconnect), client.websocket_connect("/", headers=headers):
        pass


def test_the_user_can_give_the_server_more_names(client, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_HOST_NAMES", "first.invalid, Second.invalid")
    assert client.get("/", headers={"host": "second.invalid:443"}).status_code == 200
    refusal = client.get("/", headers={"host": "third.invalid"})
    assert refusal.status_code == 403 and "STEPSCOPE_HOST_NAMES" in refusal.text


@pytest.mark.parametrize("host", ["127.0.0.1", "127.8.0.1", "::1", "LocalHost"])
def test_loopback_needs_no_token_unless_the_user_sets_one(monkeypatch, host):
    assert Access.on(host).token is None
    monkeypatch.setenv("STEPSCOPE_TOKEN", "chosen")
    assert Access.on(host).token == "chosen"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.7", "localhost.invalid"])
def test_any_other_address_gets_a_new_token_at_each_start(host):
    first, second = Access.on(host).token, Access.on(host).token
    assert first != second and len(first) == 48


def test_the_printed_address_is_one_that_the_guard_answers_to():
    assert Access("::1", None).url(80) == "http://[::1]:80"
    everywhere = Access.on("0.0.0.0")
    assert everywhere.url(80) == f"http://{socket.gethostname()}:80"
    assert everywhere.answers_to(f"{socket.gethostname()}:80")


@pytest.mark.parametrize(
    ("query", "headers"),
    [
        ("", {}),
        ("?token=", {}),
        ("?token=secre", {}),
        ("?token=%C5%BC%FF", {}),
        ("", {"authorization": "Bearer wrong"}),
        ("", {"cookie": "stepscope-8501=wrong"}),
    ],
)
def test_without_the_token_neither_requests_nor_sockets_get_through(query, headers):
    client = guarded("secret")
    response = client.get(f"/{query}", headers=headers)
    assert (response.status_code, dict(client.cookies)) == (401, {})
    with (
        pytest.raises(WebSocketDisconnect),
        client.websocket_connect(f"ws://{OURS}/{query}", headers=headers),
    ):
        pass


def test_the_token_leaves_the_address_for_a_cookie_that_scripts_cannot_read():
    client = guarded("a b;c")
    response = client.get("/own", params={"id": "x", "token": "a b;c"})
    assert (response.status_code, response.url) == (200, f"http://{OURS}/own?id=x")
    assert "HttpOnly" in response.history[0].headers["set-cookie"]
    with client.websocket_connect(f"ws://{OURS}/") as connection:
        assert connection.receive_text() == "hello"


def test_a_program_gives_the_token_as_its_key_and_another_site_gains_nothing_by_it():
    client, key = guarded("secret"), {"authorization": "Bearer secret"}
    assert client.post("/", headers=key).status_code == 200
    assert client.post("/", headers=key | {"origin": "http://other.invalid"}).status_code == 403


def test_responses_carry_a_content_policy_unless_they_have_their_own(client):
    def policy(path):
        return client.get(path, headers={"host": OURS}).headers["Content-Security-Policy"]

    assert (policy("/"), policy("/own")) == (CONTENT_POLICY, "default-src 'none'")


def test_a_port_in_use_is_named_with_the_remedy():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"Port {port} is in use.*--port"):
            serve("127.0.0.1", port)


def test_an_impossible_port_is_refused():
    with pytest.raises(InputError, match="no port 70000"):
        serve("127.0.0.1", 70_000)
