import json

import pytest

from recorded_runs import record_run
from stepscope.analysis.history import FIELDS, find_runs
from stepscope.analysis.history_table import history_table, meaning_of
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
