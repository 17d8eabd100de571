"""The warm prefix cache: blocks carried from one run to the next, whose cache may differ."""

from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from stepscope.engine.runner.device_state import DeviceState
from stepscope.scheduler.block_pool import BlockPool


@dataclass(frozen=True)
class CachedBlocks:
    block_of: dict[bytes, int]
    """Each key's block in `contents`, least recently used first."""
    contents: list[Tensor]
    """As `DeviceState.blocks`."""

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.contents)

    def on_host(self) -> "CachedBlocks":
        """A compact copy that leaves the device free for the next run's cache."""
        blocks = torch.tensor(list(self.block_of.values()), device=self.contents[0].device)
        contents = [
            each.new_empty((len(each), len(blocks), *each.shape[2:]), device="cpu")
            for each in self.contents
        ]
        _copy_blocks(self.contents, blocks, contents)
        return CachedBlocks({key: index for index, key in enumerate(self.block_of)}, contents)

    def restore(self, pool: BlockPool, state: DeviceState) -> None:
        """Fill a new pool with the most recently used that fit, if its blocks are like these."""
        if _block_format(self.contents) != _block_format(state.blocks):
            return
        kept = dict(list(self.block_of.items())[-pool.size :])
        pool.preload(kept)
        _copy_blocks(self.contents, torch.tensor(list(kept.values())), state.blocks)


def _block_format(contents: list[Tensor]) -> list[tuple[torch.dtype, torch.Size]]:
    return [(each.dtype, each[:, 0].shape) for each in contents]


def _copy_blocks(sources: list[Tensor], blocks: Tensor, targets: list[Tensor]) -> None:
    """To the targets' first blocks, a plane at a time, as the device may have little to spare."""
    for source, target in zip(chain(*sources), chain(*targets), strict=True):
        target[: len(blocks)] = source[blocks]
