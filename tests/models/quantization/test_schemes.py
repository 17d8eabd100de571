"""What a config's quantization predicts, and what is refused by name."""

import json
import re
import shutil

import pytest
import torch
from transformers import AutoConfig

from edited_models import edit_config, edit_tensors
from engine_runs import assert_scores_like_transformers, run_engine
from quantized_models import FORMATS, INT4, save_quantized
from refused_models import ASKED, assert_refused, predicted
from stepscope.config import RunConfig
from stepscope.errors import InputError
from stepscope.workloads.preview.preview import preview
from tiny_models import TINY, save_tiny_model

DOWN = "model.layers.1.mlp.down_proj"
GPTQ, AWQ, COMPRESSED = (FORMATS[name][1] for name in ("gptq", "awq", "compressed int4"))
INT8 = {"targets": ["Linear"], "weights": {"type": "int", "num_bits": 8}}


@pytest.fixture
def config_only(tmp_path):
    AutoConfig.for_model("llama", **TINY).save_pretrained(tmp_path)
    return tmp_path


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes.*quantize set to fp8 or int4"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "hqq"}, "hqq"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"group_size": 7}, "group_size 7"),
        (GPTQ | {"group_size": "many"}, "group_size"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        (AWQ | {"version": "gemv"}, "gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        (COMPRESSED | {"config_groups": {"all": INT8}}, "int8"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (COMPRESSED | {"transform_config": {"config_groups": {"v": {}}}}, "rotations"),
        (COMPRESSED | {"ignore": ["re:("]}, "pattern"),
    ],
)
def test_a_scheme_is_refused_before_the_weights_are_sought(config_only, scheme, named):
    edit_config(config_only, quantization_config=scheme)
    assert_refused(config_only, named)


def test_mlx_is_refused(config_only):
    edit_config(config_only, quantization={"group_size": 64, "bits": 4})
    assert_refused(config_only, "MLX")


def test_gguf_is_refused_as_a_file_and_in_a_folder(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for model in (tmp_path, tmp_path / "model-Q4_K_M.gguf"):
        with pytest.raises(InputError, match=r"GGUF.*safetensors"):
            run_engine(model, **ASKED)


def test_a_quantized_checkpoint_is_not_quantized_again(config_only):
    edit_config(config_only, quantization_config=AWQ)
    assert_refused(config_only, "already quantized: int4 in groups of 16", quantize="fp8")


@pytest.mark.parametrize(
    ("format", "changes", "named"),
    [
        ("fp8 by block", {"weight_scale_inv": None}, f"{DOWN}.weight as F8_E4M3.*no scales"),
        ("fp8 by block", {"weight_scale_inv": torch.ones(2, 2)}, f"{DOWN}.weight_scale_inv"),
        ("awq", {"qzeros": None}, f"lacks the tensor {DOWN}.qzeros"),
        ("awq", {"scales": None}, f"lacks the tensor {DOWN}.scales"),
        ("compressed int4", {"weight_scale": None}, f"lacks the tensor {DOWN}.weight_scale"),
        ("gptq", {"bias": torch.ones(96)}, f"has a tensor {DOWN}.bias"),
        ("modelopt nvfp4", {"weight_scale_2": None}, f"lacks the tensor {DOWN}.weight_scale_2"),
        ("modelopt fp8", {"pre_quant_scale": torch.ones(80)}, f"{DOWN}.pre_quant_scale"),
    ],
)
def test_a_missing_or_foreign_tensor_is_named(llama, tmp_path, format, changes, named):
    model, _ = save_quantized(llama, tmp_path, format)
    edit_tensors(model, {f"{DOWN}.{kind}": tensor for kind, tensor in changes.items()})
    assert_refused(model, named)


@pytest.mark.parametrize(
    ("format", "named"),
    [("gptq with zero points", "zero points.*sym"), ("gptq with activation order", "desc_act")],
)
def test_tensors_that_belie_the_config_are_not_misread(llama, tmp_path, format, named):
    model, _ = save_quantized(llama, tmp_path, format)
    edit_config(model, quantization_config=GPTQ | {"sym": format != "gptq with activation order"})
    with pytest.raises(InputError, match=named):
        run_engine(model, **ASKED)


@pytest.mark.parametrize(
    "exclusion",
    [
        {"ignore": [r"re:model\.layers\.1\.mlp\..*"]},
        {"modules_to_not_convert": ["layers.1.mlp"]},
        {"exclude_modules": ["model.layers.1.mlp*"]},
        {"dynamic": {"lm_head": {}, r"-:.*\.1\.mlp.*": {}}},
    ],
)
def test_the_config_alone_gives_the_size(llama, tmp_path, exclusion):
    model, _ = save_quantized(llama, tmp_path, "gptq", re.compile(r"embed|lm_head|layers\.1\.mlp"))
    loaded = run_engine(model, **ASKED).setup.weight_bytes
    (model / "model.safetensors").unlink()
    edit_config(model, quantization_config=GPTQ | exclusion)
    assert predicted(model, random_weights=True).weight_bytes == loaded
    assert run_engine(model, **ASKED, random_weights=True).setup.weight_bytes == loaded


def test_an_older_gptq_checkpoint_is_described_in_a_file_of_its_own(llama, tmp_path):
    model, _ = save_quantized(llama, tmp_path, "gptq")
    edit_config(model, quantization_config=None)
    (model / "quantize_config.json").write_text(json.dumps({"bits": 4, "group_size": 16}))
    assert run_engine(model, **ASKED).setup.quantization == "int4 in groups of 16, from gptq"


LINEAR_AND_MORE = {"all": {"targets": ["Linear", "Embedding"], "weights": INT4}, "inputs": {}}


@pytest.mark.parametrize(
    ("format", "changes"),
    [
        ("gptq v2", {"checkpoint_format": None, "format": "gptq_v2"}),
        ("awq", {"version": "GEMM"}),
        ("compressed int4", {"config_groups": LINEAR_AND_MORE}),
    ],
)
def test_other_spellings_of_a_scheme(llama, tmp_path, format, changes):
    model, twin = save_quantized(llama, tmp_path, format)
    edit_config(model, quantization_config=FORMATS[format][1] | changes)
    assert_scores_like_transformers(twin, run_engine(model, [[1, 2, 3]], prefill_only=True))


def test_the_biases_of_zeros_that_autogptq_adds_are_passed_by(llama, tmp_path):
    model, twin = save_quantized(llama, tmp_path, "gptq")
    edit_tensors(model, {f"{DOWN}.bias": torch.zeros(96)})
    assert_scores_like_transformers(twin, run_engine(model, [[1, 2, 3]], prefill_only=True))


@pytest.mark.parametrize(
    "scheme",
    [
        GPTQ,
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
        {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": {}},
    ],
)
def test_weights_that_are_not_quantized_are_not_called_so(llama, tmp_path, scheme):
    model = shutil.copytree(llama, tmp_path / "model")
    edit_config(model, quantization_config=scheme)
    assert run_engine(model, **ASKED).setup.quantization is predicted(model).quantization is None


@pytest.mark.parametrize(
    ("quantize", "told"),
    [(None, "in float32.*quantize set to fp8 or int4"), ("fp8", "in FP8.*quantize set to int4")],
)
def test_a_model_that_does_not_fit_is_told_of_narrower_weights(quantize, told):
    shape = {"model": "llama-3.1-70b", "random_weights": True, "quantize": quantize}
    assert re.search(told, preview(RunConfig.parse(ASKED | shape), 2**35, False).fit.problem)
