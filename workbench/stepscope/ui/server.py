"""The web server: the page, its files and its workers, on one port."""

import errno
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import streamlit as st
import uvicorn
from starlette.middleware import Middleware
from starlette.routing import BaseRoute, Mount
from starlette.staticfiles import StaticFiles

from stepscope.errors import InputError
from stepscope.ui.guard import SameOriginOnly
from stepscope.ui.options import apply_options
from stepscope.ui.traces.perfetto import perfetto_routes
from stepscope.worker.supervisor import supervised_workers

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8501


def routes() -> list[BaseRoute]:
    plotly_files = StaticFiles(directory=str(files("plotly") / "package_data"))
    return [
        Mount("/assets/plotly", plotly_files),
        perfetto_routes(),
    ]


@asynccontextmanager
async def _workers(_: st.App) -> AsyncIterator[None]:
    with supervised_workers():
        yield


def prepare_app(host: str) -> dict[str, Any]:
    """Apply Streamlit's options, and return the arguments of `st.App`."""
    apply_options()
    return {
        "script_path": Path(__file__).with_name("main.py"),
        "routes": routes(),
        "middleware": [Middleware(SameOriginOnly, address=host)],
        "lifespan": _workers,
    }


def serve(host: str = DEFAULT_HOST, port: int = DEFAULT_PORT) -> None:
    """Serve the page and run its workers until interrupted. Port 0 takes any free port."""
    with _listen(host, port) as listener, suppress(KeyboardInterrupt):
        app = st.App(**prepare_app(host))
        print(f"Stepscope is at {_address(host, listener)} (Ctrl-C stops it)", flush=True)
        # Compressing a large chart takes longer than sending it.
        config = uvicorn.Config(
            app, log_level="warning", timeout_graceful_shutdown=2, ws_per_message_deflate=False
        )
        uvicorn.Server(config).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OverflowError:
        raise InputError(f"There is no port {port}. Give --port a number up to 65535.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise InputError(
                f"Port {port} is in use, perhaps by another Stepscope. "
                "Stop that program, or choose another port with --port."
            ) from None
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port."
        ) from None


def _address(host: str, listener: socket.socket) -> str:
    name = f"[{host}]" if ":" in host else host
    return f"http://{name}:{listener.getsockname()[1]}"
