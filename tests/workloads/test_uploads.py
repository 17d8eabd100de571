import os
import time

from recorded_runs import record
from stepscope.experiments import control
from stepscope.experiments.plan import Plan
from stepscope.store import open_store
from stepscope.workloads.sources.uploads import (
    IMAGES,
    MAX_UNUSED_S,
    remove_unused_uploads,
    store_upload,
)
from stepscope_storage.catalog.records import NewRun


def test_an_upload_goes_once_it_is_a_day_old_and_nothing_names_it():
    store, long_ago = open_store(), time.time() - MAX_UNUSED_S - 60
    names = ("run", "experiment", "uploaded again", "unused")
    paths = {name: store_upload(store.home, "a.txt", name.encode()) for name in names}
    paths |= {name: store_upload(store.home, "a.png", name.encode(), IMAGES) for name in "AB"}
    for path in paths.values():
        os.utime(path.parent, (long_ago, long_ago))
    store_upload(store.home, "a.txt", b"uploaded again")
    run_id = record(lambda sink: None, workload=paths["run"])
    record(lambda sink: None, image=paths["A"])
    plan = Plan(base={}, vary={"workload": (str(paths["experiment"]),)})
    control.cancel(store, control.start(store, plan))

    def kept():
        remove_unused_uploads(store)
        return [name for name, path in paths.items() if path.exists()]

    assert kept() == ["run", "experiment", "uploaded again", "A"]
    store.delete(run_id)
    assert not paths["run"].exists()
    assert kept() == ["experiment", "uploaded again", "A"]


def test_a_fresh_upload_goes_with_the_last_run_that_names_it():
    store = open_store()
    used, unused = (store_upload(store.home, "a.txt", text) for text in (b"used", b"in a form"))
    first, second = (record(lambda sink: None, workload=used) for _ in range(2))
    store.delete(first)
    assert used.exists()
    store.delete(second)
    assert not used.exists() and unused.exists()


def test_an_upload_is_kept_by_a_training_or_by_an_experiments_shared_settings():
    store = open_store()
    workload = store_upload(store.home, "a.txt", b"training")
    image = store_upload(store.home, "a.png", b"experiment", IMAGES)
    job_id = store.trainings.submit(NewRun({"workload": str(workload)}), {})
    experiment = store.experiments.create(None, {"image": str(image)}, {}, 1)
    store.delete(record(lambda sink: None, workload=workload, image=image))
    assert workload.exists() and image.exists()
    store.delete(job_id)
    assert not workload.exists() and image.exists()
    store.delete_experiment(experiment.id)
    assert not image.exists()
