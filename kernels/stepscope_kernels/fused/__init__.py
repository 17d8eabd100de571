"""Every operation as Triton kernels, for Ampere and later GPUs. `reference` defines the results.

A launch depends on shapes alone, never on a tensor's contents, so CUDA graphs can capture it.
Kernels are compiled for a model, a dtype, a block size and a few classes of step size: no context
length or cache size compiles another. Tensors are contiguous unless their reference says otherwise,
and a device runs one operation at a time.
"""

from stepscope_kernels.fused.attention import attention as attention
from stepscope_kernels.fused.attention.latent import cache_latent as cache_latent
from stepscope_kernels.fused.attention.qkv import cache_kv as cache_kv
from stepscope_kernels.fused.attention.qkv import project_qkv as project_qkv
from stepscope_kernels.fused.embed import embed as embed
from stepscope_kernels.fused.linear.projections import add_linear as add_linear
from stepscope_kernels.fused.linear.projections import gated_linear as gated_linear
from stepscope_kernels.fused.linear.projections import head_linear as head_linear
from stepscope_kernels.fused.linear.projections import normed_linear as normed_linear
from stepscope_kernels.fused.moe.experts import add_experts as add_experts
from stepscope_kernels.fused.moe.router import route as route
from stepscope_kernels.fused.norm import add_output as add_output
from stepscope_kernels.fused.norm import gated_rmsnorm as gated_rmsnorm
from stepscope_kernels.fused.norm import rmsnorm as rmsnorm
from stepscope_kernels.fused.sampling.processors import process_logits as process_logits
from stepscope_kernels.fused.sampling.sample import sample as sample
from stepscope_kernels.fused.speculation.drafting import draft_lookahead as draft_lookahead
from stepscope_kernels.fused.speculation.drafting import draft_ngrams as draft_ngrams
from stepscope_kernels.fused.speculation.trees import accept_drafts as accept_drafts
from stepscope_kernels.fused.speculation.trees import move_entries as move_entries
from stepscope_kernels.fused.speculation.trees import place_trees as place_trees
from stepscope_kernels.fused.ssm.convolution import causal_conv1d as causal_conv1d
from stepscope_kernels.fused.ssm.delta import gated_delta_rule as gated_delta_rule
from stepscope_kernels.fused.ssm.rg_lru import rg_lru as rg_lru
from stepscope_kernels.fused.ssm.scan import selective_scan as selective_scan
