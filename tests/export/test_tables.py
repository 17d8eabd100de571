import csv
import io
import json
from dataclasses import replace

import pandas as pd
import pytest

from recorded_runs import SETUP, record, record_run, step_row
from stepscope.cli.commands.export import FORMAT_NAMES, TABLE_NAMES
from stepscope.export.tables import FORMATS, TABLES, export_table
from stepscope.store import open_store
from stepscope_storage.run_file.rows import RequestRow, StepRecord

READERS = {
    "csv": pd.read_csv,
    "jsonl": lambda file: pd.DataFrame(map(json.loads, file)),
    "parquet": pd.read_parquet,
}


def exported(run_id, table, file_format):
    return io.BytesIO(export_table(open_store(), run_id, table, file_format))


@pytest.mark.parametrize("file_format", FORMATS)
def test_each_format_holds_the_same_figures(file_format):
    run_id = record_run()
    steps, requests, megatron, *of_other_models = (
        READERS[file_format](exported(run_id, table, file_format)) for table in TABLES
    )
    assert all(table.empty for table in of_other_models)
    assert steps["step_ms"].tolist() == [30] * 3 + [10] * 11
    assert steps["cause"].str.len().min() > 0
    assert requests["prompt_tokens"].tolist() == [17, 40, 9]
    assert requests["e2e_ms"].tolist() == pytest.approx([180, 160, 140])
    assert megatron.shape == (14, 17)


@pytest.mark.parametrize("file_format", ["jsonl", "parquet"])
def test_a_run_without_steps_has_empty_tables(file_format):
    run_id = record(lambda sink: None)
    assert [
        name for name in TABLES if len(READERS[file_format](exported(run_id, name, file_format)))
    ] == []


def test_csv_keeps_formulas_as_text_and_other_formats_keep_the_text_exact():
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", " =cmd|x", "\tx", "\r=1"]
    prompts = [*formulas, 'a,"b"\rc\nż']
    run_id = record_run([3] * len(prompts), 1, prompts=prompts)
    rows = list(csv.DictReader(io.TextIOWrapper(exported(run_id, "requests", "csv"), newline="")))
    assert [row["prompt"] for row in rows] == [f"'{text}" for text in formulas] + prompts[-1:]
    assert (json.loads(rows[0]["prompt_token_ids"]), rows[0]["tpot_ms"]) == ([0, 1, 2], "")
    lines = list(map(json.loads, exported(run_id, "requests", "jsonl")))
    assert [line["prompt"] for line in lines] == prompts
    assert lines[0]["tpot_ms"] is None


def test_megatron_keys_have_megatrons_meaning():
    """Of 20 blocks, request 0 decodes in 3, request 1 has 2 for part of its prompt, request 2 is
    paused with 4, and 5 are cached. Two more requests wait."""
    counts = {"running": 2, "paused": 1, "waiting": 2, "prefill_tokens": 31, "decode_tokens": 1}
    cache = {"kv_allocated_tokens": 144, "kv_active_tokens": 80, "kv_cached_tokens": 80}

    def write(sink):
        for request, length in enumerate([10, 100, 60]):
            sink.add_request(RequestRow(request, None, None, [1] * length, {}))
        row = step_row(0, step_ms=9.0, device_ms=8.0, **counts, **cache)
        sink.add_step(StepRecord(row, [0, 40, 1, 1, 0, 31, 2, 64, 0], [], []))

    run_id = record(write, setup=replace(SETUP, blocks=20, reserve_blocks=8, max_batch=4))
    assert json.load(exported(run_id, "megatron", "jsonl")) == {
        "inference/total_blocks": 20,
        "inference/block_count_avail": 11,
        "inference/allocated_blocks": 9,
        "inference/active_unique_blocks": 5,
        "inference/allocated_utilization": 45.0,
        "inference/active_utilization": 25.0,
        "inference/active_request_count": 2,
        "inference/paused_request_count": 1,
        "inference/total_request_count": 3,
        "inference/gtd_block_count": 8,
        "inference/num_non_gtd_blocks": 3,
        "inference/active_token_count": 32,
        "inference/max_requests": 4,
        "inference/inference_step": 0,
        "inference/step_time_s": 0.008,
        "inference/waiting_queue_len": 3,
        "inference/total_requests_dict_size": 5,
    }


def test_the_command_offers_every_table_and_format():
    assert (tuple(TABLES), tuple(FORMATS)) == (TABLE_NAMES, FORMAT_NAMES)
