"""What moves on a live run's page, as JSON that the browser puts in place.

A run of the script, however small its fragment, has the browser render the whole page three times.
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
from stepscope.ui.run.conversation import choice_parts, exchange_parts
from stepscope.ui.run.metrics import metrics_parts
from stepscope.ui.run.step_charts import charts_key, steps_within
from stepscope.ui.run.view import RunView, view_of
from stepscope.ui.widgets.chart import figure_json
from stepscope_storage.errors import StoreError

PATH = "/feed"
_Storable = Annotated[int, Field(gt=-(2**62), lt=2**62)]


class Watch(BaseModel):
    """What one tab has chosen to see."""

    id: str
    request: _Storable | None = None
    """None for the newest."""
    zoom: tuple[_Storable, _Storable] | None = None

    @property
    def url(self) -> str:
        return f"{PATH}?{urlencode({'watch': self.model_dump_json()})}"


def feed_route() -> Route:
    return Route(PATH, _answer)


def _answer(request: Request) -> Response:
    """Any status but OK has the browser run the script, which says what has happened."""
    try:
        watch = Watch.model_validate_json(request.query_params.get("watch", ""))
        view = view_of(open_store().run(watch.id))
        if view is None or not view.live:
            return Response(status_code=HTTPStatus.NO_CONTENT)
        # Compressing it would take longer than sending it.
        headers = {"Cache-Control": "no-store", "Content-Encoding": "identity"}
        with view.connected() as connected:
            return JSONResponse(_news(connected, watch), headers=headers)
    except (InputError, StoreError, ValidationError) as error:
        return PlainTextResponse(str(error), HTTPStatus.BAD_REQUEST)


def _news(view: RunView, watch: Watch) -> dict[str, object]:
    last = view.reader.last_request()
    text = choice_parts(last) | exchange_parts(view, last, watch.request)
    return {
        "run": view.run.id,
        "parts": metrics_parts(view) | text,
        "figures": {charts_key(view): figure_json(steps_within(view, watch.zoom))},
    }
