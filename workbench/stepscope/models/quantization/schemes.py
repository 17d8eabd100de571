"""Reading a checkpoint's quantization from its config, in each library's own terms."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from stepscope.errors import InputError
from stepscope.models.families.base import HfConfig
from stepscope.models.quantization.formats import EVERY_MODULE, Quantization, Rule, WeightFormat

FP8, MXFP4, NVFP4 = WeightFormat("fp8"), WeightFormat("mxfp4", 32), WeightFormat("nvfp4", 16)
INSTEAD = (
    "Use a checkpoint in FP8, GPTQ or AWQ, or the unquantized one with quantize set to fp8 or int4."
)
IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
GPTQ_LAYOUT_KEYS = ("bits", "group_size", "sym", "desc_act")
COMPRESSED_FORMATS = (
    *("float-quantized", "naive-quantized", "pack-quantized", "mixed-precision"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized"),
)


class UnsupportedError(Exception):
    """Its text names what is not implemented."""


def read_quantization(
    model: str, config: Mapping[str, Any], side_files: Mapping[str, Mapping[str, Any]]
) -> Quantization | None:
    """`side_files` are the contents of those of `hub.QUANTIZATION_FILES` that the folder has."""
    try:
        if (scheme := _find_scheme(HfConfig(config), side_files)) is None:
            return None
        method = str(scheme.get("quant_method")).lower()
        if method not in READERS:
            raise UnsupportedError(f"the method {method}")
        rules = READERS[method](scheme)
        ignored = [name for key in IGNORE_KEYS for name in _patterns(scheme, key)]
        if method == "gptq":
            method, ignored = _gptq_version(scheme), ignored + _gptq_exclusions(scheme)
    except UnsupportedError as error:
        raise InputError(
            f"{model} is quantized with {error}, which Stepscope does not read. {INSTEAD}"
        ) from None
    return Quantization(method, tuple(rules), tuple(ignored)) if rules else None


def _find_scheme(config: HfConfig, side_files: Mapping[str, Mapping[str, Any]]) -> HfConfig | None:
    if config.get("quantization"):
        raise UnsupportedError("MLX")
    if modelopt := side_files.get("hf_quant_config.json"):
        return HfConfig(HfConfig(modelopt).section("quantization"), quant_method="modelopt")
    for holder in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if scheme := holder.section(key):
                is_bitsandbytes = scheme.get("load_in_4bit") or scheme.get("load_in_8bit")
                return HfConfig(scheme, quant_method="bitsandbytes") if is_bitsandbytes else scheme
    if (gptq := side_files.get("quantize_config.json")) is not None:
        return HfConfig({"quant_method": "gptq", **gptq})
    if (awq := side_files.get("quant_config.json")) is not None:
        sizes = {"bits": awq.get("w_bit"), "group_size": awq.get("q_group_size")}
        return HfConfig({"quant_method": "awq", **sizes, **awq})
    return None


def _fp8(scheme: HfConfig) -> list[Rule]:
    _require(scheme, "fmt", "e4m3", "float8_e4m3fn")
    return [Rule(_in_blocks(scheme, "weight_block_size"))]


def _modelopt(scheme: HfConfig) -> list[Rule]:
    if scheme.get("quant_algo") is None and scheme.get("kv_cache_quant_algo"):
        return []
    _require(scheme, "quant_algo", "fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4")
    return [Rule(NVFP4 if "nvfp4" in str(scheme.get("quant_algo")).lower() else FP8)]


def _gptq(scheme: HfConfig) -> list[Rule]:
    _require(scheme, "bits", 4)
    if scheme.get("is_marlin_format"):
        raise UnsupportedError("Marlin's layout")
    by_module = scheme.section("dynamic")
    for pattern in (each for each in by_module if not each.startswith("-:")):
        own = by_module.section(pattern)
        if any(own[key] != scheme.get(key) for key in GPTQ_LAYOUT_KEYS if key in own):
            raise UnsupportedError("settings that differ by module (dynamic)")
    group = _group(scheme)
    scattered = bool(group and scheme.flag("desc_act") and not scheme.flag("static_groups"))
    zeros = not scheme.flag("sym", True)
    return [Rule(WeightFormat("int4", group, zeros=zeros, scattered=scattered))]


def _gptq_version(scheme: HfConfig) -> str:
    key = "format" if scheme.get("format") else "checkpoint_format"
    _require(scheme, key, "gptq", "gptq_v2")
    return str(scheme.get(key, "gptq")).lower()


def _gptq_exclusions(scheme: HfConfig) -> list[str]:
    patterns = [f"re:{each[2:]}" for each in scheme.section("dynamic") if each.startswith("-:")]
    return _patterns(HfConfig(dynamic=patterns), "dynamic")


def _awq(scheme: HfConfig) -> list[Rule]:
    _require(scheme, "bits", 4)
    _require(scheme, "version", "gemm")
    return [Rule(WeightFormat("int4", _group(scheme), zeros=True))]


def _compressed_tensors(scheme: HfConfig) -> list[Rule]:
    _require(scheme.section("sparsity_config"), "format", "dense")
    if scheme.get("transform_config"):
        raise UnsupportedError("rotations (transform_config)")
    groups = scheme.section("config_groups")
    rules = [
        Rule(_compressed_format(weights), tuple(_patterns(group, "targets")))
        for group in map(groups.section, groups)
        if (weights := group.section("weights"))
    ]
    if rules:
        _require(scheme, "format", *COMPRESSED_FORMATS)
    return sorted(rules, key=lambda rule: EVERY_MODULE in rule.targets)  # the specific first


# Each gives no rule if only the cache or the activations are quantized.
READERS: dict[str, Callable[[HfConfig], list[Rule]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda _: [Rule(FP8)],
    "modelopt": _modelopt,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": lambda _: [Rule(MXFP4)],
    "compressed-tensors": _compressed_tensors,
}


def _compressed_format(weights: HfConfig) -> WeightFormat:
    kind, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    group = _group(weights) if "group" in str(weights.get("strategy") or "group") else None
    if (kind, bits) == ("int", 4):
        scattered = bool(group) and weights.get("actorder") in ("group", "dynamic", True)
        zeros = not weights.flag("symmetric", True)
        return WeightFormat("int4", group, zeros=zeros, scattered=scattered)
    if (kind, bits) == ("float", 8):
        return WeightFormat("fp8", group) if group else _in_blocks(weights, "block_structure")
    if (kind, bits) == ("float", 4) and group in (MXFP4.group, NVFP4.group):
        return MXFP4 if group == MXFP4.group else NVFP4
    raise UnsupportedError(f"weights of {kind}{bits}")


def _group(scheme: HfConfig) -> int | None:
    if scheme.get("group_size") in (None, -1):
        return None
    if (group := scheme.size("group_size")) % 2:
        raise _unsupported(scheme, "group_size")
    return group


def _in_blocks(scheme: HfConfig, key: str) -> WeightFormat:
    match scheme.items_of(key):
        case []:
            return FP8
        case [int(rows), int(columns)] if rows > 0 < columns and columns % 2 == 0:
            return WeightFormat("fp8", columns, block_rows=rows)
    raise _unsupported(scheme, key)


def _patterns(scheme: HfConfig, key: str) -> list[str]:
    patterns = list(map(str, scheme.items_of(key)))
    for pattern in (each for each in patterns if each.startswith("re:")):
        try:
            re.compile(pattern[3:])
        except re.error:
            raise UnsupportedError(f"the pattern {pattern} in {key}") from None
    return patterns


def _require(scheme: HfConfig, key: str, *allowed: object) -> None:
    """A key that is left out has the first of these values."""
    if str(scheme.get(key, allowed[0])).lower() not in map(str, allowed):
        raise _unsupported(scheme, key)


def _unsupported(scheme: HfConfig, key: str) -> UnsupportedError:
    return UnsupportedError(f"{key} {str(scheme[key])[:80]}")
