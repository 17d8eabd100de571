import io
import json
import shlex

import pytest

from recorded_runs import record, record_run
from scripted_pages import scripted
from stepscope.analysis.history import FIELDS, find_runs
from stepscope.analysis.history_table import history_table, meaning_of
from stepscope.analysis.naming import run_title, technique_labels
from stepscope.analysis.results import Summary
from stepscope.cli import main
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.export.tables import encode_table
from stepscope.store import open_store
from stepscope.worker.submit import submit


@pytest.fixture
def runs():
    record_run(name="slow", step_ms=20, cache="static", tag=["old", "100%"], kv_memory="2GiB")
    record_run(name="fast", step_ms=5, prompts=["Żółw", "b", "c"], prefix_cache=True, max_batch=8)
    submit(RunConfig(name="waiting", prompts=["hi"], model="meta/Llama-3", profile="1:3"))
    return open_store().runs()


def names(runs, **query):
    return [run.name for run in find_runs(runs, **query)]


def test_filters_reach_any_setting_tag_or_result(runs):
    for condition, expected in {
        "cache=static": ["slow"],
        "cache != static": ["waiting", "fast"],
        "tag=100%": ["slow"],
        "tag!=old": ["waiting", "fast"],
        "model~llama": ["waiting"],
        "prefix-cache=on": ["fast"],
        "max_batch<=8": ["fast"],
        "kv_memory=2GiB": ["slow"],
        "kv_memory=default": ["waiting", "fast"],
        "output_tokens_per_s>100": ["fast"],
        "status=queued": ["waiting"],
        "speculate=none": ["waiting", "fast", "slow"],
        "created<2999-01-01": ["waiting", "fast", "slow"],
        "created>2999-01-01 12:00": [],
        "name=' OR 1=1 --": [],
    }.items():
        assert names(runs, conditions=[condition]) == expected, condition
    assert names(runs, conditions=["cache=dynamic", "steps>0"]) == ["fast"]


def test_search_wants_every_word_in_any_case(runs):
    assert names(runs, search="ŻÓŁW dynamic") == ["fast"]
    assert names(runs, search="żółw static") == []


def test_search_reaches_a_chats_messages():
    chat = {"messages": [{"role": "user", "content": "Why do owls hoot?"}]}
    submit(RunConfig(name="chat", requests=[chat, {"prompt": "And wolves?"}]))
    assert names(open_store().runs(), search="owls wolves") == ["chat"]


def test_runs_without_the_value_sort_last(runs):
    assert names(runs, sort="output_tokens_per_s") == ["fast", "slow", "waiting"]
    assert names(runs, sort="output_tokens_per_s", descending=False) == ["slow", "fast", "waiting"]
    for name in FIELDS:
        assert len(find_runs(runs, sort=name)) == 3


def test_every_field_can_be_a_column(runs):
    assert encode_table(history_table(runs, list(FIELDS)), "parquet")
    assert history_table([], list(FIELDS)).empty


def test_every_result_has_a_meaning():
    assert all(map(meaning_of, vars(Summary())))


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("static", "Write it like"),
        ("speed>3", "nothing called"),
        ("steps>many", "needs a number"),
        ("steps>1,000", "needs a number"),
        ("kv_memory<1,5GiB", "needs a number"),
        ("created>2026-13-01", "needs a number or a date"),
    ],
)
def test_a_bad_filter_is_explained(condition, message):
    with pytest.raises(InputError, match=message):
        find_runs([], conditions=[condition])


def test_the_command_filters_and_sorts(runs, capsys):
    query = ["--where", "steps>0", "--sort", "tpot_p50_ms", "--ascending", "--limit", "1"]
    assert main(["runs", *query, "--json"]) == 0
    assert [run["name"] for run in json.loads(capsys.readouterr().out)] == ["fast"]


def test_the_list_tells_of_each_run_what_show_tells(runs, capsys):
    main(["runs", "--json"])
    for listed in json.loads(capsys.readouterr().out):
        main(["show", listed["id"], "--json"])
        shown = json.loads(capsys.readouterr().out)
        assert listed | {"requests": shown["requests"]} == shown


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


def test_the_page_predicts_the_memory_of_a_repeat_with_changes():
    shape = {"model": "llama-3.2-1b", "random_weights": True, "dtype": "bfloat16"}
    script = "from stepscope.ui.pages.history.actions import again_page; again_page()"
    app = scripted(script, id=record_run(**shape)).run()
    (capacity,) = (each for each in app.text_input if each.label == "kv_tokens")
    capacity.set_value("1024").run()
    assert (app.metric[0].label, app.metric[0].value) == ("KV cache", "32 MiB")


@pytest.mark.parametrize(
    ("workload", "title"),
    [
        ("synthetic:output=64", "Synthetic: 256 × 100–1,024 tokens in, 64 out"),
        ("synthetic:output=none", "synthetic:output=none"),
    ],
)
def test_a_run_is_named_by_its_workload_and_its_techniques(workload, title):
    run = open_store().run(submit(RunConfig(workload=workload, speculate="ngram", tp=2, pp=3)))
    assert run_title(run) == title
    assert technique_labels(run.config) == ["ngram speculation", "tp 2 × pp 3"]


def test_the_page_explains_its_columns_and_rounds_no_setting():
    record_run(step_ms=0.25, temperature=0.25)
    app = scripted("from stepscope.ui.pages.history.page import history_page; history_page()").run()
    (columns,) = (each for each in app.multiselect if each.label == "Columns")
    columns.set_value(["tpot_p50_ms", "steps", "temperature"]).run()
    shown = json.loads(app.dataframe[0].proto.columns)
    titles = "Median time per token (ms)", "Steps", "temperature"
    formats = [shown[title].get("type_config", {}).get("format") for title in titles]
    assert formats == ["%,.2f", "%,.0f", None]
    assert all(shown[title]["help"] for title in titles)
