"""A preview in words, the same on the page and in the terminal."""

from collections.abc import Iterator

from stepscope.cache_costs import describe_group
from stepscope.formatting import format_bytes, format_count, format_ms
from stepscope.workloads.preview.prediction import Prediction, SmallestSplit, Split
from stepscope.workloads.preview.preview import Preview
from stepscope.workloads.preview.request_cost import RequestCost

NO_PREDICTION = "Whether this model runs, and its memory, are known once its config is here."
BY_LAYER = "The longest request, as it decodes"
BACKENDS = {
    "native": "The native backend runs this model.",
    "transformers": "The Transformers backend runs this model: slower, with fewer fused kernels.",
}


def headline(preview: Preview) -> str:
    span = f", arriving over {format_ms(preview.duration_s * 1000)}" if preview.duration_s else ""
    return f"{format_count(preview.requests, 'request')} ({preview.layout}){span}."


def amounts(fit: Prediction) -> dict[str, str]:
    """The memory that each thing takes, over all ranks."""
    if fit.weight_bytes is None:
        return {}
    sizes = {"KV cache": fit.kv_bytes} if fit.kv_bytes_per_token else {}
    sizes |= {"Recurrent state": fit.state_bytes} if fit.state_bytes else {}
    sizes["Weights"] = fit.weight_bytes
    return {name: format_bytes(size) for name, size in sizes.items()}


def cache_line(fit: Prediction) -> str:
    return " ".join(_cache_sentences(fit))


def _cache_sentences(fit: Prediction) -> Iterator[str]:
    if fit.backend:
        yield BACKENDS[fit.backend]
    if fit.quantization:
        yield f"Its weights are {fit.quantization}."
    if fit.split is None:
        return
    plan = fit.plan
    if plan and plan.tables > 1:
        yield f"The cache has {plan.blocks:,} blocks of {format_bytes(plan.block_bytes)}."
    elif plan and plan.blocks:
        yield f"The cache holds {format_count(plan.capacity_tokens, 'token')}."
    if fit.kv_bytes_per_token:
        precision = "FP8, with its scales" if fit.kv_dtype else _precision(fit.dtype)
        yield f"A token takes {format_bytes(fit.kv_bytes_per_token)} in {precision}."
    else:
        yield "This model has no attention, so no KV cache."
    if fit.longest_request:
        yield from _longest_request_sentences(fit.longest_request)
    if fit.keeps_behind_windows:
        yield "With the static cache or a draft model, nothing behind a window is freed."
    if plan and plan.state_bytes:
        yield (
            f"A request's state takes {format_bytes(plan.state_bytes_per_slot)} at any length, "
            f"and the batch holds {format_count(plan.max_batch, 'request')}."
        )
    if fit.split.ranks > 1:
        yield f"Each of the {fit.split.ranks} ranks holds up to {_rank_memory(fit.split)}."
    if fit.image_tokens:
        yield f"Images add about {format_count(fit.image_tokens, 'token')} to each prompt."
    if fit.leaves_out_drafter:
        yield (
            "Speculation takes more, which is left out here: cache blocks for drafts, and "
            "any draft model or Medusa heads."
        )


def _longest_request_sentences(cost: RequestCost) -> Iterator[str]:
    held, peak, unfreed = map(
        format_bytes, (cost.kv_bytes, cost.peak_kv_bytes, cost.unfreed_kv_bytes)
    )
    yield f"The longest request, of {format_count(cost.tokens, 'token')}, holds up to {peak}."
    if cost.kv_bytes < cost.unfreed_kv_bytes:
        yield f"While it decodes it holds {held}, where keeping every token would take {unfreed}."


def held_by_layer(cost: RequestCost) -> list[tuple[str, str]]:
    parts = [(describe_group(each.group), each.held_bytes) for each in cost.groups]
    parts += [("Recurrent state", cost.state_bytes)] if cost.state_bytes else []
    return [(name, format_bytes(size)) for name, size in parts]


def smallest_splits_title(fit: Prediction) -> str:
    return f"The smallest split that fits, in {_precision(fit.smallest_splits[0].dtype)}:"


def smallest_split_line(smallest: SmallestSplit) -> str:
    gpus, split = f"With {format_bytes(smallest.card_bytes)} free on a GPU", smallest.split
    if split is None:
        return f"{gpus}: none."
    if split.ranks == 1:
        return f"{gpus}: one GPU is enough."
    sizes = {"tp": split.tp, "pp": split.pp, "ep": split.ep}
    settings = ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
    return f"{gpus}: {split.ranks} GPUs ({settings}), each with up to {_rank_memory(split)}."


def _rank_memory(split: Split) -> str:
    cache = f" and {format_bytes(split.rank_kv_bytes)} of cache" if split.rank_kv_bytes else ""
    return f"{format_bytes(split.rank_weight_bytes)} of weights{cache}"


def too_long_line(preview: Preview) -> str | None:
    """What happens to the requests that do not fit, if there are some and the run goes ahead."""
    fit = preview.fit
    if not (fit and fit.plan and fit.too_long and fit.fits):
        return None
    which = f"{fit.too_long:,} of {format_count(preview.requests, 'request')}"
    if preview.clip:
        return f"{which} will be clipped, because {fit.plan.limit}."
    return f"{which} will be rejected, because {fit.plan.limit}. Turn on clip to shorten them."


def cut_short_line(preview: Preview) -> str | None:
    """A warning, if some answers have less room than they may want and the run goes ahead."""
    fit = preview.fit
    if not (fit and fit.plan and fit.cut_short_at and fit.fits):
        return None
    which = f"{fit.cut_short:,} of {preview.requests:,} answers"
    least, most = fit.cut_short_at
    span = f"{least:,} to " * (least < most) + format_count(most, "token")
    return (
        f"{which if preview.requests > 1 else 'The answer'} may be cut short at "
        f"{'about ' * (not preview.exact)}{span}, because {fit.plan.limit}."
    )


def _precision(dtype: str) -> str:
    """Only a GPU's worker knows its default 16-bit type, and both take the same bytes."""
    return dtype if dtype == "float32" else "16 bits"
