"""Every operation in plain torch: the path on a CPU, and what the Triton kernels must equal."""

from stepscope_kernels.reference.attention import attention as attention
from stepscope_kernels.reference.drafting import draft_lookahead as draft_lookahead
from stepscope_kernels.reference.drafting import draft_ngrams as draft_ngrams
from stepscope_kernels.reference.layers import add_linear as add_linear
from stepscope_kernels.reference.layers import add_output as add_output
from stepscope_kernels.reference.layers import embed as embed
from stepscope_kernels.reference.layers import gated_linear as gated_linear
from stepscope_kernels.reference.layers import head_linear as head_linear
from stepscope_kernels.reference.layers import normed_linear as normed_linear
from stepscope_kernels.reference.layers import rmsnorm as rmsnorm
from stepscope_kernels.reference.moe import add_experts as add_experts
from stepscope_kernels.reference.moe import route as route
from stepscope_kernels.reference.qkv import cache_kv as cache_kv
from stepscope_kernels.reference.qkv import cache_latent as cache_latent
from stepscope_kernels.reference.qkv import project_qkv as project_qkv
from stepscope_kernels.reference.sampling import process_logits as process_logits
from stepscope_kernels.reference.sampling import sample as sample
from stepscope_kernels.reference.ssm import causal_conv1d as causal_conv1d
from stepscope_kernels.reference.ssm import gated_delta_rule as gated_delta_rule
from stepscope_kernels.reference.ssm import gated_rmsnorm as gated_rmsnorm
from stepscope_kernels.reference.ssm import rg_lru as rg_lru
from stepscope_kernels.reference.ssm import selective_scan as selective_scan
from stepscope_kernels.reference.trees import accept_drafts as accept_drafts
from stepscope_kernels.reference.trees import move_entries as move_entries
from stepscope_kernels.reference.trees import place_trees as place_trees
