"""Remakes tests/imports/data: each tool's result files for `stepscope serve` on loopback.

python benchmarks/import_samples.py NAME=COMMAND ...    (such as guidellm=PATH/TO/guidellm)

The names are those in TOOLS. Failed requests come from prompts that are too long for the server.
"""

import gzip
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import harness
from serving import serving

from stepscope.config.groups import FIRST_RUN_MODEL as MODEL
from stepscope.models.loading import hub

DATA = Path(__file__).parents[1] / "tests/imports/data"
KEY = "sample-key-0123"
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "NO_PROXY": "127.0.0.1",
}


def vllm(url: str) -> Iterator[str]:
    common = (
        f"bench serve --base-url {url} --model {MODEL} --dataset-name random --num-prompts 6 "
        "--random-output-len 8 --random-range-ratio 0.5 --temperature 0 --disable-tqdm "
        "--save-result --random-input-len"
    )
    yield (
        f"{common} 16 --result-filename detailed.json --save-detailed --request-rate 4 "
        "--burstiness 2 --percentile-metrics ttft,tpot,itl,e2el --metric-percentiles 50,90,99"
    )
    yield f"{common} 96 --result-filename failures.json --save-detailed --max-concurrency 2"
    chat = "--backend openai-chat --endpoint /v1/chat/completions"
    yield f"{common} 16 --result-filename chat.json --save-detailed {chat} --label chat"
    for streams in (1, 3):
        yield (
            f"{common} 16 --result-filename appended.json --append-result "
            f"--max-concurrency {streams} --metadata tp=1 api_key={KEY}"
        )


def guidellm(url: str) -> Iterator[str]:
    common = (
        f"run --disable-console --backend kind=openai_http,target={url},api_key={KEY} "
        f"--tokenizer kind=huggingface_auto,model={MODEL} --output kind=json,path={{}} "
        "--data kind=synthetic_text,output_tokens=8,output_tokens_stdev=2,prompt_tokens="
    )
    six, two_streams = "--constraint kind=max_requests,count=6", "kind=concurrent,streams=2"
    yield (
        f"{common.format('two.json')}16 {six} --profile kind=concurrent "
        "--override profile.streams 1,3"
    )
    yield (
        f"{common.format('failures.json')}70,prompt_tokens_stdev=30 {six} "
        "--profile kind=poisson,rate=2"
    )
    yield (
        f"{common.format('timed.json')}16 --profile {two_streams},warmup=0.3 "
        "--constraint kind=max_duration,seconds=5 --metrics kind=generative,sample_size=0"
    )


def aiperf(url: str) -> Iterator[str]:
    common = (
        f"profile --url {url} --model {MODEL} --api-key {KEY} --request-count 6 --random-seed 1 "
        "--osl 8 --osl-stddev 2 --extra-inputs ignore_eos:true --ui none --workers-max 1 "
        "--record-processors 1 --no-gpu-telemetry --no-server-metrics --artifact-dir "
    )
    yield (
        f"{common}detailed --streaming --isl 16 --concurrency 2 --warmup-request-count 1 "
        "--use-server-token-count"
    )
    yield f"{common}failures --streaming --isl 80 --isl-stddev 30 --request-rate 2"
    yield f"{common}unstreamed --isl 16 --concurrency 1"


def earlier_guidellm(url: str) -> Iterator[str]:
    yield (
        f"benchmark run --target {url} --processor {MODEL} --rate-type concurrent --rate 2 "
        "--data prompt_tokens=75,prompt_tokens_stdev=30,output_tokens=8 --max-requests 8 "
        "--disable-progress --output-path benchmarks.json"
    )


def earlier_aiperf(url: str) -> Iterator[str]:
    detailed, failures, _ = aiperf(url)
    yield f"{detailed} --endpoint-type completions"
    yield f"{failures} --extra-inputs max_completion_tokens:1000"  # so that all fail


TOOLS = {
    "vllm": vllm,
    "guidellm": guidellm,
    "guidellm-0.3": earlier_guidellm,
    "guidellm-0.5": earlier_guidellm,
    "aiperf": aiperf,
    "aiperf-0.6": earlier_aiperf,
}


def tokenizer_cache(folder: Path) -> Path:
    """A cache of its own: offline, AIPerf refuses one that is known to lack some of the files."""
    snapshot = hub.fetch_description(MODEL)
    repository = folder / snapshot.parents[1].name
    copy = repository / "snapshots" / snapshot.name
    shutil.copytree(snapshot, copy, ignore=shutil.ignore_patterns("*.safetensors"))
    shutil.copytree(snapshot.parents[1] / "refs", repository / "refs")
    return folder


def keep(folder: Path) -> None:
    """Packed, and without this machine's platform and the paths in tracebacks."""
    for path in folder.rglob("*.json*"):
        if not path.name.startswith((".", "inputs")):
            text = path.read_text().replace(str(folder), ".").replace(platform.platform(), "Linux")
            text = re.sub(r'(?<=File \\")/[^"]*/', "", text)
            target = DATA / f"{path.relative_to(folder.parent)}.gz"
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(gzip.compress(text.encode(), mtime=0))


def main(programs: dict[str, str]) -> None:
    harness.use_scratch_home()
    with (
        serving("--model", MODEL, "--max-length", "112", "--max-batch", "4") as server,
        tempfile.TemporaryDirectory() as scratch,
    ):
        variables = os.environ | OFFLINE | {"HF_HUB_CACHE": tokenizer_cache(Path(scratch, "hub"))}
        for name, program in programs.items():
            (folder := Path(scratch, name)).mkdir()
            for arguments in TOOLS[name](f"http://127.0.0.1:{server.port}"):
                command = shlex.split(f"{program} {arguments}")
                subprocess.run(command, check=True, cwd=folder, env=variables)
            keep(folder)


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
