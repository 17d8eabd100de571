import json
import os
import subprocess
import sys
from itertools import chain

import pytest

import kernel_compiler

pytestmark = pytest.mark.slow

KERNELS = {
    "accept_paths",
    "add_normed",
    "add_shares",
    "choose_experts",
    "compact_cache",
    "convolve_batch",
    "convolve_starts",
    "decode_attention",
    "delta_chunks",
    "delta_inverses",
    "delta_tokens",
    "embed_tokens",
    "expert_matvec",
    "few_rows_matmul",
    "fill_nodes",
    "gate_matvec",
    "gated_rms_norm",
    "grouped_matmul",
    "head_matvec",
    "look_ahead",
    "look_up_ngrams",
    "many_rows_matmul",
    "merge_attention",
    "norm_matvec",
    "prefill_attention",
    "qkv_matvec",
    "recur_tokens",
    "residual_matvec",
    "rms_norm",
    "rotate_and_cache",
    "rotate_and_cache_latent",
    "sample_counts",
    "sample_cutoff",
    "sample_scores",
    "sample_token",
    "scan_chunks",
    "scan_tokens",
    "silu_gate",
    "sort_pairs",
    "whole_rows_matmul",
}
NARROW = {"residual_matvec", "few_rows_matmul", "many_rows_matmul"}
ATTENTION = {"decode_attention", "prefill_attention"}
FITTED_TO_THE_GPU = ATTENTION | {"few_rows_matmul", "many_rows_matmul"}
"""The others must fit the GPU with the least shared memory."""


@pytest.fixture(scope="module")
def reports():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, kernel_compiler.__file__]
    return json.loads(subprocess.check_output(command, env=environment))


def compiled(reports, capability):
    """The names of the kernels that each of the GPU's scenarios compiles. All must fit it."""
    report = reports[str(capability)]
    for name, shared, *_ in chain(*report):
        gpu = kernel_compiler.GPUS[capability if name in FITTED_TO_THE_GPU else 86]
        assert shared <= gpu.shared_memory, name
    return [{name for name, *_ in kernels} for kernels in report]


def test_every_kernel_compiles_for_sm_80(reports):
    assert compiled(reports, 80) == [KERNELS, NARROW | {"expert_matvec", "add_shares"}]


def test_every_kernel_compiles_for_sm_90_and_no_size_compiles_another(reports):
    assert compiled(reports, 90) == [
        KERNELS,
        set(),
        NARROW | {"quantize_rows", "add_normed"},
        set(),
    ]


@pytest.mark.parametrize("capability", [89, 120])
def test_quantized_weights_compile_with_fp8_tensor_cores(reports, capability):
    experts = {"sort_pairs", "quantize_rows", "grouped_matmul", "add_shares"}
    assert compiled(reports, capability) == [NARROW | experts]


def test_the_largest_tiles_fit_sm_86_and_no_slot_size_compiles_another(reports):
    largest = ATTENTION | {
        "merge_attention",
        "few_rows_matmul",
        "many_rows_matmul",
        "rotate_and_cache_latent",
    }
    assert compiled(reports, 86) == [largest, set()]


def test_the_scan_has_no_warp_group_matmuls_for_ptxas_to_get_wrong(reports):
    with_them = {name for name, _, warp_groups, _ in chain(*reports["90"]) if warp_groups}
    assert with_them == {"prefill_attention", "grouped_matmul", "many_rows_matmul"}


def test_no_matmul_from_registers_is_left_running(reports):
    assert not {name for name, *_, races in chain(*reports["90"]) if races}
