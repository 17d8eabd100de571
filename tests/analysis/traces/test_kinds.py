"""Kernels and operators are labelled and classified by their names."""

import re
from importlib.resources import files
from pathlib import Path

import pytest

from made_traces import (
    MULTIPLY,
)
from stepscope.analysis.traces.kinds import Kind, kernel_kind, operator_kind
from stepscope.analysis.traces.parsing.kernel_labels import kernel_label


@pytest.mark.parametrize(
    ("name", "label", "kind"),
    [
        (MULTIPLY, "elementwise mul, bf16", Kind.OTHER),
        (
            "void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, "
            "at::native::MeanOps<float, float> > >(int)",
            "reduce mean, fp32",
            Kind.OTHER,
        ),
        ("void cutlass::Kernel2<cutlass_80_sgemm_tn>(Params)", "cutlass_80_sgemm_tn", Kind.MATRIX),
        ("void flash::flash_fwd_kernel<Traits<gemm> >(P)", "flash_fwd_kernel", Kind.ATTENTION),
        (
            "void (anonymous namespace)::upsample_nearest<float>(int)",
            "upsample_nearest",
            Kind.OTHER,
        ),
        ("void vllm::reshape_and_cache_flash<int>(int)", "reshape_and_cache_flash", Kind.CACHE),
        ("nvjet_sm90_tst_64x8_64x16_4x1_v_bz_TNT", "cuBLAS matmul, 64x8 tiles", Kind.MATRIX),
        (
            "nvjet_sm90_tst_64x8_64x16_4x1_v_bz_splitK_TNT",
            "cuBLAS matmul, 64x8 tiles, split K",
            Kind.MATRIX,
        ),
        ("void cublasLt::splitKreduce_kernel<32, 16>(P)", "splitKreduce_kernel", Kind.MATRIX),
        (
            "Cijk_Alik_Bljk_BBS_BH_MT256x32x64_MI16x16x1",
            "Tensile matmul, 256x32 tiles",
            Kind.MATRIX,
        ),
        ("Cijk_SB_PostGSU4", "Cijk_SB_PostGSU4", Kind.MATRIX),
        ("_ZN5aiter14rmsnorm_kernelIDF16bLi64EEEvPT_", "rmsnorm_kernel", Kind.OTHER),
        ("_Z13wvSplitK_hf_xI14__hip_bfloat16EvPT_", "wvSplitK_hf_x", Kind.MATRIX),
        ("_ZN7ck_tile6kentryILi1ENS_13FmhaFwdKernelINS_4GemmEEE", "FmhaFwdKernel", Kind.ATTENTION),
        ("void ck_tile::kentry<2, ck_tile::FmhaFwdKernel<P> >(A)", "FmhaFwdKernel", Kind.ATTENTION),
        ("rotate_and_cache", "rotate_and_cache", Kind.CACHE),
    ],
)
def test_kernels_get_short_labels_and_kinds(name, label, kind):
    assert (kernel_label(name), kernel_kind(label)) == (label, kind)


OTHER_ENGINES_KERNELS = {
    Kind.ATTENTION: "BatchDecodeWithPagedKVCacheKernel SinglePrefillWithKVCacheKernel "
    "paged_attention_ll4mi_reduce_kernel kernel_unified_attention_3d reduce_segments "
    "_fwd_grouped_kernel_stage1",
    Kind.CACHE: "AppendPagedKVCacheKernel reshape_and_cache_kernel_flash store_kvcache",
    Kind.EXPERTS: "_matmul_ogs_NNT_bf16 _finalize_matmul_scatter_bf16 _topk_forward "
    "_sum_bitmatrix_rows _combined_routing_compute fused_moe_kernel",
    Kind.OTHER: "create_flashinfer_kv_indices_triton rotary_embedding_kernel",
}


@pytest.mark.parametrize(("kind", "names"), OTHER_ENGINES_KERNELS.items())
def test_other_engines_kernels_have_their_kinds(kind, names):
    assert {name: kernel_kind(name) for name in names.split()} == dict.fromkeys(names.split(), kind)


def test_an_attention_operator_named_for_its_cache_is_attention():
    assert operator_kind(("flash_attn::_flash_attn_with_kvcache",)) is Kind.ATTENTION


@pytest.mark.parametrize("name", ["mm", "addmm", "addmm_", "baddbmm_", "addmv_"])
def test_an_in_place_matmul_is_a_matmul(name):
    assert operator_kind((f"aten::{name}",)) is Kind.MATRIX


def test_so_is_onednns():
    assert operator_kind(("mkldnn::_linear_pointwise",)) is Kind.MATRIX


OUR_KERNELS = {
    Kind.MATRIX: "few_rows_matmul gate_matvec head_matvec norm_matvec qkv_matvec residual_matvec"
    " many_rows_matmul whole_rows_matmul",
    Kind.ATTENTION: "decode_attention merge_attention prefill_attention",
    Kind.RECURRENT: "convolve_batch convolve_starts recur_tokens scan_chunks scan_tokens"
    " delta_chunks delta_inverses delta_tokens",
    Kind.EXPERTS: "add_shares choose_experts expert_matvec grouped_matmul sort_pairs",
    Kind.CACHE: "rotate_and_cache rotate_and_cache_latent compact_cache",
    Kind.SAMPLING: "sample_counts sample_cutoff sample_scores sample_token",
    Kind.OTHER: "add_normed embed_tokens gated_rms_norm quantize_rows rms_norm silu_gate"
    " fill_nodes accept_paths look_up_ngrams look_ahead",
}


def test_each_kernel_of_ours_has_its_kind():
    modules = Path(str(files("stepscope_kernels") / "fused")).rglob("*.py")
    source = "".join(module.read_text() for module in modules if module.name.endswith(".py"))
    defined = re.findall(r"\ndef (\w+)", source)
    launched = {name for name in defined if re.search(rf" {name}\[|launch_\w+\({name},", source)}
    expected = {name: kind for kind, names in OUR_KERNELS.items() for name in names.split()}
    assert {name: kernel_kind(kernel_label(name)) for name in launched} == expected
