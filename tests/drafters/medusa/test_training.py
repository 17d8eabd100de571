import json
import shlex
import signal

import pytest
import torch

from engine_runs import random_prompts, run_engine, transformers_model
from medusa_heads import drafted_trees
from stepscope.cli import main
from stepscope.drafters.medusa.training.examples import NO_TARGET, Examples, split_examples
from stepscope.drafters.medusa.training.fitting import fit_heads
from stepscope.drafters.medusa.training.output import save_folder
from stepscope.drafters.medusa.training.settings import (
    Recipe,
    TrainingSettings,
    answering_config,
    default_prompts,
)
from stepscope.drafters.medusa.training.transcripts import Transcript
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.worker.in_process import run_here
from stepscope.worker.jobs.training import TrainingJob
from stepscope.worker.submit import submit_training
from stepscope_storage.errors import StoreError
from tiny_models import save_tiny_model

PROMPTS = random_prompts(*[6] * 24)
GENERATING = {"max_tokens": 24, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It looks back only a little, so that heads can learn what follows a state."""
    folder = tmp_path_factory.mktemp("model")
    return save_tiny_model(folder, "mistral", sliding_window=3, std=0.05, tie_word_embeddings=False)


def train(model, output, *flags):
    requests = json.dumps([{"prompt_token_ids": prompt} for prompt in PROMPTS])
    generating = ["--requests", requests, "--max-tokens", "24", "--ignore-eos", "--device", "cpu"]
    return main(
        ["train-medusa", "--model", str(model), "--output", str(output), *generating, *flags]
    )


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def transcripts(monkeypatch):
    """Filled with what a training learns from."""
    recorded = []

    def split(transcripts, *args):
        recorded.extend(transcripts)
        return split_examples(transcripts, *args)

    monkeypatch.setattr("stepscope.drafters.medusa.training.train.split_examples", split)
    return recorded


def test_trained_heads_do_in_the_engine_what_was_estimated(model, tmp_path, capsys, transcripts):
    heads = tmp_path / "new" / "heads"
    recipe = ["--epochs", "30", "--learning-rate", "0.03", "--drafts", "40"]
    assert train(model, heads, *recipe, "--json") == 0
    report = json.loads(capsys.readouterr().out)
    assert names_in(heads) == ["config.json", "medusa_lm_head.safetensors"]
    assert names_in(heads.parent) == ["heads"]
    assert (report["training_prompts"], report["held_out_prompts"]) == (21, 3)
    assert report["losses"][-1][0] == 30
    assert report["losses"][-1][1] < report["losses"][0][1] / 2

    states = split_examples(transcripts, 3, seed=0)[1].states.split(24)
    held_out = [list(t.opening) for t in transcripts if any(map(t.states.equal, states))]
    facts = run_engine(model, held_out, speculate="medusa", medusa_heads=heads, **GENERATING)
    assert facts.outputs == run_engine(model, held_out, **GENERATING).outputs
    accepted = sum(step.accepted_tokens for step in facts.steps)
    measured = 1 + accepted / sum(step.decode_tokens for step in facts.steps)
    assert measured == pytest.approx(report["estimated_tokens_per_step"])
    assert measured > 1.3
    assert_paths_off_the_first_branch_leave_the_cache_right(model, heads)


def test_the_result_promises_no_speed_and_gives_a_command_that_measures_it(model, tmp_path, capsys):
    assert train(model, tmp_path / "heads", "--epochs", "1", "--drafts", "3") == 0
    out = capsys.readouterr().out
    assert "Speed was not measured" in out and "speed-up" not in out
    _, *words = shlex.split(out.partition("To measure their speed:")[2])
    assert main([*words, "--repeats=1", "--no-warmup", "--max-tokens=2", "--device=cpu"]) == 0
    assert {run.config["speculate"] for run in open_store().runs()} == {None, "medusa"}


def assert_paths_off_the_first_branch_leave_the_cache_right(model, heads):
    prompts, settings = random_prompts(*[5] * 8, seed=1), GENERATING | {"block_size": 4}
    plain = run_engine(model, prompts, **settings)
    facts = run_engine(model, prompts, speculate="medusa", medusa_heads=heads, **settings)
    assert facts.outputs == plain.outputs
    trees = [nodes for request in facts.ends for _, nodes in drafted_trees(facts, request)]
    paths = [[node for node, (*_, taken) in enumerate(nodes) if taken] for nodes in trees]
    assert any(len(path) > 2 and path[1] > 1 for path in paths)


@torch.no_grad()
def expected_states(model, transcript):
    tokens = torch.tensor([[*transcript.opening, *transcript.tokens[:-1]]])
    return transformers_model(model).model(tokens).last_hidden_state[0, -len(transcript.tokens) :]


def test_states_are_transformers_even_after_preemptions(model, tmp_path, capsys, transcripts):
    tight = ["--kv-tokens", "256", "--block-size", "4", "--step-tokens", "32"]
    assert train(model, tmp_path / "heads", "--epochs", "1", *tight) == 0
    assert "--speculate medusa --medusa-heads" in capsys.readouterr().out
    assert [list(each.opening) for each in transcripts] == PROMPTS
    for each in transcripts:
        assert (each.states - expected_states(model, each)).abs().max() < 1e-3


def test_head_k_learns_the_token_k_plus_one_after_the_next_and_no_prompt_is_on_both_sides():
    repeated = [Transcript((n % 2,), [n % 2, 11, 12], torch.zeros(3, 1)) for n in range(6)]
    training, held_out = split_examples(repeated, heads=2, seed=0)
    assert training.lengths == held_out.lengths == [3, 3, 3]
    assert training.prompts == held_out.prompts == 1
    assert training.targets[:3].tolist() == [[11, 12], [12, NO_TARGET], [NO_TARGET] * 2]


def test_a_single_batch_teaches_something():
    examples = Examples(torch.eye(2), torch.tensor([[1], [0]]), [2], 1)
    heads = fit_heads(examples, torch.eye(2), Recipe(heads=1, epochs=1), 0, lambda *_: None)
    assert heads.weights.any()


def test_the_default_prompts_need_no_workload(model, tmp_path):
    assert len(set(default_prompts())) == len(default_prompts()) > 200
    flags = ["--model", str(model), "--limit", "8", "--max-tokens", "8", "--ignore-eos"]
    assert main(["train-medusa", "--output", str(tmp_path / "heads"), *flags]) == 0
    (training,) = open_store().trainings.all()
    assert (training.job.status, training.result["training_tokens"]) == ("finished", 7 * 8)

    assert open_store().runs() == []
    with pytest.raises(StoreError, match="is a training, not a run"):
        open_store().run(training.job.id)
    open_store().delete(training.job.id)
    assert open_store().trainings.all() == []


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--limit", "1"], "needs two different prompts"),
        (["--max-tokens", "3"], "outputs of 4 tokens or more"),
        (["--random-weights"], "nothing from random weights"),
        (["--prefill-only"], "prefill_only gives none"),
        (["--heads", "0"], "heads cannot be '0'"),
        (["--max-tokens", "10000000000"], "Lower limit or max_tokens"),
        (["--output", ""], "output is empty"),
    ],
)
def test_bad_input_is_refused_and_saves_nothing(model, tmp_path, capsys, flags, cause):
    assert train(model, tmp_path / "heads", *flags) == 2
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "heads").exists()


def test_no_file_is_overwritten(model, tmp_path, capsys):
    folder = tmp_path / "mine"
    folder.mkdir()
    (folder / "config.json").write_text("mine")
    for output in (folder, folder / "config.json", folder / "config.json" / "heads"):
        assert train(model, output) == 2
        assert "Choose another output" in capsys.readouterr().err
    assert open_store().trainings.all() == []
    with pytest.raises(InputError, match="Cannot save heads"):  # files that came during training
        save_folder(folder, {"config.json": b"new"})
    assert (folder / "config.json").read_text() == "mine"
    assert names_in(tmp_path) == ["home", "mine"]


def test_two_trainings_cannot_wait_for_one_folder(model, tmp_path):
    job = answering_config({"model": model}), TrainingSettings(output=tmp_path / "heads")
    first = submit_training(*job)
    with pytest.raises(InputError, match="Another training will save"):
        submit_training(*job)
    open_store().queue.cancel(first)
    assert run_here(first, "anyone").error is None
    submit_training(*job)


@pytest.mark.parametrize("stage", ["Answering", "Training", "Measuring"])
def test_ctrl_c_cancels_and_saves_nothing(model, tmp_path, monkeypatch, stage):
    def report(self, now, fraction=None):
        if now.startswith(stage) and not self.cancelled():
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(TrainingJob, "report", report)
    assert train(model, tmp_path / "heads", "--limit", "4") == 130
    assert [each.job.status for each in open_store().trainings.all()] == ["cancelled"]
    assert names_in(tmp_path) == ["home"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_heads_train_and_draft_on_a_gpu(model, tmp_path, dtype):
    heads, gpu = tmp_path / "heads", {"device": "cuda", "dtype": dtype}
    assert train(model, heads, "--epochs", "30", "--device", "cuda", "--dtype", dtype) == 0
    facts = run_engine(model, PROMPTS, speculate="medusa", medusa_heads=heads, **gpu, **GENERATING)
    assert facts.setup.graphs
    assert not any(step.compiled for step in facts.steps)
    assert sum(step.accepted_tokens for step in facts.steps) > len(PROMPTS)
    if dtype == "float32":
        assert facts.outputs == run_engine(model, PROMPTS, **GENERATING).outputs
