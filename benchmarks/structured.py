"""Output tokens a second of 32 streams over HTTP, under a schema or penalties, against plain ones.

python benchmarks/structured.py [SHAPE ...] [--tokenizer FILE]    (the target is for a GPU)

The weights are random. The tokenizer is SmolLM3's, which has Llama 3's 128,256 tokens.
"""

import argparse
import asyncio
import json
import random
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import harness
from huggingface_hub import hf_hub_download
from serving import LENGTH, PROMPT_TOKENS, rate_over_http, serving

from stepscope.models.shapes import SHAPES
from stepscope.store import open_store

STREAMS, TARGET, END_OF_TURN = 32, 0.85, 128_012


def endless_list(**properties: Any) -> dict[str, Any]:
    """No answer can finish it, so every token needs a real mask."""
    record = {"type": "object", "properties": properties, "required": list(properties)}
    items = record | {"additionalProperties": False}
    return {"json_schema": {"type": "array", "minItems": 10_000, "items": items}}


COMMON = {
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["admin", "editor", "viewer"]},
    "active": {"type": "boolean"},
}
CASES = {
    "Plain": {},
    "A schema of records": endless_list(**COMMON, name={"type": "string"}),
    "With lengths and patterns": endless_list(
        **COMMON,
        name={"type": "string", "maxLength": 40},
        code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{4}$"},
        day={"type": "string", "format": "date"},
    ),
    "All three penalties": {
        "repetition_penalty": 1.1,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
    },
}


def measure(shape: str, tokenizer: str, folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(SHAPES[shape] | {"eos_token_id": END_OF_TURN}))
    shutil.copyfile(tokenizer, folder / "tokenizer.json")
    choices = random.Random(0).choices
    prompts = [choices(range(256), k=PROMPT_TOKENS) for _ in range(STREAMS)]
    sizes = f"--max-batch={STREAMS}", f"--max-length={LENGTH}", f"--kv-tokens={STREAMS * LENGTH}"
    rates: dict[str, list[float]] = {name: [] for name in CASES}
    with serving(f"--model={folder}", "--random-weights", *sizes) as server:
        for _ in range(1 + harness.REPEATS):  # in turns, and the first of each is a warm-up
            for name, settings in CASES.items():
                rates[name].append(asyncio.run(rate_over_http(server.port, prompts, **settings)))

    run, reader = open_store().run(server.run_id), open_store().reader(server.run_id)
    assert not reader.steps()["compiled"].any()
    print(f"{run.environment['device_name']}, {shape}, output tokens/s: median (range)")
    plain = statistics.median(rates["Plain"][1:])
    for name, (_, *own) in rates.items():
        median = statistics.median(own)
        print(f"{name}: {median:,.0f} ({min(own):,.0f}–{max(own):,.0f}), {median / plain:.1%}")
    masks = reader.masks_at(range(reader.step_count()))[["mask_ms", "waited_ms"]].mean()
    print("A step's masks: {:.2f} ms, of which the GPU waited {:.2f} ms".format(*masks))
    print(f"Target under a schema, on a GPU: {TARGET:.0%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["llama-3.1-8b", "llama-3.2-1b"])
    parser.add_argument("--tokenizer", help="A copy of SmolLM3's tokenizer.json.")
    args = parser.parse_args()
    tokenizer = args.tokenizer or hf_hub_download("HuggingFaceTB/SmolLM3-3B", "tokenizer.json")
    harness.use_scratch_home()
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            measure(shape, tokenizer, Path(folder))


if __name__ == "__main__":
    main()
