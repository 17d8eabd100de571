"""A stand-in for the model hub and its Xet storage on loopback, which can fail in many ways."""

import hashlib
import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from stepscope.models.loading.hub import fetch_description, fetch_weights

MODEL, COMMIT = "somebody/tiny", "c0ffee" + "0" * 34
WEIGHTS = "model.safetensors"
XET_CHUNK_BYTES = 65536
# Whatever the machine has set, a test sees what most users do.
DEFAULTS = {
    "HF_HUB_OFFLINE": "0",
    "TRANSFORMERS_OFFLINE": "0",
    "HF_HUB_DISABLE_XET": "0",
    "HF_HUB_DISABLE_TELEMETRY": "0",
    "HF_HUB_ETAG_TIMEOUT": "10",
    "HF_HUB_DOWNLOAD_TIMEOUT": "10",
    "HF_TOKEN": "",
}


def fetch(model=MODEL, progress=lambda _: None):
    """The folder, with all that a run needs."""
    folder = fetch_description(model)
    fetch_weights(model, folder, progress)
    return folder


def files_of(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


class Hub(ThreadingHTTPServer):
    def __init__(self, folder, cache):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url, self.cache = f"http://127.0.0.1:{self.server_port}", cache
        self.files = files_of(folder)
        self.commits, self.refs = {COMMIT: self.files}, {"main": COMMIT}
        self.xet = False
        """Whether the weights are kept in Xet storage."""
        self.requests = []
        self.closing = threading.Event()
        self.recover()

    def snapshot(self, commit=COMMIT):
        return self.cache / f"models--{MODEL.replace('/', '--')}" / "snapshots" / commit

    def trickle(self, seconds):
        """Send the weights in 50 pieces a second. The event is set once they are under way."""
        under_way = threading.Event()

        def send(name, data, stream):
            piece = len(data) // (50 * seconds) + 1 if name == WEIGHTS else len(data) + 1
            for start in range(0, len(data), piece):
                stream.write(data[start : start + piece])
                if name == WEIGHTS:
                    under_way.set()
                    self.closing.wait(0.02)

        self.send = send
        return under_way

    def fall_silent(self, words=""):
        """Never answer a request that holds `words`. The event is set once one has come."""
        asked = threading.Event()

        def intercept(request):
            if words in request:
                asked.set()
                self.closing.wait()

        self.intercept = intercept
        return asked

    def recover(self):
        self.intercept = lambda request: None
        """Given "METHOD path", it may block, or return a status and headers to answer with."""
        self.send = lambda name, data, stream: stream.write(data)

    def parts(self):
        return list(self.cache.rglob("*.incomplete"))


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    """Serves the tiny model to this process, and to the new interpreters that it starts."""
    cache = tmp_path / "cache"
    with Hub(tiny_model, cache) as hub:
        places = {"HF_ENDPOINT": hub.url, "HF_HOME": str(cache), "HF_HUB_CACHE": str(cache)}
        for name, value in (DEFAULTS | places).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0)
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


def _digest(data):
    return hashlib.sha256(data).hexdigest()


def _xorb(data):
    """Xet's container. Each chunk has a version, a stored size, a compression and a true size."""
    chunks = [data[at : at + XET_CHUNK_BYTES] for at in range(0, len(data), XET_CHUNK_BYTES)]
    return [2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks]


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append(request := f"{self.command} {path}")
        with suppress(ConnectionError):
            if refusal := hub.intercept(request):
                self._answer(*refusal, b"<html>Please sign in</html>")
            else:
                self._route(map(unquote, path.replace(f"/{MODEL}", "").split("/")[1:]))

    do_HEAD = do_POST = do_GET

    def _route(self, path):
        hub = self.server
        match list(path):
            case ["api", "models", "revision", ref] if commit := hub.refs.get(ref):
                self._json({"id": MODEL, "sha": commit})
            case ["api", "models", "tree", commit] if commit in hub.commits:
                self._json([self._entry(*file) for file in hub.commits[commit].items()])
            case ["api", "models", "revision" | "tree", _]:
                self._answer(404, {"X-Error-Code": "RevisionNotFound"}, b"")
            case ["resolve", commit, name]:
                data = hub.commits[commit][name]
                self._answer(200, {"ETag": _digest(data), "X-Repo-Commit": commit}, data, name)
            case ["api", "models", "xet-read-token", _]:
                token = {"casUrl": hub.url, "accessToken": "xet", "exp": 2**32}
                names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
                self._json(token, dict(zip(names, token.values(), strict=True)))
            case ["v1", "reconstructions", _]:
                self._reconstruction(hub.files[WEIGHTS])
            case ["xorb"]:
                self._answer(206, {}, b"".join(_xorb(hub.files[WEIGHTS])), WEIGHTS)
            case _:
                self._answer(404, {}, b"")

    def _entry(self, name, data):
        entry = {"type": "file", "path": name, "size": len(data), "oid": _digest(data)}
        if self.server.xet and name == WEIGHTS:
            entry |= {"lfs": {**entry, "pointerSize": 130}, "xetHash": _digest(data)}
        return entry

    def _reconstruction(self, data):
        if not self.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            return self._answer(416, {}, b"")
        xorb, name = _xorb(data), _digest(data)
        chunks = {"start": 0, "end": len(xorb)}
        stored = {"start": 0, "end": sum(map(len, xorb)) - 1}
        source = {"range": chunks, "url": f"{self.server.url}/xorb", "url_range": stored}
        term = {"hash": name, "unpacked_length": len(data), "range": chunks}
        plan = {"offset_into_first_range": 0, "terms": [term], "fetch_info": {name: [source]}}
        return self._json(plan)

    def _json(self, value, headers=()):
        self._answer(200, dict(headers), json.dumps(value).encode())

    def _answer(self, status, headers, data, name=None):
        self.send_response(status)
        for header in {"Content-Length": len(data), **headers}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command != "HEAD":
            self.server.send(name, data, self.wfile)

    def log_message(self, *_):
        pass
