"""What each quantization costs a real model in quality, checked against transformers.

python benchmarks/quality.py [--model NAME] [--prompts N] [--max-tokens N]

The check rounds a transformers model's weights, or its keys and values, by the formats'
definitions, and takes the KL from its logits. It shares no arithmetic with the engine.
"""

import argparse
from typing import Any

import harness
import torch
from torch import Tensor
from torch.distributions import Categorical, kl_divergence
from transformers import AttentionInterface, AutoModelForCausalLM
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import stepscope
from stepscope.analysis.comparison.outputs.quality import kept_quality
from stepscope.analysis.comparison.outputs.quality_wording import (
    QUALITY_HEADS,
    quality_cells,
)
from stepscope.cli.commands.compare import measure_quality
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.experiments.sides import find_sides
from stepscope.store import open_store
from stepscope.workloads.sources.builtin_texts import QUESTIONS

FP8 = torch.float8_e4m3fn
FP8_MAX, INT4_MAX, INT4_GROUP = 448, 15, 128
VARIANTS = [{"quantize": "fp8"}, {"quantize": "int4"}, {"kv_dtype": "fp8"}]


def fp8_rows(weight: Tensor) -> Tensor:
    scales = weight.abs().amax(-1, keepdim=True) / FP8_MAX
    return (weight / scales).to(FP8).float() * scales


def int4_groups(weight: Tensor) -> Tensor:
    def rounded(group: Tensor) -> Tensor:
        low, high = group.aminmax(dim=1, keepdim=True)
        scale = (high.clamp(min=0) - low.clamp(max=0)) / INT4_MAX
        zero = (-low.clamp(max=0) / scale).round()
        return (((group / scale).round() + zero).clamp(0, INT4_MAX) - zero) * scale

    return torch.cat([rounded(group) for group in weight.split(INT4_GROUP, 1)], 1)


def fp8_kv_attention(module: Any, query: Tensor, *inputs: Tensor, **options: Any) -> Any:
    def rounded(heads: Tensor) -> Tensor:
        scales = (heads.abs().amax(-1, keepdim=True) / FP8_MAX).log2().ceil().exp2()
        return (heads / scales).to(FP8).float() * scales

    key, value, mask = inputs
    return sdpa_attention_forward(module, query, rounded(key), rounded(value), mask, **options)


@torch.inference_mode()
def predictions(name: str, run_id: str, quantize: str = "", kv_dtype: str = "") -> Categorical:
    """transformers' distribution for each token of the run's answers."""
    attention = "fp8_kv" if kv_dtype else "sdpa"
    model = AutoModelForCausalLM.from_pretrained(
        name, attn_implementation=attention, dtype=torch.float32
    )
    for layer in model.model.layers.modules() if quantize else ():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_({"fp8": fp8_rows, "int4": int4_groups}[quantize](layer.weight))
    reader, logits = open_store().reader(run_id), []
    for row in reader.requests():
        tokens = torch.tensor([row.prompt_token_ids + reader.token_ids(row.request)])
        logits.append(model(tokens).logits[0, len(row.prompt_token_ids) - 1 : -1])
    return Categorical(logits=torch.cat(logits).double())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=FIRST_RUN_MODEL)
    parser.add_argument("--prompts", type=int, default=12)
    parser.add_argument("--max-tokens", type=int, default=64)
    args = parser.parse_args()
    harness.use_scratch_home()
    AttentionInterface.register("fp8_kv", fp8_kv_attention)
    config = stepscope.RunConfig(model=args.model, prompts=QUESTIONS[: args.prompts], device="cpu")
    baseline = stepscope.run(config.changed(max_tokens=args.max_tokens))
    expected = predictions(args.model, baseline.id)
    print(f"{args.model}@{baseline.setup.revision}: {len(expected.logits):,} tokens\n")
    titles = ["Setting", *QUALITY_HEADS, "Mean KL in transformers"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|")
    for variant in VARIANTS:
        # Only its set-up is scored, so it need not answer.
        other = stepscope.run(config.changed(limit=1, max_tokens=1, **variant))
        sides = find_sides(open_store(), [baseline.id, other.id])
        measure_quality(sides)
        (quality,) = kept_quality(open_store(), sides)
        assert quality.tokens == len(expected.logits), "The answers exceed what a scoring takes."
        direct = kl_divergence(expected, predictions(args.model, baseline.id, **variant)).mean()
        label = ", ".join(f"{name}={value}" for name, value in variant.items())
        check = f"{direct:.3g} ({direct / quality.kl_mean - 1:+.3%})"
        print(f"| {' | '.join([label, *quality_cells(quality), check])} |", flush=True)


if __name__ == "__main__":
    main()
