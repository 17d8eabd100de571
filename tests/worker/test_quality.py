"""Quality, through the commands and the real engine."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM

import stepscope
from direct_quality import direct_quality
from recorded_runs import record_run
from stepscope.cli import main
from stepscope.errors import InputError
from stepscope.experiments import control
from stepscope.experiments.quantization import quantized_against_plain, start_with_quality
from stepscope.experiments.scoring import submit_scorings
from stepscope.store import open_store
from stepscope.worker.in_process import run_here
from stepscope.worker.quality import answers
from stepscope_storage.errors import StoreError
from tiny_models import save_tiny_model

pytestmark = pytest.mark.slow

# One answer straddles the edge of a step of the scoring, and one lies wholly beyond it.
PROMPTS = ["Hi", "x" * 230, "Why? " * 70]


def run(model, **settings):
    values = {"prompts": PROMPTS, "max_tokens": 12, "ignore_eos": True, "device": "cpu"}
    return stepscope.run(stepscope.RunConfig(model=model, **values | settings)).id


def quality(capsys, *run_ids):
    assert main(["compare", *run_ids, "--quality", "--json"]) == 0
    return json.loads(capsys.readouterr().out)["quality"]


def refusal(capsys, *run_ids):
    assert main(["compare", *run_ids, "--quality"]) == 2
    return capsys.readouterr().err


def work_off_the_queue():
    store = open_store()
    with store.owners.hold() as owner:
        for job_id in store.queue.waiting():
            assert run_here(job_id, owner).error is None


def test_the_figures_agree_with_transformers(tiny_model, tmp_path, capsys):
    other_model = save_tiny_model(tmp_path / "other", std=0.16)
    baseline = run(tiny_model, temperature=1)
    found = quality(capsys, baseline, run(other_model, prompts=["Its own prompts do not count"]))
    reader = open_store().reader(baseline)
    pairs = [(row.prompt_token_ids, reader.token_ids(row.request)) for row in reader.requests()]
    models = map(AutoModelForCausalLM.from_pretrained, (tiny_model, other_model))
    expected = direct_quality(*models, pairs)
    assert expected["kl_mean"] > 0.01 and 0 < expected["top1_agreement"] < 1
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)
    moved = [each["kl"] for each in found["moved_most"]]
    assert moved == sorted(moved, reverse=True) and moved[0] >= found["kl_p99"] >= moved[1]


@pytest.mark.parametrize(
    "setting", [{"dtype": "bfloat16"}, {"quantize": "fp8"}, {"kv_dtype": "fp8"}], ids=str
)
def test_each_side_has_its_own_set_up(setting, tiny_model, capsys):
    assert 1e-6 < quality(capsys, run(tiny_model), run(tiny_model, **setting))["kl_mean"] < 0.5


def test_the_same_set_up_does_not_move(tiny_model, capsys):
    found = quality(capsys, run(tiny_model), run(tiny_model, max_batch=1))
    figures = "kl_p99", "top1_agreement", "perplexity_ratio", "moved_most"
    assert [found[name] for name in figures] == [0, 1, 1, []]


def test_a_result_is_kept_out_of_the_history_until_its_run_goes(tiny_model, tmp_path, capsys):
    store, model = open_store(), shutil.copytree(tiny_model, tmp_path / "model")
    run_ids = run(model), run(model, dtype="bfloat16")
    first = quality(capsys, *run_ids)
    shutil.rmtree(model)
    assert quality(capsys, *run_ids) == first
    assert {each.id for each in store.runs()} == set(run_ids)
    assert main(["compare", *run_ids]) == 0
    assert repr(first["moved_most"][0]["context"]) in capsys.readouterr().out
    assert main(["report", *run_ids, "--output", str(report := tmp_path / "report.html")]) == 0
    assert "36 tokens of 3 answers" in report.read_text()
    store.delete(run_ids[1])
    assert store.scorings.involving(run_ids) == []
    assert b"moved_most" not in (store.home / "catalog.db").read_bytes()


def test_a_pair_is_queued_once_and_again_after_a_cancel():
    store = open_store()
    runs = [store.run(record_run()), store.run(record_run())]
    (first,) = submit_scorings(store, runs)
    assert submit_scorings(store, runs) == store.queue.waiting() == [first]
    store.queue.cancel(first)
    assert submit_scorings(store, runs) == store.queue.waiting() != [first]
    with store.owners.hold() as owner:
        store.queue.claim(owner)
        with pytest.raises(StoreError, match="is being measured"):
            store.delete(runs[0].id)


def test_answers_are_spread_over_the_run_and_share_the_limit(monkeypatch):
    monkeypatch.setattr(answers, "MAX_ANSWERS", 3)
    outputs = [[1] * length for length in (30, 9, 2, 9, 30, 9)]
    reader = open_store().reader(record_run([5] * 6, outputs=outputs))
    chosen = answers.choose_answers(reader, vocab_size=answers.MAX_LOGITS // 22)
    assert [(each.request, len(each.tokens)) for each in chosen] == [(0, 10), (2, 2), (4, 10)]


def test_what_cannot_be_compared_is_refused(tiny_model, tmp_path, capsys):
    baseline = run(tiny_model)
    wider = save_tiny_model(tmp_path / "wider", vocab_size=300)
    assert "vocabularies of 258 and 300 tokens" in refusal(capsys, baseline, run(wider))
    renamed = shutil.copytree(tiny_model, tmp_path / "renamed")
    for file in renamed.glob("tokenizer*.json"):
        file.write_text(file.read_text().replace("<s>", "<bos>"))
    assert "different tokenizers" in refusal(capsys, baseline, run(renamed))
    short = save_tiny_model(tmp_path / "short", max_position_embeddings=64)
    assert "too long for the model" in refusal(capsys, baseline, run(short))
    assert "no answers" in refusal(capsys, run(tiny_model, prefill_only=True), baseline)
    assert "had images" in refusal(capsys, baseline, record_run(image="cat.png"))
    private = open_store().run(baseline)._replace(config={"private": True})
    with pytest.raises(InputError, match="is private"):
        submit_scorings(open_store(), [private, private])


def test_random_weights_withhold_quality(capsys):
    assert (
        main(["compare", record_run(random_weights=True), record_run(), "--quality", "--json"]) == 0
    )
    printed = capsys.readouterr()
    assert json.loads(printed.out)["quality"] is None
    assert "withheld on random weights" in printed.err


def test_the_experiment_scores_every_combination(tiny_model, capsys):
    settings = {"model": str(tiny_model), "prompts": ["Hi"], "max_tokens": 4, "quantize": "int4"}
    plan = quantized_against_plain(settings).changed(repeats=1, warmup=False)
    experiment_id = start_with_quality(open_store(), plan)
    work_off_the_queue()
    assert main(["experiments", experiment_id, "--json"]) == 0
    baseline, *others = json.loads(capsys.readouterr().out)["comparison"]["sides"]
    assert baseline["label"] == "kv_dtype=default, quantize=none"
    assert len({side["quality"]["kl_mean"] for side in others}) == 5


def test_cancelling_the_experiment_cancels_its_scorings(tiny_model):
    store, plan = open_store(), quantized_against_plain({"model": tiny_model, "prompts": ["Hi"]})
    control.cancel(store, start_with_quality(store, plan))
    assert store.queue.waiting() == []


def test_the_experiment_varies_only_what_applies(tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "fp8")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic"}
    (model / "config.json").write_text(json.dumps(config))
    settings = {"prompts": ["Hi"], "random_weights": True}
    for name, varied in ((model, "kv_dtype"), ("recurrent-mini", "quantize")):
        assert list(quantized_against_plain(settings | {"model": name}).vary) == [varied]


def test_a_sweep_measures_quality(tiny_model, capsys):
    words = ["sweep", "Hi", "--model", str(tiny_model), "--max-tokens", "4", "--repeats", "1"]
    assert main([*words, "--no-warmup", "--vary", "dtype=float32,bfloat16", "--quality"]) == 0
    assert "Top-1 agreement" in capsys.readouterr().out
