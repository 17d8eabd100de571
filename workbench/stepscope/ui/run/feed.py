"""The feed: a route that gives a live run's metrics, text and step charts as JSON.

`static/refresh.js` polls it and updates the page in place. A rerun of the script, however small
its fragment, would have the browser render the whole page three times.
"""

from http import HTTPStatus
from typing import Annotated
from urllib.parse import urlencode

from pydantic import BaseModel, Field, ValidationError
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.ui.run.conversation import conversation_parts
from stepscope.ui.run.load_charts import load_figures
from stepscope.ui.run.metrics import metrics_parts
from stepscope.ui.run.step_charts import Shown, zoomed_step_figure
from stepscope.ui.run.view import RequestsView, RunView, view_of
from stepscope.ui.widgets.chart import figure_json
from stepscope_storage.errors import StoreError

PATH = "/feed"
_Position = Annotated[float, Field(gt=-(2**62), lt=2**62)]  # within SQLite's integers


class FeedQuery(BaseModel):
    """The run, the axis and the range of it that one browser tab is showing."""

    id: str
    by_time: bool = False
    replica: int | None = None
    zoom: tuple[_Position, _Position] | None = None

    @property
    def url(self) -> str:
        return f"{PATH}?{urlencode({'watch': self.model_dump_json()})}"


def feed_route() -> Route:
    return Route(PATH, _respond)


def _respond(request: Request) -> Response:
    """On any status but 200 the browser reruns the script, which shows what has happened."""
    try:
        query = FeedQuery.model_validate_json(request.query_params.get("watch", ""))
        view = view_of(open_store().run(query.id))
        if view is None or not view.live:
            return Response(status_code=HTTPStatus.NO_CONTENT)
        # Compressing it would take longer than sending it.
        headers = {"Cache-Control": "no-store", "Content-Encoding": "identity"}
        with view.connected() as connected:
            return JSONResponse(_update(connected, query), headers=headers)
    except (InputError, StoreError, ValidationError) as error:
        return PlainTextResponse(str(error), HTTPStatus.BAD_REQUEST)


def _update(view: RequestsView, query: FeedQuery) -> dict[str, object]:
    if isinstance(view, RunView):
        shown = Shown(query.by_time, query.replica, query.zoom)
        figures = {shown.key(view): zoomed_step_figure(view, shown)}
    else:
        figures = load_figures(view)
    return {
        "run": view.run.id,
        "parts": metrics_parts(view) | (conversation_parts(view, 0) if view.one_prompt else {}),
        "figures": {key: figure_json(figure) for key, figure in figures.items()},
    }
