"""A run that has lost its file is refused by name. One that never had a file is empty."""

import json
import shutil

import pytest

from made_traces import engine_trace
from recorded_runs import record, record_run, step_row
from scripted_pages import scripted
from stepscope import run
from stepscope.analysis.comparison import comparison
from stepscope.analysis.traces import library
from stepscope.config import RunConfig
from stepscope.export import saved_runs
from stepscope.store import open_store
from stepscope.worker.submit import submit
from stepscope_storage.errors import StoreError
from stepscope_storage.run_file.rows import StepRecord
from warm_processes import command

pytestmark = pytest.mark.slow

TRACE = "steps-10-13.1.pt.trace.json"


@pytest.fixture(autouse=True)
def outputs(tmp_path, monkeypatch):
    (tmp_path / "outputs").mkdir()
    monkeypatch.chdir(tmp_path / "outputs")
    return tmp_path / "outputs"


def refusal(*words):
    status, out, errors = command(*words)
    assert (status, out) == (2, "")
    return errors


def without_file(run_id):
    open_store().run_path(run_id).unlink()
    return run_id


def with_trace(run_id):
    return engine_trace().save(open_store().trace_folder(run_id) / TRACE)


def test_two_runs_without_files_are_not_identical():
    first, second = (without_file(record_run(outputs=[[n]] * 3)) for n in (1, 2))
    assert f"{first}.db: it is missing" in refusal(
        "compare", first, second, "--fail-on-output-change"
    )


@pytest.mark.parametrize("name", ["show", "export", "save", "report", "trace"])
def test_each_command_names_the_file_and_writes_nothing(name, outputs):
    with_trace(run_id := without_file(record_run()))
    assert f"{run_id}.db: it is missing" in refusal(name, run_id)
    assert not list(outputs.iterdir())


def test_one_repeat_without_its_file_refuses_the_group():
    *_, lost = (record_run(tag=tag) for tag in "aabb")
    assert f"{without_file(lost)}.db: it is missing" in refusal("compare", "tag:a", "tag:b")


def test_a_run_deleted_during_a_comparison(monkeypatch):
    first, second, compare_outputs = record_run(), record_run(), comparison.compare_outputs

    def late(store, sides):
        store.delete(first, second)
        return compare_outputs(store, sides)

    monkeypatch.setattr(comparison, "compare_outputs", late)
    assert f"{first}.db: it is missing" in refusal("compare", first, second)


def test_a_reader_waits_for_a_file_but_does_not_outlive_it():
    store, run_id = open_store(), submit(RunConfig(prompts=["hi"]))
    reader = store.reader(run_id)
    assert reader.requests() == [] and reader.step_count() == 0
    with store.owners.hold() as owner:
        store.recorder(store.queue.claim(owner)).close()
        assert reader.description().id == run_id
        without_file(run_id)
        with pytest.raises(StoreError, match="it is missing"):
            reader.requests()


@pytest.mark.parametrize("status", ["queued", "cancelled", "failed"])
def test_a_run_that_never_had_a_file_is_empty(status):
    store, run_id = open_store(), submit(RunConfig(prompts=["hi"]))
    if status == "cancelled":
        store.queue.cancel(run_id)
    elif status == "failed":
        store.queue.claim("an owner that died")
    run = json.loads(command("show", run_id, "--json")[1])
    assert (run["status"], run["requests"]) == (status, [])
    assert status != "failed" or "died" in run["error"]


def test_a_live_run_that_loses_its_file_is_listed_fails_and_can_be_deleted():
    def lose_file(sink):
        sink.close()
        run_id = without_file(open_store().runs()[0].id)
        assert run_id in command("runs")[1]

    run = open_store().run(record(lose_file))
    assert run.status == "failed" and "it is missing" in run.error
    assert command("delete", run.id, "--yes") == (0, "Deleted 1 run.\n", "")


def test_the_page_says_so_and_offers_to_delete_the_run():
    script = """
from stepscope.ui.pages.run import run_page
from stepscope.ui.widgets.text import input_errors_shown
with input_errors_shown():
    run_page()
"""
    app = scripted(script, id=without_file(record_run())).run()
    assert "it is missing" in app.error[0].value
    assert "Delete" in [button.label for button in app.button]


def test_a_trace_that_vanishes_during_a_save_is_named(monkeypatch, outputs):
    trace, copy_run_file = with_trace(run_id := record_run()), saved_runs.copy_run_file

    def late(*arguments):
        copy_run_file(*arguments)
        trace.unlink()

    monkeypatch.setattr(saved_runs, "copy_run_file", late)
    assert f"{TRACE}: it is missing" in refusal("save", run_id)
    assert not list(outputs.iterdir())


def test_a_profiled_run_without_its_trace_says_that_it_is_missing():
    run_id = record(lambda sink: sink.add_step(StepRecord(step_row(profiled=True), [], [], [])))
    assert "its trace is missing" in refusal("trace", run_id)


def test_a_trace_that_vanishes_while_all_are_listed_is_left_out(monkeypatch):
    kept, traces_in = with_trace("kept"), library.traces_in
    gone = kept.with_name("gone.pt.trace.json")
    monkeypatch.setattr(library, "traces_in", lambda folder: [*traces_in(folder), gone])
    assert list(library.all_traces().values()) == [kept]


def test_lost_traces_fail_a_save_and_a_saved_copy_brings_lost_files_back(tiny_model, tmp_path):
    store, saved = open_store(), tmp_path / "saved"
    run_id = run(RunConfig(model=tiny_model, prompts="Hi", max_tokens=2, profile="0:1")).id
    assert command("save", run_id, "--output", saved)[0] == 0
    store.edit_labels(run_id, name="Renamed since")
    shutil.rmtree(store.trace_folder(run_id))
    status, _, errors = command("save", run_id, "--output", saved)
    assert status == 2 and str(store.trace_folder(run_id)) in errors
    store.run_path(run_id).unlink()
    assert command("open", saved)[0] == command("trace", run_id)[0] == 0
    assert store.reader(run_id).description().name == store.run(run_id).name == "Renamed since"
