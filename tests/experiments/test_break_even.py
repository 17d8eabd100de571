import json

import pytest

from drafted_runs import OFF, chain, record_drafts
from stepscope.analysis.comparison.comparison import compare
from stepscope.analysis.comparison.ratio import Ratio
from stepscope.analysis.comparison.wording import results_table, sentences
from stepscope.cli.views.experiment import print_experiment
from stepscope.errors import InputError
from stepscope.experiments.break_even import (
    Curve,
    Level,
    speculation_against_plain,
    speed_up_curves,
)
from stepscope.experiments.plan import Plan
from stepscope.experiments.progress import progress_of
from stepscope.experiments.sides import find_sides
from stepscope.store import open_store
from stepscope.workloads.preview.preview import preview

pytestmark = pytest.mark.slow

JITTER = (0.995, 1.0, 1.005)
ONE_AND_A_HALF = [chain(4, 1), chain(4, 0)] * 100
INTERVALS = {"+": (1.2, 1.4), "-": (0.7, 0.9), "=": (0.99, 1.01), "?": (0.8, 1.3)}


def record_side(speculate, step_ms, **settings):
    trees = ONE_AND_A_HALF if speculate else [OFF] * 300
    return record_drafts(trees, step_ms=step_ms, speculate=speculate, **settings)


def compared(**settings):
    sides = [
        "+".join(record_side(speculate, ms * jitter, **settings) for jitter in JITTER)
        for speculate, ms in ((None, 10), ("ngram", 18))
    ]
    return compare(open_store(), find_sides(open_store(), sides))


def planted_sweep(step_ms, **base):
    """`step_ms` is that of speculating by concurrency; a plain step takes 10 ms."""
    vary = {"speculate": ["ngram", "none"], "concurrency": list(step_ms)}
    base |= {} if "workload" in base else {"prompts": ["Hello"]}
    experiment = open_store().experiments.create(None, base, vary, len(JITTER))
    for index, combination in enumerate(Plan(base=base, vary=vary).combinations()):
        config = combination.config
        ms = step_ms[combination.values["concurrency"]] if config.speculate else 10
        for repeat, jitter in enumerate(JITTER):
            placement = {"experiment_id": experiment.id, "combination": index, "repeat": repeat}
            settings = base | {"concurrency": config.concurrency, "idle": 7}
            record_side(config.speculate, ms * jitter, placement=placement, **settings)
    return progress_of(open_store(), experiment.id)


def test_more_tokens_a_step_can_be_slower():
    verdict, tokens, *_ = sentences(compared())
    assert verdict.startswith("speculate=ngram is slower than speculate=none: 0.83×")
    assert tokens == "Tokens per decode step: 1 → 1.5."


def test_a_comparison_on_random_weights_withholds_acceptance():
    comparison = compared(random_weights=True)
    assert "Tokens per decode step" not in " ".join(sentences(comparison))
    assert ["Tokens per decode step", "1", "–"] in results_table(comparison)
    assert any("ngram speculated on random weights" in each for each in comparison.warnings)


def test_a_sweep_names_the_break_even_point(capsys):
    progress = planted_sweep({"default": 20, "1": 10, "2": 12, "4": 18})
    (curve,) = speed_up_curves(progress)
    assert [level.concurrency for level in curve.levels] == [1, 2, 4, 8]
    speed_ups = [level.speed_up.value for level in curve.levels]
    assert speed_ups == pytest.approx([1.5, 1.25, 0.83, 0.75], abs=0.01)

    print_experiment(open_store(), progress, as_json=False)
    assert "(ngram) breaks even between concurrency 2 and 4" in capsys.readouterr().out
    print_experiment(open_store(), progress, as_json=True)
    assert json.loads(capsys.readouterr().out)["speculation"][0]["break_even"] == [2, 4]


@pytest.mark.parametrize(
    ("base", "words"),
    [
        (
            {"workload": "copy-and-answer"},
            "with the built-in workload copy-and-answer. Every other",
        ),
        ({"workload": "mine.txt"}, "on Test CPU, with mine.txt. Other prompts may"),
        ({"workload": "synthetic"}, "Its prompts are random tokens"),
    ],
)
def test_the_verdict_names_the_workload_that_ran_and_what_it_favours(capsys, base, words):
    progress = planted_sweep({"1": 10}, **base)
    print_experiment(open_store(), progress, as_json=False)
    printed = capsys.readouterr().out
    assert words in printed
    assert ("favours n-gram lookup" in printed) == (base["workload"] == "copy-and-answer")


def test_a_sweep_on_random_weights_gives_no_speed_up():
    (curve,) = speed_up_curves(planted_sweep({"1": 10}, random_weights=True))
    assert curve.levels == []
    assert "random weights" in curve.sentence


@pytest.mark.parametrize(
    ("verdicts", "words"),
    [
        ("+++", " pays everywhere it was tried, at concurrency 1, 2 and 3."),
        ("-=-", " pays nowhere it was tried, at concurrency 1, 2 and 3."),
        ("??", ": the repeats cannot tell whether it pays at concurrency 1 and 2."),
        (
            "+?-",
            " breaks even between concurrency 1 and 3: it pays at 1, and no longer at 3. "
            "The repeats cannot tell at concurrency 2.",
        ),
        (
            "++?",
            " pays at concurrency 1 and 2. The repeats cannot tell at concurrency 3. "
            "No break-even point can be named.",
        ),
        (
            "+-+",
            " pays at concurrency 1 and 3, and does not pay at concurrency 2. "
            "No break-even point can be named.",
        ),
    ],
)
def test_the_sentence_claims_no_more_than_the_intervals_show(verdicts, words):
    levels = [
        Level(concurrency, 1, 1, 1, Ratio(1, INTERVALS[sign]))
        for concurrency, sign in enumerate(verdicts, start=1)
    ]
    assert Curve("ngram", levels).sentence == f"Speculation (ngram){words}"


@pytest.mark.parametrize("on_gpu", [False, True])
def test_the_ready_experiment_keeps_the_drafter_and_has_requests_for_every_level(on_gpu):
    settings = {"speculate": "draft", "draft_model": "small", "cache": "none", "prompts": ["Hi"]}
    configs = [each.config for each in speculation_against_plain(settings, on_gpu).combinations()]
    assert [config.speculate for config in configs] == [None, "draft"] * 4
    assert preview(configs[-1], None, on_gpu).requests == configs[-1].concurrency


def test_the_ready_experiment_refuses_a_drafter_that_cannot_run():
    with pytest.raises(InputError, match="needs medusa_heads"):
        speculation_against_plain({"speculate": "medusa"}, on_gpu=False)
