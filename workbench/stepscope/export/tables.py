"""Exporting a run's tables as CSV, JSON Lines or Parquet."""

import re
from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

import pandas as pd
from pydantic_core import to_json
from sqlalchemy import select

from stepscope.analysis.causes.explanations import step_causes
from stepscope.analysis.experts import experts_table
from stepscope.analysis.http.server_metrics import server_metrics
from stepscope.analysis.http.summary import response_table
from stepscope.analysis.latency.metrics import request_latencies
from stepscope.analysis.ranks import TIME_COLUMNS, rank_steps
from stepscope.analysis.replicas import FIGURES, admissions, replica_figures, replica_of
from stepscope.analysis.report import RequestReport, request_reports
from stepscope.errors import InputError
from stepscope.export.megatron import megatron_table
from stepscope_storage import schema
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader
from stepscope_storage.store import Store

_FORMULA = re.compile(r"[\t\r\n]|\s*[-=+@]")


def _steps(run: RunInfo, reader: RunReader) -> pd.DataFrame:
    steps = reader.steps()
    steps["cause"] = step_causes(reader, steps)
    if reader.replicas():
        steps["replica"] = replica_of(reader, steps["step"]).to_numpy()
    return steps


def _requests(run: RunInfo, reader: RunReader) -> pd.DataFrame:
    reports = request_reports(reader)
    latencies = request_latencies(reader)
    if run.over_http:
        responses = response_table(reader).drop(columns="max_tokens")
        latencies = latencies.drop(columns=["admitted_s", "queue_ms"]).join(responses)
    else:
        latencies = latencies.drop(columns="is_short")
    columns = [field.name for field in fields(RequestReport) if field.name not in latencies]
    answers = pd.DataFrame(map(asdict, reports), columns=columns).set_index("request")
    if reader.replicas():
        answers["replica"] = admissions(reader)["replica"].astype("Int64")
    return latencies.join(answers, how="inner").reset_index()


def _megatron(run: RunInfo, reader: RunReader) -> pd.DataFrame:
    if run.setup is None:
        raise InputError(f"Run {run.id} is {run.status} and has taken no step, so has no table.")
    steps = reader.steps()
    spans = reader.spans_at(steps["step"][steps["prefill_tokens"] > 0])
    return megatron_table(steps, run.setup, spans, reader.prompt_lengths())


def _ranks(run: RunInfo, reader: RunReader) -> pd.DataFrame:
    return rank_steps(reader)[["step", "rank", *TIME_COLUMNS, "memory_bytes", "memory_free_bytes"]]


def _replicas(run: RunInfo, reader: RunReader) -> pd.DataFrame:
    if not reader.replicas():
        return pd.DataFrame(columns=["replica", *(each.key for each in FIGURES)])
    return replica_figures(reader).reset_index()


def _json(value: Any) -> bytes:
    return to_json(value, inf_nan_mode="null")


def _csv_cell(value: Any) -> Any:
    """Lists as JSON, and an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, list | tuple | dict):
        return _json(value).decode()
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def csv_bytes(frame: pd.DataFrame) -> bytes:
    texts = frame.select_dtypes(exclude=["number", "bool"])
    safe = frame.assign(**{name: texts[name].map(_csv_cell) for name in texts.columns})
    return safe.to_csv(index=False, lineterminator="\r\n").encode()


def _json_lines(frame: pd.DataFrame) -> bytes:
    return b"".join(_json(row) + b"\n" for row in frame.to_dict("records"))


TABLES: dict[str, Callable[[RunInfo, RunReader], pd.DataFrame]] = {
    "steps": _steps,
    "requests": _requests,
    "megatron": _megatron,
    "ranks": _ranks,
    "replicas": _replicas,
    "experts": lambda run, reader: experts_table(reader.expert_tokens()),
    "images": lambda run, reader: reader.images(),
    "chunks": lambda run, reader: reader.frame(select(schema.chunks)),
    "server": lambda run, reader: server_metrics(reader),
}
FORMATS: dict[str, Callable[[pd.DataFrame], bytes]] = {
    "csv": csv_bytes,
    "jsonl": _json_lines,
    "parquet": lambda frame: frame.to_parquet(index=False),
}


def default_table(run: RunInfo) -> str:
    return "requests" if run.over_http else "steps"


def run_table(store: Store, run_id: str, table: str | None) -> pd.DataFrame:
    run = store.run(run_id)
    if (table := table or default_table(run)) not in TABLES:
        raise InputError(f"There is no table {table!r}. Choose from {', '.join(TABLES)}.")
    with store.reader(run.id).connected() as reader:
        return TABLES[table](run, reader)


def export_table(store: Store, run_id: str, table: str | None, file_format: str) -> bytes:
    return FORMATS[file_format](run_table(store, run_id, table))
