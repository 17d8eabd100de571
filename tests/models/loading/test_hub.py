"""Revisions and the cache, with a stand-in for the hub on loopback."""

import shutil

import pytest
import torch
from safetensors.torch import load, save

from mock_hub import COMMIT, MODEL, WEIGHTS, fetch, files_of
from stepscope import RunConfig, run
from stepscope.analysis.naming import short_model_name
from stepscope.engine.devices import open_device
from stepscope.engine.loaded_model import LoadedModel
from stepscope.errors import InputError
from stepscope.models.loading.hub import fetch_description, local_folder, pinned
from stepscope.store import open_store
from stepscope.workloads.preview.preview import preview

pytestmark = pytest.mark.slow

BRANCH, OTHER = "release/v2", "b" * 40
CONFIG = RunConfig(model=MODEL, device="cpu", dtype="float32", prompts="Hi", prefill_only=True)


@pytest.fixture
def hub(hub):
    """Has a branch with other weights."""
    negated = {name: -tensor for name, tensor in load(hub.files[WEIGHTS]).items()}
    hub.commits[OTHER] = hub.files | {WEIGHTS: save(negated, {"format": "pt"})}
    hub.refs[BRANCH] = OTHER
    return hub


def point(hub, branch, commit):
    """In the cache, as a download of that branch does."""
    ref = hub.snapshot().parents[1] / "refs" / branch
    ref.parent.mkdir(parents=True, exist_ok=True)
    ref.write_text(commit)


def unplug(hub):
    hub.intercept = lambda request: (403, {})
    hub.requests.clear()


def test_a_run_loads_the_revision_named_and_records_its_commit(hub, tmp_path):
    report = run(CONFIG.changed(model=f"{MODEL}@{BRANCH}"), logits=True)
    assert open_store().run(report.id).setup.revision == OTHER
    assert files_of(hub.snapshot(OTHER)) == hub.commits[OTHER]
    copy = shutil.copytree(hub.snapshot(OTHER), tmp_path / "copy")
    assert torch.equal(report.logits[0], run(CONFIG.changed(model=copy), logits=True).logits[0])


def test_every_rank_loads_the_commit_of_rank_0(hub, tiny_model):
    fetch(f"{MODEL}@{BRANCH}")
    # The branch moves on after rank 0 has chosen, and before the others do.
    hub.intercept = lambda request: WEIGHTS in request and point(hub, "main", OTHER)
    sharded = run(CONFIG.changed(pp=2), logits=True)
    alone = run(CONFIG.changed(model=tiny_model), logits=True)
    torch.testing.assert_close(sharded.logits[0], alone.logits[0])


def test_a_short_name_keeps_the_revision():
    names = (MODEL, f"{MODEL}@{BRANCH}", pinned(MODEL, COMMIT), "/home/me@work/tiny")
    assert list(map(short_model_name, names)) == ["tiny", f"tiny@{BRANCH}", "tiny@c0ffee0", "tiny"]


def test_a_commit_is_fetched_by_itself(hub):
    assert files_of(fetch(f"{MODEL}@{OTHER}")) == hub.commits[OTHER]


def test_a_cached_revision_needs_no_hub_by_its_branch_or_its_commit(hub):
    fetch()
    fetch(f"{MODEL}@{BRANCH}")
    unplug(hub)
    for name in (MODEL, f"{MODEL}@main", pinned(MODEL, COMMIT)):
        assert fetch(name) == local_folder(name) == hub.snapshot()
    for name in (f"{MODEL}@{BRANCH}", pinned(f"{MODEL}@{BRANCH}", OTHER)):
        assert fetch(name) == local_folder(name) == hub.snapshot(OTHER)
    assert not hub.requests


@pytest.mark.parametrize("revision", ["release", "d" * 40])
def test_an_unknown_revision_is_named(hub, revision):
    point(hub, BRANCH, OTHER)
    with pytest.raises(InputError, match=f"no such revision as {MODEL}@{revision}"):
        fetch(f"{MODEL}@{revision}")


@pytest.mark.parametrize("revision", ["", "../main", "/main", "a b", "a\0", "a" * 300])
def test_what_cannot_be_a_revision_is_refused_without_asking(hub, revision):
    with pytest.raises(InputError, match="cannot be a revision"):
        fetch(f"{MODEL}@{revision}")
    assert not hub.requests


def test_a_folder_with_an_at_sign_stays_a_folder(hub, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(tiny_model, name := f"{MODEL}@main")
    assert fetch(name).samefile(folder)
    assert (pinned(name, COMMIT), hub.requests) == (name, [])


def test_a_loaded_model_serves_its_commit_under_any_name_and_no_other(hub):
    def served():
        names = (MODEL, pinned(MODEL, COMMIT), pinned(MODEL, OTHER), hub.snapshot())
        return [model.serves(CONFIG.changed(model=name)) for name in names]

    fetch(f"{MODEL}@{BRANCH}")
    model = LoadedModel(CONFIG, open_device("cpu"), lambda *_: None)
    point(hub, "main", OTHER)
    model.load(lambda *_: None)
    assert served() == [False, True, False, False]
    point(hub, "main", COMMIT)
    assert served() == [True, True, False, False]


@pytest.mark.parametrize("lost", ["generation_config.json", WEIGHTS])
def test_a_partial_copy_is_completed_and_never_used_as_it_is(hub, lost):
    (fetch() / lost).resolve().unlink()
    unplug(hub)
    assert local_folder(MODEL) == (hub.snapshot() if lost == WEIGHTS else None)
    with pytest.raises(InputError, match="403"):
        fetch()
    hub.recover()
    assert files_of(fetch()) == hub.files


def test_a_copy_that_transformers_made_needs_no_hub(hub, tiny_model):
    """It has no listing."""
    shutil.copytree(tiny_model, hub.snapshot())
    point(hub, "main", COMMIT)
    assert (fetch(), hub.requests) == (hub.snapshot(), [])


def test_beside_tokenizer_json_the_older_files_are_not_missed(hub):
    hub.files["tokenizer.model"] = b"never read"
    (fetch() / "tokenizer.model").resolve().unlink()
    unplug(hub)
    assert (fetch(), hub.requests) == (hub.snapshot(), [])


@pytest.mark.parametrize(
    ("name", "reason"),
    [("pytorch_model.bin", f"{MODEL} has no {WEIGHTS}"), ("quant_config.json", "quantized")],
)
def test_a_preview_knows_what_the_hub_lacks_or_has_beside_the_weights(hub, name, reason):
    hub.files[name] = hub.files.pop(WEIGHTS) if name.endswith(".bin") else b"{}"
    fit = preview(CONFIG, None, on_gpu=False, download=True).fit
    assert fit.backend is None and reason in fit.problem


def test_a_copy_without_weights_follows_its_branch_if_the_hub_answers(hub):
    fetch_description(MODEL)
    hub.refs["main"] = OTHER
    unplug(hub)
    assert fetch_description(MODEL) == hub.snapshot()
    hub.recover()
    assert fetch_description(MODEL) == hub.snapshot(OTHER)


@pytest.mark.parametrize("xet", [False, True])
def test_a_download_asks_for_the_model_alone_and_prints_nothing(hub, xet, capfd):
    hub.xet = xet
    assert files_of(fetch()) == hub.files
    assert ("GET /xorb" in hub.requests) == xet
    wanted = (MODEL, "/reconstructions/", "/xorb")
    assert [each for each in hub.requests if not any(map(each.__contains__, wanted))] == []
    assert capfd.readouterr() == ("", "")
