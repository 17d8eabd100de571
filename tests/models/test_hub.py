"""Downloads, from a stand-in for the hub on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

FETCH = """
from stepscope.errors import InputError
from stepscope.models.hub import fetch_description
try:
    fetch_description("nobody/nothing")
except InputError as error:
    print(error)
"""


@pytest.mark.parametrize(
    ("status", "headers", "message"),
    [
        (404, {"X-Error-Code": "RepoNotFound"}, "has no such model"),
        (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
        (200, {}, "could not be downloaded"),
    ],
)
def test_a_failed_download_is_one_message(tmp_path, status, headers, message):
    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"<html>Please sign in</html>")

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        settings = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        said = subprocess.check_output([sys.executable, "-c", FETCH], env=os.environ | settings)
        hub.shutdown()
    assert "nobody/nothing" in said.decode() and message in said.decode()
