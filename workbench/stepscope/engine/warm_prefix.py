"""The warm prefix cache: blocks carried from one run to the next, whose cache may differ."""

from dataclasses import dataclass

import torch
from torch import Tensor

from stepscope.engine.runner.device_state import DeviceState
from stepscope.scheduler.block_pool import BlockPool


@dataclass(frozen=True)
class CachedBlocks:
    block_of: dict[bytes, int]
    """Each key's block in `contents`, least recently used first."""
    contents: Tensor
    """[planes, blocks, block_size, width]"""

    def on_host(self) -> "CachedBlocks":
        """A compact copy that leaves the device free for the next run's cache."""
        blocks = torch.tensor(list(self.block_of.values()), device=self.contents.device)
        shape = (len(self.contents), len(blocks), *self.contents.shape[2:])
        contents = self.contents.new_empty(shape, device="cpu")
        for plane, source in zip(contents, self.contents, strict=True):
            plane.copy_(source[blocks])
        return CachedBlocks({key: index for index, key in enumerate(self.block_of)}, contents)

    def restore(self, pool: BlockPool, state: DeviceState) -> None:
        """Fill a new pool with the most recently used that fit, if its blocks have this shape."""
        if self.contents[:, 0].shape != state.blocks[:, 0].shape:
            return
        kept = dict(list(self.block_of.items())[-pool.size :])
        pool.preload(kept)
        blocks = torch.tensor(list(kept.values()))
        for plane, source in zip(state.blocks, self.contents, strict=True):
            plane[: len(kept)] = source[blocks]
