"""The shapes of trees, their masks, and acceptance on the host."""

import pytest

from stepscope.config import RunConfig
from stepscope.config.requests.output import Lookahead
from stepscope.drafters.lookahead import shape_tree
from stepscope.errors import InputError
from stepscope.scheduler.draft_tree import Tree, TreeShape, chain


def test_the_lookahead_tree_of_3_3_2():
    columns, tree = shape_tree(Lookahead(3, 3, 2), nodes=10)
    depths, masks = tree.table.T.tolist()
    assert (columns, tree.picks) == (3, tuple(range(1, 10)))
    assert depths == [0, 1, 1, 2, 2, 3, 1, 2, 1, 2]
    assert masks == [1, 3, 5, 13, 21, 53, 65, 193, 257, 769]


def test_masks_past_32_nodes_take_more_words_and_bit_31_is_the_sign():
    rows = chain(33).table.tolist()
    assert rows[30:] == [[30, 2**31 - 1, 0], [31, -1, 0], [32, -1, 1], [33, -1, 3]]


def test_a_missing_draft_takes_its_descendants_with_it():
    tree = TreeShape(parents=(-1, 0, 1, 0, 3), picks=(4, 3, 2, 1))
    assert tree.without_gaps([0, 8, 7, 6, -1]) == TreeShape((-1, 0, 1), (2, 1))


def test_the_longest_agreeing_path_is_accepted_even_behind_a_twin():
    tree = Tree([9, 1, 2, 1, 3, 4], (-1, 0, 1, 0, 3, 4))
    assert tree.accepted_path([1, 7, 0, 3, 5, 0]) == [0, 3, 4]
    assert tree.accepted_path([8, 2, 0, 3, 4, 0]) == [0]


@pytest.mark.parametrize("nodes", range(2, 12))
def test_lookahead_shrinks_to_the_nodes_that_it_is_given(nodes):
    _, tree = shape_tree(Lookahead(3, 3, 2), nodes)
    first_guess = 3 * 2
    assert 1 + len(tree.picks) == len(tree) <= nodes and first_guess in tree.picks


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lookahead": "7,5"}, "Write W,N,G"),
        ({"lookahead": "4,1,4"}, "N of 2 or more"),
        ({"lookahead": "50,9,50"}, "800 tokens"),
        ({"speculate": "draft"}, "needs draft_model"),
        ({"speculate": "medusa"}, "needs medusa_heads"),
        ({"speculate": "ngram", "cache": "none"}, "needs a cache"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        RunConfig.parse({"prompts": "x", **settings})
