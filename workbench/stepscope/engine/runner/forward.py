"""A step's forward pass and sampling, over buffers that last for the whole run."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stepscope.engine.devices import Device
from stepscope.engine.runner.device_state import DeviceState
from stepscope.engine.runner.images import ImageFeed
from stepscope.engine.runner.staging import StagedTables
from stepscope.engine.step import SAMPLE_FIELDS
from stepscope.models.batch import Batch
from stepscope.models.decoder import Decoder
from stepscope.models.loading.hub import Progress
from stepscope.scheduler.cache_plan import CachePlan
from stepscope.scheduler.draft_tree import mask_words
from stepscope.scheduler.plan import LENGTH, OFFSET, SPAN_FIELDS, Span
from stepscope.scheduler.sequence import Sequence
from stepscope.scheduler.step_sizes import (
    SMALLEST_DECODE,
    SMALLEST_MIXED,
    SMALLEST_TREES,
    padded_sizes,
)
from stepscope_kernels.inputs import (
    FROM_ROOT,
    LINK_FIELDS,
    MASK,
    ROW,
    SAMPLE,
    START,
    DraftTables,
    StepLayout,
)
from stepscope_kernels.operations import Operations

# Each sample takes a row of logits: a quarter of a gigabyte for these, at Llama 3's vocabulary.
MAX_TREE_SAMPLES = 1024


class StepSize(NamedTuple):
    tokens: int
    spans: int
    single_tokens: bool = False
    tree_samples: int = 0
    """0 for a step without trees, which samples once for each span."""


class TreeInputs(NamedTuple):
    nodes: NDArray[np.int32]
    """The table that `place_trees` makes into `StepLayout.nodes`."""
    samples: int


class Forward:
    """Leaves each token's last hidden state in `hidden`, and each sample's logits in `logits`.

    A step with trees samples and accepts too, and leaves its samples in `verified`.
    """

    def __init__(
        self,
        device: Device,
        decoder: Decoder,
        ops: Operations,
        state: DeviceState,
        cache: CachePlan,
        drafts: DraftTables | None = None,
        images: ImageFeed | None = None,
    ) -> None:
        self.device, self.decoder, self.ops = device, decoder, ops
        self.state, self.images, self.drafts = state, images, drafts
        max_nodes = drafts.sampled.shape[1] if drafts else 0
        tokens = cache.max_step_tokens
        spans = min(cache.max_batch, tokens)
        tree_samples = min(spans * max_nodes, max(MAX_TREE_SAMPLES, spans), tokens)
        self.largest = StepSize(tokens, spans, tree_samples=tree_samples)
        widths = (SPAN_FIELDS, SPAN_FIELDS, MASK + mask_words(max_nodes) + len(LINK_FIELDS))
        self._inputs = StagedTables(device, zip((spans, tree_samples, tokens), widths, strict=True))
        self.spans, self._tree_samples, self._nodes = self._inputs.on_device
        self._rope_lengths = StagedTables(device, [(tokens, 1)]) if cache.rope_scaling else None
        with device.torch:
            self._positions = torch.zeros(tokens, dtype=torch.int32)
            self._slots = torch.zeros(tokens, cache.tables, dtype=torch.int64)
            self._last_tokens = torch.zeros(spans, dtype=torch.int64)
            self._moves = torch.zeros(spans, cache.tables, max_nodes, 2, dtype=torch.int32)
            self.verified = torch.zeros(tree_samples, SAMPLE_FIELDS + 1)
            """The sampler's fields, and then the token of the sample's node."""
        self.hidden = decoder.zeros(tokens, decoder.model_config.hidden_size)
        self.logits = decoder.zeros(max(spans, tree_samples), decoder.model_config.vocab_size)

    def run(
        self,
        spans: list[int],
        tokens: int,
        trees: TreeInputs | None = None,
        roots: Tensor | None = None,
    ) -> None:
        """Run the model on `spans`, flat like `Plan.spans`.

        Given each row's root, a start near FROM_ROOT lies that near it. Trees need no `roots`.
        """
        count = len(spans) // SPAN_FIELDS
        samples = trees.samples if trees else 0
        size = self._padded(StepSize(tokens, count, tokens == count and not trees, samples))
        self._stage(size, spans, tokens, trees)
        if roots is not None:
            rows, starts = self.spans[:count, ROW], self.spans[:count, START]
            starts += (roots[rows] - FROM_ROOT) * (starts < 0)
        self._execute(size)

    def stage_rope_lengths(self, sequences: list[Sequence], spans: list[int]) -> None:
        """Call it before running these sequences' spans."""
        if self._rope_lengths:
            lengths = np.repeat([sequence.rope_length for sequence in sequences], spans[LENGTH])
            self._rope_lengths.on_host[0][: len(lengths), 0] = lengths
            self._rope_lengths.upload(through=0, rows=len(lengths))

    def sample(self, out: Tensor, filtered: bool) -> None:
        """After a step without trees: sample for its first `len(out)` spans."""
        state, rows = self.state, slice(len(out))
        self.ops.sample(
            self.logits[rows], self.spans[rows], state.sampling, state.tokens, out, filtered
        )

    def captured(self, work: Callable[[], None]) -> Callable[[], None]:
        """A quicker way to launch `work`, if there is one. It must use only lasting buffers."""
        return work

    def plain_nodes(self, tokens: int) -> NDArray[np.int32]:
        """A table of nodes in which no token belongs to a tree."""
        return np.full((tokens, self._nodes.shape[1]), -1, np.int32)

    def warm_up(self, progress: Progress) -> None:
        """Run every size that could make a kernel compile, so that no real step does.

        Each pass has one real token, in the first cache slot, which its next owner overwrites.
        """
        sizes = self._sizes() if self.device.is_gpu else [StepSize(1, 1, single_tokens=True)]
        span = Span(row=0, start=0, length=1, offset=0)
        nodes = self.plain_nodes(1)
        nodes[:, SAMPLE] = 0
        self._stage(self.largest, list(span), 1, TreeInputs(nodes, 1))
        for done, size in enumerate(sizes):
            progress(done / len(sizes))
            self._warm_up(size)
        if self.drafts:
            self.run(list(span), 1, roots=self.drafts.roots)
        out = torch.zeros(1, SAMPLE_FIELDS, device=self.device.torch)
        for filtered in (False, True):
            self.sample(out, filtered)

    def _sizes(self) -> list[StepSize]:
        """The sizes to warm up, largest first, so that CUDA graphs can reuse earlier memory."""
        tokens, spans, _, tree_samples = self.largest
        sizes = [StepSize(n, n, single_tokens=True) for n in padded_sizes(spans, SMALLEST_DECODE)]
        sizes += [StepSize(n, min(n, spans)) for n in padded_sizes(tokens, SMALLEST_MIXED)]
        for n in padded_sizes(tokens, SMALLEST_TREES) if tree_samples else ():
            sizes.append(StepSize(n, min(n, spans), tree_samples=min(n, tree_samples)))
        return sorted(sizes, reverse=True)

    def _padded(self, size: StepSize) -> StepSize:
        return size

    def _warm_up(self, size: StepSize) -> None:
        self._compute(size)

    def _execute(self, size: StepSize) -> None:
        self._compute(size)

    def _stage(
        self, size: StepSize, spans: list[int], tokens: int, trees: TreeInputs | None
    ) -> None:
        host_spans, _, host_nodes = self._inputs.on_host
        if (count := len(spans) // SPAN_FIELDS) < size.spans:  # a CUDA graph's padding
            host_spans[count : size.spans] = Span(row=0, start=0, length=0, offset=tokens)
        host_spans.reshape(-1)[: len(spans)] = spans
        if not trees:
            self._inputs.upload(through=0, rows=size.spans)
            return
        host_nodes[:tokens], host_nodes[tokens : size.tokens] = trees.nodes, -1
        self._inputs.upload(through=2, rows=size.tokens)  # and zeros for the samples' padding

    def _compute(self, size: StepSize) -> None:
        state, hidden = self.state, self.hidden[: size.tokens]
        layout = StepLayout(
            spans=self.spans[: size.spans],
            block_table=state.block_table,
            block_size=state.block_size,
            positions=self._positions[: size.tokens],
            slots=self._slots[: size.tokens],
            last_tokens=self._last_tokens[: size.spans],
            single_tokens=size.single_tokens,
            nodes=self._nodes[: size.tokens] if size.tree_samples else None,
        )
        if size.tree_samples:
            self.ops.place_trees(layout.spans, layout.nodes, self.drafts, self._tree_samples)
        memory, images = state.memory, self.images.rows(size.tokens) if self.images else None
        if memory.expert_tokens.numel():
            memory.expert_tokens.zero_()
        lengths = self._rope_lengths.on_device[0][: size.tokens, 0] if self._rope_lengths else None
        self.decoder.forward(Batch(self.ops, state.tokens, layout, memory, images, lengths), hidden)
        if size.tree_samples:
            hidden = hidden[self._tree_samples[: size.tree_samples].view(-1)[OFFSET]]
        elif not size.single_tokens:
            hidden = hidden[layout.last_tokens]
        self.decoder.logits(self.ops, hidden, self.logits[: len(hidden)])
        if size.tree_samples:
            self._verify(layout, size.tree_samples)

    def _verify(self, layout: StepLayout, samples: int) -> None:
        """Keep each accepted path in the text, and move its cache entries up behind its root.

        Their RoPE is already right.
        """
        ops, state, moves = self.ops, self.state, self._moves[: len(layout.spans)]
        results, drafted = self.verified[:samples, :SAMPLE_FIELDS], self.verified[:samples, -1]
        spans = self._tree_samples[:samples]
        ops.sample(self.logits[:samples], spans, state.sampling, None, results, filtered=True)
        step = layout.spans, layout.nodes, layout.slots
        ops.accept_drafts(*step, results, self.drafts, drafted, moves)
        state.memory.move(ops, moves.flatten(0, 1))
