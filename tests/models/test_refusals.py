"""What a checkpoint asks for is done, or refused by name."""

import json
import shutil

import pytest
import torch

from edited_models import edit_config, edit_tensors
from engine_runs import assert_follows_transformers, run_engine
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import open_folder
from tiny_families import save_family
from tiny_models import save_tiny_model
from tiny_vision import save_vision_model


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "bert"}, "bert"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}, "model_type": "mine"}, "auto_map"),
        ({"model_type": "glm_moe_dsa", "index_topk": 64}, "sparse attention.*GLM-4.7-Flash"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "dual chunk attention.*delete"),
        ({"text_config": {"quantization_config": {"quant_method": "hqq"}}}, "hqq"),
        ({"head_dim": 1024}, "head_dim"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architectures"),
        ({"rope_parameters": {"rope_type": "mine", "rope_theta": 1e4}}, "rope_type to mine"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["full_attention", "chunked_attention"]}, "layer_types"),
        ({"rope_parameters": "linear"}, "rope_parameters"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": "x"}}, "factor"),
        ({"is_causal": False}, "is_causal"),
        ({"num_key_value_heads": 4}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"intermediate_size": 64}, "gate_proj"),
    ],
)
def test_a_setting_that_is_not_implemented_is_named(folder, changes, named):
    edit_config(folder, **changes)
    with pytest.raises(InputError, match=named):
        run_engine(folder, ["hello"])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("recurrent_gemma", {"hidden_activation": "silu"}),
        ("recurrent_gemma", {"embeddings_scale_by_sqrt_dim": False}),
        ("mamba", {"norm_before_gate": True}),  # which Mamba 2 accepts
        ("qwen3", {"use_qk_norm": True}),  # which Qwen3-MoE accepts
    ],
)
def test_a_familys_rules_hold_for_it_alone(tmp_path, family, changes):
    edit_config(save_tiny_model(tmp_path, family), **changes)
    with pytest.raises(InputError, match=f"sets {next(iter(changes))}"):
        run_engine(tmp_path, ["hello"])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"use_bidirectional_attention": True}),
        ("gemma4_moe", {"use_bidirectional_attention": "all"}),
        ("gemma4_shared", {"vocab_size_per_layer_input": 100}),
        ("gemma4_shared", {"num_kv_shared_layers": 3}),
        ("gpt_oss", {"swiglu_alpha": 1.0}),
        ("deepseek_v2", {"norm_topk_prob": True}),
        ("deepseek_v3", {"scoring_func": "softmax"}),
        ("deepseek_v3", {"num_experts_per_tok": 7}),  # more than the best groups have
        ("minimax_m2", {"attn_type_list": [0, 1]}),
        ("llama4", {"num_experts_per_tok": 2}),
        ("nemotron_h", {"moe_latent_size": 16}),
    ],
)
def test_what_a_newer_family_does_not_implement_is_named(saved_family, tmp_path, name, changes):
    edit_config(folder := shutil.copytree(saved_family(name), tmp_path / "model"), **changes)
    with pytest.raises(InputError, match=next(iter(changes))):
        run_engine(folder, [[1]])


@pytest.mark.parametrize("tied", [True, False])
def test_a_wrapper_that_does_not_say_ties_as_its_tensors_do(tmp_path, tied):
    path = save_family(tmp_path, "mistral3", tie_word_embeddings=tied) / "config.json"
    config = json.loads(path.read_text())
    del config["tie_word_embeddings"], config["text_config"]["tie_word_embeddings"]
    path.write_text(json.dumps(config))
    assert not open_folder("small", tmp_path).model_config.tied_embeddings  # as Mistral Small 3 is
    assert_follows_transformers(tmp_path, run_engine(tmp_path, [[1]], max_tokens=2, logprobs=5))


def test_the_authors_own_keys_and_code_are_no_reason_to_refuse(saved_family, tmp_path):
    model = saved_family("deepseek_v3")
    kimi = shutil.copytree(model, tmp_path / "kimi")
    (kimi / "own.py").write_text("raise SystemExit")
    own = {"auto_map": {"AutoConfig": "own.Config"}, "scoring_func": "sigmoid", "moe_layer_freq": 1}
    edit_config(kimi, model_type="kimi_k2", topk_method="noaux_tc", **own)
    edit_tensors(kimi, {"model.layers.2.eh_proj.weight": torch.zeros(4)})  # multi-token prediction
    assert_follows_transformers(model, run_engine(kimi, [[1, 2]], max_tokens=3, logprobs=5))


@pytest.mark.parametrize(("family", "sections"), [("qwen2_5_vl", [2, 3, 4]), ("llava", [2, 3, 3])])
def test_mrope_is_qwens_and_must_cover_half_a_head(tmp_path, family, sections):
    rope = {"rope_type": "default", "rope_theta": 100, "mrope_section": sections}
    save_vision_model(tmp_path, family, rope_parameters=rope)
    with pytest.raises(InputError, match="sets mrope_section"):
        run_engine(tmp_path, ["hello"])


@pytest.mark.parametrize(
    "changes",
    [
        {"model.norm.weight": None},
        {"model.layers.0.self_attn.sinks": torch.zeros(6)},
        {"model.norm.weight": torch.zeros(96, dtype=torch.int8)},
    ],
)
def test_a_missing_foreign_or_quantized_tensor_is_named(folder, changes):
    edit_tensors(folder, changes)
    with pytest.raises(InputError, match=next(iter(changes))):
        run_engine(folder, ["hello"])


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    with pytest.raises(InputError, match=name.partition(".")[0]):
        run_engine(folder, ["hello"])


def test_notes_and_the_older_config_layout_are_accepted(folder):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    del config["rope_parameters"]
    older = {"rope_theta": 300, "rope_scaling": {"type": "linear", "factor": 2.0}}
    notes = {"rope_interleaved": False, "unsloth_version": "1", "attn_implementation": "sdpa"}
    # The tensors of the embedding and the head differ, and they outrank the config.
    path.write_text(json.dumps(config | older | notes | {"tie_word_embeddings": True}))
    assert_follows_transformers(folder, run_engine(folder, ["hello"], max_tokens=3, logprobs=5))


def test_a_mistral_with_layer_types_stays_on_the_native_backend(tmp_path):
    save_tiny_model(tmp_path, "mistral", sliding_window=4)
    edit_config(tmp_path, layer_types=["full_attention", "sliding_attention"])
    facts = run_engine(tmp_path, ["hello"], max_tokens=3, logprobs=5)
    assert facts.setup.backend == "native"
    assert_follows_transformers(tmp_path, facts)


def test_new_weights_in_the_same_folder_are_loaded(folder):
    before = run_engine(folder, ["hello"], max_tokens=8).outputs
    edit_tensors(folder, {"model.norm.weight": -torch.ones(96)})
    assert run_engine(folder, ["hello"], max_tokens=8).outputs != before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "/no/such/folder"}, "neither a folder nor a hub id"),
        ({"model": "~nobody-at-all/" + "m" * 300}, "neither a folder nor a hub id"),
        ({"top_p": -1e-50}, "top_p"),
        ({"model": "llama-3.2-1b"}, "built-in shape"),
        ({"device": "cuda:99"}, "Use cpu or auto"),
        ({"attention": "triton"}, "needs an NVIDIA GPU"),
    ],
)
def test_an_impossible_model_or_device_names_the_remedy(tiny_model, settings, message):
    with pytest.raises(InputError, match=message):
        run_engine(**{"model": tiny_model, "prompts": ["hello"], **settings})


def test_a_relative_folder_is_stored_in_full(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    assert RunConfig(prompts="x", model="model").model == str(folder)


def test_a_stop_string_needs_a_tokenizer(folder):
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match="no tokenizer"):
        run_engine(folder, requests=[{"prompt_token_ids": [1], "output": {"stop": "x"}}])
