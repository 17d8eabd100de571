"""Imported runs in the other commands, however little their files hold."""

import json

import pytest

import stepscope
from stand_in_servers import standing_in
from stepscope import InputError
from stepscope.cli import main

pytestmark = pytest.mark.slow


def test_a_summary_alone_is_compared_but_judged_by_no_slo(samples, opened, capsys, tmp_path):
    one, other, *_ = (run.id for run in opened(samples.path("vllm/appended.json")))
    theirs = [each["output_throughput"] for each in samples.lines("vllm/appended.json")]
    compared = stepscope.compare(one, other, slo="ttft_p99<1s")
    assert compared.speed.ratio == pytest.approx(theirs[1] / theirs[0])
    assert compared.slo_met is None and "No SLO can be judged" in compared.warnings[-1]
    assert compared.outputs.identical is None
    for gate in (["--fail-on-slo", "--slo", "ttft_p99<1s"], ["--fail-on-output-change"]):
        assert main(["compare", one, other, *gate]) == 2
    for sides in ([one], [one, other]):
        assert main(["report", *sides, "--output", str(tmp_path / "report.html")]) == 0
    assert main(["show", one]) == 0 and "--save-detailed" in capsys.readouterr().out
    assert main(["again", one]) == 2
    with pytest.raises(InputError, match="nothing that could be plotted"):
        stepscope.load(one).plot()


def test_goodput_is_over_the_tools_duration_even_without_start_times(samples, opened, written):
    theirs = samples.json("vllm/detailed.json")
    del theirs["start_times"]
    runs = opened(written(theirs), samples.path("vllm/detailed.json"))
    compared = stepscope.compare(*(run.id for run in runs), slo="e2e_p99<600s")
    goodputs = compared.table().loc["goodput_per_s"].tolist()
    assert goodputs == pytest.approx([theirs["request_throughput"]] * 2)


def test_its_lengths_and_times_are_sent_again_and_it_is_never_run_itself(samples, opened, capsys):
    theirs, [run] = samples.json("vllm/detailed.json"), opened(samples.path("vllm/detailed.json"))
    with standing_in() as server:
        assert main(["again", run.id, "--url", server.url, "--json"]) == 0
    table = stepscope.load(json.loads(capsys.readouterr().out)["id"]).table()
    assert [len(body["prompt"]) for body in server.bodies] == theirs["input_lens"]
    assert [body["max_tokens"] for body in server.bodies] == theirs["output_lens"]
    due_s = table["arrival_s"] - table["late_ms"] / 1000 + theirs["start_times"][0]
    assert due_s.tolist() == pytest.approx(theirs["start_times"], rel=0, abs=1e-6)
    with pytest.raises(InputError, match="does not run vllm bench serve"):
        stepscope.run(stepscope.load(run.id).config)
