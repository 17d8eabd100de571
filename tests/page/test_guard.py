import socket

import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from stepscope.errors import InputError
from stepscope.ui.guard import CONTENT_POLICY, SameOriginOnly
from stepscope.ui.server import serve

OURS = "127.0.0.1:8501"


async def greet(websocket):
    await websocket.accept()
    await websocket.send_text("hello")


@pytest.fixture
def client():
    strict = PlainTextResponse("", headers={"Content-Security-Policy": "default-src 'none'"})
    routes = [Route("/", PlainTextResponse("")), Route("/own", strict), WebSocketRoute("/", greet)]
    return TestClient(SameOriginOnly(Starlette(routes=routes), address="bench.invalid"))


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
