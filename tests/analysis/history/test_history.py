import json
import sqlite3
from contextlib import closing
from datetime import datetime

import pytest

from recorded_runs import record_run
from stepscope.analysis.history.filters import FIELDS, find_runs
from stepscope.analysis.history.table import history_table, meaning_of
from stepscope.analysis.results import Summary
from stepscope.cli import main
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.export.tables import FORMATS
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


def test_in_free_text_no_word_is_special_and_an_empty_value_asks_for_none(runs):
    submit(RunConfig(name="none", prompts=["hi"], tag="default", system="none"))
    for condition, expected in {
        "tag=default": ["none"],
        "tag=none": [],
        "name=none": ["none"],
        "system=none": ["none"],
        "notes=none": [],
        "tag=": ["waiting", "fast"],
        "tag!=": ["none", "slow"],
        "kv_memory!=": ["slow"],
    }.items():
        assert names(open_store().runs(), conditions=[condition]) == expected, condition


@pytest.mark.parametrize(
    ("written", "first", "end"),
    [
        ("2026-03-01", "2026-03-01 00:00", "2026-03-02 00:00"),
        ("2026-03-01T14", "2026-03-01 14:00", "2026-03-01 15:00"),
        ("2026-03-01 14:05", "2026-03-01 14:05", "2026-03-01 14:06"),
        ("2026-03-01T14:05+05:30", "2026-03-01 08:35Z", "2026-03-01 08:36Z"),
        ("2026-03-01 14:05:09", "2026-03-01 14:05:09", "2026-03-01 14:05:10"),
    ],
)
def test_a_date_or_a_time_is_a_span(written, first, end):
    first, end = (datetime.fromisoformat(text).timestamp() for text in (first, end))
    run = open_store().run(submit(RunConfig(prompts="hi")))
    times = {"a": first - 0.5, "b": first, "c": end - 0.5, "d": end}
    runs = [run._replace(name=name, created_at=time) for name, time in times.items()]
    for sign, expected in {
        "=": "cb",
        "!=": "da",
        "<": "a",
        "<=": "cba",
        ">": "d",
        ">=": "dcb",
    }.items():
        assert names(runs, conditions=[f"created{sign}{written}"]) == list(expected), sign


def test_spaces_around_a_tag_are_dropped_even_from_older_data(capsys):
    store, run_id = open_store(), record_run(name="spaced", tag=[" a b ", "a b", " "])
    assert store.run(run_id).config["tag"] == store.run(run_id).tags == ["a b"]
    with closing(sqlite3.connect(store.catalog.path)) as catalog, catalog:
        catalog.execute("UPDATE runs SET tags = ?", [json.dumps([" old "])])
    assert names(store.runs(), conditions=["tag=old"]) == ["spaced"]
    assert main(["runs", "--tag", "old "]) == 0 and run_id in capsys.readouterr().out
    assert main(["label", run_id, "--tag", " new", "--untag", "old "]) == 0
    assert store.run(run_id).tags == ["new"]
    assert main(["label", run_id, "--tag", " "]) == 2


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
    assert FORMATS["parquet"](history_table(runs, list(FIELDS)))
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
        ("created=yesterday", "needs a number or a date"),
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
    only_shown = ("requests", "slo", "diagnosis", "cache_by_layer", "lacks", "warnings")
    main(["runs", "--json"])
    for listed in json.loads(capsys.readouterr().out):
        main(["show", listed["id"], "--json"])
        shown = json.loads(capsys.readouterr().out)
        assert listed | {key: shown[key] for key in only_shown} == shown
