"""A run's diagnosis: its costliest findings, or else how close it came to the hardware's limit."""

from dataclasses import dataclass, field

from stepscope.analysis.findings import decoding, drafting, masks, prefill, queueing
from stepscope.analysis.findings.evidence import Evidence
from stepscope.analysis.findings.finding import Finding
from stepscope_storage.catalog.records import RunInfo
from stepscope_storage.run_file.reader import RunReader

MAX_FINDINGS = 3
NOTHING_FOUND = "No known fault cost this run much"
ABOUT_COSTS = (
    "Request time is the time that all requests spent in the engine, queueing included. A step "
    "that holds up ten requests counts ten times. Causes overlap, so costs do not add up."
)
DETECTORS = (
    queueing.full_cache,
    queueing.full_batch,
    queueing.static_batching,
    queueing.holding_policy,
    queueing.small_step_budget,
    queueing.preemption,
    prefill.stalls,
    prefill.unshared_prefixes,
    prefill.no_cache,
    decoding.host_bound,
    masks.slow_masks,
    drafting.losing_speculation,
)


@dataclass(frozen=True)
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    """The costliest first."""
    hardware_limit: str | None = None
    """How close the run came to it. None for a run with no step to judge by."""


def diagnose(run: RunInfo, reader: RunReader) -> Diagnosis:
    if run.setup is None:
        return Diagnosis()
    with reader.connected() as connected:
        evidence = Evidence.of(run, run.setup, connected)
        if not evidence.steps["step_ms"].any():
            return Diagnosis()
        findings = [finding for detect in DETECTORS for finding in detect(evidence)]
        findings.sort(key=lambda finding: -finding.cost_s)
        return Diagnosis(findings[:MAX_FINDINGS], decoding.hardware_limit(evidence) or None)
