"""The data folder is its owner's alone, and a deleted run leaves no text in it."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from keep_data_folder import KEPT
from made_traces import engine_trace
from recorded_runs import execute_queued, record, record_run
from stepscope.analysis.traces.library import keep_upload
from stepscope.drafters.medusa.training.output import save_folder
from stepscope.experiments import control
from stepscope.experiments.plan import Plan
from stepscope.store import open_store
from stepscope.workloads.sources.uploads import store_upload
from stepscope_storage.catalog.records import NewRun
from stepscope_storage.store import Store
from warm_processes import command

pytestmark = pytest.mark.slow

SECRET = "the-word-is-swordfish"
TRACE = "steps-10-13.1.pt.trace.json"


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def exposed(home):
    return [path for path in (home, *home.rglob("*")) if path.stat().st_mode & 0o077]


def holders(home):
    files = filter(Path.is_file, home.rglob("*"))
    return sorted(path.name for path in files if SECRET.encode() in path.read_bytes())


def test_all_that_a_new_folder_gets_is_private(stepscope_home, tmp_path, monkeypatch):
    def profile(sink):
        assert not exposed(stepscope_home)  # with the WAL, the spare room and the lock
        engine_trace().save(open_store().trace_folder(open_store().runs()[0].id) / TRACE)

    # This makes the folder with no store.
    assert command("trace", engine_trace().save(tmp_path / "other.json"))[0] == 0
    run_id = record(profile)
    keep_upload("mine", engine_trace().json())
    store_upload(stepscope_home, "prompts.txt", b"Hello")
    save_folder(stepscope_home / "heads" / "mine", {"config.json": b"{}"})
    assert command("trace", run_id)[0] == 0
    assert not exposed(stepscope_home)

    assert command("save", run_id, "--output", tmp_path / "saved")[0] == 0
    monkeypatch.setenv("STEPSCOPE_HOME", str(tmp_path / "other"))
    assert command("open", tmp_path / "saved")[0] == 0
    assert len(list(tmp_path.glob("other/traces/*/*"))) == 1 and not exposed(tmp_path / "other")


def test_a_folder_of_the_last_release_becomes_private(stepscope_home):
    shutil.unpack_archive(KEPT / "catalog_2-run_file_3.zip", stepscope_home)
    engine_trace().save(stepscope_home / "traces" / "upload-1" / TRACE)
    assert command("runs")[0] == 0
    assert exposed(stepscope_home) == [stepscope_home / "facts.json"]  # which is not ours


@pytest.mark.parametrize("mode", [0o1777, 0o755], ids=["like-tmp", "a-project"])
def test_a_folder_with_other_uses_keeps_its_mode(stepscope_home, mode):
    others = [stepscope_home] if mode == 0o1777 else [stepscope_home, stepscope_home / "src"]
    others[-1].mkdir(parents=True)
    stepscope_home.chmod(mode)
    record_run()
    assert exposed(stepscope_home) == others and stepscope_home.stat().st_mode & 0o7777 == mode


def test_a_folder_that_is_anothers_still_works_and_our_part_is_private(stepscope_home, monkeypatch):
    stepscope_home.mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    record_run()
    assert exposed(stepscope_home) == [stepscope_home]


def test_a_deleted_run_leaves_no_text_in_the_catalog_or_in_stray_copies(stepscope_home):
    store, kept = open_store(), record_run()
    run_id = record_run([5], prompts=[SECRET * 999], name=SECRET)
    # As a build of SQLite without secure_delete leaves an earlier version of the row.
    with closing(sqlite3.connect(store.catalog.path)) as connection:
        connection.executescript(
            "PRAGMA secure_delete = OFF; CREATE TABLE earlier AS SELECT * FROM runs;"
            "DROP TABLE earlier"
        )
    shutil.copy(store.catalog.path, stepscope_home / "catalog.damaged-1")
    for scratch, source in (("tmpk1lled_0", run_id), ("tmpin_use_0", kept)):
        (stepscope_home / scratch).mkdir()
        shutil.copy(store.run_path(source), stepscope_home / scratch / "run.db")
    assert len(holders(stepscope_home)) == 4
    assert command("delete", run_id, "--yes")[0] == 0
    assert holders(stepscope_home) == []
    assert [path.name for path in stepscope_home.glob("tmp*")] == ["tmpin_use_0"]
    assert command("show", kept)[0] == 0


def test_a_deletion_keeps_the_order_of_the_queue():
    store = open_store()
    first, *others = store.queue.submit([NewRun({})] * 20)
    store.delete(first)
    assert store.queue.waiting() == others


@pytest.mark.parametrize("executed", [0, 2])
def test_an_experiment_goes_with_its_last_run(stepscope_home, executed):
    store, vary = open_store(), {"cache": ("static", "dynamic")}
    control.start(store, Plan(base={"prompts": [SECRET]}, vary=vary, repeats=1, warmup=False))
    execute_queued(executed)
    first, last = store.runs()
    store.delete(first.id)
    assert len(store.experiments.all()) == 1
    store.delete(last.id)
    assert store.experiments.all() == [] and holders(stepscope_home) == []


def test_the_summary_of_a_runs_trace_goes_with_it_by_whatever_path(stepscope_home, monkeypatch):
    run_id = record_run()
    monkeypatch.chdir(engine_trace().save(open_store().trace_folder(run_id) / TRACE).parent)
    assert command("trace", TRACE)[0] == 0 and list(stepscope_home.rglob("*.summary.json"))
    monkeypatch.chdir(stepscope_home)
    open_store().delete(run_id)
    assert not list(stepscope_home.rglob("*.summary.json"))


def test_the_hook_hears_of_each_record_that_went(tmp_path):
    heard = []
    store = Store(tmp_path / "other", lambda *_: {}, lambda _, deleted: heard.extend(deleted))
    experiment = store.experiments.create(None, {"workload": "a"}, {}, 1)
    run = store.run(*store.queue.submit([NewRun({}, experiment_id=experiment.id)]))
    training = store.trainings.get(store.trainings.submit(NewRun({}), {"data": "b"}))
    store.delete_experiment(experiment.id)
    store.delete(training.job.id)
    assert heard == [run, experiment, training.job, training]


def test_a_link_s_target_and_a_stranger_s_file_keep_their_modes(stepscope_home, tmp_path):
    (tmp_path / "public").mkdir()
    stepscope_home.mkdir()
    (stepscope_home / "images").symlink_to(tmp_path / "public")
    (stepscope_home / "catalog.pdf").touch()
    record_run()
    assert sorted(path.name for path in exposed(stepscope_home)) == ["catalog.pdf", "images"]


def test_cancelling_an_experiment_keeps_a_damaged_catalog(stepscope_home):
    store, damaged = open_store(), stepscope_home / "catalog.damaged-1"
    damaged.touch()
    control.cancel(store, control.start(store, Plan(base={"prompts": "Hi"}, vary={})))
    assert damaged.exists()
