"""The load over time as a client saw it: its open requests, and their output."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sqlalchemy import select

from stepscope.analysis.http.summary import response_table
from stepscope.analysis.latency.metrics import request_latencies
from stepscope_storage import schema
from stepscope_storage.run_file.reader import RunReader

MAX_POINTS = 1000
INTERVALS = 120


def sent_requests(reader: RunReader) -> pd.DataFrame:
    """The latencies of the requests that were sent, with late_ms, and ended_s once they have."""
    responses = response_table(reader)[["late_ms", "ended_s"]]
    return request_latencies(reader).dropna(subset="arrival_s").join(responses)


def in_flight(requests: pd.DataFrame, now_s: float = 0.0) -> pd.DataFrame:
    """From each time_s on: the requests that are `awaiting` their first token, and `streaming`."""
    sent, first, ended = requests["arrival_s"], requests["first_token_s"], requests["ended_s"]
    times = np.unique(np.nan_to_num(np.concatenate([[0, now_s], sent, first, ended])))
    if len(times) > MAX_POINTS:
        times = np.linspace(0, times[-1], MAX_POINTS)

    def passed(moments: "pd.Series[Any]") -> NDArray[np.intp]:
        return np.searchsorted(np.sort(moments.dropna()), times, side="right")

    return pd.DataFrame(
        {
            "time_s": times,
            "awaiting": passed(sent) - passed(first.fillna(ended)),
            "streaming": passed(first) - passed(ended[first.notna()]),
        }
    )


def output_rate(requests: pd.DataFrame, now_s: float) -> pd.DataFrame:
    """Tokens a second from each time_s on. An answer's are spread evenly over its stream."""
    answers = requests.dropna(subset=["first_token_s", "last_token_s"])
    first, last = (answers[name].to_numpy() for name in ("first_token_s", "last_token_s"))
    tokens = answers["output_tokens"].to_numpy()
    edges = np.linspace(0, now_s or 1, INTERVALS + 1)
    lengths = np.maximum(last - first, 1e-9)
    accrued = [np.clip(1 + (edge - last) / lengths, 0, 1) @ tokens for edge in edges]
    rates = np.diff(accrued) / np.diff(edges)
    return pd.DataFrame({"time_s": edges, "tokens_per_s": np.append(rates, rates[-1])})


def chunks_of(reader: RunReader, request: int) -> pd.DataFrame:
    """Its chunks, each with the wait_ms since the one before."""
    chunk = schema.chunks.c
    query = select(schema.chunks).where(chunk.request == int(request)).order_by(chunk.position)
    chunks = reader.frame(query)
    return chunks.assign(wait_ms=1000 * chunks["time_s"].diff())
