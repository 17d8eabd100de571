"""Records a small data folder in today's formats, for later versions' tests to open.

python tests/support/keep_data_folder.py
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

from stepscope import RunConfig, run
from stepscope.analysis.report import run_report
from stepscope.cli import main
from stepscope.store import open_store
from stepscope.worker.submit import submit
from stepscope_storage.database import CATALOG, RUN_FILE

KEPT = Path(__file__).parents[1] / "storage" / "data"


def facts(store):
    """What must read the same for ever, in JSON's types."""
    reports = [run_report(store, each.id) for each in store.runs()]
    return [
        {
            "labels": [each.id, each.status, each.error, each.name, each.notes, each.tags],
            "settings": [each.config.cache, each.config.speculate, each.config.max_tokens],
            "steps": store.reader(each.id).steps()[["step_ms", "kv_filled_tokens"]].values.tolist(),
            "figures": [each.summary.output_tokens_per_s, each.summary.tokens_per_step],
            "requests": [[r.prompt, r.token_ids, r.text, r.logprobs] for r in each.requests],
        }
        for each in reports
    ]


def record_runs(model):
    common = {"model": model, "device": "cpu", "max_tokens": 6, "ignore_eos": True}
    first = run(RunConfig(**common, prompts=["Żółw", "x" * 99], kv_tokens=64, logprobs=2, tag="a"))
    open_store().edit_labels(first.id, notes="One request is rejected.")
    run(RunConfig(**common, prompts="abab", speculate="lookahead", name="Drafted"))
    flags = ["--model", model, "--device", "cpu", "--max-tokens", "2", "--no-warmup"]
    assert main(["sweep", "Hi", *flags, "--vary", "cache=static,dynamic", "--repeats", "1"]) == 0
    submit(RunConfig(**common, prompts="Still queued"))


if __name__ == "__main__":
    from tiny_models import save_tiny_model

    name = f"{CATALOG.revisions[-1]}-{RUN_FILE.revisions[-1]}"
    if (KEPT / f"{name}.zip").exists():
        raise SystemExit(f"{name} is kept already, and must stay as it is.")
    with tempfile.TemporaryDirectory() as scratch:
        home = os.environ["STEPSCOPE_HOME"] = f"{scratch}/home"
        record_runs(str(save_tiny_model(f"{scratch}/tiny")))
        Path(home, "facts.json").write_text(json.dumps(facts(open_store())))
        print(shutil.make_archive(str(KEPT / name), "zip", home))
