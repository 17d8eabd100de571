"""What rank 0 says when a collective fails, and the memory that NCCL is left."""

from unittest import mock

import pytest
import torch.distributed as dist

from stepscope import InputError, RunConfig
from stepscope.errors import RunError
from stepscope.models.families import describe
from stepscope.models.shapes import SHAPES
from stepscope.parallel.leader import commanded
from stepscope.parallel.world import Command
from stepscope.scheduler.sizing import RequestSize, plan_cache

CAUSE = "Error while creating shared memory segment /dev/shm/nccl-0 (size 9637888)"
NCCL_ERROR = dist.DistBackendError(
    "NCCL error in: /pytorch/torch/csrc/distributed/c10d/NCCLUtils.cpp:94, unhandled system error "
    "(run with NCCL_DEBUG=INFO for details), NCCL version 2.27.5\nncclSystemError: System call "
    f"(e.g. socket, malloc) or external library call failed or device error.\nLast error:\n{CAUSE}"
)


@pytest.mark.parametrize("fault", [None, "Rank 1 exited with status 1."])
@pytest.mark.parametrize("error", [NCCL_ERROR, RuntimeError(f"Of no collective: {CAUSE}")])
def test_an_error_that_is_no_timeout_is_given_whole(error, fault):
    world = mock.Mock(**{"fault.return_value": fault})
    with pytest.raises(RunError) as raised, commanded(world, Command.FORWARD):
        raise error
    said = str(raised.value)
    assert said.endswith(CAUSE) and "TIMEOUT" not in said and "died" not in said
    world.close.assert_called_once()


def test_ranks_on_gpus_leave_a_gibibyte_for_their_communicators():
    def plan(on_gpu, tp):
        config = RunConfig(prompts=["x"], tp=tp)
        return plan_cache(config, describe(SHAPES["llama-3.2-1b"]), sizes, 2**30, on_gpu)

    sizes = [RequestSize(10, 10)]
    assert plan(on_gpu=True, tp=1).blocks and plan(on_gpu=False, tp=2).blocks
    with pytest.raises(InputError, match="does not fit"):
        plan(on_gpu=True, tp=2)
