"""Each finding appears when its cause is planted, and goes when its cure is run."""

from dataclasses import replace

import pytest

from drafted_runs import NO_DRAFT, chain, record_drafts
from recorded_runs import SETUP, record, step_row
from scheduled_runs import TOKEN_MS, WEIGHTS_MS, WINDOWED, record_schedule, traffic
from stepscope.analysis.findings import evidence
from stepscope.analysis.findings.diagnosis import Diagnosis, diagnose
from stepscope.analysis.latency.metrics import request_latencies
from stepscope.store import open_store
from stepscope_storage.run_file.rows import Drafts, MaskRow, RequestEvent, StepRecord

CALM = traffic(12, prompt=60, output=30, every_s=0.02)
SHORT_ANSWERS = traffic(12, prompt=118, output=10)
LONG_ANSWERS = traffic(6, prompt=16, output=112)
WITH_A_LONG_PROMPT = [*traffic(4, prompt=20, output=40), (0.05, [1] * 4000, 2)]
ONE_SYSTEM_PROMPT = traffic(8, prompt=1040, output=4, every_s=0.1, shared=1000)
CAUSES = {
    "full_cache": (SHORT_ANSWERS, {"kv_tokens": 512}),
    "preemption": (LONG_ANSWERS, {"kv_tokens": 512}),
    "full_cache/windows": (SHORT_ANSWERS, {"kv_tokens": 512, "groups": WINDOWED}),
    "preemption/windows": (LONG_ANSWERS, {"kv_tokens": 384, "groups": WINDOWED}),
    "static_waste": (CALM, {"cache": "static", "kv_tokens": 2048, "max_length": 1024}),
    "full_batch": (SHORT_ANSWERS, {"max_batch": 4}),
    "static_batching": (CALM, {"batching": "static"}),
    "full_batch/static": (SHORT_ANSWERS, {"batching": "static", "max_batch": 4}),
    "full_cache/static": (SHORT_ANSWERS, {"batching": "static", "kv_tokens": 512}),
    "step_budget": (traffic(8, prompt=512, output=8), {"step_tokens": 32}),
    "prefill_stalls": (WITH_A_LONG_PROMPT, {}),
    "unshared_prefixes": (ONE_SYSTEM_PROMPT, {}),
    "no_cache": (CALM, {"cache": "none"}),
    "host_bound/launches": (CALM, {"graphs": False, "launch_ms": 20.0}),
    "host_bound/gaps": (CALM, {"overlap": False, "idle_ms": 1.0}),
}


def diagnosis_of(run_id):
    store = open_store()
    return diagnose(store.run(run_id), store.reader(run_id))


def kinds_in(run_id):
    return [finding.kind for finding in diagnosis_of(run_id).findings]


def planted(case):
    requests, settings = CAUSES[case]
    run_id = record_schedule(requests, **settings)
    (finding,) = diagnosis_of(run_id).findings
    return open_store().run(run_id), finding


@pytest.mark.parametrize("case", CAUSES)
def test_a_cause_is_found_alone_and_its_cure_removes_it(case):
    (requests, settings), (run, finding) = CAUSES[case], planted(case)
    assert finding.kind == case.partition("/")[0]
    assert 0 < finding.cost_fraction < 1 and finding.step < run.summary["steps"]

    cure = finding.cure
    kept = {name: value for name, value in settings.items() if not name.endswith("_ms")}
    cured = record_schedule(requests, **kept | cure.held | {cure.setting: cure.after})
    assert kinds_in(cured) == []
    assert open_store().run(cured).summary[cure.result] < 0.9 * run.summary[cure.result]


@pytest.mark.parametrize(
    ("requests", "settings"),
    [
        (CALM, {}),
        (SHORT_ANSWERS, {}),
        (LONG_ANSWERS, {"kv_tokens": 768}),
        (SHORT_ANSWERS, {"cache": "static"}),
        (traffic(8, prompt=1040, output=4, every_s=0.1), {}),
        (traffic(1, prompt=4000, output=20), {}),
    ],
    ids=["calm", "at once", "just fits", "full slots", "unlike prompts", "stalls nobody"],
)
def test_a_healthy_run_has_no_finding(requests, settings):
    diagnosis = diagnosis_of(record_schedule(requests, **settings))
    assert diagnosis.findings == [] and "memory bandwidth" in diagnosis.hardware_limit


def test_the_limit_is_the_time_to_read_the_weights_over_the_time_taken():
    said = diagnosis_of(record_schedule(traffic(1, prompt=16, output=50))).hardware_limit
    assert f"reached {3 / (WEIGHTS_MS + TOKEN_MS):.0%} of the limit" in said


def test_a_full_cache_costs_the_requests_time_in_the_queue():
    run, finding = planted("full_cache")
    latencies = request_latencies(open_store().reader(run.id))
    assert finding.cost_s == pytest.approx(latencies["queue_ms"].sum() / 1000)
    assert finding.cost_fraction == pytest.approx(1000 * finding.cost_s / latencies["e2e_ms"].sum())
    assert latencies["queue_ms"][finding.request] == latencies["queue_ms"].max()
    assert finding.evidence.startswith("Requests spent 100% of their waiting time on a full cache.")


def test_a_preemption_links_to_the_step_and_the_request_that_it_hit():
    run, finding = planted("preemption")
    events = open_store().reader(run.id).request_events(finding.step, finding.step + 1)
    assert finding.request in [event.request for event in events if event.kind == "evicted"]
    assert f"{run.summary['evictions']} preemptions" in finding.evidence
    assert f"{run.summary['recomputed_tokens']} tokens computed again" in finding.evidence


def test_a_larger_cache_for_windows_is_a_multiple_of_the_setting_and_fits_with_its_padding():
    requests, settings = CAUSES["full_cache/windows"]
    cure = planted("full_cache/windows")[1].cure
    assert (cure.before, cure.after) == (512, 2048)
    # Half of it may go to 256 more tokens, each of which takes a slot in three tables.
    short = record_schedule(requests, free_bytes=2 * 256 * 3 * 384, **settings)
    assert diagnosis_of(short).findings[0].cure.after == 512 + 256


def test_what_longrope_recomputes_is_not_laid_to_preemption():
    assert kinds_in(record_schedule(LONG_ANSWERS, longrope=32)) == []
    run_id = record_schedule(LONG_ANSWERS, kv_tokens=512, longrope=32)
    (finding,), store = diagnosis_of(run_id).findings, open_store()
    lost = sum(e.tokens for e in store.reader(run_id).request_events() if e.kind == "evicted")
    assert store.run(run_id).summary["recomputed_tokens"] == lost + 6 * 32
    assert f" {lost} tokens computed again" in finding.evidence


def test_a_stall_costs_each_streaming_answer_the_prefill():
    _, finding = planted("prefill_stalls")
    assert finding.request == 4
    assert finding.cost_s == pytest.approx(4 * 4000 * TOKEN_MS / 1000, rel=0.01)


def test_the_prefixes_said_to_repeat_are_those_that_the_prefix_cache_finds():
    _, finding = planted("unshared_prefixes")
    shared = open_store().run(record_schedule(ONE_SYSTEM_PROMPT, prefix_cache=True)).summary
    assert finding.evidence.startswith(f"{shared['prefix_hit_tokens'] / (8 * 1040):.0%} of the")


def test_prefixes_that_a_small_cache_would_have_lost_are_no_finding():
    first, other = ([token] * 1000 for token in (1, 2))
    by_turns = [(index / 10, other if index % 2 else first, 4) for index in range(8)]
    assert kinds_in(record_schedule(by_turns, kv_tokens=1024)) == []
    assert kinds_in(record_schedule(by_turns, kv_tokens=4096)) == ["unshared_prefixes"]
    assert kinds_in(record_schedule(by_turns, kv_tokens=1024, groups=WINDOWED)) == []


def test_pauses_count_as_a_full_cache():
    assert kinds_in(record_schedule(LONG_ANSWERS, kv_tokens=512, pressure="reserve")) == [
        "full_cache"
    ]


def test_empty_slots_that_held_nobody_up_cost_memory_and_no_time():
    run_id = record_schedule(traffic(1, prompt=20, output=21), cache="static", max_length=400)
    (finding,) = diagnosis_of(run_id).findings
    assert finding.evidence == "At their fullest, the 400-token slots in use were 90% empty."
    assert finding.cost == "It cost memory, and no time."


def test_no_larger_cache_is_offered_than_the_memory_holds():
    full, preempted = (
        diagnosis_of(record_schedule(requests, kv_tokens=512, free_bytes=0)).findings[0]
        for requests in (SHORT_ANSWERS, LONG_ANSWERS)
    )
    assert full.cure is None and "no memory for a larger one" in full.evidence
    cure = preempted.cure
    assert cure.setting == "max_batch"
    fewer = record_schedule(LONG_ANSWERS, kv_tokens=512, max_batch=cure.after)
    assert open_store().run(fewer).summary["evictions"] == 0


def test_the_three_costliest_come_first():
    requests = [*traffic(40, prompt=400, output=200, shared=380), (0.3, [1] * 3000, 2)]
    run_id = record_schedule(requests, kv_tokens=4096, overlap=False, idle_ms=1.0)
    costs = [finding.cost_s for finding in diagnosis_of(run_id).findings]
    assert len(costs) == 3 and costs == sorted(costs, reverse=True)


def test_a_sample_of_a_long_run_gives_about_the_same_cost(monkeypatch):
    run_id = record_schedule(traffic(12, prompt=200, output=56), kv_tokens=512)
    (whole,) = diagnosis_of(run_id).findings
    monkeypatch.setattr(evidence, "MAX_STEPS", 80)
    (sampled,) = diagnosis_of(run_id).findings
    assert sampled.cost_s == pytest.approx(whole.cost_s, rel=0.1)
    assert sampled.estimated and not whole.estimated


def test_a_sample_does_not_fall_into_step_with_steady_traffic(monkeypatch):
    requests = [(0, [0], 1000), *traffic(50, prompt=1500, output=1, every_s=0.118)]
    run_id = record_schedule(requests)  # a prefill in every twentieth step
    (whole,) = diagnosis_of(run_id).findings
    monkeypatch.setattr(evidence, "MAX_STEPS", 200)
    (sampled,) = diagnosis_of(run_id).findings
    assert sampled.cost_s == pytest.approx(whole.cost_s, rel=0.35)


def test_prompts_that_queue_for_a_busy_device_are_no_fault_and_are_named():
    diagnosis = diagnosis_of(record_schedule(traffic(40, prompt=2000, output=1)))
    assert diagnosis.findings == [] and "Queueing for prefill was 86%" in diagnosis.hardware_limit


def test_a_request_that_left_before_any_step_waited_no_time():
    def write(sink):
        for request, end in enumerate([("admitted", 3), ("finished", 0)]):
            sink.add_event(RequestEvent(request, "arrived", request, 0.0))
            sink.add_event(RequestEvent(request, *end, 0.03))
        for step in range(3):
            reason = "no_blocks" if step else "step_budget"
            row = step_row(step, step_ms=10.0, running=1, waiting=1, wait_reason=reason)
            sink.add_step(StepRecord(row, [], [], []))

    (finding,) = diagnosis_of(record(write)).findings
    assert finding.evidence.startswith("Requests spent 67% of their waiting time")


def test_a_run_with_no_step_has_no_diagnosis():
    assert diagnosis_of(record(lambda sink: None)) == Diagnosis()


@pytest.mark.parametrize(
    ("accepted", "plain_ms", "settings", "loses"),
    [
        (1, 2.0, {}, True),
        (4, 2.0, {}, False),
        (1, 8.0, {}, False),
        (1, 2.0, {"random_weights": True}, False),
        (1, None, {}, False),
    ],
    ids=["few accepted", "many accepted", "cheap to verify", "random weights", "nothing timed"],
)
def test_speculation_loses_if_plain_steps_would_be_quicker(accepted, plain_ms, settings, loses):
    setup = replace(SETUP, plain_step_ms=[[1, plain_ms]] if plain_ms else [])
    run_id = record_drafts([chain(4, accepted)] * 10, step_ms=10.0, setup=setup, **settings)
    assert kinds_in(run_id) == ["losing_speculation"] * loses


def test_a_runs_own_plain_steps_show_that_speculation_lost():
    rows = {step: {"step_ms": 4.5, "device_ms": 3.5} for step in range(1, 6)}
    run_id = record_drafts([NO_DRAFT] * 5 + [chain(4, 0)] * 10, step_ms=10.0, rows=rows)
    (finding,) = diagnosis_of(run_id).findings
    assert finding.cost_s == pytest.approx((10 * (10 - 4) + 5 * 0.5) / 1000)
    assert (finding.cure.setting, finding.cure.after) == ("speculate", "none")


@pytest.mark.parametrize(("accepted", "loses"), [(2, True), (4, False)])
def test_one_requests_gain_makes_up_for_anothers_loss_only_if_it_is_far_larger(accepted, loses):
    def write(sink):
        for step in range(10):
            row = step_row(step, step_ms=10.0, device_ms=10.0, running=2, decode_tokens=2)
            trees = [(0, node - 1, 7, node == 0) for node in range(5)]
            trees += [(1, node - 1, 7, node <= accepted) for node in range(5)]
            drafts = Drafts(0.0, [value for node in trees for value in node], {})
            row = row._replace(drafted_tokens=8, kv_read_tokens=8)
            sink.add_step(StepRecord(row, [0, step, 5, 1, step, 5], [], [], drafts))

    run_id = record(write, speculate="ngram", setup=replace(SETUP, plain_step_ms=[[2, 5.0]]))
    findings = diagnosis_of(run_id).findings
    assert [(each.request, each.cost_s) for each in findings] == [(0, 0.05)] * loses


def test_a_drafter_with_no_guess_is_charged_the_overlap_that_it_prevents():
    setup = replace(SETUP, overlap=True, plain_step_ms=[[1, 7.0]], kv_bytes_per_token=0)
    (finding,) = diagnosis_of(record_drafts([NO_DRAFT] * 10, step_ms=10.0, setup=setup)).findings
    assert finding.cost_s == pytest.approx(10 * (10 - 7) / 1000)


@pytest.mark.parametrize(("waited_ms", "costs"), [(0.1, []), (4.0, [0.4])])
def test_masks_are_a_finding_only_for_the_time_that_steps_waited(waited_ms, costs):
    def write(sink):
        for step in range(20):
            row = step_row(step, step_ms=10.0, device_ms=10 - waited_ms, decode_tokens=2, running=2)
            sink.add_step(StepRecord(row, [], [], [], masks=MaskRow(2, 5.0, waited_ms)))

    findings = diagnosis_of(record(write)).findings
    assert [f.cost_fraction for f in findings if f.kind == "slow_masks"] == pytest.approx(costs)
