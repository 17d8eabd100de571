import random

import pytest

from stepscope.analysis.comparison.labels import shortened
from stepscope.charts.comparison import chart_labels

BEFORE, AFTER = "You are a helpful assistant. " * 3, " Answer in one short sentence." * 3


@pytest.mark.parametrize("template", ["{}" + AFTER, BEFORE + "{}" + AFTER, BEFORE + "{}"])
def test_a_long_label_keeps_what_tells_it_apart(template):
    words = ["French", "German"]
    for word, label in zip(words, shortened(list(map(template.format, words)), 24), strict=True):
        assert word in label and len(label) <= 24


def test_a_grids_labels_keep_each_place_in_which_they_differ():
    points = [(word, cache) for word in ("French", "German") for cache in ("static", "dynamic")]
    labels = chart_labels(
        [f"system={BEFORE}{word}{AFTER}, cache={cache}" for word, cache in points]
    )
    for point, label in zip(points, labels, strict=True):
        assert all(value in label.replace("<br>", "") for value in point)
        assert max(map(len, label.split("<br>"))) <= 28


def test_labels_are_equal_after_only_if_they_were_before():
    rng = random.Random(0)
    for _ in range(200):
        labels = ["".join(rng.choices("ab", [9, 1], k=rng.randrange(30))) for _ in range(8)]
        short = shortened(labels, 8)
        assert list(map(short.index, short)) == list(map(labels.index, labels))
        assert all(
            after == before for before, after in zip(labels, short, strict=True) if len(before) <= 8
        )
