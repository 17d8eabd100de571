from dataclasses import replace

import pytest

import stepscope
from drafted_runs import NO_DRAFT, OFF, chain, record_drafts
from recorded_runs import SETUP, held_tokens, step_row
from stepscope.analysis import speculation
from stepscope.analysis.causes.explanations import step_causes
from stepscope.analysis.causes.spans import span_work
from stepscope.analysis.causes.step_details import participants
from stepscope.analysis.latency.timeline import request_phases
from stepscope.analysis.memory.account import memory_account
from stepscope.analysis.memory.block_map import block_map_at
from stepscope.analysis.report import run_report
from stepscope.cli.views.run import print_report
from stepscope.export.tables import TABLES
from stepscope.store import open_store
from stepscope.workloads.preview.preview import preview
from stepscope.workloads.preview.wording import cache_line

# The root has children 1 and 2; node 1 has child 3, and node 3 has child 4.
FORK = (-1, 0, 0, 1, 3)


def reader_of(trees, **settings):
    return open_store().reader(record_drafts(trees, **settings))


def test_all_but_the_last_of_a_steps_tokens_are_accepted_drafts():
    origins = speculation.token_origins(reader_of([chain(4, 2), OFF, chain(4, 0)]), 0)
    assert origins == [
        ("a", 0, 0),
        (" b", 1, 1),
        (" c", 1, 2),
        ("a", 1, 0),
        (" b", 2, 0),
        (" c", 3, 0),
    ]


def test_a_model_without_a_tokenizer_shows_token_ids():
    origins = speculation.token_origins(reader_of([chain(1, 1)], words=[""]), 0)
    assert "".join(origin.text for origin in origins) == "0 1 2 "


def test_a_steps_tree_comes_back_with_its_token_texts_and_its_path():
    reader = reader_of([NO_DRAFT, (FORK, [0, 2])])
    assert speculation.trees_at(reader, 1) == {}
    (tree,) = speculation.trees_at(reader, 2).values()
    assert tuple(node.parent for node in tree) == FORK
    assert [node.text for node in tree if node.accepted] == ["a", " c"]


def test_a_depth_is_tried_only_where_the_accepted_path_had_a_draft_to_go_on_with():
    paths = [[0], [0, 2], [0, 1], [0, 1, 3], [0, 1, 3, 4]]
    reader = reader_of([NO_DRAFT, OFF, *((FORK, path) for path in paths)])
    acceptance = speculation.acceptance_by_depth(reader, speculation.sampled_steps(reader))
    assert acceptance.index.tolist() == [1, 2, 3]
    assert acceptance.to_dict("list") == {"tried": [5, 3, 2], "accepted": [4, 2, 1]}


def test_a_run_without_a_single_draft_has_no_acceptance():
    reader = reader_of([NO_DRAFT])
    assert speculation.acceptance_by_depth(reader, speculation.sampled_steps(reader)).empty


def test_tokens_and_times_are_averaged_over_decode_steps():
    reader = reader_of([chain(4, 3), chain(4, 0), OFF, chain(4, 1)])
    points = speculation.averaged(speculation.decode_steps(reader, range(5)), max_points=2)
    assert points["step"].tolist() == [1, 3]
    assert points["tokens_per_step"].tolist() == [2.5, 1.5]
    assert points["draft_ms"].tolist() == [0.5, 0.25]


def test_speculation_is_on_in_steps_without_a_draft_too():
    reader = reader_of([chain(2, 1), NO_DRAFT, OFF, OFF, chain(2, 0), OFF])
    assert speculation.speculating_stretches(reader, 0, 7) == [(0, 2), (5, 5)]
    assert speculation.speculating_stretches(reader, 2, 5) == [(2, 2)]
    assert speculation.speculating_stretches(reader, 9, 7) == []


def test_a_long_run_is_sampled_evenly(monkeypatch):
    monkeypatch.setattr(speculation, "MAX_SAMPLED_STEPS", 20)
    reader = reader_of([chain(2, 1)] * 49 + [OFF] * 30 + [chain(2, 1)] * 20)
    assert speculation.sampled_steps(reader) == range(0, 100, 5)
    assert speculation.speculating_stretches(reader, 0, 100) == [(0, 49), (80, 99)]


@pytest.mark.parametrize(
    ("baseline", "drafts", "values", "cause"),
    [
        (NO_DRAFT, 55, {"device_ms": 39}, ""),
        (chain(55, 0), 55, {"draft_ms": 30}, "; held up by the drafter, which took 30 ms"),
        (
            chain(55, 0),
            55,
            {"device_ms": 39},
            "; 4× as long as its work accounts for, and the record does not say why",
        ),
    ],
)
def test_drafts_account_for_a_slow_step_only_where_they_are_unusual(
    baseline, drafts, values, cause
):
    rows = {11: {"step_ms": 40, "host_cpu_ms": 40} | values}
    reader = reader_of([baseline] * 10 + [chain(drafts, 0)], rows=rows)
    twice = reader.steps_at([11]).iloc[[0, 0]]
    expected = f"verified 55 drafts while decoding for 1 request{cause}"
    assert step_causes(reader, twice).tolist() == [expected] * 2


def test_the_drafter_has_its_own_line_in_the_account():
    row = step_row(memory_bytes=2**31, kv_capacity_tokens=1024)
    plain = memory_account(SETUP, row)
    account = memory_account(replace(SETUP, drafter_bytes=2**28), row)
    assert account.drafter == plain.everything_else - account.everything_else == 2**28
    assert sum(account) == 2**31


@pytest.mark.parametrize(("speculate", "said"), [("ngram", True), (None, False)])
def test_the_prediction_says_that_it_leaves_the_drafter_out(speculate, said):
    config = stepscope.RunConfig(workload="synthetic:requests=1,input=9,output=9")
    fit = preview(config.changed(speculate=speculate), None, on_gpu=False).fit
    assert ("Speculation takes more" in cache_line(fit)) == said


@pytest.mark.parametrize(
    ("noise", "figure", "words"),
    [(False, 2.5, "ngram, 2.5 tokens per decode step"), (True, None, "Acceptance is withheld")],
)
def test_acceptance_is_reported_unless_the_weights_are_random(noise, figure, words, capsys):
    run_id = record_drafts([chain(4, 3), chain(4, 0)], random_weights=noise)
    report = run_report(open_store(), run_id)
    print_report(report)
    assert report.summary.tokens_per_step == figure
    assert words in capsys.readouterr().out


@pytest.mark.parametrize("drafter", ["lookahead", "draft"])
def test_every_view_of_a_real_run_tells_drafts_from_prompts(tiny_model, drafter):
    """Under cache pressure, and with prompts in chunks, one of which is a single token."""
    config = stepscope.RunConfig(
        model=tiny_model,
        device="cpu",
        requests=[{"prompt_token_ids": [7, 8, 9] * length} for length in (11, 6, 7)],
        max_tokens=24,
        ignore_eos=True,
        speculate=drafter,
        draft_model=tiny_model,
        step_tokens=32,
        kv_tokens=128,
    )
    report = stepscope.run(config)
    run, reader = open_store().run(report.id), open_store().reader(report.id)
    steps = reader.steps()
    assert report.summary.evictions and steps["accepted_tokens"].any()

    work = span_work(reader, steps["step"]).groupby("step").sum()
    assert work["prefill"].tolist() == steps["prefill_tokens"].tolist()
    assert work["recomputed"].tolist() == steps["recomputed_tokens"].tolist()
    fed = TABLES["megatron"](run, reader)["inference/active_token_count"]
    assert fed.tolist() == work["count"].tolist()
    for step, cause in enumerate(step_causes(reader, steps)):
        row, ran = reader.step(step), participants(reader, step)
        assert ("prefill" in cause) == (row.prefill_tokens > 0)
        assert (f"verified {row.drafted_tokens} draft" in cause) == (row.drafted_tokens > 0)
        assert sum(each.drafts for each in ran) == row.drafted_tokens
        assert sum(each.accepted for each in ran) == row.accepted_tokens
        blocks = block_map_at(reader, run.setup, row)
        assert held_tokens(blocks) == (row.kv_allocated_tokens, row.kv_filled_tokens)

    origins = [speculation.token_origins(reader, request) for request in range(3)]
    assert ["".join(o.text for o in each) for each in origins] == [r.text for r in report.requests]
    acceptance = speculation.acceptance_by_depth(reader, speculation.sampled_steps(reader))
    depths = [origin.depth for each in origins for origin in each]
    assert acceptance["accepted"].tolist() == list(map(depths.count, acceptance.index))
    assert acceptance["accepted"].sum() == steps["accepted_tokens"].sum()

    last_step = origins[0][-1].step
    position = [origin.step for origin in origins[0]].index(last_step) + 1
    doing = {each.request: each.activity for each in participants(reader, last_step)}
    assert doing[0] == f"decoding output token {position}"
    phases = [phase.name for phase in request_phases(reader, 0, 1)]
    assert phases[-2:] == ["prefill", "decode"]
