"""The host's side of verification: drafts go into a plan, and the accepted path comes out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from tokenizers import Tokenizer

from stepscope.engine.profiling import label
from stepscope.engine.runner.runner import Runner
from stepscope.engine.speculation.drafter import Drafter, Verified
from stepscope.engine.speculation.switch import AutoSwitch
from stepscope.engine.step import LaunchedStep
from stepscope.models.text.token_text import TokenTexts
from stepscope.scheduler.draft_tree import Tree
from stepscope.scheduler.plan import LENGTH, Plan, flat_fields
from stepscope.scheduler.scheduler import Scheduler
from stepscope_storage.run_file.rows import Drafts, StepRow

# The fields of `Drafts.nodes`, the record of a step's trees.
DRAFT_FIELDS = 4
DRAFT_REQUEST, DRAFT_PARENT, DRAFT_TOKEN, DRAFT_ACCEPTED = flat_fields(DRAFT_FIELDS)


class Speculation:
    def __init__(
        self,
        drafter: Drafter,
        scheduler: Scheduler,
        runner: Runner,
        tokenizer: Tokenizer | None,
        automatic: bool,
    ) -> None:
        self._drafter, self._scheduler, self._runner = drafter, scheduler, runner
        self._token_texts = TokenTexts(tokenizer) if tokenizer else None
        self._switch = AutoSwitch() if automatic else None
        self._tokens_with_text: set[int] = set()
        self._drafting_s = 0.0

    @property
    def on(self) -> bool:
        return self._switch is None or self._switch.on

    def add_drafts(self, plan: Plan) -> None:
        """Divide what is left of the token budget and the cache evenly among the trees."""
        plan.speculating = True
        lengths = plan.spans[LENGTH]
        indices = [index for index in plan.sampling if lengths[index] == 1]
        spare = self._runner.draft_budget(plan)
        trees = {}
        with self._drafting():
            for served, index in enumerate(indices):
                sequence = plan.sequences[index]
                allowance = min(-(-spare // (len(indices) - served)), self._drafter.max_nodes - 1)
                depth = sequence.final_length - sequence.known
                drafts = self._scheduler.drafts_that_fit(sequence, allowance) if depth > 0 else 0
                tree = Tree.chain(sequence.tokens[-1:])
                if drafts:
                    tree = self._drafter.propose(sequence, 1 + drafts, depth)
                    self._scheduler.allocate_drafts(plan, sequence, len(tree.tokens) - 1)
                trees[index] = tree
                spare -= len(tree.tokens) - 1
        plan.attach_trees(trees)

    def launch(self, plan: Plan) -> LaunchedStep:
        with self._drafting():
            self._drafter.fill_drafts(plan)
        step = self._runner.launch(plan, self._drafter.token_table)
        with self._drafting():
            self._drafter.read_back_drafts(plan)
        hidden = self._runner.forward.hidden
        # While a GPU is busy with the step, the host's time is no part of the step's.
        with label("draft") if hidden.is_cuda else self._drafting():
            self._drafter.queue_next_drafts(step, hidden)
        return step

    def commit(self, step: LaunchedStep, row: StepRow) -> Drafts | None:
        """Keep each accepted path in the KV cache, and free the blocks of rejected drafts."""
        if self._switch:
            self._switch.observe(row, step.plan.speculating)
        if not step.plan.speculating:
            return None
        plan, draft_ms = step.plan, self._drafting_s * 1e3
        self._drafting_s = 0.0
        nodes: list[int] = []
        verified = []
        for index in plan.sampling:
            sequence, tree = plan.sequences[index], plan.trees.get(index)
            span = plan.span(index)
            last, sampled = span.length - 1, []
            if tree and (path := step.paths.get(index)):
                last, sampled = path[-1], step.sampled(index)
                nodes += _recorded(sequence.index, tree, path)
            verified.append(Verified(sequence, span.offset + last, sampled))
        self._runner.keep_paths(step)  # before the blocks that it reads are freed
        for index, path in step.paths.items():
            self._scheduler.accept_drafts(plan.sequences[index], len(path) - 1)
        with self._drafting():
            self._drafter.observe(verified, self._runner.forward.hidden)
        return Drafts(draft_ms, nodes, self._new_token_texts(nodes[DRAFT_TOKEN]))

    def _new_token_texts(self, tokens: list[int]) -> dict[int, str]:
        new, texts = set(tokens) - self._tokens_with_text, self._token_texts
        self._tokens_with_text |= new
        return {token: texts.text_of(token) for token in new} if texts else {}

    @contextmanager
    def _drafting(self) -> Iterator[None]:
        began = time.perf_counter()
        with label("draft"):
            yield
        self._drafting_s += time.perf_counter() - began


def _recorded(request: int, tree: Tree, path: list[int]) -> list[int]:
    """The tree as `Drafts.nodes`. A root without drafts is not recorded."""
    if len(tree.tokens) == 1:
        return []
    nodes, accepted = [request] * (DRAFT_FIELDS * len(tree.tokens)), [0] * len(tree.tokens)
    for node in path:
        accepted[node] = 1
    nodes[DRAFT_PARENT], nodes[DRAFT_TOKEN] = tree.parents, tree.tokens
    nodes[DRAFT_ACCEPTED] = accepted
    return nodes
