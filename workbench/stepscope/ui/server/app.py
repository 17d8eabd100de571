"""The web server: the page, its files and its workers, on one port."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import streamlit as st
import uvicorn
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import BaseRoute, Route

from stepscope.access import DEFAULT_HOST, Access, Guard
from stepscope.background import repeating
from stepscope.store import open_store
from stepscope.ui.run.feed import feed_route
from stepscope.ui.server.content_policy import WithContentPolicy
from stepscope.ui.server.options import apply_options
from stepscope.ui.server.perfetto import perfetto_routes
from stepscope.ui.widgets.chart import PLOTLY_FILE, PLOTLY_URL
from stepscope.worker.supervisor import supervised_workers
from stepscope.workloads.sources.uploads import remove_unused_uploads

DEFAULT_PORT = 8501
CLEAN_UP_EVERY_S = 600


def routes() -> list[BaseRoute]:
    return [Route(PLOTLY_URL, _plotly_js), feed_route(), perfetto_routes()]


def _plotly_js(_: Request) -> FileResponse:
    # Naming an encoding keeps Streamlit from compressing the 5 MB anew for each request.
    headers = {"Cache-Control": "max-age=31536000, immutable", "Content-Encoding": "identity"}
    return FileResponse(PLOTLY_FILE, headers=headers)


@asynccontextmanager
async def _background_work(_: st.App) -> AsyncIterator[None]:
    clean_up = repeating(lambda: remove_unused_uploads(open_store()), CLEAN_UP_EVERY_S)
    with supervised_workers(), clean_up:
        yield


def prepare_app(host: str | None) -> dict[str, Any]:
    """The arguments of `st.App` under `streamlit run`, which has opened the port by now."""
    return _prepare(Access.on(host or ""), st.get_option("server.port"))


def _prepare(access: Access, port: int) -> dict[str, Any]:
    open_store()  # a folder that cannot be used is refused before the URL is printed
    apply_options()
    query = f"/?{urlencode({'token': access.token})}" if access.token else ""
    print(f"Stepscope is at {access.url(port)}{query} (Ctrl-C stops it)", flush=True)
    return {
        "script_path": Path(__file__).with_name("main.py"),
        "routes": routes(),
        # Streamlit accepts any Host, lets custom routes take any Origin, and answers a WebSocket
        # from a foreign Origin by asking a public service for this machine's address.
        "middleware": [Middleware(Guard, access=access), Middleware(WithContentPolicy)],
        "lifespan": _background_work,
    }


def serve(host: str = DEFAULT_HOST, port: int = DEFAULT_PORT) -> None:
    """Serve the page and run its workers until interrupted. Port 0 takes any free port."""
    access = Access.on(host)
    with access.listen(port) as listener, suppress(KeyboardInterrupt):
        app = st.App(**_prepare(access, listener.getsockname()[1]))
        # Compressing a large chart takes longer than sending it.
        config = uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=2, ws_per_message_deflate=False
        )
        uvicorn.Server(config).run([listener])
