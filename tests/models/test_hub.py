"""Downloads, from a stand-in for the hub on loopback."""

import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

FETCH = """
import sys
from stepscope.errors import InputError
from stepscope.models.hub import fetch_description
for model in sys.argv[1:]:
    try:
        fetch_description(model)
    except InputError as error:
        print(error)
"""
# The hub's status and error code for each model, and what the user must be told.
MODELS = {
    "nobody/missing": (404, "RepoNotFound", "has no such model"),
    "nobody/gated": (403, "GatedRepo", "is gated"),
    "nobody/behind-a-portal": (200, "", "could not be downloaded"),
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        status, code, _ = next(MODELS[model] for model in MODELS if model in self.path)
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.end_headers()
        self.wfile.write(b"<html>Please sign in</html>")


def test_a_failed_download_is_one_message(tmp_path):
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.05], daemon=True).start()
        address = f"http://127.0.0.1:{hub.server_port}"
        settings = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", FETCH, *MODELS]
        said = subprocess.check_output(command, env=os.environ | settings, text=True)
        hub.shutdown()
    for (model, (*_, cause)), line in zip(MODELS.items(), said.splitlines(), strict=True):
        assert model in line and cause in line
