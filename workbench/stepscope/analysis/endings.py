"""Why a request's answer ended, in one sentence for the page and the terminal."""

from stepscope.formatting import format_count
from stepscope_storage.run_file.rows import FinishReason, LengthLimit, RequestEnd, RequestRow

_REASONS: dict[FinishReason, str] = {
    "eos": "The model ended its answer",
    "stop": "Reached a stop string",
    "length": "Reached a length limit",  # release 0.1 did not record which
    "cancelled": "Cancelled",
}
_ASKED_FOR: dict[LengthLimit | None, str] = {
    "max_tokens": "Reached max_tokens",
    "output_length": "Reached the length that the workload sets",
}
IMPOSED_LIMITS: dict[LengthLimit | None, tuple[str, str]] = {
    "cache": ("all that the cache holds", "Use a larger cache"),
    "max_length": ("the run's max_length", "Raise it"),
    "model": ("the model's limit", "Shorten the prompt"),
}


def ending_sentence(request: RequestRow, end: RequestEnd) -> str:
    """For a request that was rejected or failed, it is the error."""
    if end.error:
        return end.error
    if end.only_scored:
        return "Scored the prompt, and generated nothing."
    limit, length = length_limit(request, end), format_count(end.output_tokens, "token")
    asked = request.settings.get("max_tokens") or 0
    was_to_go_on = end.finish_reason == "eos" and request.settings.get("ignore_eos")
    if (was_to_go_on or end.finish_reason == "length") and end.output_tokens < asked:
        return f"The server ended it after {length}, of the {asked:,} that were asked for."
    if limit in IMPOSED_LIMITS:
        bound, remedy = IMPOSED_LIMITS[limit]
        total = len(request.prompt_token_ids) + end.output_tokens
        return f"Cut short after {length}: with the prompt that is {total:,}, {bound}. {remedy}."
    if end.finish_reason == "stop" and request.settings.get("stop_token_ids"):
        what = "stop string or token" if request.settings.get("stop") else "stop token"
        return f"Reached a {what} after {length}."
    reason = _ASKED_FOR.get(limit) or _REASONS.get(end.finish_reason, "Ended")
    return f"{reason} after {length}."


def length_limit(request: RequestRow, end: RequestEnd) -> LengthLimit | None:
    """The limit that ended the answer. None if none did, or if the record does not say."""
    reached = end.finish_reason == "length" and not request.settings.get("prefill_only")
    limit: LengthLimit | None = request.settings.get("length_limit")
    return limit if reached else None


def was_cut_short(request: RequestRow, end: RequestEnd) -> bool:
    """Whether the answer ended at a limit that the request did not ask for."""
    return length_limit(request, end) in IMPOSED_LIMITS
