"""The batch that vLLM or SGLang names in the label of a step."""

import re

from stepscope.analysis.traces.records import Batch

COUNT = r"(\d{1,18})"
# execute_context_2(900)_generation_3(3), or in detail execute_903_context_2(sq900sk…)_generation_…
VLLM_GROUP = rf"{COUNT}\((?:sq)?{COUNT}(?:sk\w+)?\)"
VLLM_LABEL = re.compile(rf"execute_(?:\d+_)?context_{VLLM_GROUP}_generation_{VLLM_GROUP}")
OLD_VLLM_LABEL = re.compile(rf"execute_new_{COUNT}_cached_{COUNT}")
# step[DECODE bs=32] or step[EXTEND bs=2 toks=900], perhaps with more fields.
SGLANG_LABEL = re.compile(rf"step\[(\w+) bs={COUNT}(?: toks={COUNT})?(?: [^\]]*)?\]")


def named_batch(label: str) -> Batch | None:
    if match := VLLM_LABEL.fullmatch(label):
        prefills, prefill_tokens, decodes, decode_tokens = map(int, match.groups())
        phases = [phase for phase, count in [("prefill", prefills), ("decode", decodes)] if count]
        phase = "mixed" if len(phases) > 1 else next(iter(phases), None)
        return Batch(phase, prefills + decodes, prefill_tokens + decode_tokens)
    if match := OLD_VLLM_LABEL.fullmatch(label):
        # A cached request may be decoding, or part way through a chunked prefill.
        return Batch(None, int(match[1]) + int(match[2]), None)
    if match := SGLANG_LABEL.fullmatch(label):
        mode, requests, tokens = match.groups()
        phase = "prefill" if mode == "EXTEND" else mode.lower()
        return Batch(phase, int(requests), int(tokens) if tokens else None)
    return None
