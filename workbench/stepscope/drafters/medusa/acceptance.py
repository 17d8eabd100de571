"""Where each accepted path ends, found on the device, so that the heads need not wait for the host.

This picks only the state that the next drafts come from. The output is the verifier's alone.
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
    """Counted among those that draw a token in the step."""
    hidden_row: int
    parent: int
    """Counted among all the step's nodes. A root is its own."""
    parents_draw: int
    draft: int = NO_TOKEN


def nodes_of(step: LaunchedStep) -> list[Node]:
    """A span without a tree counts as one with only a root."""
    plan, nodes = step.plan, list[Node]()
    for request, place in enumerate(plan.sampling):
        span = plan.span(place)
        tokens, parents = plan.trees.get(place) or Tree.chain([NO_TOKEN])
        row = span.offset + span.length - len(tokens)
        root, draw = len(nodes), step.first_samples[place]
        nodes.append(Node(request, row, root, draw))
        for node, parent in enumerate(parents[1:], 1):
            nodes.append(Node(request, row + node, root + parent, draw + parent, tokens[node]))
    return nodes


def path_ends(device: Device, nodes: list[Node], results: Tensor, depth: int) -> Tensor:
    """Each request's hidden row, for trees up to `depth` whose deeper nodes come later.

    `results` are the step's. They are on the host, but the device reads them only after the step.
    """
    flat = [number for node in nodes for number in node]
    table = upload_table(device, flat, len(Node._fields)).long()  # or each lookup would convert
    requests, rows, parents, draws, drafts = table.unbind(1)
    drawn = results.to(device.torch, non_blocking=True)[:, SAMPLED_TOKEN]
    accepted = (drafts == NO_TOKEN) | (drafts == drawn[draws])
    for _ in range(depth - 1):
        accepted = accepted & accepted[parents]
    ends = rows.new_zeros(nodes[-1].request + 1)
    return ends.scatter_reduce_(0, requests, rows * accepted, "amax")
