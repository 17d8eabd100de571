"""Findings about decode steps: a host-bound loop, and how close they came to the limit."""

from collections.abc import Iterator

import pandas as pd

from stepscope.analysis.causes.baseline import MIN_SIMILAR_STEPS, busy_ms
from stepscope.analysis.findings.evidence import Evidence, peak
from stepscope.analysis.findings.finding import Cure, Finding, whole_percent
from stepscope.analysis.memory.account import bytes_moved
from stepscope.analysis.naming import on_cpu
from stepscope.formatting import format_bytes, format_ms, format_number
from stepscope.models.sharding import Shard

MIN_COST = 0.05
WORTH_NAMING = 0.1
# CUDA events count the gaps between launches as device time, so a host that cannot launch fast
# enough shows as one that never rests, in steps far longer than their memory traffic.
BUSY_HOST, SLOW_AGAINST_BANDWIDTH = 0.85, 1.5
_PER_TOKEN = "tpot_p50_ms"


def host_bound(run: Evidence) -> Iterator[Finding]:
    steps = run.decode_steps[run.decode_steps["draft_ms"] == 0]
    if on_cpu(run.setup) or len(steps) < MIN_SIMILAR_STEPS:
        return
    step_ms, floor_ms = busy_ms(steps), _bandwidth_floor_ms(run, steps)
    host = steps["host_cpu_ms"].sum() / step_ms.sum()
    launching = host > BUSY_HOST and step_ms.sum() > SLOW_AGAINST_BANDWIDTH * floor_ms.sum()
    idle_ms = (step_ms - (floor_ms if launching else steps["device_ms"])).clip(lower=0)
    # The median, since a few long steps are a disturbance and not the loop's pace.
    typical = (idle_ms / step_ms).median()
    cost_s = run.seconds(typical * step_ms * steps["present"])
    if run.fraction(cost_s) < MIN_COST:
        return
    evidence = (
        f"The host was busy for {min(host, 1):.0%} of each decode step. The step took "
        f"{format_ms(step_ms.median())}, and its memory traffic needs "
        f"{format_ms(floor_ms.median())}."
        if launching
        else f"The GPU stood idle for {typical:.0%} of each decode step, between launches."
    )
    yield run.finding(
        "host_bound",
        "The GPU waited for the host",
        evidence,
        cost_s=cost_s,
        step=peak(-(step_ms - step_ms.median()).abs()),
        cure=_lighter_host(run),
        estimated=bool(launching),
    )


def _lighter_host(run: Evidence) -> Cure | None:
    """Only where a setting is what kept the run off the fast path."""
    config, setup = run.config, run.setup
    if config.attention == "sdpa":
        return Cure("Triton attention", "attention", "sdpa", "auto", _PER_TOKEN)
    if setup.attention != "triton" or setup.rank_devices:
        return None
    if not config.graphs and setup.backend == "native":
        return Cure("CUDA graphs", "graphs", False, True, _PER_TOKEN)
    return None if config.overlap else Cure("overlapped steps", "overlap", False, True, _PER_TOKEN)


def hardware_limit(run: Evidence) -> str:
    """How close the run came to the one limit that is measured: the memory's bandwidth."""
    steps, decoding, sentences = run.steps, run.decode_steps, []
    if len(decoding):
        reached = _bandwidth_floor_ms(run, decoding).sum() / decoding["step_ms"].sum()
        bandwidth = f"{format_bytes(run.setup.bandwidth_bytes_per_s)}/s"
        if (gpus := Shard.of(run.config).stage_ranks) > 1 and not on_cpu(run.setup):
            bandwidth = f"{gpus} × {format_bytes(run.setup.bandwidth_bytes_per_s / gpus)}/s"
        # No record says which experts a batch read.
        is_moe = run.setup.is_moe or run.reader.expert_tokens().size > 0
        reads_more = is_moe and decoding["decode_tokens"].max() > 1
        sentences.append(
            f"Decode steps reached {'at least ' * int(reads_more)}{whole_percent(reached)} of the "
            f"limit that memory bandwidth sets, measured at {bandwidth}."
        )
        if reads_more:
            sentences.append("That counts one token's experts, and a batch reads many more.")
    prefill_ms = steps.loc[steps["prefill_tokens"] > 0, "step_ms"].sum()
    if (fraction := prefill_ms / steps["step_ms"].sum()) >= WORTH_NAMING:
        rate = 1000 * steps["prefill_tokens"].sum() / prefill_ms
        sentences.append(
            f"Steps with prefill took {fraction:.0%} of the busy time, and read "
            f"{format_number(rate)} prompt tokens/s."
        )
    queued_ms = (steps["step_ms"] * steps["waiting"])[steps["wait_reason"] == "step_budget"]
    if (queued := run.fraction(run.seconds(queued_ms))) >= WORTH_NAMING:
        sentences.append(f"Queueing for prefill was {queued:.0%} of request time.")
    return " ".join(sentences)


def _bandwidth_floor_ms(run: Evidence, steps: pd.DataFrame) -> "pd.Series[float]":
    setup = run.setup
    moved = bytes_moved(setup, steps["kv_read_tokens"], steps["decode_tokens"])
    return 1000 * moved / setup.bandwidth_bytes_per_s
