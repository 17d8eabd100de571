"""The routes beside Streamlit's own: a live run's feed, and Plotly's script."""

import json
import re

import pytest
from plotly.offline import get_plotlyjs
from starlette.applications import Starlette
from starlette.testclient import TestClient

from recorded_runs import record, record_run, step_row
from stepscope.store import open_store
from stepscope.ui.run.feed import PATH, FeedQuery
from stepscope.ui.server.app import routes
from stepscope.ui.widgets.chart import PLOTLY_URL
from stepscope_storage.run_file.rows import RequestRow, StepRecord
from waiting import eventually


@pytest.fixture
def client():
    return TestClient(Starlette(routes=routes()))


def test_the_feed_follows_the_chosen_request_and_zoom_until_the_run_ends(client):
    def watch(sink):
        run_id = open_store().runs()[0].id
        for request, prompt in enumerate(["<b>First</b>", "Second"]):
            sink.add_request(RequestRow(request, None, prompt, [1], {}))
        for step in range(9):
            sink.add_step(StepRecord(step_row(step, time_s=step + 1.0), [], [], []))
        eventually(lambda: open_store().reader(run_id).step_count() == 9)

        def seen(**choices):
            update = client.get(FeedQuery(id=run_id, **choices).url).json()
            figure = json.loads(update["figures"][f"steps-{run_id}"])
            return re.search("<p.*?>(.*)</p>", update["parts"]["prompt"])[1], figure["data"][0]["x"]

        assert seen() == ("Second", list(range(9)))
        assert seen(request=0, zoom=(-3, 2)) == ("&lt;b&gt;First&lt;/b&gt;", [0, 1, 2])
        assert seen(request=2, zoom=(20, 30)) == ("There is no request 2 yet.", [])

    assert client.get(FeedQuery(id=record(watch)).url).status_code == 204


def test_the_choice_of_requests_reaches_one_that_arrived_before_its_turn(client):
    def watch(sink):
        run_id = open_store().runs()[0].id
        sink.add_request(RequestRow(2, None, "Third in the file", [1], {}))
        sink.add_step(StepRecord(step_row(time_s=1.0), [], [], []))
        eventually(open_store().reader(run_id).step_count)
        parts.update(client.get(FeedQuery(id=run_id).url).json()["parts"])

    parts = {}
    record(watch)
    assert "0 to 2" in parts["choices"] and "Third in the file" in parts["prompt"]


@pytest.mark.parametrize("rest", ["", ', "zoom": [1]}', f', "request": {2**63}}}'])
def test_a_malformed_query_is_refused(client, rest):
    watch = f'{{"id": "{record_run()}"{rest}'
    assert client.get(PATH, params={"watch": watch}).status_code == 400


def test_the_feed_names_a_run_that_is_gone(client):
    response = client.get(FeedQuery(id="nothing").url)
    assert response.status_code == 400 and "There is no run 'nothing'" in response.text


def test_plotly_is_served_as_it_is_and_may_be_cached(client):
    response = client.get(PLOTLY_URL)
    assert response.text == get_plotlyjs()
    assert "javascript" in response.headers["content-type"]
    assert "immutable" in response.headers["cache-control"]
