"""`stepscope serve`"""

import argparse
import os
import sys
from dataclasses import replace

from stepscope.access import DEFAULT_HOST, TOKEN_VARIABLE, Access
from stepscope.cli.output import BAD_INPUT, DONE, FAILED, INTERRUPTED, complain
from stepscope.config import RunConfig
from stepscope.config.flags import add_settings, settings_from
from stepscope.config.groups import InputSettings, ServingSettings
from stepscope.config.remote import RemoteSettings
from stepscope.errors import InputError

DEFAULT_PORT = 8000
_SERVERS_OWN = {"system", "clip", "clip_side"}
LEFT_TO_CLIENTS = {
    *InputSettings.model_fields,
    *("logprobs", "prompt_logprobs", "prefill_only", "continue_final_message"),
    *("tools", "tool_choice", "parallel_tool_calls"),
} - _SERVERS_OWN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--host HOST] [--port PORT] [settings]"
    parser.epilog = (
        "The output settings are defaults, for requests that do not give their own. Without "
        "--max-tokens, a completion gets 16 tokens and a chat as many as fit. Without "
        "--temperature, sampling follows the model's generation config, or else has temperature 1."
    )
    parser.add_argument(
        "--host", default=DEFAULT_HOST, help="The address to listen on (default: %(default)s)."
    )
    parser.add_argument(
        "--port",
        type=int,
        default=DEFAULT_PORT,
        help="The port (default: %(default)s; 0 takes a free one).",
    )
    parser.add_argument(
        "--api-key",
        metavar="KEY",
        help=f"The key that clients must give (default: ${TOKEN_VARIABLE}; else none on "
        "loopback, and a random one on any other address).",
    )
    parser.add_argument(
        "--served-model-name",
        metavar="NAME",
        help="The model's name in the API (default: --model).",
    )
    add_settings(parser, [ServingSettings], without={"served", "model_defaults"})
    add_settings(parser, without={"warm_prefix", *RemoteSettings.model_fields, *LEFT_TO_CLIENTS})


def execute(args: argparse.Namespace) -> int:
    config = RunConfig.parse(settings_from(args) | {"served": True})
    access = Access.on(args.host)
    if args.api_key:
        access = replace(access, token=args.api_key)
    listener = access.listen(args.port)
    name = args.served_model_name or getattr(args, "model", config.model)
    print("Loading the model…", file=sys.stderr)

    from stepscope.analysis.report import run_overview
    from stepscope.cli.views.run import closing_line
    from stepscope.serving.server import api_url, serve
    from stepscope.store import open_store

    url = api_url(access, listener)

    def announce(run_id: str) -> None:
        if access.token and not (args.api_key or os.environ.get(TOKEN_VARIABLE)):
            print(f"The API key is {access.token}")
        print(f"Run {run_id} is serving {name} at {url} (Ctrl-C stops it)", flush=True)

    run_id, outcome = serve(config, access, listener, name, announce)
    run = run_overview(open_store(), open_store().run(run_id))
    if run.error:
        complain(run.error)
        return BAD_INPUT if isinstance(outcome.error, InputError) and not run.setup else FAILED
    if not run.setup:
        return INTERRUPTED
    print(closing_line(run), file=sys.stderr)
    return DONE
