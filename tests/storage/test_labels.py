"""An edit of a run's labels loses nothing that was written elsewhere meanwhile."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from recorded_runs import record
from stepscope.store import open_store


@pytest.fixture
def run_id():
    return record(lambda sink: None, name="first", tag=["a", "b"])


def test_an_edit_touches_only_what_is_given(run_id):
    store = open_store()
    store.edit_labels(run_id, notes="Slow.", add_tags=[" c "])
    run = store.edit_labels(run_id, remove_tags=["a"])
    assert (run.name, run.notes, run.tags) == ("first", "Slow.", ["b", "c"])
    assert store.edit_labels(run_id, name=" ", notes="") == run._replace(name=None, notes="")


def test_tags_added_at_once_are_all_kept(run_id):
    store = open_store()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda tag: store.edit_labels(run_id, add_tags=[tag]), "cdefghij"))
    assert sorted(store.run(run_id).tags) == list("abcdefghij")


@pytest.mark.parametrize(
    ("before", "elsewhere", "here", "expected"),
    [
        ("Old", "Old", "Mine", "Mine"),
        ("Old", "Theirs", "Old", "Theirs"),
        ("Old", "Same", "Same", "Same"),
        ("Old", "Theirs", "Mine", "Mine\n\nTheirs"),
        ("Old", "Old\nTheirs", "Old, mine", "Old, mine\n\nTheirs"),
        ("Old", "Older", "", "Older"),
        ("", "Theirs", "Mine", "Mine\n\nTheirs"),
    ],
)
def test_notes_that_changed_elsewhere_keep_both_texts(run_id, before, elsewhere, here, expected):
    store = open_store()
    store.edit_labels(run_id, notes=elsewhere)
    assert store.edit_labels(run_id, notes=here, notes_before=before).notes == expected
