import json

import pytest

from recorded_runs import record_run
from stepscope.cli import main


@pytest.fixture(scope="module")
def home_with_groups(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("STEPSCOPE_HOME", str(home := tmp_path_factory.mktemp("groups")))
        for turn in range(3):
            record_run(step_ms=10 + 0.01 * turn, tag="before", outputs=[[1, 2]] * 3)
            changed = [[1, 2], [1, 2], [1, 3]]
            record_run(step_ms=12 + 0.01 * turn, tag="after", outputs=changed, seed=1)
    return home


@pytest.fixture
def groups(home_with_groups, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_HOME", str(home_with_groups))


def test_the_json_has_the_promised_names(groups, capsys):
    assert main(["compare", "tag:before", "tag:after", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert document["settings"] == {"seed": [0, 1]}
    assert document["warnings"] == []
    assert document["speed"]["verdict"] == "slower"
    assert document["speed"]["ratio"] == pytest.approx(10.01 / 12.01)
    assert document["outputs"]["identical"] is False
    (difference,) = document["outputs"]["differences"]
    assert [difference[key] for key in ("request", "position", "logit_gap")] == [2, 1, 2.0]


def test_the_text_leads_with_the_verdict(groups, capsys):
    assert main(["compare", "tag:before", "tag:after"]) == 0
    printed = capsys.readouterr().out
    assert printed.startswith("after is slower than before: 0.83×")
    assert "request 2, token 1" in printed


def test_the_text_shows_the_tokens_that_differ_even_in_whitespace(monkeypatch, capsys):
    monkeypatch.setattr("recorded_runs._word", ["\n", "  "].__getitem__)
    assert main(["compare", *(record_run([5], outputs=[[token]]) for token in (0, 1))]) == 0
    assert r"'\n' → '  '" in capsys.readouterr().out


def test_the_exit_status_can_fail_a_build(groups):
    assert main(["compare", "tag:before", "tag:after", "--fail-on-slowdown"]) == 1
    assert main(["compare", "tag:after", "tag:before", "--fail-on-slowdown"]) == 0
    assert main(["compare", "tag:after", "tag:before", "--fail-on-unknown"]) == 0
    assert main(["compare", "tag:after", "tag:before", "--fail-on-output-change"]) == 1
    singles = [record_run(), record_run(step_ms=50)]
    assert main(["compare", *singles, "--fail-on-slowdown", "--fail-on-output-change"]) == 0
    assert main(["compare", *singles, "--fail-on-unknown"]) == 1
    assert main(["compare", singles[0], "nosuchrun", "--fail-on-slowdown"]) == 2
