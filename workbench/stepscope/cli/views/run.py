"""A run's report as text."""

import shlex
from collections.abc import Iterator
from statistics import fmean

from stepscope.analysis.endings import IMPOSED_LIMITS
from stepscope.analysis.findings.diagnosis import NOTHING_FOUND
from stepscope.analysis.latency import slo_wording
from stepscope.analysis.naming import model_label, path_note, replicas_sentence, split_label
from stepscope.analysis.report import RequestReport, RunDocument, RunOverview
from stepscope.analysis.results import Summary, latency_text
from stepscope.analysis.speculation import ACCEPTANCE_WITHHELD
from stepscope.cache_costs import HEADS
from stepscope.cli.output import print_table, printable
from stepscope.config.flags import command_line
from stepscope.formatting import (
    format_bytes,
    format_count,
    format_ms,
    format_number,
    format_percent,
    one_line,
)
from stepscope_storage.catalog.device_sharing import SHARED_WITH
from stepscope_storage.catalog.records import OVER_HTTP

MAX_REQUESTS_SHOWN = 8
PROMPT_WIDTH = 80
COMMAND_WIDTH = 300


def closing_line(run: RunOverview) -> str:
    summary, config = run.summary, run.config
    label = " (simulated)" if config.simulate else " (random weights)" * config.random_weights
    return (
        f"Run {run.id} {run.status}{label}: "
        f"{format_count(summary.output_tokens, 'token')}, "
        f"{format_number(summary.output_tokens_per_s)} tokens/s, "
        f"first token in {latency_text(run.kind, summary, 'ttft_p50_ms')}"
        f"{', clipped to fit' if summary.clipped_requests else ''}"
    )


def print_report(report: RunDocument) -> None:
    for request in report.requests[:MAX_REQUESTS_SHOWN]:
        print(printable(_request_text(request)), end="\n\n")
    if report.requests and (more := report.summary.requests - MAX_REQUESTS_SHOWN) > 0:
        print(f"…and {more:,} more: stepscope export {report.id} --table requests\n")
    rows = _identity(report)
    if report.summary.steps:
        rows += _figures(report)
    elif report.kind in OVER_HTTP and report.summary.requests:
        rows += _http_figures(report)
    print_table([(label, text) for label, text in rows if text])
    if report.lacks:
        print(printable(f"\n{report.lacks}"))
    if by_layer := report.cache_by_layer:
        print(f"\nThe cache at its fullest, step {by_layer.step:,}:")
        print_table(by_layer.rows, HEADS)
    if verdict := _slo_lines(report):
        print("", *verdict, sep="\n")
    # Last, where a terminal leaves them in view.
    for paragraph in (*_findings(report), *_warnings(report)):
        print(f"\n{paragraph}")
    if report.diagnosis.hardware_limit and not report.diagnosis.findings:
        print(f"\n{NOTHING_FOUND}. {report.diagnosis.hardware_limit}")


def closing_lines(report: RunDocument) -> str:
    """What follows an answer that was streamed."""
    notes = [note for request in report.requests for note in _shortenings(request)]
    notes += [*_findings(report), *_warnings(report)]
    return "\n".join([*notes, *_slo_lines(report), closing_line(report)])


def _warnings(report: RunDocument) -> list[str]:
    return [printable(f"Warning: {warning}") for warning in report.warnings]


def _slo_lines(report: RunDocument) -> list[str]:
    if not (slo := report.slo):
        return []
    lines = [f"SLO {each.slo} {slo_wording.result_text(each)}" for each in slo.results]
    if not slo.finished:
        lines.append("The run did not finish, so it missed its SLOs.")
    lines += filter(None, [slo_wording.lost_sentence(slo)])
    return [*lines, f"Goodput: {slo_wording.goodput_text(slo)}"]


def _findings(report: RunDocument) -> Iterator[str]:
    for rank, finding in enumerate(report.diagnosis.findings, start=1):
        lines = [f"{rank}. {finding.title}. {finding.cost}", finding.evidence]
        lines.append(f"See {finding.place}.")
        if cure := finding.cure:
            lines[-1] += f" Try {cure.label}: {cure.command(report.id)}"
        yield "\n   ".join(lines)


def _shortenings(request: RequestReport) -> list[str]:
    cut_short = request.ending if request.length_limit in IMPOSED_LIMITS else None
    return [f"({note})" for note in (request.clipping, cut_short) if note]


def _request_text(request: RequestReport) -> str:
    prompt = request.prompt or f"({format_count(request.prompt_tokens, 'token')})"
    if request.prompt_logprobs and not request.output_tokens:
        answer = f"Mean log-probability: {format_number(fmean(request.prompt_logprobs))}"
    else:
        answer = (
            request.error or request.text or f"({format_count(request.output_tokens, 'token')})"
        )
    ending = (request.finish_reason or "unfinished") + (", clipped" if request.clipped else "")
    heading = f"[{request.request}, {ending}] {one_line(prompt, PROMPT_WIDTH)}"
    return "\n".join([heading, answer, *_shortenings(request)])


def _identity(run: RunOverview) -> list[tuple[str, str | None]]:
    setup, shared_with = run.setup, run.environment.get(SHARED_WITH, ())
    attention = f", {setup.attention} attention" if setup and setup.kv_bytes_per_token else ""
    attention += ", FP8 KV cache" if run.config.kv_dtype else ""
    return [
        ("Run", f"{run.id}, {run.status}"),
        ("Name", run.name),
        ("Tags", ", ".join(run.tags)),
        ("Notes", run.notes),
        ("Imported from", run.config.imported),
        ("Command", None if run.config.imported else _brief(command_line(run.config))),
        ("Model", model_label(dict(run.config), in_full=True)),
        ("Device", f"{setup.device}, {setup.dtype}{attention}" if setup else None),
        ("Path", path_note(setup, run.environment) if setup else None),
        ("Replicas", replicas_sentence(dict(run.config), run.status)),
        (
            "Server" if run.kind in OVER_HTTP else "Hardware",
            run.environment.get("device_name"),
        ),
        ("Shared its device with", one_line(", ".join(shared_with), COMMAND_WIDTH)),
    ]


def _brief(command: str) -> str:
    """Long values are cut first, so that the settings after them still show."""
    if len(command) > COMMAND_WIDTH:
        command = shlex.join(one_line(word, PROMPT_WIDTH) for word in shlex.split(command))
    return one_line(command, COMMAND_WIDTH)


def _figures(run: RunOverview) -> list[tuple[str, str | None]]:
    summary = run.summary
    waited, profiled = summary.recorder_wait_ms, summary.profiled_steps
    clipped = summary.clipped_requests
    return [
        (
            "Before the run",
            f"loading {_seconds(summary.load_s)}, warm-up {_seconds(summary.warmup_s)}",
        ),
        ("Steps", f"{summary.steps:,} in {_seconds(summary.duration_s)}"),
        ("Profiled steps", f"{profiled}, left out of speed figures" if profiled else None),
        ("Waited for the recorder", format_ms(waited) if waited else None),
        ("Requests", f"{summary.requests:,}, {summary.rejected_requests:,} rejected"),
        ("Clipped to fit", format_count(clipped, "request") if clipped else None),
        ("Tokens", f"{summary.prompt_tokens:,} in, {summary.output_tokens:,} out"),
        ("Output tokens/s", format_number(summary.output_tokens_per_s)),
        ("Speculation", run.config.speculate and _acceptance(run.config.speculate, summary)),
        *_latencies(run),
        *_cache(summary),
        ("Preemptions", f"{summary.evictions:,}"),
        ("Memory at peak", format_bytes(summary.peak_memory_bytes)),
        *_images_and_ranks(run),
    ]


def _http_figures(run: RunOverview) -> list[tuple[str, str | None]]:
    summary = run.summary
    lost = f"{summary.failed_requests or 0:,} failed, {summary.rejected_requests:,} rejected"
    hits, preemptions, late = (
        summary.prefix_hit_tokens,
        summary.evictions,
        summary.client_late_p99_ms,
    )
    usage = summary.peak_kv_usage
    return [
        ("Timed over HTTP", _seconds(summary.duration_s)),
        ("Requests", f"{summary.requests:,}, {lost}"),
        ("Tokens", f"{summary.prompt_tokens:,} in, {summary.output_tokens:,} out"),
        ("Output tokens/s", format_number(summary.output_tokens_per_s)),
        *_latencies(run),
        ("Client's lateness", None if late is None else f"p99 {format_ms(late)}"),
        ("KV cache at peak", None if usage is None else format_percent(usage)),
        ("Reuse", None if hits is None else f"{format_count(hits, 'token')} from the prefix cache"),
        ("Preemptions", None if preemptions is None else f"{preemptions:,}"),
    ]


def _latencies(run: RunOverview) -> list[tuple[str, str | None]]:
    summary = run.summary

    def percentiles(metric: str) -> str:
        names = ("p50", "p90", "p99") if summary.requests > 1 or metric == "itl" else ("p50",)
        times = [latency_text(run.kind, summary, f"{metric}_{name}_ms") for name in names]
        return ", ".join(map("{} {}".format, names, times)) if len(names) > 1 else times[0]

    max_itl = summary.longest_gap_ms
    return [
        ("First token (TTFT)", percentiles("ttft")),
        ("Per token (TPOT)", percentiles("tpot")),
        ("Between tokens (ITL)", None if summary.itl_p50_ms is None else percentiles("itl")),
        ("Longest inter-token latency", None if max_itl is None else format_ms(max_itl)),
        ("Whole request (E2E)", percentiles("e2e")),
    ]


def _cache(summary: Summary) -> Iterator[tuple[str, str]]:
    if summary.kv_bytes_per_token:
        sizes = summary.peak_kv_filled_bytes, summary.peak_kv_allocated_bytes
        filled, allocated, capacity = map(format_bytes, (*sizes, summary.kv_capacity_bytes))
        yield "KV cache at peak", f"{filled} filled, {allocated} allocated, of {capacity}"
    if summary.state_capacity_bytes:
        held, capacity = map(format_bytes, (summary.peak_state_bytes, summary.state_capacity_bytes))
        yield "Recurrent state at peak", f"{held} held, of {capacity}"
    else:
        hits = format_count(summary.prefix_hit_tokens or 0, "token")
        yield "Reuse", f"{hits} from the prefix cache"


def _images_and_ranks(run: RunOverview) -> Iterator[tuple[str, str]]:
    summary = run.summary
    if summary.images and summary.image_tokens:
        tokens, encoder_ms = format_count(summary.image_tokens, "token"), summary.image_encoder_ms
        yield "Images", f"{summary.images:,}, encoded into {tokens} in {format_ms(encoder_ms)}"
    if run.config.ranks > 1:
        communication, idle = map(
            format_percent, (summary.communication_share, summary.rank_idle_share)
        )
        split = split_label(dict(run.config))
        yield "Ranks", f"{split}; {communication} of their time in communication, {idle} idle"


def _acceptance(drafter: str, summary: Summary) -> str:
    if summary.tokens_per_step is None:
        return f"{drafter}. {ACCEPTANCE_WITHHELD}"
    return f"{drafter}, {format_number(summary.tokens_per_step)} tokens per decode step"


def _seconds(seconds: float | None) -> str:
    return format_ms(None if seconds is None else 1000 * seconds)
