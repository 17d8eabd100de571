"""The heads must draft from the node at which the verifier's own path ends."""

import random

import pytest
import torch

from stepscope.drafters.medusa.acceptance import nodes_of, path_ends
from stepscope.engine.devices import open_device
from stepscope.engine.step import LaunchedStep
from stepscope.scheduler.draft_tree import Tree
from stepscope.scheduler.plan import Plan

# Each node has a child for token 0 and one for token 1, down to a depth of 3.
TREE = Tree([9, *[0, 1] * 7], (-1, *(node // 2 for node in range(14))))


@pytest.mark.parametrize("name", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_trees_beside_a_prompts_last_chunk_and_a_chunk_that_samples_nothing(name):
    spans = [0, 0, 6, 0, 1, 0, 4, 6, 2, 50, 15, 10, 3, 70, 1, 25, 4, 90, 15, 26]
    trees = {2: TREE, 3: Tree.chain([9]), 4: TREE}
    plan = Plan(0, 0.0, spans=spans, sampling=[1, 2, 3, 4], trees=trees)
    device, choose, depths = open_device(name), random.Random(0).choices, set()
    for _ in range(20):
        results = torch.zeros(33, 3, pin_memory=device.is_gpu)
        results[:, 0] = torch.tensor(choose([0, 1, 2], k=33))
        step = LaunchedStep(plan, device.stopwatch(), results, [0, 1, 2, 17, 18, 33])
        first, second = (TREE.accepted_path(step.sampled(index)) for index in (2, 4))
        ends = path_ends(device, nodes_of(step), results, depth=3)
        assert ends.tolist() == [9, 10 + first[-1], 25, 26 + second[-1]]
        depths.add(len(first) - 1)
    assert depths == {0, 1, 2, 3}
