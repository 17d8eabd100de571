"""A preview in words, the same on the page and in the terminal."""

from stepscope.analysis.units import format_bytes, format_count, format_ms
from stepscope.workloads.preview import Prediction, Preview


def headline(preview: Preview) -> str:
    span = f", arriving over {format_ms(preview.duration_s * 1000)}" if preview.duration_s else ""
    return f"{format_count(preview.requests, 'request')} ({preview.layout}){span}."


def cache_line(fit: Prediction) -> str:
    each = f"A token takes {format_bytes(fit.kv_bytes_per_token)} in {fit.dtype}."
    if fit.leaves_out_drafter:
        each += (
            " Speculation takes more, which is left out here: room in the cache for drafts, and "
            "any draft model or Medusa heads."
        )
    if fit.plan is None:
        return each
    return f"The cache holds {format_count(fit.plan.capacity_tokens, 'token')}. {each}"


def too_long_line(preview: Preview) -> str | None:
    """What happens to the requests that do not fit, if there are some and the run goes ahead."""
    fit = preview.fit
    if not (fit and fit.plan and fit.too_long and fit.fits):
        return None
    which = f"{fit.too_long:,} of {format_count(preview.requests, 'request')}"
    if preview.clip:
        return f"{which} will be clipped, because {fit.plan.limit}."
    return f"{which} will be rejected, because {fit.plan.limit}. Turn on clip to shorten them."
