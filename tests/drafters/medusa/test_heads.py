"""Every layout must draft what plain arithmetic on transformers' hidden states gives."""

import shutil
from fractions import Fraction

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from engine_runs import random_prompts, run_engine, transformers_model
from medusa_heads import (
    HIDDEN,
    VOCABULARY,
    drafted_trees,
    head_tensors,
    save_heads,
    save_trainer_heads,
)
from mock_hub import MODEL, files_of
from stepscope.errors import InputError

PROMPTS = random_prompts(9, 4)
CHOICES = [(0,), (1,), (0, 0), (0, 1), (1, 0), (0, 0, 0)]
ORIGINAL, VLLM = "{}.{}.linear", "blocks.{}.layers.{}"
OWN = list(torch.randn(3, VOCABULARY, HIDDEN, generator=torch.Generator().manual_seed(1)))
TOKEN_MAP = torch.arange(250, 10, -3)
TRAINER_FILE = "medusa_lm_head.safetensors"


def drafted(model, heads, **settings):
    settings = {"max_tokens": 10, "ignore_eos": True, "medusa_choices": CHOICES} | settings
    return run_engine(model, PROMPTS, speculate="medusa", medusa_heads=heads, **settings)


@torch.no_grad()
def assert_drafts(facts, model, tensors, layer, projections=None, tokens=None):
    reference = transformers_model(model)
    for request, prompt in enumerate(PROMPTS):
        trees = [each for each in drafted_trees(facts, request) if len(each[1]) == 1 + len(CHOICES)]
        assert len(trees) > 1
        for output, (_, *nodes) in trees:
            state = reference.model(torch.tensor([prompt + output[:-1]])).last_hidden_state[0, -1]
            for choice, (_, token, _) in zip(CHOICES, nodes, strict=True):
                head, x = len(choice) - 1, state
                for name in (layer.format(head, n) for n in range(2)):
                    if f"{name}.weight" in tensors:
                        bias = tensors.get(f"{name}.bias")
                        x = x + F.silu(F.linear(x, tensors[f"{name}.weight"], bias))
                logits = (projections[head] if projections else reference.lm_head.weight) @ x
                ids = torch.arange(VOCABULARY) if tokens is None else tokens
                assert token == ids[logits[ids].argsort(descending=True)[choice[-1]]]


def named(pattern, projections):
    return {pattern.format(head): each.clone() for head, each in enumerate(projections)}


@pytest.mark.parametrize("layers", [1, 2])
def test_the_original_layout_with_a_config_that_understates_its_heads(tiny_model, tmp_path, layers):
    tensors = head_tensors(layers=layers, std=0.2) | named(f"{{}}.{layers}.weight", OWN)
    heads = save_heads(tmp_path, "medusa_lm_head.pt", tensors, medusa_num_heads=2)
    facts = drafted(tiny_model, heads)
    assert_drafts(facts, tiny_model, tensors, ORIGINAL, OWN)
    assert facts.setup.drafter_bytes == sum(tensor.nbytes for tensor in tensors.values())


def test_the_trainers_layout_shares_the_projection_and_loads_only_the_heads_in_use(
    tiny_model, tmp_path
):
    tensors = head_tensors(heads=5, std=0.2)
    facts = drafted(tiny_model, save_heads(tmp_path, TRAINER_FILE, tensors))
    assert_drafts(facts, tiny_model, tensors, ORIGINAL)
    assert facts.setup.drafter_bytes == 3 * (HIDDEN + 1) * HIDDEN * 4


def test_a_medusa_2_checkpoint_is_both_the_model_and_the_heads(tiny_model, tmp_path):
    whole = shutil.copytree(tiny_model, tmp_path / "whole")
    tensors = head_tensors(std=0.2) | named("{}.1.weight", OWN)
    prefixed = {f"medusa_head.{name}": tensor for name, tensor in tensors.items()}
    save_file(load_file(tiny_model / "model.safetensors") | prefixed, whole / "model.safetensors")
    assert_drafts(drafted(whole, whole), tiny_model, tensors, ORIGINAL, OWN)


@pytest.mark.parametrize(
    ("prefix", "bias", "saved", "config", "projections", "tokens"),
    [
        ("", False, OWN, {}, OWN, None),
        ("medusa_heads.", True, OWN, {"medusa_fc_bias": True}, OWN, None),
        ("", False, OWN, {}, OWN, TOKEN_MAP),
        ("", False, [each[TOKEN_MAP] for each in OWN], {}, OWN, TOKEN_MAP),
        ("", False, OWN[:1], {"original_lm_head": True}, OWN[:1] * 3, TOKEN_MAP),
        ("", False, [], {"original_lm_head": True}, None, None),
        ("", False, [], {"original_lm_head": True}, None, TOKEN_MAP),
    ],
)
def test_vllms_layout(tiny_model, tmp_path, prefix, bias, saved, config, projections, tokens):
    tensors = head_tensors(layers=2, layer=VLLM, bias=bias, std=0.2)
    tensors |= named("lm_heads.{}.weight", saved) | (
        {} if tokens is None else {"token_map": tokens}
    )
    prefixed = {prefix + name: tensor for name, tensor in tensors.items()}
    heads = save_heads(tmp_path, "model.safetensors", prefixed, model_type="medusa", **config)
    assert_drafts(drafted(tiny_model, heads), tiny_model, tensors, VLLM, projections, tokens)


def test_heads_are_found_in_the_hubs_cache(tiny_model, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--heads", "0" * 40
    for folder in ("refs", "snapshots"):
        (repository / folder).mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    save_trainer_heads(repository / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("stepscope.models.loading.hub.download", None)
    assert_drafts(drafted(tiny_model, "someone/heads"), tiny_model, head_tensors(), ORIGINAL)


def test_only_one_kind_of_file_is_downloaded_at_the_revision_named(tiny_model, tmp_path, hub):
    commit = "b" * 40
    remote = save_heads(tmp_path / "remote", "medusa_lm_head.pt", head_tensors())
    hub.refs["heads"] = commit
    hub.commits[commit] = files_of(remote) | {"model.safetensors": b"a whole model"}
    assert_drafts(drafted(tiny_model, f"{MODEL}@heads"), tiny_model, head_tensors(), ORIGINAL)
    assert sorted(files_of(hub.snapshot(commit))) == ["config.json", "medusa_lm_head.pt"]


def first_tree(facts):
    return [parent for parent, _, _ in next(drafted_trees(facts))[1]]


def test_the_tree_is_the_heads_own_or_a_generic_one_and_loses_its_worst_nodes_first(
    tiny_model, tmp_path
):
    def tree(heads, **settings):
        return first_tree(drafted(tiny_model, heads, medusa_choices=None, **settings))

    assert len(tree(save_trainer_heads(tmp_path))) == 64
    advice = {"medusa_choices": CHOICES, "medusa_accuracies": [[0.9, 0.05], [0.9, 0.01], [0.9]]}
    heads = save_trainer_heads(tmp_path, **advice)
    assert tree(heads) == [-1, 0, 0, 1, 1, 2, 3]
    assert tree(heads, draft_tokens=3) == [-1, 0, 1, 2]
    assert tree(heads, step_tokens=4, max_batch=1) == [-1, 0, 1, 2]


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        (head_tensors(size=8), {}, r"do not fit .*0\.0\.linear\.weight is \[8, 8\], .* \[96, 96\]"),
        (head_tensors(), {"vocab_size": 32000}, "do not fit .*vocab_size is 32000, not 258"),
        (head_tensors() | named("{}.1.weight", [OWN[0][:9]] * 3), {}, r"0.1.weight is \[9, 96\]"),
        (head_tensors() | named("{}.1.weight", OWN[:2]), {}, "lack the tensor 2.1.weight"),
        (head_tensors() | {"token_map": torch.tensor([258])}, {}, "token_map must hold"),
        (head_tensors(heads=2), {}, r"path \[0,0,0\] of medusa_choices needs 3 heads, .* has 2"),
        (head_tensors(), {"medusa_choices": [[0, 0]]}, r"config.json .* not its prefix \[0\]"),
        ({"lm_head.weight": OWN[0]}, {}, "holds no Medusa heads"),
    ],
)
def test_heads_that_do_not_fit_are_refused_by_name(tiny_model, tmp_path, tensors, config, cause):
    with pytest.raises(InputError, match=cause):
        drafted(tiny_model, save_heads(tmp_path, "medusa_lm_head.pt", tensors, **config))


def test_files_that_are_not_heads_are_refused(tiny_model, tmp_path):
    with pytest.raises(InputError, match="holds no Medusa heads"):
        drafted(tiny_model, tmp_path)
    save_heads(tmp_path, "medusa_lm_head.pt", head_tensors() | {"object": Fraction(1, 2)})
    with pytest.raises(InputError, match="holds more than tensors"):
        drafted(tiny_model, tmp_path)
    (tmp_path / TRAINER_FILE).write_text("cut short")
    with pytest.raises(InputError, match=f"{TRAINER_FILE} is damaged"):
        drafted(tiny_model, tmp_path)


def test_candidates_from_before_a_pause_in_speculation_are_not_used(
    tiny_model, tmp_path, monkeypatch
):
    class Flicker:
        on = True

        def observe(self, row, speculating):
            self.on = row.step % 5 < 3

    monkeypatch.setattr("stepscope.engine.speculation.verifier.AutoSwitch", Flicker)
    tensors = head_tensors(std=0.2)
    heads = save_heads(tmp_path, TRAINER_FILE, tensors)
    facts = drafted(tiny_model, heads, auto_speculate=True, max_tokens=24)
    assert any(record.drafts is None for record in facts.records)
    assert_drafts(facts, tiny_model, tensors, ORIGINAL)
