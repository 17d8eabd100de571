import shutil
import sqlite3
import subprocess
import sys
import zipfile
from contextlib import closing
from dataclasses import replace

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import create_engine

from keep_data_folder import KEPT
from recorded_runs import record, record_run
from stepscope.analysis.report import run_report
from stepscope.cli import main
from stepscope.config.stored import config_of
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope_storage import migrations
from stepscope_storage.catalog.records import NewRun
from stepscope_storage.database import CATALOG, RUN_FILE, Database
from stepscope_storage.errors import StoreError
from stepscope_storage.store import Store
from stepscope_storage.transfer import adopt, copy_run_file
from warm_processes import command

pytestmark = pytest.mark.slow

FORMATS = pytest.mark.parametrize("file_format", [CATALOG, RUN_FILE], ids=lambda each: each.name)


def reopen(home):
    return Store(home, lambda run, reader: {}, lambda store, deleted: None)


def execute(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def layout(path):
    columns = "SELECT t.name, t.wr, c.* FROM pragma_table_list t, pragma_table_info(t.name) c"
    indexes = "SELECT sql FROM sqlite_schema WHERE type = 'index'"
    return [
        set(execute(path, query)) for query in (columns, indexes, "SELECT * FROM alembic_version")
    ]


@FORMATS
def test_the_migrations_build_the_schema(tmp_path, file_format):
    with Database(tmp_path / "created.db", file_format).creating():
        pass
    with create_engine(f"sqlite:///{tmp_path}/migrated.db").begin() as connection:
        migrations.migrate(connection, file_format.name)
    assert layout(tmp_path / "migrated.db") == layout(tmp_path / "created.db")

    scripts = ScriptDirectory.from_config(migrations.alembic_config(file_format.name))
    assert [each.revision for each in scripts.walk_revisions()] == [
        *reversed(file_format.revisions)
    ]


def test_the_released_files_upgrade_to_the_schema(tmp_path):
    shutil.unpack_archive(KEPT / "catalog_2-run_file_3.zip", tmp_path)
    released = {CATALOG: tmp_path / "catalog.db", RUN_FILE: min(tmp_path.glob("runs/*.db"))}
    for file_format, path in released.items():
        with Database(created := tmp_path / f"created-{file_format.name}", file_format).creating():
            pass
        Database(path, file_format).upgrade()
        assert layout(path) == layout(created)


def test_an_older_file_is_upgraded_as_it_opens(tmp_path, monkeypatch):
    (tmp_path / "later.py").write_text(
        "from alembic import op\n"
        f"revision, down_revision = 'later', '{CATALOG.revisions[-1]}'\n"
        "def upgrade(): op.execute('ALTER TABLE runs ADD COLUMN novelty')\n"
    )
    config = migrations.alembic_config("catalog")
    folders = f"{config.get_main_option('version_locations')}\n{tmp_path}"
    config.set_main_option("version_locations", folders)
    monkeypatch.setattr(migrations, "alembic_config", lambda _: config)
    run_id, path = record_run(), open_store().catalog.path
    Database(path, replace(CATALOG, revisions=(*CATALOG.revisions, "later"))).upgrade()
    assert execute(path, "SELECT id, novelty FROM runs") == [(run_id, None)]


def test_reading_runs_loads_neither_alembic_nor_torch():
    code = (
        "import sys, stepscope.worker.supervisor, stepscope.cli as cli\n"
        f"cli.main(['show', '{record_run()}'])\n"
        "assert not {'alembic', 'torch', 'transformers'} & set(sys.modules)"
    )
    assert "finished" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_a_newer_format_is_refused_untouched(stepscope_home):
    run_id, store = record_run(), open_store()
    paths = [store.catalog.path, store.run_path(run_id)]
    for path in paths:
        execute(path, "UPDATE alembic_version SET version_num = 'future'")
    before = [path.read_bytes() for path in paths]
    for use in (lambda: reopen(stepscope_home), store.reader(run_id).steps):
        with pytest.raises(StoreError, match=r"newer Stepscope.*Upgrade"):
            use()
    assert [path.read_bytes() for path in paths] == before


@pytest.mark.parametrize("revision", ["run_file_1", "run_file_2"])
def test_a_retired_run_file_is_refused_untouched_and_harms_no_other(
    revision, stepscope_home, tmp_path
):
    good, old, store = record_run(), record_run(), open_store()
    execute(path := store.run_path(old), f"UPDATE alembic_version SET version_num = '{revision}'")
    before, output = path.read_bytes(), ("--output", tmp_path / "output")
    for name, *flags in (["show"], ["export"], ["report", *output], ["save", *output]):
        status, out, errors = command(name, old, *flags)
        assert (status, out) == (2, "") and f"{path} has format {revision}" in errors
        assert "once with Stepscope 0.1.0" in errors and "`stepscope show RUN`" in errors
    assert command("label", old, "--name", "Old")[0] == command("show", good)[0] == 0
    status, listing, _ = command("runs")
    assert status == 0 and good in listing and old in listing

    with zipfile.ZipFile(tmp_path / "saved", "w") as archive:
        archive.write(path, "run.db")
    status, _, errors = command("open", tmp_path / "saved")
    assert status == 2 and "`stepscope open FILE` and then `stepscope save RUN`" in errors

    store.catalog.path.unlink()
    assert [run.id for run in reopen(stepscope_home).runs()] == [good]
    assert path.read_bytes() == before


def test_a_retired_catalog_is_refused_untouched(stepscope_home):
    path = open_store().catalog.path
    execute(path, "UPDATE alembic_version SET version_num = 'catalog_1'")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=r"once with Stepscope 0\.1\.0.*`stepscope runs`"):
        reopen(stepscope_home)
    assert path.read_bytes() == before


def test_the_page_does_not_start_on_a_newer_folder(tmp_path, monkeypatch, capsys):
    catalog = reopen(tmp_path / "newer").catalog.path
    execute(catalog, "UPDATE alembic_version SET version_num = 'future'")
    before = {path: path.stat().st_mtime_ns for path in catalog.parent.rglob("*")}
    monkeypatch.setenv("STEPSCOPE_HOME", str(catalog.parent))
    assert main(["--port", "0"]) == 2
    out, err = capsys.readouterr()
    assert out == "" and "Upgrade Stepscope" in err
    assert {path: path.stat().st_mtime_ns for path in catalog.parent.rglob("*")} == before


def test_a_run_with_a_newer_versions_setting_can_be_read_but_not_repeated():
    run_id, store = record_run(), open_store()
    before = run_report(store, run_id)
    for column in ("config", "setup", "summary"):
        execute(store.catalog.path, f"UPDATE runs SET {column} = json_set({column}, '$.later', 1)")
    assert run_report(store, run_id) == before
    with pytest.raises(InputError, match=r"'later'.*Upgrade"):
        config_of(store.run(run_id))


def test_a_run_file_describes_itself_with_later_labels_too():
    run_id, store = record_run(name="first", tag=["a"]), open_store()
    store.edit_labels(run_id, name="second", notes="Slow at step 3.")
    store.edit_labels(run_id, add_tags=["b", "c", "b"], remove_tags=["a"])
    run = store.run(run_id)
    assert (run.name, run.notes, run.tags) == ("second", "Slow at step 3.", ["b", "c"])
    assert store.reader(run_id).description() == run


def test_a_run_labelled_while_running_keeps_the_label_and_cannot_be_deleted():
    store = open_store()

    def meddle(sink):
        (run,) = store.runs(status="running")
        store.edit_labels(run.id, name="live")
        with pytest.raises(StoreError, match="Cancel it first"):
            store.delete(run.id)

    assert store.reader(record(meddle)).description().name == "live"


def test_delete_frees_the_file_and_the_traces(stepscope_home):
    kept, deleted, store = record_run(), record_run(), open_store()
    store.trace_folder(deleted).mkdir(parents=True)
    (store.trace_folder(deleted) / "steps.pt.trace.json.gz").touch()
    store.delete(deleted)
    assert [run.id for run in store.runs()] == [kept]
    assert list(stepscope_home.rglob(f"*{deleted}*")) == []
    with pytest.raises(StoreError, match="There is no run"):
        store.run(deleted)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: b"garbage" * 1000,
        lambda data: data[:8192] + b"\xff" * (len(data) - 8192),
    ],
    ids=["emptied", "overwritten", "torn"],
)
def test_a_damaged_catalog_is_rebuilt_from_the_sound_run_files(stepscope_home, damage):
    store = open_store()
    first, spoiled, last = (record_run(name=name) for name in "abc")
    expected = [store.run(last), store.run(first)]
    for path in (store.catalog.path, store.run_path(spoiled)):
        path.write_bytes(damage(path.read_bytes()))
    assert reopen(stepscope_home).runs() == expected
    assert len(list(stepscope_home.glob("catalog.damaged-*"))) == 1


@pytest.mark.parametrize("change", ["config = '{'", "setup = '[1]'", "created_at = 'noon'"])
def test_a_garbled_description_does_not_stop_a_rebuild(stepscope_home, change):
    good, garbled, store = record_run(), record_run(), open_store()
    execute(store.run_path(garbled), f"UPDATE run SET {change}")
    store.catalog.path.unlink()
    assert [run.id for run in reopen(stepscope_home).runs()] == [good]


def test_a_damaged_run_file_is_named_and_harms_nothing_else(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    good, bad, store = record_run(), record_run(), open_store()
    store.run_path(bad).write_bytes(b"garbage" * 1000)
    with pytest.raises(StoreError, match=f"{bad}.db: it is damaged"):
        store.reader(bad).steps()
    assert len(store.runs()) == 2
    for name in ("show", "export", "report", "save"):
        assert main([name, bad]) == 2
        assert f"{bad}.db: it is damaged" in capsys.readouterr().err
    assert main(["runs", "--json"]) == main(["show", good]) == 0
    store.delete(bad)
    assert store.reader(good).step_count() == 14


def test_a_run_moves_to_another_folder_as_one_file(tmp_path):
    store, elsewhere = open_store(), reopen(tmp_path / "odd ?#% name")
    (never_started,) = store.queue.submit([NewRun({})])
    store.queue.cancel(never_started)
    for run_id in (record_run(name="travelled"), never_started):
        copy_run_file(store, run_id, tmp_path / "saved.db")
        assert adopt(elsewhere, tmp_path / "saved.db") == run_id
        assert elsewhere.run(run_id) == store.run(run_id)
        assert elsewhere.reader(run_id).steps().equals(store.reader(run_id).steps())


def test_a_run_whose_id_is_a_path_is_not_adopted(tmp_path):
    copy_run_file(open_store(), record_run(), tmp_path / "saved.db")
    execute(tmp_path / "saved.db", "UPDATE run SET id = '../../outside'")
    with pytest.raises(StoreError, match="does not hold a saved Stepscope run"):
        adopt(open_store(), tmp_path / "saved.db")


def test_a_home_that_cannot_be_a_folder_is_explained(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StoreError, match="Set STEPSCOPE_HOME to another folder"):
        reopen(tmp_path / "file")
