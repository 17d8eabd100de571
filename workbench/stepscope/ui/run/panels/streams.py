"""The Timeline tab of a run over HTTP: each request's phases, and the waits for one's chunks."""

import streamlit as st

from stepscope.analysis.http.load import chunks_of, sent_requests
from stepscope.charts.run.http import requests_figure, waits_figure
from stepscope.ui.run.panels.timeline import MAX_ROWS, first_request
from stepscope.ui.run.scrubber import request_field
from stepscope.ui.run.view import RequestsView
from stepscope.ui.widgets.address import choose
from stepscope.ui.widgets.chart import chart


def streams_panel(view: RequestsView) -> None:
    reader, run_id = view.reader, view.run.id
    of_all, of_one = st.columns([3, 2], gap="large")
    with of_all:
        st.subheader("Requests", anchor=False)
        first = first_request(reader.last_request() + 1)
        requests = view.read(sent_requests).loc[first : first + MAX_ROWS - 1]
        figure = requests_figure(requests, reader.duration_s())
        if click := chart(figure, key=f"timeline-{run_id}-{first}", clicks=True):
            choose("request", int(click.y))
        st.caption("Click a request to see its chunks. A client cannot tell queueing from prefill.")
    with of_one:
        request = request_field("timeline")
        if len(chunks := chunks_of(reader, request)) > 1:
            chart(waits_figure(chunks), key=f"waits-{run_id}-{request}")
        else:
            st.caption(f"Request {request:,} has no waits between chunks on record.")
