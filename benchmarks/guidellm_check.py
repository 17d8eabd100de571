"""GuideLLM's token counts and median latencies for a server on loopback, against its record.

python benchmarks/guidellm_check.py PATH/TO/guidellm [MODEL]    (exit status 1 if they disagree)
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import harness
from serving import serving

from stepscope.analysis.latency.metrics import request_latencies
from stepscope.config.groups import FIRST_RUN_MODEL
from stepscope.models.loading import hub
from stepscope.store import open_store

REQUESTS, STREAMS, PROMPT_TOKENS, OUTPUT_TOKENS = 24, 4, 64, 32
TOLERATED_FRACTION, TOLERATED_MS = 0.10, 5.0
# Our name, GuideLLM's, and what makes milliseconds of that. Its "time per output token" is E2E / n.
LATENCIES = (
    ("ttft_ms", "time_to_first_token_ms", 1),
    ("tpot_ms", "inter_token_latency_ms", 1),
    ("e2e_ms", "request_latency", 1000),
)


def run_guidellm(program: str, model: str, port: int) -> list[dict]:
    """Its successful requests. It reads the tokenizer from disk, and calls only our server."""
    report = open_store().home / "guidellm.json"
    options = {
        "backend": f"kind=openai_http,target=http://127.0.0.1:{port}",
        "tokenizer": f"kind=huggingface_auto,model={hub.fetch_description(model)}",
        "data": f"kind=synthetic_text,prompt_tokens={PROMPT_TOKENS},output_tokens={OUTPUT_TOKENS}",
        "profile": f"kind=concurrent,streams={STREAMS}",
        "constraint": f"kind=max_requests,count={REQUESTS}",
        "output": f"kind=json,path={report}",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
    command = [Path(program).absolute(), "run", "--disable-console", *flags]
    subprocess.run(command, check=True, cwd=report.parent, env=os.environ | offline)
    return json.loads(report.read_text())["benchmarks"][0]["requests"]["successful"]


def main(program: str, model: str = FIRST_RUN_MODEL) -> bool:
    harness.use_scratch_home()
    with serving("--model", model, "--max-batch", str(STREAMS)) as server:
        theirs = run_guidellm(program, model, server.port)
    ours = request_latencies(open_store().reader(server.run_id))

    rows = [("requests", len(theirs), len(ours), len(theirs) == len(ours) == REQUESTS)]
    for name in ("prompt_tokens", "output_tokens"):
        counts = sorted(request[name] for request in theirs)
        rows.append((name, sum(counts), ours[name].sum(), counts == sorted(ours[name])))
    for name, their_name, to_ms in LATENCIES:
        their_ms = to_ms * statistics.median(request[their_name] for request in theirs)
        our_ms = ours[name].median()
        near = abs(their_ms - our_ms) <= max(TOLERATED_FRACTION * our_ms, TOLERATED_MS)
        rows.append((f"median {name}", round(their_ms, 1), round(our_ms, 1), near))
    return harness.print_agreement("GuideLLM", "Stepscope", rows)


if __name__ == "__main__":
    sys.exit(0 if main(*sys.argv[1:]) else 1)
