"""The warm prefix cache: blocks carried from one run to the next, whose cache may differ."""

from dataclasses import dataclass

from torch import Tensor

from stepscope.engine.runner.device_state import DeviceState
from stepscope.scheduler.block_pool import BlockPool


@dataclass(frozen=True)
class CachedBlocks:
    block_of: dict[bytes, int]
    """Each key's block in `contents`, least recently used first."""
    contents: Tensor
    """[layers, 2, kv_heads, blocks, block_size, head_size]"""

    def on_host(self) -> "CachedBlocks":
        """A compact copy that leaves the device free for the next run's cache."""
        blocks = list(self.block_of.values())
        shape = (*self.contents.shape[:3], len(blocks), *self.contents.shape[4:])
        contents = self.contents.new_empty(shape, device="cpu")
        for layer, source in zip(contents, self.contents, strict=True):
            layer.copy_(source[:, :, blocks])
        return CachedBlocks({key: index for index, key in enumerate(self.block_of)}, contents)

    def restore(self, pool: BlockPool, state: DeviceState) -> None:
        """Fill a new pool with the most recently used that fit. Other block sizes never match."""
        if self.contents.shape[4] != state.block_size:
            return
        kept = dict(list(self.block_of.items())[-pool.size :])
        pool.preload(kept)
        for layer, source in zip(state.blocks, self.contents, strict=True):
            layer[:, :, : len(kept)] = source[:, :, list(kept.values())]
