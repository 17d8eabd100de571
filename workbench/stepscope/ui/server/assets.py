"""What the browser loads before the page can show: Streamlit's document, and Plotly."""

from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Route
from starlette.staticfiles import StaticFiles

from stepscope.ui.server.plotly_script import PLOTLY_URL, plotly_script
from stepscope.ui.server.read_ahead import read_ahead

_STREAMLIT = Path(str(files("streamlit") / "static"))
# Untold, Streamlit looks for its server under the page's path first, and asks it for these
# settings before it connects.
_CONNECT_AT_ONCE = """<script>window.__streamlit = {
  BACKEND_BASE_URL: location.origin,
  HOST_CONFIG: { allowedOrigins: [location.origin], useExternalAuthToken: false },
}</script>"""
# Without a GPU, every frame of a pulsing placeholder is time taken from loading the page.
_STILL = """<style>
  [data-testid*="Skeleton"], [data-testid*="Skeleton"] * { animation: none !important }
</style>"""
# On every page, since a chart is never more than a click away.
_PLOTLY = f'<script id="plotly" async src="{PLOTLY_URL}"></script>'
_RUN_PAGE_WIDGETS = ("BidiComponent", "Button", "Checkbox", "Html", "NumberInput", "Slider")
# Each of their scripts would else wait until it is first needed.
_RUN_SCRIPT = '<script type="module" src="/static/js/{}"></script>'
_LOAD_SCRIPT = '<link rel="modulepreload" href="/static/js/{}">'
_OTHER_PAGES = ("", "again", "history", "compare", "experiments", "trace", "medusa")


class LargeFiles(StaticFiles):
    """Sent as they are. Streamlit would compress them for each request, which takes seconds."""

    def file_response(self, *arguments: Any, **options: Any) -> Response:
        response = super().file_response(*arguments, **options)
        response.headers["Content-Encoding"] = "identity"
        return response


def asset_routes() -> list[BaseRoute]:
    return [
        Route(PLOTLY_URL, _send_plotly),
        Route("/run", partial(_send_run_page, _document(_RUN_SCRIPT))),
        *(Route(f"/{page}", partial(_send, _document(_LOAD_SCRIPT))) for page in _OTHER_PAGES),
    ]


def _document(widget_tag: str) -> str:
    folder = _STREAMLIT / "static" / "js"
    widgets = [path.name for name in _RUN_PAGE_WIDGETS for path in folder.glob(f"{name}.*.js")]
    tags = _CONNECT_AT_ONCE + _STILL + "".join(map(widget_tag.format, widgets)) + _PLOTLY
    return (_STREAMLIT / "index.html").read_text("utf-8").replace("</head>", f"{tags}</head>")


def _send_plotly(_: Request) -> Response:
    headers = {"Cache-Control": "max-age=31536000, immutable", "Content-Encoding": "identity"}
    return Response(plotly_script(), media_type="text/javascript", headers=headers)


async def _send(html: str, _: Request) -> Response:
    return HTMLResponse(html, headers={"Cache-Control": "no-cache"})


async def _send_run_page(html: str, request: Request) -> Response:
    response = await _send(html, request)
    response.background = BackgroundTask(read_ahead, request.query_params.get("id", ""))
    return response
