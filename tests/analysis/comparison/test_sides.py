"""Which of the runs that a side names count as its repeats, and what is said of the others."""

import json

import pytest

from recorded_runs import record, record_run
from stepscope.analysis.comparison.comparison import compare
from stepscope.analysis.comparison.sides import LeftOut, group_repeats
from stepscope.cli import main
from stepscope.errors import InputError
from stepscope.experiments.control import repeat_sides
from stepscope.experiments.sides import find_sides, group_label
from stepscope.export.html_report import comparison_html
from stepscope.store import open_store
from stepscope_storage.run_file.inputs import write_input
from stepscope_storage.run_file.rows import RequestRow

pytestmark = pytest.mark.slow


def compared(*references):
    return compare(open_store(), find_sides(open_store(), references))


def grouped(*run_ids):
    return group_repeats(list(map(open_store().run, run_ids)), open_store())


def of_file(*prompts, **options):
    """A run of prompts.txt as it then was. A prompt is a text, or a chat by role."""

    def write(sink):
        for request, prompt in enumerate(prompts):
            said = [("user", prompt)] if isinstance(prompt, str) else prompt
            chat = [{"role": role, "content": text} for role, text in said]
            sink.add_request(RequestRow(request, chat, said[-1][1], [*str(said).encode()], {}))

    return record(write, workload="prompts.txt", **options)


def test_more_repeats_that_all_fail_are_not_counted_and_give_their_error(capsys):
    store = open_store()
    sides = find_sides(store, [record_run(name="A"), record_run(name="B")])
    references = repeat_sides(store, sides, 5)
    assert group_label(store, references[0]).endswith("(1 of 6 runs: 5 to come)")
    store.queue.cancel(store.queue.waiting()[-1])
    with store.owners.hold() as owner:
        while run := store.queue.claim(owner):
            store.finish(run.id, "failed", "The model is gone.")

    found = compared(*references)
    standings = ["1 of 6 runs: 5 failed", "1 of 6 runs: 4 failed, 1 cancelled"]
    assert [side.standing for side in found.sides] == standings
    first, *failed = references[0].split("+")
    assert group_label(store, references[0]) == f"{first}+… ({standings[0]})"
    warning = f"A leaves out 5 runs, failed ({', '.join(failed)}): The model is gone."
    assert found.warnings[0] == warning and warning in comparison_html(store, found)
    assert main(["compare", *references]) == 0 and warning in capsys.readouterr().out
    assert main(["compare", *references, "--json"]) == 0
    side = json.loads(capsys.readouterr().out)["sides"][0]
    assert side["runs"] == [first]
    assert side["left_out"][0] == {
        "run": failed[0],
        "reason": "failed",
        "error": "The model is gone.",
    }
    with pytest.raises(InputError, match=r"no finished run.*The model is gone"):
        compared(first, "+".join(failed))


def test_a_warm_up_is_never_a_repeat():
    warmup, other_warmup = (record_run(placement={"warmup": True}) for _ in range(2))
    a, b = record_run(tag="mine"), record_run(tag="mine")
    static = record_run(cache="static")
    side = compared(f"{warmup}+{a}+{b}", static).sides[0]
    assert ([run.id for run in side.runs], side.left_out) == ([a, b], (LeftOut(warmup, "warmup"),))
    assert grouped(warmup, a, b, static) == [f"{a}+{b}", static]
    assert grouped(warmup, other_warmup, a, b) == [a, b]
    (warning,) = compared(*grouped(warmup, a)).warnings
    assert warning.startswith(f"{warmup} was a warm-up")


def test_runs_of_an_edited_file_are_not_pooled():
    old, a, b = (of_file(prompt, tag="mine") for prompt in ("Old", "New", "New"))
    for reference in ("tag:mine", f"{old}+{a}+{b}"):
        found = compared(reference, of_file("New"))
        assert [run.id for run in found.sides[0].runs] == [a, b]
        (warning,) = found.warnings
        assert warning.endswith(f"leaves out 1 run, with other prompts or images ({old}).")
    failed = of_file(status="failed")
    assert grouped(failed, old, a, b) == [f"{failed}+{old}", f"{a}+{b}"]
    assert main(["compare", "tag:mine", a, "--fail-on-output-change"]) == 2


def test_runs_of_an_edited_image_are_not_pooled():
    a, b, c = (of_file("Look", image="cat.png") for _ in range(3))
    for run_id, image in ((a, b"cat"), (b, b"cat"), (c, b"dog")):
        write_input(open_store().run_path(run_id), [], [image])
    assert grouped(a, b, c) == [f"{a}+{b}", c]


def test_later_turns_are_the_same_input_whatever_the_model_answered():
    def conversation(answer, follow_up):
        later = [("user", "Hi"), ("assistant", answer), ("user", follow_up)]
        return of_file("Hi", later, turns=2)

    a, b, c = conversation("Yes", "Why?"), conversation("No", "Why?"), conversation("No", "How?")
    assert grouped(a, b, c) == [f"{a}+{b}", c]


def test_a_comparison_outlives_a_deleted_repeat_but_a_gate_does_not_guess(capsys):
    a, b, c, other = (record_run(name="A") for _ in range(4))
    open_store().delete(a)
    found = compared(f"{a}+{b}+{c}", other)
    assert [run.id for run in found.sides[0].runs] == [b, c]
    assert found.warnings == [f"A (1) leaves out 1 run, deleted or mistyped ({a})."]
    for gate in ("slowdown", "unknown", "output-change"):
        assert main(["compare", f"{a}+{b}+{c}", other, f"--fail-on-{gate}"]) == 2
        assert a in capsys.readouterr().err
    assert main(["compare", f"{b}+typo", other]) == 2
    open_store().run_path(c).unlink()
    assert main(["compare", f"{b}+{c}", other]) == 2
    assert f"{c}.db: it is missing" in capsys.readouterr().err


def test_a_report_names_what_ran_and_shows_each_sides_prompt():
    def chat(system):
        return [("system", system), ("user", "Same question")]

    first = of_file("Shared", "Apples", chat("Be brief"), model="org/one")
    second = of_file("Shared", "Pears", chat("Be kind"), environment={"device_name": "H200"})
    body = comparison_html(open_store(), compared(first, second)).partition("<body>")[2]
    assert "<td>Model</td><td>one</td>" in body
    assert "<td>Hardware</td><td>Test CPU</td><td>H200</td>" in body
    assert [body.count(text) for text in ("Shared", "Apples", "Pears", "Be kind")] == [1] * 4


def test_a_template_that_writes_the_date_leaves_runs_repeats():
    def on_day(day):
        chat = [{"role": "user", "content": "Hi"}]
        return record(lambda sink: sink.add_request(RequestRow(0, chat, "Hi", [day, 1], {})))

    side, _ = compared(f"{on_day(1)}+{on_day(2)}", on_day(2)).sides
    assert len(side.runs) == 2
