import gzip
import shutil
import sqlite3
import zipfile
from contextlib import closing
from pathlib import Path

import pytest

from recorded_runs import record_run
from scheduled_runs import WINDOWED, record_schedule, traffic
from stepscope.analysis.report import run_report
from stepscope.cli import main
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.export import saved_runs
from stepscope.store import open_store
from stepscope.worker.submit import submit

TRACE = "steps-1-3.17.pt.trace.json.gz"


@pytest.fixture(scope="module")
def saved_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("far")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPSCOPE_HOME", str(folder))
        store, run_id = open_store(), record_run(name="far away", tag="gpu")
        store.edit_labels(run_id, notes="worth keeping")
        store.trace_folder(run_id).mkdir(parents=True)
        (store.trace_folder(run_id) / TRACE).write_bytes(gzip.compress(b"{}"))
        assert main(["save", run_id, "--output", str(folder / "run.stepscope")]) == 0
    return folder / "run.stepscope", run_report(store, run_id)


@pytest.fixture
def saved(saved_once, tmp_path):
    """The test's own copy of a run that was saved from another data folder, and its report."""
    path, report = saved_once
    return Path(shutil.copy(path, tmp_path)), report


def refusal(path):
    store = open_store()
    before = sorted(path.parent.rglob("*"))
    with pytest.raises(InputError) as raised:
        saved_runs.open_run(store, path, path.name)
    assert store.runs() == []
    assert sorted(path.parent.rglob("*")) == before
    return str(raised.value)


def with_database_changed(path, statement):
    with zipfile.ZipFile(path) as source:
        database = source.extract("run.db", path.parent)
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(statement)
    with zipfile.ZipFile(path, "w") as target:
        target.write(database, "run.db")
    return path


def test_a_saved_run_opens_whole_elsewhere(saved):
    path, report = saved
    assert main(["open", str(path)]) == 0
    assert run_report(open_store(), report.id) == report
    assert gzip.decompress((open_store().trace_folder(report.id) / TRACE).read_bytes()) == b"{}"


def test_opening_twice_loses_nothing(saved):
    (path, report), store = saved, open_store()
    assert saved_runs.open_run(store, path, "it") == (report.id, True)
    store.edit_labels(report.id, notes="added here")
    assert saved_runs.open_run(store, path, "it") == (report.id, False)
    assert [run.notes for run in store.runs()] == ["added here"]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"step,time_s\n0,0.1\n",
        lambda data: data[: len(data) // 2],
        lambda data: data[:500] + bytes(64) + data[564:],
    ],
)
def test_a_damaged_or_foreign_file_is_refused(saved, damage):
    path, _ = saved
    path.write_bytes(damage(path.read_bytes()))
    assert "damaged, cut short or not a saved run" in refusal(path)


@pytest.mark.parametrize("name", ["../stray", f"traces/../../{TRACE}", "notes.txt"])
def test_a_file_that_names_other_places_is_refused(saved, name):
    path, _ = saved
    with zipfile.ZipFile(path, "a") as target:
        target.writestr(name, "x")
    assert "not a saved run" in refusal(path)


def test_a_file_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(saved_runs, "MAX_UNPACKED_BYTES", 1024)
    assert "The limit is 1 KiB" in refusal(saved[0])


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("UPDATE run SET id = '../../stray'", "does not hold a saved"),
        ("UPDATE run SET status = 'queued'", "does not hold a saved"),
        ("DELETE FROM run", "damaged"),
        ("UPDATE run SET tags = '7'", "damaged"),
        ("UPDATE run SET created_at = 1e300", "damaged"),
        ("UPDATE run SET summary = json_set(summary, '$.steps', 'many')", "damaged"),
        ("UPDATE run SET setup = json_set(setup, '$.blocks', 'many')", "damaged"),
        ("UPDATE run SET setup = json_set(setup, '$.blocks', 1000000000000)", "damaged"),
        ("UPDATE run SET setup = json_set(setup, '$.blocks', 1)", "damaged"),
        ("UPDATE tokens SET token_id = 'x'", "damaged"),
        ("UPDATE requests SET prompt_token_ids = x'01'", "damaged"),
        ("UPDATE run SET config = json_set(config, '$.later', 1)", "newer Stepscope"),
        ("UPDATE alembic_version SET version_num = 'later'", "newer Stepscope"),
        ("CREATE VIEW extra AS SELECT 1", "damaged"),
        ("DROP TABLE tokens", "no such table"),
    ],
)
def test_a_database_that_would_break_the_history_is_refused(saved, statement, message):
    assert message in refusal(with_database_changed(saved[0], statement))


@pytest.fixture
def saved_with_windows(tmp_path):
    path = tmp_path / "windows.stepscope"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPSCOPE_HOME", str(tmp_path / "far"))
        run_id = record_schedule(traffic(2, prompt=60, output=9), groups=WINDOWED)
        assert main(["save", run_id, "--output", str(path)]) == 0
        return path, run_report(open_store(), run_id)


def test_a_run_keeps_its_caches_by_layer(saved_with_windows):
    path, report = saved_with_windows
    opened = run_report(open_store(), saved_runs.open_run(open_store(), path, "it").run_id)
    assert opened.setup.cache_groups == list(WINDOWED)
    assert opened.cache_by_layer == report.cache_by_layer


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("cache_groups", "7"),
        ("cache_groups", "'abc'"),
        ("cache_groups", "json('[]')"),
        ("cache_groups[0]", "7"),
        ("cache_groups[0]", "json('{}')"),
        ("cache_groups[0].kind", "'other'"),
        ("cache_groups[0].tables", "0"),
        ("cache_groups[0].tables", "1000000000000"),
        ("cache_groups[0].bytes_per_token", "1"),
        ("cache_groups[1].window", "null"),
        ("block_bytes", "-1"),
        ("longrope_tokens", "'x'"),
    ],
)
def test_damaged_cache_groups_are_refused(saved_with_windows, key, value):
    statement = f"UPDATE run SET setup = json_set(setup, '$.{key}', {value})"
    assert "damaged" in refusal(with_database_changed(saved_with_windows[0], statement))


def test_a_run_from_before_a_setting_existed_gets_its_default(saved):
    path = with_database_changed(saved[0], "UPDATE run SET config = json_remove(config, '$.cache')")
    run_id, _ = saved_runs.open_run(open_store(), path, "it")
    assert open_store().run(run_id).config["cache"] == "dynamic"


def test_an_opened_runs_figures_come_from_its_steps(saved):
    forged = "json_set(summary, '$.output_tokens', null, '$.steps', 0.5)"
    path = with_database_changed(saved[0], f"UPDATE run SET summary = {forged}")
    assert main(["open", str(path)]) == 0
    assert run_report(open_store(), saved[1].id).summary == saved[1].summary
    assert main(["runs"]) == 0


def test_an_opened_run_does_not_bring_its_authors_tracker(saved):
    theirs = "json_set(config, '$.wandb_project', 'them/theirs', '$.wandb_run', 'abc')"
    path = with_database_changed(saved[0], f"UPDATE run SET config = {theirs}")
    run_id, _ = saved_runs.open_run(open_store(), path, "it")
    for run in (open_store().run(run_id), open_store().reader(run_id).description()):
        assert (run.config["wandb_project"], run.config["wandb_run"]) == (None, None)


def test_a_run_that_never_started_is_known_to_be_here_already(tmp_path):
    store, run_id = open_store(), submit(RunConfig(prompts=["hi"]))
    store.queue.cancel(run_id)
    assert main(["save", run_id, "--output", str(tmp_path / "saved")]) == 0
    assert saved_runs.open_run(store, tmp_path / "saved", "it") == (run_id, False)


def test_the_commands_name_what_is_wrong(tmp_path, capsys):
    assert main(["open", str(tmp_path / "absent")]) == 2
    assert main(["save", record_run(), "--output", str(tmp_path / "absent" / "x")]) == 2
    assert capsys.readouterr().err.count("No such file or directory") == 2
