"""The torch side of each kind of part. Every family's layers are made of these."""

from typing import Any

from stepscope.models.layers import specs
from stepscope.models.layers.attention import Attention
from stepscope.models.layers.base import Layer
from stepscope.models.layers.feed_forward import Mixture, Mlp
from stepscope.models.layers.recurrent import Lru, Mamba, Mamba2

LAYERS: dict[type[specs.LayerSpec], type[Layer[Any]]] = {
    specs.AttentionSpec: Attention,
    specs.MlpSpec: Mlp,
    specs.MoeSpec: Mixture,
    specs.MambaSpec: Mamba,
    specs.Mamba2Spec: Mamba2,
    specs.LruSpec: Lru,
}
