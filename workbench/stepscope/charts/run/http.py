"""The charts of a run over HTTP: what its client saw, and what its server's /metrics said."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from stepscope.analysis.http.load import MAX_POINTS, in_flight, output_rate, sent_requests
from stepscope.analysis.http.server_metrics import server_metrics
from stepscope.analysis.http.summary import latest_time_s
from stepscope.charts import style
from stepscope.charts.run.stack import FIXED_LABELS, Row, area, stacked, whole_ticks
from stepscope.charts.run.timeline import phase_bars
from stepscope.charts.style import Spec
from stepscope_storage.run_file.reader import RunReader

ROW_HEIGHT, COUNTER_HEIGHT = 90, 50
_UNIT: Spec = {"range": [0, 1]}  # for a line that stays at 0
PHASE_COLOURS = {
    "client late": style.YELLOW,
    "awaiting the first token": style.PREFILL,
    "streaming": style.DECODE,
    "until it failed": style.RED,
}


def load_figure(reader: RunReader) -> Spec:
    """A row that the record has nothing for is left out."""
    requests, server = sent_requests(reader), server_metrics(reader)
    now_s = latest_time_s(reader, requests)
    rate = _line(output_rate(requests, now_s), "tokens_per_s", "output", style.DECODE)
    rows = [
        _client_requests(requests, now_s),
        _server_requests(server),
        _server_row(server, "kv_usage", "<b>KV cache</b>", "in use", style.ALLOCATED),
        _server_row(server, "preemptions", "<b>Preemptions</b>", "so far", style.RED),
        _server_row(
            server, "prefix_hit_tokens", "<b>Prefix hits</b>", "tokens so far", style.CACHED
        ),
        Row("<b>Throughput</b>, tokens/s", ROW_HEIGHT, [rate]),
        _first_tokens(requests),
    ]
    seconds = {
        "title": {"text": "Seconds"},
        "unifiedhovertitle": {"text": "%{x:,.3f} s"},
        "rangemode": "nonnegative",
        "spikethickness": 1,
        "spikecolor": style.GREY,
    }
    return stacked([row for row in rows if row], seconds | FIXED_LABELS)


def _client_requests(requests: pd.DataFrame, now_s: float) -> Row:
    counts = in_flight(requests, now_s)
    traces = [
        _line(counts, "streaming", "streaming", style.DECODE),
        _line(counts, "awaiting", "awaiting the first token", style.PREFILL),
    ]
    if len(failed := _thinned(requests[requests["finish_reason"] == "failed"])):
        marker = {"color": style.RED, "size": 8, "symbol": "x"}
        marks = {"mode": "markers", "marker": marker, "cliponaxis": False, "hoverinfo": "skip"}
        traces.append({"name": "failed", "x": [*failed["ended_s"]], "y": [0] * len(failed)} | marks)
    peak = counts[["streaming", "awaiting"]].max(axis=None)
    return Row("<b>Requests</b>, at the client", ROW_HEIGHT, traces, whole_ticks(peak))


def _server_requests(server: pd.DataFrame) -> Row | None:
    colours = {"running": style.DECODE, "waiting": style.PREFILL}
    known = [name for name in colours if server[name].notna().any()]
    traces = [_line(_thinned(server), name, name, colours[name]) for name in known]
    ticks = whole_ticks(server[list(colours)].max(axis=None))
    return Row("<b>Requests</b>, at the server", ROW_HEIGHT, traces, ticks) if known else None


def _server_row(server: pd.DataFrame, key: str, title: str, name: str, colour: str) -> Row | None:
    if server[key].isna().all():
        return None
    trace, peak = _line(_thinned(server), key, name, colour), server[key].max()
    if key == "kv_usage":
        trace["hovertemplate"] = "%{y:.1%}"
        return Row(title, ROW_HEIGHT, [trace], {"tickformat": ".1~%"} | ({} if peak else _UNIT))
    ticks = whole_ticks(peak) | {"tickformat": "~s", "nticks": 4}
    return Row(title, COUNTER_HEIGHT, [trace], ticks | ({} if peak else _UNIT))


def _first_tokens(requests: pd.DataFrame) -> Row:
    shown = _thinned(requests.dropna(subset="ttft_ms").sort_values("arrival_s"), keep="ttft_ms")
    trace = {
        "name": "each request, when it was sent",
        "x": shown["arrival_s"].round(6).tolist(),
        "y": shown["ttft_ms"].round(3).tolist(),
        "customdata": shown.index.tolist(),
        "mode": "markers",
        "marker": {"color": style.PREFILL, "size": 7 if len(shown) < 200 else 4},
        "hovertemplate": "%{y:,.3~r} ms (request %{customdata:,})",
        "cliponaxis": False,
    }
    return Row("<b>TTFT</b>, ms", ROW_HEIGHT, [trace])


def _line(table: pd.DataFrame, column: str, name: str, colour: str) -> Spec:
    known = table.dropna(subset=column)
    return {
        "name": name,
        "x": known["time_s"].round(6).tolist(),
        "y": known[column].round(5).tolist(),
        "mode": "lines" if len(known) > 1 else "markers",
        "line": {"color": colour, "width": 2, "shape": "hv"},
        "hovertemplate": "%{y:,.4~r}",
        **area(colour, 0.15),
    }


def _thinned(table: pd.DataFrame, keep: str | None = None) -> pd.DataFrame:
    """An even sample of its rows, with those that are highest in `keep`."""
    if len(table) <= MAX_POINTS:
        return table
    chosen = np.zeros(len(table), bool)
    chosen[np.linspace(0, len(table) - 1, MAX_POINTS).astype(int)] = True
    if keep:
        chosen[np.argsort(table[keep].to_numpy())[-MAX_POINTS // 10 :]] = True
    return table[chosen]


def requests_figure(requests: pd.DataFrame, now_s: float) -> go.Figure:
    """A row for each of `sent_requests`; a point's y is its request."""
    sent, first = requests["arrival_s"], requests["first_token_s"]
    ended, failed = requests["ended_s"].fillna(now_s), requests["finish_reason"] == "failed"
    last = requests["last_token_s"]
    spans = [
        (sent - requests["late_ms"] / 1000, sent),
        (sent, first.fillna(ended.mask(failed))),
        (first, last),
        (last.fillna(sent), ended.where(failed)),
    ]
    phases = [
        pd.DataFrame({"name": name, "start_s": start, "end_s": end}).dropna()
        for name, (start, end) in zip(PHASE_COLOURS, spans, strict=True)
    ]
    return phase_bars(pd.concat(phases).reset_index(), PHASE_COLOURS)


def waits_figure(chunks: pd.DataFrame) -> go.Figure:
    figure = style.base_figure(
        260,
        margin={"t": 8},
        xaxis={"title": {"text": "Seconds into the run"}},
        yaxis={"title": {"text": "Wait for the chunk, ms"}, "rangemode": "tozero"},
    )
    shown = _thinned(chunks.dropna(subset="wait_ms"), keep="wait_ms")
    return figure.add_scatter(
        x=shown["time_s"].tolist(),
        y=shown["wait_ms"].tolist(),
        text=[style.chart_text(repr(text[:40])) for text in shown["text"]],
        mode="lines+markers",
        line={"color": style.DECODE, "width": 1},
        marker={"size": 4},
        hovertemplate="%{y:,.3~r} ms for %{text}<extra></extra>",
    )
