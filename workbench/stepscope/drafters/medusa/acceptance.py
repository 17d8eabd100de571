"""Finds where each accepted path ends on the device, so the heads need not wait for the host.

This picks only the state that the next drafts come from. The verifier alone decides the output.
"""

from typing import NamedTuple

from torch import Tensor

from stepscope.engine.devices import Device
from stepscope.engine.runner.device_state import NO_TOKEN
from stepscope.engine.runner.staging import upload_table
from stepscope.engine.step import SAMPLED_TOKEN, LaunchedStep
from stepscope.scheduler.draft_tree import Tree


class Node(NamedTuple):
    request: int
    """Its request's index among those that sample in the step."""
    hidden_row: int
    parent: int
    """An index among all the step's nodes. A root is its own parent."""
    parent_sample: int
    draft: int = NO_TOKEN


def nodes_of(step: LaunchedStep) -> list[Node]:
    """The nodes of all the step's trees. A span without a tree counts as a lone root."""
    plan, nodes = step.plan, list[Node]()
    for request, index in enumerate(plan.sampling):
        span = plan.span(index)
        tokens, parents = plan.trees.get(index) or Tree.chain([NO_TOKEN])
        row = span.offset + span.length - len(tokens)
        root, sample = len(nodes), step.first_samples[index]
        nodes.append(Node(request, row, root, sample))
        for node, parent in enumerate(parents[1:], 1):
            nodes.append(Node(request, row + node, root + parent, sample + parent, tokens[node]))
    return nodes


def path_ends(device: Device, nodes: list[Node], results: Tensor, depth: int) -> Tensor:
    """Each request's hidden row, for trees up to `depth` whose deeper nodes come later.

    `results` are the step's. They are on the host, but the device reads them only after the step.
    """
    flat = [number for node in nodes for number in node]
    table = upload_table(device, flat, len(Node._fields)).long()  # or each lookup would convert
    requests, rows, parents, samples, drafts = table.unbind(1)
    sampled = results.to(device.torch, non_blocking=True)[:, SAMPLED_TOKEN]
    accepted = (drafts == NO_TOKEN) | (drafts == sampled[samples])
    for _ in range(depth - 1):
        accepted = accepted & accepted[parents]
    ends = rows.new_zeros(nodes[-1].request + 1)
    return ends.scatter_reduce_(0, requests, rows * accepted, "amax")
