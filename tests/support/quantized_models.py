"""Checkpoints in each published format, with twins that hold the same weights dequantized.

A writer takes a matrix, and gives the tensors that its library stores and the values they mean.
"""

import json
import re
import shutil
from functools import partial

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.entrypoints.convert.converters.autoawq import AutoAWQConverter
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from edited_models import edit_config, edit_tensors

GROUP = 16
FP8 = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP}
FP4 = {"num_bits": 4, "type": "float"}
MXFP4 = FP4 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
NVFP4 = FP4 | {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
BLOCKS = FP8 | {"strategy": "block", "block_structure": [32, 32]}
NOT_LINEAR = re.compile("embed|lm_head|router|gate.weight$")


def compressed(layout, settings, weight):
    """By compressed-tensors' own code, in both directions."""
    args = QuantizationArgs(**settings)
    rows, columns = args.block_structure or (1, args.group_size or weight.shape[1])
    rows = len(weight) if args.strategy == "tensor" else rows
    high = F.max_pool2d(weight[None], (rows, columns), ceil_mode=True)[0]
    low = -F.max_pool2d(-weight[None], (rows, columns), ceil_mode=True)[0]
    state = {"weight": weight}
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state["weight_scale"] = scale.view(1) if args.strategy == "tensor" else scale
    state |= {} if args.symmetric else {"weight_zero_point": zero}
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress(state, scheme)
    if settings["type"] == "float" and args.num_bits == 4:
        return stored, _exact_fp4(compressor, scheme, stored)
    return stored, compressor.decompress(stored, scheme)["weight"]


def _exact_fp4(compressor, scheme, stored):
    """The library dequantizes to bfloat16, which is exact until the global scale comes in."""
    overall = stored.get("weight_global_scale", 1)
    unscaled = {name: each for name, each in stored.items() if name != "weight_global_scale"}
    return compressor.decompress(unscaled, scheme)["weight"].float() / overall


def fp8_blocks(weight):
    stored, values = compressed("float-quantized", BLOCKS, weight)
    return {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"]}, values


def fp8_tensor(weight):
    stored, values = compressed("float-quantized", FP8 | {"strategy": "tensor"}, weight)
    return stored | {
        "weight_scale": stored["weight_scale"][0],
        "input_scale": torch.ones(()),
    }, values


def modelopt_nvfp4(weight):
    stored, values = compressed("nvfp4-pack-quantized", NVFP4, weight)
    return {
        "weight": stored["weight_packed"],
        "weight_scale": stored["weight_scale"],
        "weight_scale_2": 1 / stored["weight_global_scale"][0],
        "input_scale": torch.ones(()),
    }, values


def _words(codes):
    """Eight codes of a row to a word, the first in the lowest bits."""
    return (codes.unflatten(1, (-1, 8)).long() << torch.arange(0, 32, 4)).sum(2).int()


def _random_int4(weight, group):
    outputs, inputs = weight.shape
    groups = -(-inputs // group)
    scales = ((torch.rand(groups, outputs) + 0.5) * weight.std() / 5).half()
    return torch.randint(16, (inputs, outputs)), torch.randint(6, 10, (groups, outputs)), scales


def gptq(weight, group=GROUP, sym=True, desc_act=False, zero_offset=1):
    codes, zeros, scales = _random_int4(weight, group or weight.shape[1])
    zeros = torch.full_like(zeros, 8) if sym else zeros
    groups = (torch.randperm if desc_act else torch.arange)(len(codes)) // (group or len(codes))
    stored = {"qweight": _words(codes.T).T, "qzeros": _words(zeros - zero_offset), "scales": scales}
    return stored | {"g_idx": groups.int()}, ((codes - zeros[groups]) * scales[groups].float()).T


def awq(weight):
    """Arbitrary words, whose meaning the library's AutoAWQ reader gives."""
    codes, zeros, scales = _random_int4(weight, GROUP)
    stored = {"qweight": _words(codes), "qzeros": _words(zeros), "scales": scales}
    renamed = {f"layer.{name}": each for name, each in stored.items()}
    converted = AutoAWQConverter(group_size=GROUP).process(renamed)
    state = {name.removeprefix("layer."): each for name, each in converted.items()}
    state["weight_scale"] = state["weight_scale"].float()
    scheme = QuantizationScheme(targets=["Linear"], weights=INT4 | {"symmetric": False})
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    return stored, compressor.decompress(state, scheme)["weight"]


def _compressed_tensors(layout, settings):
    scheme = {
        "quant_method": "compressed-tensors",
        "format": layout,
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": settings}},
        "ignore": ["lm_head", "re:.*gate$"],
    }
    return partial(compressed, layout, settings), scheme


def _gptq(group=GROUP, version="gptq", **settings):
    scheme = {"quant_method": "gptq", "bits": 4, "group_size": group or -1}
    writer = partial(gptq, group=group, zero_offset=int(version == "gptq"), **settings)
    return writer, scheme | {"checkpoint_format": version, **settings}


# Each format's writer, and its quantization_config.
FORMATS = {
    "fp8 by block": (fp8_blocks, {"quant_method": "fp8", "weight_block_size": [32, 32]}),
    "fp8 by tensor": (fp8_tensor, {"quant_method": "fp8", "activation_scheme": "static"}),
    "modelopt fp8": (fp8_tensor, {"quant_method": "modelopt", "quant_algo": "FP8"}),
    "modelopt nvfp4": (modelopt_nvfp4, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
    "gptq": _gptq(),
    "gptq with zero points": _gptq(sym=False),
    "gptq v2": _gptq(version="gptq_v2", sym=False),
    "gptq by channel": _gptq(group=None),
    "gptq with a short last group": _gptq(group=64),
    "gptq with activation order": _gptq(sym=False, desc_act=True),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "gemm"}),
    "compressed fp8 by tensor": _compressed_tensors(
        "float-quantized", FP8 | {"strategy": "tensor"}
    ),
    "compressed fp8 by channel": _compressed_tensors(
        "float-quantized", FP8 | {"strategy": "channel"}
    ),
    "compressed fp8 by block": _compressed_tensors("float-quantized", BLOCKS),
    "compressed int4": _compressed_tensors("pack-quantized", INT4),
    "compressed int4 with zero points": _compressed_tensors(
        "pack-quantized", INT4 | {"symmetric": False}
    ),
    "compressed nvfp4": _compressed_tensors("nvfp4-pack-quantized", NVFP4),
    "compressed mxfp4": _compressed_tensors("mxfp4-pack-quantized", MXFP4),
}


def save_quantized(source, folder, format, left_alone=NOT_LINEAR):
    """The quantized checkpoint and its twin. Matrices that `left_alone` finds stay as they are."""
    writer, scheme = FORMATS[format]
    stored, values = {}, {}
    torch.manual_seed(0)
    for name, weight in load_file(source / "model.safetensors").items():
        if weight.ndim == 2 and name.endswith(".weight") and not left_alone.search(name):
            tensors, values[name] = writer(weight)
            stored[name] = None
            stored |= {name.removesuffix("weight") + kind: each for kind, each in tensors.items()}
    return _save_pair(source, folder, scheme, stored, values)


def save_gpt_oss(source, folder):
    """Its experts as OpenAI publishes them, with the meaning that transformers gives them."""
    stored, values = {}, {}
    torch.manual_seed(0)
    for name, weight in load_file(source / "model.safetensors").items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8)
            stored |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
            values[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    ignored = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": ignored}
    return _save_pair(source, folder, scheme, stored, values)


def save_stacked_fp8(source, folder):
    """Experts as Qwen3-VL publishes them: stacked, with the inputs first, and scaled by block."""
    stored, values, tensors = {}, {}, load_file(source / "model.safetensors")
    for name in (name for name in tensors if name.endswith("experts.gate_up_proj")):
        for stack in (name, name.replace("gate_up", "down")):
            experts, meant = zip(*map(fp8_blocks, tensors[stack]), strict=True)
            stored[stack] = torch.stack([each["weight"] for each in experts])
            scales = [each["weight_scale_inv"] for each in experts]
            stored[f"{stack}_scale_inv"], values[stack] = torch.stack(scales), torch.stack(meant)
    return _save_pair(source, folder, FORMATS["fp8 by block"][1], stored, values)


def _save_pair(source, folder, scheme, stored, values):
    model, twin = (shutil.copytree(source, folder / name) for name in ("quantized", "twin"))
    for copy, tensors in ((model, stored), (twin, values)):
        edit_tensors(
            copy, {name: t if t is None else t.contiguous() for name, t in tensors.items()}
        )
    if scheme["quant_method"] == "modelopt":
        settings = {"quant_algo": scheme["quant_algo"], "exclude_modules": ["lm_head"]}
        (model / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    else:
        edit_config(model, quantization_config=scheme)
    return model, twin
