"""Masks, acceptance, and what the n-gram and lookahead drafters propose."""

import pytest

from stepscope.config import RunConfig
from stepscope.config.request import Lookahead, OutputSettings
from stepscope.drafters.lookahead import Search, tree_parents
from stepscope.drafters.ngram import NgramDrafter
from stepscope.errors import InputError
from stepscope.scheduler.draft_tree import Tree, depths_and_masks
from stepscope.scheduler.sequence import Sequence


def test_the_lookahead_tree_of_3_3_2():
    depths, masks = depths_and_masks(tree_parents(columns=3, height=2, guesses=2), 1).T.tolist()
    assert depths == [0, 1, 1, 2, 2, 3, 1, 2, 1, 2]
    assert masks == [1, 3, 5, 13, 21, 53, 65, 193, 257, 769]


def test_masks_past_32_nodes_take_more_words_and_bit_31_is_the_sign():
    rows = depths_and_masks(Tree.chain(list(range(34))).parents, 2).tolist()
    assert rows[30:] == [[30, 2**31 - 1, 0], [31, -1, 0], [32, -1, 1], [33, -1, 3]]


def test_the_longest_agreeing_path_is_accepted_even_behind_a_twin():
    tree = Tree([9, 1, 2, 1, 3, 4], (-1, 0, 1, 0, 3, 4))
    assert tree.accepted_path([1, 7, 0, 3, 5, 0]) == [0, 3, 4]
    assert tree.accepted_path([8, 2, 0, 3, 4, 0]) == [0]


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 9, 3, 6, 2, 3], [4, 5, 9, 3]),  # the longest match, not the latest
        ([1, 2, 1, 3, 1], [3, 1, 3, 1]),  # the latest of equals, and on past the end
        ([1, 2, 3], []),
    ],
)
def test_ngram_lookup(tokens, drafts):
    tree = NgramDrafter(8).propose(Sequence(0, tokens, OutputSettings()), nodes=5, depth=9)
    assert tree == Tree.chain([tokens[-1], *drafts])


def guesses_in(tree, window_nodes, height=2):
    tokens = tree.tokens[window_nodes:]
    return [tokens[start : start + height] for start in range(0, len(tokens), height)]


def test_the_pool_keeps_the_newest_continuations():
    tokens = [1, 2, 3, 1, 4, 5, 1, 2, 3, 1, 6, 7, 1]
    tree = Search(Lookahead(3, 3, 2), tokens, seed=0).tree(tokens, nodes=10)
    assert guesses_in(tree, 6) == [[6, 7], [2, 3]]


def test_a_column_yields_an_ngram_keyed_by_the_token_that_it_drops():
    search = Search(Lookahead(1, 3, 2), [5], seed=0)
    assert search.tree([5, 8], nodes=6).tokens == [8, 5]
    search.advance([0, 42])
    assert guesses_in(search.tree([5, 8, 8], nodes=6), 2) == [[5, 42]]


@pytest.mark.parametrize("nodes", range(2, 12))
def test_lookahead_shrinks_to_the_nodes_that_it_is_given(nodes):
    tokens = [1, 2, 3, 1, 4, 5, 1]
    tree = Search(Lookahead(3, 3, 2), tokens, seed=0).tree(tokens, nodes)
    assert len(tree.parents) == len(tree.tokens) <= nodes
    assert tree.tokens[0] == 1 and 4 in tree.tokens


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
