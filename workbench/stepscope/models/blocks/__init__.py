"""The torch side of each kind of part. Every family's layers are made of these."""

from typing import Any

from stepscope.models import parts
from stepscope.models.blocks.attention import Attention
from stepscope.models.blocks.block import Block
from stepscope.models.blocks.feed_forward import Mixture, Mlp
from stepscope.models.blocks.recurrent import Lru, Mamba, Mamba2

BLOCKS: dict[type[parts.Part], type[Block[Any]]] = {
    parts.AttentionPart: Attention,
    parts.MlpPart: Mlp,
    parts.ExpertsPart: Mixture,
    parts.MambaPart: Mamba,
    parts.Mamba2Part: Mamba2,
    parts.LruPart: Lru,
}
