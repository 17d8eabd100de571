"""Executes a simulated run: the real scheduler, loop and recorder, with no weights or device."""

from collections.abc import Callable
from functools import partial
from itertools import count

from stepscope.config import RunConfig
from stepscope.config.combinations import refuse_combinations
from stepscope.config.simulation import refuse_unpriced
from stepscope.engine.active_requests import record_rejections
from stepscope.engine.devices import open_device
from stepscope.engine.simulated.device import SimulatedClock
from stepscope.engine.simulated.engine import SimulatedEngine
from stepscope.engine.simulated.fleet import Inbox, route
from stepscope.errors import InputError
from stepscope.models.loading.checkpoint import Checkpoint, open_checkpoint
from stepscope.models.sharding import Shard
from stepscope.repeats import find_original
from stepscope.scheduler.scheduler import Scheduler
from stepscope.scheduler.sizing import default_dtype
from stepscope.simulation.profile import Profile, open_profile
from stepscope.simulation.router import Router
from stepscope.worker.hooks import NullSink, ReadRequests, RunHooks, report_or_stop
from stepscope.worker.setup import describe_environment, sized_setup
from stepscope.workloads.arrivals import Arrivals
from stepscope.workloads.request_source import ExpectedRequests
from stepscope_storage.run_file.rows import RunSetup

SAME_INPUT = ("prompts", "requests", "workload", "prompt_column", "turns", "raw", "system")


def resolve_simulated(config: RunConfig) -> RunConfig:
    """Its dtype is by default the simulated device's."""
    refuse_unpriced(config)
    dtype = config.dtype or default_dtype(open_profile(str(config.simulate)).is_gpu)
    return config.changed(dtype=dtype)


def simulate(config: RunConfig, hooks: RunHooks, read_requests: ReadRequests) -> None:
    """Takes a resolved config."""
    profile = open_profile(str(config.simulate))
    checkpoint = open_checkpoint(config, partial(hooks.report, "Reading the model"))
    refuse_combinations(config, checkpoint.model_config)
    hooks.report("Reading the workload")
    requests = read_requests(config, checkpoint)
    _refuse_requests(requests)
    next_token = _token_source(config, checkpoint)
    engine = SimulatedEngine(config, profile, checkpoint, requests.sizes, next_token)
    arrivals = requests.arrivals(engine.cache)
    if arrivals.all_rejected:
        record_rejections(arrivals, hooks.sink)
        raise InputError(arrivals.all_rejected)
    assert isinstance(arrivals, Arrivals)
    environment = describe_environment(open_device("cpu")) | {
        "device_name": f"Simulated {profile.device_name}",
        "simulation": engine.prices.describe(requests.processes_logits),
    }
    begin = partial(hooks.begin, _setup(config, profile, checkpoint, engine), environment)

    if config.replicas == 1:
        clock = SimulatedClock()
        arrivals.skip_to = clock.advance_to
        begin()
        engine.loop(arrivals, clock, hooks.sink).run(hooks.cancelled, steps_to_profile=lambda: 0)
        return
    inboxes, steps = _route(config, engine, arrivals, len(requests.sizes), hooks), 0
    begin()
    for replica, inbox in enumerate(inboxes):
        loop = engine.loop(inbox, inbox.clock, hooks.sink)
        loop.replica, loop.scheduler.step = replica, steps
        loop.run(hooks.cancelled, steps_to_profile=lambda: 0)
        steps = loop.scheduler.step


def _route(
    config: RunConfig, engine: SimulatedEngine, arrivals: Arrivals, requests: int, hooks: RunHooks
) -> list[Inbox]:
    answers = count(1)
    return route(
        arrivals,
        Router(config.route, config.replicas, engine.cache),
        make_loop=lambda inbox: engine.loop(inbox, inbox.clock, NullSink()),
        on_answer=lambda: report_or_stop(hooks, "Routing", min(next(answers) / requests, 1)),
    )


def _setup(
    config: RunConfig, profile: Profile, checkpoint: Checkpoint, engine: SimulatedEngine
) -> RunSetup:
    device = f"simulated {'cuda' if profile.is_gpu else 'cpu'}"
    return sized_setup(
        config,
        checkpoint.model_config,
        engine.cache,
        Scheduler(config, engine.cache),
        device=device,
        rank_devices=[f"{device}:{rank}" for rank in range(config.ranks) if config.ranks > 1],
        attention="triton" if profile.is_gpu else "sdpa",
        graphs=profile.is_gpu,
        overlap=profile.is_gpu,
        bandwidth_bytes_per_s=profile.bandwidth_bytes_per_s * Shard.of(config).stage_ranks,
        load_s=0.0,
        warmup_s=0.0,
        revision=checkpoint.revision,
    )


def _refuse_requests(requests: ExpectedRequests) -> None:
    asked = {
        name: any(count is not None for count in requests.values_of(name))
        for name in ("logprobs", "prompt_logprobs")
    } | {"prefill_only": any(requests.values_of("prefill_only"))}
    if requests.has_images:
        raise InputError("No profile prices a chat's images. Remove them, or drop simulate.")
    if setting := next(filter(asked.get, asked), None):
        raise InputError(
            f"{setting} needs a model's logits, and none runs. Drop it, or drop simulate."
        )


def _token_source(config: RunConfig, checkpoint: Checkpoint) -> Callable[[int, int], int]:
    """A repeat says what its original said, and so ends where that did. All else is one token."""
    vocabulary = range(checkpoint.model_config.vocab_size)
    filler = next(t for t in vocabulary[len(vocabulary) // 2 :] if t not in checkpoint.eos_tokens)
    original, answers = find_original(config.repeat_of), {}
    if original and _question(original.config) == _question(config):
        table = original.reader.token_table(("request", "position", "token_id"))
        table = table[table["token_id"].between(0, len(vocabulary) - 1)]
        answers = table.groupby("request")["token_id"].agg(list).to_dict()

    def next_token(request: int, position: int) -> int:
        answer = answers.get(request, ())
        return int(answer[position]) if 0 <= position < len(answer) else filler

    return next_token


def _question(config: RunConfig) -> list[object]:
    """What decides the answers. The commit is left out, since a repeat pins its original's."""
    return [config.model.partition("@")[0], *(getattr(config, name) for name in SAME_INPUT)]
