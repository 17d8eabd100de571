"""Two real torchrun agents on loopback, as two machines with a rank each."""

import json
import signal
import socket
from contextlib import contextmanager

import psutil
import pytest

import stepscope
from stepscope import RunConfig
from stepscope.analysis.report import run_report
from stepscope.errors import InputError
from stepscope.store import open_store
from stepscope.worker.submit import submit
from waiting import eventually
from warm_processes import command, gone, new_forks, start_torchrun

pytestmark = pytest.mark.slow

WORKER = ("-m", "stepscope", "worker", "--device=cpu")
ENDLESS = {"prompts": "Hi", "max_tokens": 8000, "ignore_eos": True, "cache": "none"}


def start_agents(folder, log):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        host, port = listener.getsockname()
        words = "--nnodes=2", "--master-addr", host, "--master-port", port, "--log-dir", folder
        started = [
            start_torchrun(log, None if node else listener, f"--node-rank={node}", *words, *WORKER)
            for node in range(2)
        ]
    return [psutil.Process(each.pid) for each in started]


@contextmanager
def two_machines(folder):
    """The agents and their ranks. All of them must have ended by the end of the block."""
    log = folder / "torchrun.log"
    with new_forks() as forks:
        agents = start_agents(folder, log)
        eventually(lambda: open_store().workers.alive() or any(map(gone, agents)))
        workers = open_store().workers.alive()
        assert workers, log.read_text()
        yield agents, sorted(forks() - set(agents), key=lambda rank: rank.pid != workers[0].pid)
        eventually(lambda: not forks())


def under_way(model):
    """An endless run, and the steps that it has recorded so far."""
    run_id = submit(RunConfig(model=model, device="torchrun", tp=2, **ENDLESS))
    return run_id, eventually(open_store().reader(run_id).step_count)


def assert_fails_with_its_steps(run_id, steps, cause):
    eventually(lambda: open_store().run(run_id).ended)
    report = run_report(open_store(), run_id)
    assert report.status == "failed" and cause in report.error
    assert len(report.requests[0].token_ids) == report.summary.steps >= steps


def test_two_machines_are_one_worker_until_a_rank_is_killed(tiny_model, tmp_path):
    asking = "Hello", "--model", tiny_model, "--max-tokens=12", "--ignore-eos", "--json"
    alone = json.loads(command("run", *asking, "--device=cpu")[1])
    asking += ("--device=torchrun",)
    with two_machines(tmp_path) as (agents, ranks):
        for split in ("--tp=2", "--pp=2"):
            status, output, _ = command("run", *asking, split)
            report = json.loads(output)
            assert (status, report["config"]["device"]) == (0, "torchrun")
            assert report["requests"][0]["token_ids"] == alone["requests"][0]["token_ids"]
        assert open_store().runs()[0].device == "torchrun:2"
        assert json.loads(command("preview", *asking, "--tp=2")[1])["fit"]["fits"]
        for flags, refusal in (("--tp=2 --pp=2", "product is 2."), ("--ep=2", "without experts")):
            status, _, errors = command("run", *asking, *flags.split())
            assert status == 2 and refusal in errors

        sockets = [each for process in [*agents, *ranks] for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}

        cancelled, _ = under_way(tiny_model)
        open_store().queue.cancel(cancelled)
        run_id, steps = under_way(tiny_model)
        ranks[1].kill()
        assert_fails_with_its_steps(run_id, steps, "A rank died")
        assert open_store().run(cancelled).status == "cancelled"
    status, _, errors = command("run", *asking, "--tp=2")
    assert status == 2 and "no such worker is alive" in errors


def test_a_rank_that_hangs_fails_the_run(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_RANK_TIMEOUT_S", "5")
    with two_machines(tmp_path) as (agents, ranks):
        run_id, steps = under_way(tiny_model)
        ranks[1].suspend()
        assert_fails_with_its_steps(run_id, steps, "did not answer in 5 s")
        eventually(lambda: gone(agents[0]))
        ranks[1].resume()


@pytest.mark.parametrize(("node", "sent"), [(0, signal.SIGTERM), (1, signal.SIGKILL)])
def test_ending_one_agent_ends_all(tiny_model, tmp_path, node, sent):
    with two_machines(tmp_path) as (agents, _):
        run_id, steps = under_way(tiny_model)
        agents[node].send_signal(sent)
        assert_fails_with_its_steps(run_id, steps, "died")


def test_the_others_leave_when_rank_0_hangs(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPSCOPE_RANK_TIMEOUT_S", "5")
    with two_machines(tmp_path) as (agents, ranks):
        ranks[0].suspend()
        eventually(lambda: gone(agents[1]))
        ranks[0].resume()


def test_a_rank_that_dies_between_runs_ends_the_worker(tmp_path):
    with two_machines(tmp_path) as (_, ranks):
        ranks[1].kill()
    assert "The worker has ended. A rank died" in (tmp_path / "torchrun.log").read_text()


def test_what_torchrun_cannot_do_is_refused():
    assert "for torchrun to start" in command("worker")[2]
    assert "one machine" in command("serve", "--device=torchrun", "--tp=2")[2]
    assert "for sharded runs" in command("run", "Hi", "--device=torchrun")[2]
    with pytest.raises(InputError, match="logits"):
        stepscope.run(RunConfig(prompts="Hi", device="torchrun", tp=2), logits=True)
