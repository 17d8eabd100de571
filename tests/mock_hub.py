"""A stand-in for the model hub on loopback, which serves one folder and can break off."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

MODEL, COMMIT = "somebody/tiny", "c0ffee" + "0" * 34


def send_whole(name, data, stream):
    stream.write(data)


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = {file.name: file.read_bytes() for file in folder.iterdir()}
        self.send = send_whole
        self.settings = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache),
            "HF_HUB_OFFLINE": "0",
        }


@contextmanager
def mock_hub(folder, cache):
    with Hub(folder, cache) as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()


def _digest(data):
    return hashlib.sha1(data).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        name = path.rpartition("/")[2]
        if "/tree/" in path:
            listed = [(name, len(data), _digest(data)) for name, data in files.items()]
            keys = ("path", "size", "oid")
            about = [dict(zip(keys, each, strict=True), type="file") for each in listed]
        else:
            about = {"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
        data = files[name] if "/resolve/" in path else json.dumps(about).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(data)))
        self.send_header("ETag", _digest(data))
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):
                self.server.send(name, data, self.wfile)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass
