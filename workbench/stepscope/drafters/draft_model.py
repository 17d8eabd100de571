"""A smaller draft model proposes a chain. Its KV cache uses the target model's block table."""

import torch
from torch import Tensor

from stepscope.config import RunConfig
from stepscope.engine.devices import Device
from stepscope.engine.runner.device_state import NO_TOKEN, DeviceState
from stepscope.engine.runner.execution_path import ExecutionPath
from stepscope.engine.runner.graphs import forward_class
from stepscope.engine.speculation.drafter import Drafter, Verified
from stepscope.engine.step import SAMPLE_FIELDS, SAMPLED_TOKEN
from stepscope.models.cache_layout import CacheLayout
from stepscope.models.decoder import Decoder
from stepscope.models.loading.hub import Progress
from stepscope.models.sharding import UNSHARDED
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.draft_tree import Tree
from stepscope.scheduler.plan import START, Plan
from stepscope.scheduler.sequence import Sequence

DEFAULT_DRAFT_TOKENS = 4


class ModelDrafter(Drafter):
    """Samples with the target's own noise, so the two tend to agree at any temperature."""

    def __init__(
        self, config: RunConfig, decoder: Decoder, device: Device, path: ExecutionPath
    ) -> None:
        self.max_nodes = 1 + (config.draft_tokens or DEFAULT_DRAFT_TOKENS)
        # Blocks from another run, or filled while speculation was off, hold nothing of ours.
        self._computes_every_block = not (config.warm_prefix or config.auto_speculate)
        self.weight_bytes = decoder.model_config.weight_bytes(config.dtype or "float32")
        layout = CacheLayout(decoder.model_config, UNSHARDED, grouped=False)
        self.kv_bytes_per_token = layout.slot_bytes(config.kv_dtype or config.dtype or "float32")
        self._decoder, self._device = decoder, device
        self._path = path.for_model(decoder.model_config)

    def warm_up(
        self, target: Decoder, state: DeviceState, cache: CachePlan, progress: Progress
    ) -> None:
        device, decoder, path = self._device, self._decoder, self._path
        self._step_tokens = cache.step_tokens
        self._last_token = min(decoder.model_config.vocab_size, target.model_config.vocab_size) - 1
        self._state = state.for_drafter(decoder)
        self._forward = forward_class(path)(device, decoder, path.ops, self._state, cache)
        shape = self.max_nodes, cache.max_batch, SAMPLE_FIELDS
        self._samples = torch.zeros(shape, pin_memory=device.is_gpu)
        self._forward.warm_up(progress)

    def propose(self, sequence: Sequence, nodes: int, depth: int) -> Tree:
        return Tree.chain([sequence.tokens[-1], *[NO_TOKEN] * min(nodes - 1, depth)])

    def fill_drafts(self, plan: Plan) -> None:
        """Run the draft model over the plan's spans, then grow the chains one token a pass."""
        drafts = dict.fromkeys(plan.sequences, 0)
        for index, tree in plan.trees.items():
            drafts[plan.sequences[index]] = len(tree.tokens) - 1
        # Longest chains first, so that those still growing are always a pass's first rows.
        order = sorted(drafts, key=drafts.__getitem__, reverse=True)
        self._catch_up(plan, drafts)
        self._run([(s, s.drafter_computed, s.computed - s.drafter_computed) for s in order])
        for depth in range(drafts[order[0]]):
            growing = [sequence for sequence in order if drafts[sequence] > depth]
            if depth:
                self._run([(each, each.computed + depth - 1, 1) for each in growing])
            filtered = any(each.settings.filters_logits for each in growing)
            self._forward.sample(self._samples[depth, : len(growing)], filtered)
        self._device.synchronize()

        chains = self._samples[:, :, SAMPLED_TOKEN].T.long().clamp(max=self._last_token).tolist()
        chain_of = dict(zip(order, chains, strict=False))
        for index, tree in plan.trees.items():
            tree.tokens[1:] = chain_of[plan.sequences[index]][: len(tree.tokens) - 1]
        for sequence, count in drafts.items():
            sequence.drafter_computed = sequence.computed + max(count - 1, 0)

    def observe(self, verified: list[Verified], hidden: Tensor) -> None:
        for sequence, _, _ in verified:
            sequence.drafter_computed = min(sequence.drafter_computed, sequence.computed)

    def _catch_up(self, plan: Plan, drafts: dict[Sequence, int]) -> None:
        """Upload the new tokens, and compute those that would not fit in one pass."""
        admitted = set(plan.admitted if self._computes_every_block else ())
        entries: list[int] = []
        behind = []
        for sequence, start in zip(plan.sequences, plan.spans[START], strict=True):
            if sequence in admitted:
                sequence.drafter_computed = start  # a shared prefix is in our cache too
            first = sequence.drafter_computed
            tokens = sequence.tokens[first : sequence.computed] + [NO_TOKEN] * drafts[sequence]
            for position, token in enumerate(tokens, first):
                entries += (sequence.row, position, min(token, self._last_token))
            if start - first > drafts[sequence]:
                behind.append((sequence, first, start))
                sequence.drafter_computed = start
        self._state.write_tokens(entries)
        for sequence, first, end in behind:
            for start in range(first, end, self._step_tokens):
                self._run([(sequence, start, min(self._step_tokens, end - start))])

    def _run(self, spans: list[tuple[Sequence, int, int]]) -> None:
        flat, offset = list[int](), 0
        for sequence, start, length in spans:
            flat += (sequence.row, start, length, offset)
            offset += length
        self._forward.stage_rope_lengths([sequence for sequence, _, _ in spans], flat)
        self._forward.run(flat, tokens=offset)
