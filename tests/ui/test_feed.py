"""The routes beside Streamlit's own: a live run's feed, and Plotly's script."""

import json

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


def test_the_feed_follows_the_axis_and_the_zoom_until_the_run_ends(client):
    def watch(sink):
        run_id = open_store().runs()[0].id
        sink.add_request(RequestRow(0, None, "<b>First</b>", [1], {}))
        for step in range(9):
            sink.add_step(StepRecord(step_row(step, time_s=step + 1.0), [], [], []))
        eventually(lambda: open_store().reader(run_id).step_count() == 9)

        def seen(**choices):
            update = client.get(FeedQuery(id=run_id, **choices).url).json()
            assert "<p>&lt;b&gt;First&lt;/b&gt;</p>" in update["parts"]["prompt"]
            (figure,) = map(json.loads, update["figures"].values())
            return figure["data"][-1]["customdata"]

        assert seen() == list(range(9))
        assert seen(zoom=(-3, 2)) == [0, 1, 2]
        assert set(seen(by_time=True, zoom=(3.5, 5.5))) == {2, 3, 4, 5}
        assert seen(zoom=(20, 30)) == []
        assert set(seen(by_time=True, zoom=(20, 30))) == {8}

    assert client.get(FeedQuery(id=record(watch)).url).status_code == 204


@pytest.mark.parametrize("rest", ["", ', "zoom": [1]}', f', "zoom": [0, {2**63}]}}'])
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
