"""The commands that act on a past run: label, delete, again and show."""

import io
import json
import shlex

import pytest

from recorded_runs import record, record_run
from stepscope.cli import main
from stepscope.store import open_store


def test_labels_change_from_the_command_line():
    run_id = record_run(tag=["a", "b"])
    assert main(["label", run_id, "--name", "N", "--notes", "x", "--tag", "c", "--untag", "a"]) == 0
    run = open_store().run(run_id)
    assert (run.name, run.notes, run.tags) == ("N", "x", ["b", "c"])


def test_deleting_needs_confirmation_and_frees_the_disk(monkeypatch):
    store, run_id = open_store(), record_run()
    store.trace_folder(run_id).mkdir(parents=True)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\ny\n"))
    assert main(["delete", run_id]) == 2
    assert main(["delete", run_id, "mistyped", "--yes"]) == 2
    monkeypatch.setattr("sys.stdin.isatty", lambda: True)
    main(["delete", run_id])
    assert store.run_path(run_id).exists()
    assert main(["delete", run_id]) == 0
    assert store.runs() == []
    assert list(store.home.rglob(f"{run_id}*")) == []


def test_again_repeats_a_run_with_changes_and_gives_its_command(tiny_model, capsys):
    def printed(*arguments):
        assert main(list(arguments)) == 0
        return capsys.readouterr().out

    settings = ["--model", str(tiny_model), "--max-tokens", "3", "--kv-memory", "1MiB", "--json"]
    first = json.loads(printed("run", "it's $(a) `b`", *settings, "--tag", "old"))
    second = json.loads(printed("again", first["id"], "--kv-tokens", "128", "--json"))
    assert second["config"] == first["config"] | {"kv_tokens": 128, "kv_memory": None, "tag": []}
    command = shlex.split(printed("again", second["id"], "--command"))
    assert json.loads(printed(*command[1:], "--json"))["config"] == second["config"]


@pytest.mark.parametrize("setting", ["image", "workload"])
def test_again_names_the_files_that_no_record_holds(setting, tmp_path, capsys):
    run_id = record(lambda sink: None, **{setting: tmp_path / "elsewhere"})
    assert main(["again", run_id, "--command"]) == 0
    assert main(["again", run_id]) == 2
    assert str(tmp_path / "elsewhere") in capsys.readouterr().err
    assert len(open_store().runs()) == 1


def test_a_long_prompt_does_not_hide_the_settings_that_show_lists(capsys):
    assert main(["show", record_run(prompts=["Why? " * 100, "b", "c"], max_batch=7)]) == 0
    assert "--max-batch 7" in capsys.readouterr().out
