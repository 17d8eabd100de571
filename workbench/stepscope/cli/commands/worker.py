"""`stepscope worker`"""

import argparse
import os

from stepscope.cli.output import FAILED, complain
from stepscope.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "torchrun --nnodes N --nproc-per-node RANKS --node-rank I --master-addr HOST "
        "-m %(prog)s [--device DEVICE]"
    )
    parser.epilog = (
        "Node 0 must have the data folder. A run with --device torchrun goes to this worker if its "
        "tp, pp and ep multiply to N times RANKS. torch.distributed's ports have no authentication."
    )
    parser.add_argument(
        "--device",
        choices=("auto", "cpu", "cuda"),
        default="auto",
        help="With cuda, each rank takes the GPU of its LOCAL_RANK (default: %(default)s).",
    )


def execute(args: argparse.Namespace) -> int:
    if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
        raise InputError(
            "This command is for torchrun to start, on two ranks or more. "
            "See `stepscope worker --help`."
        )

    from stepscope.worker.torchrun_worker import run_torchrun_rank

    complain(f"The worker has ended. {run_torchrun_rank(args.device)}")
    return FAILED
