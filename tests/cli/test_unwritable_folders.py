"""Reading needs no writing, and a write that fails spoils nothing. With real mounts and modes."""

import json
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import zipfile
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import select

from keep_data_folder import KEPT
from made_traces import engine_trace
from recorded_runs import record, record_run, step_row
from small_machine import fill, heed_permissions, mount_small_disk, remount_read_only
from stepscope.analysis.traces.background import Parse
from stepscope.analysis.traces.cache import read_summary, summary_path
from stepscope.store import open_store
from stepscope_storage import schema
from stepscope_storage.database import CATALOG, RUN_FILE
from stepscope_storage.run_file.rows import StepRecord
from waiting import eventually
from warm_processes import command, other_process

pytestmark = pytest.mark.slow

WRITERS = ("save", "report", "export")


def require(allowed):
    if not allowed.result():
        pytest.skip("needs Linux with user namespaces")


def copy_while_a_run_lasts(home, copy):
    """In the copy that run's process is dead, and its steps are in the WAL alone."""

    def write(sink):
        sink.add_step(StepRecord(step_row(), [], [], []))
        eventually(open_store().reader(open_store().runs()[0].id).step_count)
        shutil.copytree(home, copy, ignore=shutil.ignore_patterns("*.spare", "*-shm"))

    return record(write)


@pytest.mark.parametrize("fault", ["full", "read-only mount", "read-only modes"])
def test_reading_needs_no_writing(fault, stepscope_home, tmp_path, monkeypatch):
    shutil.unpack_archive(KEPT / "catalog_2-run_file_3.zip", stepscope_home)
    old, new = open_store().runs(status="finished")[-1].id, record_run()
    engine_trace().save(open_store().trace_folder(new) / "steps-10-13.1.pt.trace.json")
    crashed = copy_while_a_run_lasts(stepscope_home, tmp_path / "copy")
    readings = [("show", old, "--json"), ("show", new), ("compare", old, new), ("trace", new)]
    expected = [command(*words) for words in readings]
    assert {status for status, _, _ in expected} == {0}

    (home := tmp_path / "unwritable").mkdir()
    monkeypatch.setenv("STEPSCOPE_HOME", str(home))
    with other_process() as other:

        def there(function, *arguments, **named):
            return other.submit(function, *arguments, **named).result()

        if fault != "read-only modes":
            require(other.submit(mount_small_disk, home, "4m"))
        there(shutil.copytree, tmp_path / "copy", home, dirs_exist_ok=True)
        if fault == "full":
            there(fill, home / "another program's")
        elif fault == "read-only mount":
            assert there(remount_read_only, home)
        else:
            subprocess.run(["chmod", "-R", "a-w", home], check=True)
            require(other.submit(heed_permissions))

        assert [there(command, *words) for words in readings] == expected
        (run,) = json.loads(there(command, "runs", "--status", "failed", "--json")[1])
        assert (run["id"], run["summary"]["steps"]) == (crashed, 1)
        (run,) = json.loads(there(command, "runs", "--search", "values blocks", "--json")[1])
        assert run["id"] == new
        for run_id in (old, new, crashed):
            for name in WRITERS:
                output = tmp_path / f"{name}-{run_id}"
                assert there(command, name, run_id, "--output", output)[::2] == (0, "")
        for words in (("label", new, "--name", "x"), ("open", tmp_path / f"save-{new}")):
            status, _, errors = there(command, *words)
            assert (status, errors.count("\n")) == (2, 1)
        assert there(command, "delete", new, "--yes")[0] == (0 if fault == "full" else 2)

    monkeypatch.setenv("STEPSCOPE_HOME", str(tmp_path / "elsewhere"))
    assert command("open", *tmp_path.glob("save-*"))[0] == 0
    assert command("show", new) == expected[1]
    assert command("export", old, "--output", tmp_path / "table")[0] == 0
    assert (tmp_path / "table").read_bytes() == (tmp_path / f"export-{old}").read_bytes()
    assert open_store().reader(crashed).step_count() == 1


@pytest.mark.parametrize("kept", sorted(KEPT.iterdir()), ids=lambda path: path.stem)
def test_an_older_file_is_read_as_it_is_with_every_table(kept, stepscope_home):
    shutil.unpack_archive(kept, stepscope_home)
    run_id = open_store().runs(status="finished")[0].id
    path, reader = open_store().run_path(run_id), open_store().reader(run_id)
    before = path.read_bytes()
    tables = schema.run_file.tables.items()
    rows = {name: len(reader.frame(select(*each.primary_key))) for name, each in tables}
    assert rows["steps"] and path.read_bytes() == before
    assert tuple(schema.ADDED_TABLES) == CATALOG.revisions[1:] + RUN_FILE.revisions[1:]

    with closing(sqlite3.connect(path)) as connection:
        connection.execute("DROP TABLE steps")
    assert "no such table: steps" in command("export", run_id)[2]


def test_the_page_gets_a_traces_summary_that_cannot_be_kept(stepscope_home, tmp_path):
    stepscope_home.touch()
    parse = Parse(path := engine_trace().save(tmp_path / "trace.json"))
    eventually(lambda: parse.ended)
    assert parse.error is None and len(read_summary(summary_path(path)).steps) == 3


def test_a_good_file_survives_a_full_disk(tmp_path):
    run_id = record_run(tokens=99)
    (disk := tmp_path / "disk").mkdir()
    with other_process() as other:
        require(other.submit(mount_small_disk, disk, "64k"))
        seen = Path(f"/proc/{other.submit(os.getpid).result()}/root{disk}")
        (seen / "good").write_text("good")
        fill(seen / "rest")
        for name in WRITERS:
            for output in (disk / "good", disk / "new"):
                status, _, errors = other.submit(command, name, run_id, "--output", output).result()
                assert status == 2 and f"Cannot write {output}: No space left" in errors
        assert (seen / "good").read_text() == "good"
        assert sorted(path.name for path in seen.iterdir()) == ["good", "rest"]


def test_a_good_file_survives_ctrl_c(stepscope_home, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (good := tmp_path / "good").write_text("good")
    monkeypatch.setattr(zipfile.ZipFile, "write", interrupt)
    assert command("save", record_run(), "--output", good)[0] == 130
    assert good.read_text() == "good" and {*tmp_path.iterdir()} == {good, stepscope_home}
    assert not list(stepscope_home.glob("tmp*"))


def test_a_symlink_and_a_mode_are_kept_and_so_is_a_protected_file(tmp_path):
    run_id, target, link = record_run(), tmp_path / "target", tmp_path / "link"
    target.write_text("old")
    target.chmod(0o640)
    link.symlink_to(target)
    assert command("export", run_id, "--output", link)[0] == 0
    assert link.is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o640
    assert target.read_text().startswith("step,")

    target.chmod(0o440)
    with other_process() as other:
        require(other.submit(heed_permissions))
        errors = other.submit(command, "report", run_id, "--output", link).result()[2]
    assert "Permission denied" in errors and target.read_text().startswith("step,")


def test_standard_output_gets_the_contents_alone_after_what_it_had(tmp_path):
    (log := tmp_path / "log").write_text("before\n")
    words = [sys.executable, "-m", "stepscope", "report", record_run(), "--output", "/dev/stdout"]
    with log.open("a") as output:
        subprocess.run(words, stdout=output, check=True)
    text = log.read_text().lower()
    assert text.startswith("before\n<!doctype") and text.rstrip().endswith("</html>")


def test_a_pipe_gets_a_whole_archive(tmp_path):
    with subprocess.Popen(["cp", "/dev/stdin", tmp_path / "saved"], stdin=subprocess.PIPE) as cp:
        assert command("save", record_run(), "--output", f"/dev/fd/{cp.stdin.fileno()}")[0] == 0
    assert command("open", tmp_path / "saved")[0] == 0


def test_an_older_catalog_that_cannot_be_upgraded_is_read_as_it_is(stepscope_home):
    shutil.unpack_archive(KEPT / "catalog_2-run_file_3.zip", stepscope_home)
    subprocess.run(["chmod", "-R", "a-w", stepscope_home], check=True)
    before = (stepscope_home / "catalog.db").read_bytes()
    with other_process() as other:
        require(other.submit(heed_permissions))
        listed = other.submit(command, "runs", "--status", "finished", "--json").result()[1]
        run_id = json.loads(listed)[0]["id"]
        assert other.submit(command, "compare", run_id, run_id).result()[0] == 0
    assert (stepscope_home / "catalog.db").read_bytes() == before
