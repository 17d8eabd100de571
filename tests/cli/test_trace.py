import json

import pytest

from made_traces import eager_trace, engine_trace, server_trace
from recorded_runs import record_run
from stepscope.cli import main
from stepscope.store import open_store


@pytest.fixture
def trace(capsys):
    def command(*arguments):
        status = main(["trace", *map(str, arguments)])
        return status, *capsys.readouterr()

    return command


def test_json_has_the_promised_names(trace, tmp_path):
    status, out, err = trace(eager_trace().save(tmp_path / "a.json.gz"), "--json")
    document = json.loads(out)
    assert (status, err) == (0, "")
    assert (document["kernel_count"], document["kernel_time_us"]) == (6, 177)
    assert document["gpu_busy"] == pytest.approx(0.06)
    kernel, operator = document["kernels"][0], document["operators"][0]
    assert {"name": "unheard_of", "calls": 3, "device_time_us": 120.003}.items() <= kernel.items()
    assert {"name": "aten::mm", "calls": 3, "device_time_us": 123.003}.items() <= operator.items()


def test_a_runs_step_is_summarised_alone(trace):
    run_id = record_run()
    engine_trace().save(open_store().trace_folder(run_id) / "steps-10-13.1.pt.trace.json.gz")
    assert json.loads(trace(run_id, "--json")[1])["kernel_count"] == 9
    assert json.loads(trace(run_id, "--step", 11, "--json")[1])["kernel_time_us"] == 711
    assert trace(run_id, "--step", 11)[1].startswith("GPU busy 100%, 2 launches in step 11: ")
    status, _, err = trace(run_id, "--step", 3)
    assert status == 2 and "from 10 to 12" in err


def test_the_text_leads_with_the_sentence_and_keeps_names_harmless(trace, tmp_path):
    _, out, _ = trace(engine_trace(sampler="sample\x1b[2J").save(tmp_path / "a.json"))
    assert out.startswith("GPU busy 100%, 2 launches a step")
    assert "decode_attention" in out and "\x1b" not in out
    assert "exclusive time does not" in out


def test_a_steps_batch_is_in_the_text_and_the_json(trace, tmp_path):
    path = server_trace("step[EXTEND bs=1 toks=900]", "step[DECODE bs=3]").save(tmp_path / "a.json")
    assert "prefill, 1 request, 900 tokens" in trace(path)[1]
    (step,) = json.loads(trace(path, "--step", 1, "--json")[1])["steps"]
    assert step["batch"] == {"phase": "decode", "requests": 3, "tokens": None}


def test_two_traces_are_compared(trace, tmp_path):
    paths = [engine_trace(attention_us=us).save(tmp_path / f"{us}.json") for us in (300, 400)]
    largest = json.loads(trace(*paths, "--json")[1])["kernels"][0]
    assert (largest["name"], largest["difference_us"]) == ("decode_attention", 100)
    assert "decode_attention grew 300 µs 400 µs 100 µs" in " ".join(trace(*paths)[1].split())


@pytest.mark.parametrize(
    ("argument", "cause"), [("abc123", "no run"), ("missing.json", "cannot be read")]
)
def test_what_is_not_there_is_bad_input(trace, argument, cause):
    status, out, err = trace(argument, "--json")
    assert (status, out) == (2, "") and cause in err
