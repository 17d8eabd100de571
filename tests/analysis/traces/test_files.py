import gzip
import json
import os
from dataclasses import replace
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch_tb_profiler.plugin import TorchProfilerPlugin

from made_traces import MadeTrace, eager_trace, engine_trace, raw_events
from recorded_runs import record_run
from stepscope.analysis.traces import reading
from stepscope.analysis.traces.background import Parse
from stepscope.analysis.traces.cache import read_summary, summary_path, trace_summary
from stepscope.analysis.traces.library import (
    all_traces,
    keep_upload,
    run_trace,
    traces_folder,
    upload_label,
    window_of,
)
from stepscope.analysis.traces.parsing import summarize
from stepscope.analysis.traces.timeline import timeline_chunks
from stepscope.errors import InputError
from stepscope.store import open_store
from waiting import eventually

GOOD = eager_trace().json()
PACKED = gzip.compress(GOOD)
BARE = json.dumps(json.loads(GOOD)["traceEvents"]).encode()


def read(folder, data, name="trace.json"):
    (folder / name).write_bytes(data)
    return trace_summary(folder / name)


@pytest.mark.parametrize(
    ("data", "name"),
    [
        (PACKED, "trace.json"),
        (GOOD, "trace.json.gz"),
        (b"\xef\xbb\xbf" + GOOD.replace(b"}, ", b"},\r\n") + b"\r\n", "trace.json"),
        (GOOD.replace(b'"python"', b'"pyth\xff\x01n"'), "trace.json"),
    ],
    ids=["gzipped", "unpacked by a browser", "saved on Windows", "raw bytes in a name"],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, data, name):
    assert read(tmp_path, data, name) == read(tmp_path, GOOD, "clean.json")


@pytest.mark.parametrize(
    "data",
    [
        BARE,
        gzip.compress(BARE),
        b"\xef\xbb\xbf\r\n" + BARE + b"\r\n",
        BARE[:-1],
        BARE[:-1] + b",\n",
    ],
    ids=["closed", "gzipped", "saved on Windows", "left open", "left open after a comma"],
)
def test_a_bare_array_of_events_is_read(tmp_path, data):
    assert read(tmp_path, data) == replace(read(tmp_path, GOOD, "clean.json"), gpus={"0": "GPU"})


@pytest.mark.parametrize("early_us", [0, 5], ids=["as it is", "in lanes"])
def test_a_bare_array_has_a_timeline(tmp_path, early_us):
    trace = read(tmp_path, json.dumps(engine_trace(early_us=early_us).events).encode())
    timeline = json.loads(b"".join(timeline_chunks(tmp_path / "trace.json", trace, None)))
    events = timeline["traceEvents"] if early_us else timeline
    assert sum(event.get("cat") == "kernel" for event in events) == 9
    assert sum(event["name"] == "GPU 0 memory" for event in events) == 3


REFUSED = {
    "array cut inside an event": (BARE[: BARE.index(b"}},") + 1], "truncated"),
    "cut": (GOOD[:-40], "truncated"),
    "cut after an event": (GOOD[: GOOD.index(b"}},") + 2], "truncated"),
    "cut gzip": (PACKED[:-40], "truncated"),
    "corrupt gzip": (PACKED[:30] + bytes(50) + PACKED[80:], "damaged"),
    "text for a time": (GOOD.replace(b'"dur": 300', b'"dur": "long"'), "damaged"),
    "no number for a time": (GOOD.replace(b'"dur": 300', b'"dur": NaN'), "damaged"),
    "no name for a GPU": (GOOD.replace(b'"Test GPU"', b"NaN"), "damaged"),
    "empty": (b"", "not a torch.profiler trace"),
    "other JSON": (b'[{"prompt": "Hello"}]', "not a torch.profiler trace"),
    "another tool's trace": (
        b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "gc", "ts": 1, "dur": 2}]}',
        "not a torch.profiler trace",
    ),
    "gzipped zeros": (gzip.compress(bytes(2**23)) * 2000, "not a torch.profiler trace"),
}


@pytest.mark.parametrize(("data", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_is_refused_by_name_and_cause(tmp_path, data, cause):
    with pytest.raises(InputError, match=f"^trace.json is .*{cause}"):
        read(tmp_path, data)


def test_a_plain_file_past_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "huge.json"
    with path.open("wb") as sparse:
        sparse.truncate(2**30 + 1)
    with pytest.raises(InputError, match="over 1 GiB unpacked"):
        trace_summary(path)


def test_a_gzip_bomb_is_unpacked_no_further_than_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_TRACE_BYTES", 2**24)
    path = tmp_path / "bomb.json.gz"
    path.write_bytes(gzip.compress(b'{"traceEvents": [') + gzip.compress(b" " * 2**23) * 1000)
    fractions = []
    with pytest.raises(InputError, match="unpacked, the limit"):
        reading.read_text(path, fractions.append)
    assert max(fractions) < 0.05


@pytest.mark.parametrize("name", ["missing.json", "."])
def test_a_path_that_is_no_file_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="cannot be read"):
        trace_summary(tmp_path / name)


def test_progress_only_rises(tmp_path):
    made = MadeTrace()
    made.operator("aten::mm", 0, 1)
    made.events += [{"ph": "s"}] * 50_000
    fractions = []
    summarize.summarize(made.save(tmp_path / "trace.json.gz"), fractions.append)
    assert len(fractions) >= 4 and fractions == sorted(fractions) and fractions[-1] <= 1


def test_a_trace_is_parsed_once_and_again_only_when_it_or_its_summary_changes(tmp_path):
    path = eager_trace().save(tmp_path / "mine" / "trace.json")

    def is_parsed():
        fractions = []
        assert trace_summary(path, fractions.append) == summarize.summarize(path)
        return bool(fractions)

    assert is_parsed() and not is_parsed()
    engine_trace().save(path)
    assert is_parsed() and not is_parsed()
    summary_path(path).write_text("{")
    assert is_parsed()
    assert list(path.parent.iterdir()) == [path]


def test_a_parse_in_the_background_leaves_a_summary_or_a_reason():
    good, bad = keep_upload("a.json", GOOD), keep_upload("żółw.json", GOOD[:-40])
    parses = [Parse(good), Parse(bad)]
    eventually(lambda: all(parse.ended for parse in parses))
    assert parses[0].error is None and parses[0].done > 0
    assert read_summary(summary_path(good)).kernel_count == 6
    assert parses[1].error.startswith("żółw.pt.trace.json is truncated")


def test_an_upload_stays_in_its_folder_and_is_kept_once():
    path = keep_upload("../../*my* run.json.gz", PACKED)
    assert (path.parent.parent, path.name) == (traces_folder(), "_.._my_run.pt.trace.json.gz")
    assert keep_upload("copy.gz", PACKED) == path
    assert list(all_traces().values()) == [path]


def run_with_traces(*windows):
    run_id = record_run(tokens=20)
    for steps in windows:
        name = f"steps-{steps.start}-{steps.stop}.1700000000000.pt.trace.json.gz"
        engine_trace(steps).save(open_store().trace_folder(run_id) / name)
    return run_id


def test_a_step_leads_to_the_trace_that_holds_it():
    store, run_id = open_store(), run_with_traces(range(2, 4), range(10, 13))
    assert run_trace(store, run_id, 3).name.startswith("steps-2-4.")
    assert run_trace(store, run_id).name.startswith("steps-10-13.")
    with pytest.raises(InputError, match=r"has no trace.*--profile"):
        run_trace(store, run_with_traces())


def test_a_runs_summaries_go_with_it(stepscope_home):
    store, run_id = open_store(), run_with_traces(range(2, 4))
    trace_summary(run_trace(store, run_id))
    assert list(stepscope_home.rglob("*.summary.json"))
    store.delete(run_id)
    assert not list(stepscope_home.rglob("*.summary.json"))


def test_tensorboard_finds_runs_and_uploads():
    store, run_id = open_store(), run_with_traces(range(2, 4))
    upload = keep_upload("anything.txt", GOOD)
    plugin = SimpleNamespace(logdir=str(traces_folder()))
    found = {Path(folder) for folder in TorchProfilerPlugin._get_run_dirs(plugin)}
    assert found == {store.trace_folder(run_id), upload.parent}


def test_the_timeline_has_every_event_and_the_runs_kv_counters():
    store, run_id = open_store(), run_with_traces(range(1, 4))
    path, reader = run_trace(store, run_id), store.reader(run_id)
    trace = trace_summary(path)
    events = json.loads(b"".join(timeline_chunks(path, trace, reader)))["traceEvents"]
    original = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
    assert events[-len(original) :] == original
    assert [(e["ts"], e["args"]["tokens"]) for e in events if e["name"] == "KV filled"] == [
        (step.start_us, reader.step(step.number).kv_filled_tokens) for step in trace.steps
    ]


def test_kernels_that_overlap_get_lanes_from_another_process(tmp_path, monkeypatch):
    path = engine_trace(early_us=5).save(tmp_path / "trace.json.gz")
    trace = trace_summary(path)
    with monkeypatch.context() as patch:
        patch.delattr(json, "loads")
        timeline = b"".join(timeline_chunks(path, trace, None))
    kernels = [e for e in json.loads(timeline)["traceEvents"] if e.get("cat") == "kernel"]
    assert [e | {"tid": 7} for e in kernels] == raw_events(path, "kernel")
    assert all(one["tid"] != other["tid"] for one, other in pairwise(kernels))


def file_of(tmp_path, *events):
    operator = {
        "ph": "X",
        "cat": "cpu_op",
        "name": "aten::mm",
        "pid": 1,
        "tid": 1,
        "ts": 0,
        "dur": 5,
    }
    path = tmp_path / "events.json"
    path.write_text(json.dumps({"traceEvents": [operator | event for event in events]}))
    return path


@pytest.mark.parametrize(
    "events",
    [
        [{"pid": [1]}],
        [{"dur": 10**400}],
        [{"ts": 10**400}],
        [{"ts": -(10**18)}, {}],
        [{"name": "\ud800"}],
        [{"name": f"op{depth}", "ts": depth, "dur": 9000 - 2 * depth} for depth in range(4000)],
    ],
)
def test_events_that_no_profiler_writes_are_refused(tmp_path, events):
    with pytest.raises(InputError, match="damaged"):
        trace_summary(file_of(tmp_path, *events))


def test_work_under_a_repeated_step_label_counts_once(tmp_path):
    label = {"cat": "user_annotation", "name": "step 0", "dur": 20}
    trace = trace_summary(file_of(tmp_path, label, {"ts": 5}, label | {"ts": 30}, {"ts": 35}))
    assert sum(step.operator_calls for step in trace.steps) == trace.operator_calls == 2


def test_a_vast_window_in_an_opened_runs_trace_name_does_no_harm():
    store, run_id = open_store(), record_run()
    store.trace_folder(run_id).mkdir(parents=True)
    for digits in (18, 30):
        (store.trace_folder(run_id) / f"steps-0-{'9' * digits}.1.pt.trace.json").touch()
    assert run_trace(store, run_id).parent.name == run_id
    assert sorted(len(window_of(path)) for path in all_traces().values()) == [0, 10**18 - 1]


def test_uploads_of_one_name_are_labelled_by_time_and_size():
    first, second = (keep_upload("run.pt.trace.json", b" " * size) for size in (100, 2048))
    os.utime(first, (0, datetime.fromisoformat("2026-03-01 14:05:09").timestamp()))
    assert upload_label(first) == "run, uploaded 2026-03-01 14:05:09, 100 B"
    assert upload_label(second).endswith(", 2 KiB")
    second.unlink()
    assert upload_label(second) == "run, deleted"
