"""Whatever a file holds, a reader takes it or refuses it with an InputError. Seeded."""

import copy
import gzip
import json
import sqlite3
import zipfile
from contextlib import closing, suppress
from hashlib import sha1
from io import BytesIO

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from keep_data_folder import KEPT
from made_traces import eager_trace, engine_trace
from recorded_runs import record_run
from stepscope.analysis.traces.cache import trace_summary
from stepscope.analysis.traces.timeline import timeline_chunks
from stepscope.cli import main
from stepscope.errors import InputError
from stepscope.export.saved_runs import open_run
from stepscope.store import open_store
from stepscope.workloads.readers.files import read_file
from stepscope_storage import schema
from stepscope_storage.run_file.reader import RunReader
from workload_files import WRITERS

pytestmark = pytest.mark.slow


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


NUMBERS = st.sampled_from([-1, 0, 1, 7, 0.5, 2**31, 2**62, -(2**62), 1e300, -1e300])
SCALARS = st.none() | st.booleans() | NUMBERS | st.text(max_size=8)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner),
    max_leaves=5,
)
ODD_VALUES = VALUES | st.sampled_from([float("nan"), float("inf"), 10**400, "\ud800"])
FRAGMENTS = st.binary(max_size=3) | st.sampled_from(
    [*(bytes([byte]) for byte in b'",;\t\r\n{}[]:-.\\'), b"9" * 30, b"1e999", b"null", b"```"]
)


@st.composite
def spoiled_bytes(draw, data):
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(data)))
        data = data[:start] + draw(FRAGMENTS) + data[start + draw(st.integers(0, 6)) :]
    return data


@st.composite
def spoiled_json(draw, document, values=ODD_VALUES):
    """With one value, at any depth, replaced or removed."""
    document = copy.deepcopy(document)
    holder, key = draw(st.sampled_from(list(_places(document))))
    if draw(st.integers(0, 4)):
        holder[key] = draw(values)
    else:
        del holder[key]
    return document


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


CHAT = [{"role": "user", "content": "Hi"}]
RECORDS = [
    {"prompt": "Hi", "arrival_s": 1.5, "stop": ["END"], "max_tokens": 3, "later_turns": ["And?"]},
    {"messages": CHAT, "temperature": 0.5, "lookahead": "7,5,7"},
    {"prompt_token_ids": [1, 2], "output_length": 4},
    {"conversations": [{"from": "human", "value": "A"}, {"from": "gpt", "value": "a"}]},
    {"url": "/v1/chat/completions", "body": {"messages": CHAT, "logprobs": True, "n": 1}},
    {"url": "/v1/completions", "body": {"prompt": [[3, 4]], "max_tokens": 4}},
    {"turns": ["A", "B"]},
    {"timestamp": 5, "input_length": 600, "output_length": 2, "hash_ids": [1, 2]},
]
TEXTS = [
    'prompt,max_tokens,temperature\n"Why, ""żółw""?",1200,0.5\n"Two\nlines",,\n',
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-03-15 23:59:59.25,1200,7\n"
    "16 March 2024 0:00:01,30,9\n",
    "Timestamp;Request tokens;Response tokens\n40;1.200;7\n41,75;30;9\n",
    "Why is the sky blue?\nName a river.\n",
    *(json.dumps([record] * 2, indent=1) for record in RECORDS[:4]),
    *(f"{json.dumps(record)}\n" * 2 for record in RECORDS),
]


def assert_read_or_refused(path, content):
    path.write_bytes(content)
    try:
        dataset = read_file(path)
    except InputError as error:
        assert str(error).startswith(path.name)
    else:
        assert dataset.entries
        assert all(0 <= (entry.arrival_s or 0) < float("inf") for entry in dataset.entries)


@seeded(500)
@given(st.sampled_from(TEXTS).map(str.encode).flatmap(spoiled_bytes), st.booleans())
def test_a_workload_with_spoiled_bytes(tmp_path, content, is_named_csv):
    assert_read_or_refused(tmp_path / ("a.csv" if is_named_csv else "a.txt"), content)


@seeded(300)
@given(st.sampled_from(RECORDS).flatmap(lambda record: spoiled_json([record, {**record}])))
def test_a_workload_with_a_spoiled_value(tmp_path, records):
    assert_read_or_refused(tmp_path / "a.jsonl", "\n".join(map(json.dumps, records)).encode())


@seeded(150)
@given(st.data())
def test_a_spoiled_workload_in_each_container(tmp_path, data):
    name = data.draw(st.sampled_from(["a.yaml", "a.parquet", "a.jsonl.gz", "a.tsv"]))
    content = WRITERS[name]([data.draw(st.sampled_from(RECORDS))] * 2)
    spoiled = spoiled_bytes(content.encode() if isinstance(content, str) else content)
    assert_read_or_refused(tmp_path / name, data.draw(spoiled))


TRACES = [engine_trace(range(2)).json(), eager_trace().json()]


@seeded(400)
@given(
    st.sampled_from(TRACES).flatmap(
        lambda trace: (
            spoiled_json(json.loads(trace)).map(json.dumps).map(str.encode)
            | spoiled_bytes(trace)
            | spoiled_bytes(gzip.compress(trace, mtime=0))
        )
    )
)
def test_a_spoiled_trace(tmp_path, content):
    path = tmp_path / f"{sha1(content).hexdigest()}.json"
    path.write_bytes(content)
    with suppress(InputError):
        trace = trace_summary(path)
        assert trace.steps and all(step.wall_us >= step.busy_us for step in trace.steps)
        if all(row.exclusive_us == row.device_time_us for row in trace.kernels):
            assert b"".join(timeline_chunks(path, trace, None))
    assert main(["trace", str(path)]) in (0, 2)


# A new run would have another id and other times at each try, and so be spoiled in other ways.
with zipfile.ZipFile(KEPT / "catalog_2-run_file_3.zip") as folder:
    RUN_FILE = folder.read("runs/qw2w972xwx.db")


def saved(run_file):
    with zipfile.ZipFile(file := BytesIO(), "w") as archive:
        archive.writestr(zipfile.ZipInfo("run.db"), run_file, zipfile.ZIP_DEFLATED)
    return file.getvalue()


@pytest.fixture
def other():
    return record_run((5, 20), 3)


def assert_usable_or_refused(content, other, folder):
    store = open_store()
    with suppress(InputError):
        run_id, _ = open_run(store, BytesIO(content), "it")
        try:
            for words in (
                ["runs"],
                ["show", run_id],
                ["export", run_id, "--table", "steps"],
                ["export", run_id, "--table", "requests"],
                ["compare", other, run_id],
            ):
                assert main(words) in (0, 2)
        finally:
            store.delete(run_id)
    assert [run.id for run in store.runs()] == [other]
    assert {path.name for path in folder.iterdir()} <= {"home", "run.db"}


@seeded(40)
@given(st.data())
def test_a_saved_run_with_spoiled_bytes(other, tmp_path, data):
    content, sound = saved(RUN_FILE), tmp_path / "run.db"
    sound.write_bytes(RUN_FILE)
    # In the zip's header or its listing. The checksum guards what lies between.
    start = data.draw(st.integers(0, 60) | st.integers(len(content) - 90, len(content)))
    spoiled = content[:start] + data.draw(st.binary(min_size=1, max_size=2))
    with suppress(InputError):
        run_id, _ = open_run(open_store(), BytesIO(spoiled + content[len(spoiled) :]), "it")
        assert open_store().reader(run_id).steps().equals(RunReader(sound).steps())
        open_store().delete(run_id)
    assert [run.id for run in open_store().runs()] == [other]


@seeded(30)
@given(st.data())
def test_a_saved_run_with_a_spoiled_value(other, tmp_path, data):
    (database := tmp_path / "run.db").write_bytes(RUN_FILE)
    with closing(sqlite3.connect(database)) as connection, connection:
        table, column, old = data.draw(st.sampled_from(list(_first_cells(connection))))
        new = SCALARS | st.binary(max_size=20)
        if isinstance(old, str) and old.startswith(("{", "[")) and json.loads(old):
            new |= spoiled_json(json.loads(old), VALUES).map(json.dumps)
        change = f'UPDATE OR IGNORE {table} SET "{column}" = ? WHERE "{column}" IS ?'
        with suppress(sqlite3.IntegrityError):
            connection.execute(change, (data.draw(new), old))
    assert_usable_or_refused(saved(database.read_bytes()), other, tmp_path)


def _first_cells(connection):
    names = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
    for name, table in schema.run_file.tables.items():
        if name not in names:  # the file is of an earlier format
            continue
        row = connection.execute(f"SELECT * FROM {name}").fetchone() or ()
        cells = zip([name] * len(row), table.columns.keys(), row, strict=False)
        yield from list(cells)[:6] if name == "rollups" else cells
