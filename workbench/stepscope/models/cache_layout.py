"""How a model's layers share one pool of equal blocks. No torch.

The pool is a stack of planes, each [slots, width], and a block is a run of slots in every plane.
Layers with equal caches form a group. A group's layers are dealt out among its block tables, and
the layers of one table divide a block's planes among them. Any table can then take any block, so
what a window frees is there for every layer. An FP8 cache has a second such stack, of scales.
"""

from collections import Counter
from dataclasses import replace
from typing import Literal, NamedTuple

from stepscope.config.groups import DType
from stepscope.models.layers.specs.attention import CacheSpec
from stepscope.models.model_config import ELEMENT_BYTES, ModelConfig
from stepscope.models.sharding import Shard
from stepscope_storage.run_file.rows import CacheGroup, CacheKind

# Each table costs the scheduler time. One more must save this fraction of a block from padding.
PADDING_PER_TABLE = 0.005
SCALE_BYTES = 4

KvDType = DType | Literal["fp8"]


class Place(NamedTuple):
    """Where one layer's cache lies."""

    table: int
    planes: slice
    spec: CacheSpec


class CacheLayout:
    """Unless it is `grouped`, all layers follow one table, and keep every token."""

    def __init__(self, model_config: ModelConfig, shard: Shard, grouped: bool) -> None:
        self._model_config, self._shard, self._grouped = model_config, shard, grouped
        stages = (replace(shard, rank=stage * shard.stage_ranks) for stage in range(shard.pp))
        self._stages = [self._count_caches(stage) for stage in stages]
        specs = sorted(self._count_caches(replace(shard, pp=1, rank=0)), key=_has_window)
        self.width = max((spec.head_size for spec in specs), default=0)
        self.planes = self._best_planes(specs) if grouped and specs else self._all_planes()
        """In the pool of each rank."""
        self.scale_width = max(
            (_vectors(spec) // self._planes_of(spec) for spec in specs), default=0
        )
        """The most keys and values in one slot of a plane. In FP8, each has a scale."""
        self._tables = {spec: self._tables_for(spec, self.planes) for spec in specs}

    @property
    def tables(self) -> int:
        return max(sum(self._tables.values()) * self._grouped, 1)

    def slot_bytes(self, dtype: KvDType) -> int:
        """What one token's slot in a block takes on one rank, padding included."""
        return self.planes * _bytes(self.width, self.scale_width, dtype)

    def groups(self, dtype: KvDType) -> list[CacheGroup]:
        """In the order of their tables. Bytes are sums over the ranks."""
        every = Counter(spec.cache(self._shard) for spec in self._model_config.attention())
        groups = []
        for spec, tables in self._tables.items():
            layers = sum(stage[spec] for stage in self._stages)
            window = spec.window.size if spec.window else None
            layer_bytes = _bytes(spec.elements, _vectors(spec), dtype) * self._shard.stage_ranks
            sizes = layers, every[spec] - layers, layers * layer_bytes
            groups.append(CacheGroup(_kind(spec), window, tables, *sizes))
        return groups if self._grouped or not groups else [_merged(groups)]

    def places(self) -> list[Place]:
        """For each of this rank's attention layers."""
        places: list[Place] = []
        used = [0] * self.tables
        for layer in self._model_config.attention(self._shard):
            if layer.shares_cache_of is not None:
                places.append(places[layer.shares_cache_of])
                continue
            spec = layer.cache(self._shard)
            table, planes = self._first_table(spec), self._planes_of(spec)
            while used[table] + planes > self.planes:
                table += 1
            places.append(Place(table, slice(used[table], used[table] + planes), spec))
            used[table] += planes
        return places

    def _count_caches(self, shard: Shard) -> Counter[CacheSpec]:
        layers = self._model_config.attention(shard)
        return Counter(each.cache(shard) for each in layers if each.shares_cache_of is None)

    def _planes_of(self, spec: CacheSpec) -> int:
        """A head's keys and values lie side by side if they fit the width, as in Gemma 4."""
        apart = not spec.latent_size and 2 * spec.head_size > self.width
        return spec.kv_heads * (2 if apart else 1)

    def _all_planes(self) -> int:
        return max(sum(map(self._planes_of, stage.elements())) for stage in self._stages)

    def _max_layers(self, spec: CacheSpec) -> int:
        return max(stage[spec] for stage in self._stages)

    def _tables_for(self, spec: CacheSpec, planes: int) -> int:
        return -(-self._max_layers(spec) // (planes // self._planes_of(spec)))

    def _first_table(self, spec: CacheSpec) -> int:
        earlier = list(self._tables.values())[: list(self._tables).index(spec)]
        return sum(earlier) * self._grouped

    def _best_planes(self, specs: list[CacheSpec]) -> int:
        def cost(planes: int) -> float:
            tables = {spec: self._tables_for(spec, planes) for spec in specs}
            used = min(
                self._max_layers(spec) * self._planes_of(spec) / (count * planes)
                for spec, count in tables.items()
            )
            return 1 - used + PADDING_PER_TABLE * sum(tables.values())

        widest = max(map(self._planes_of, specs))
        candidates = {
            max(layers * self._planes_of(spec), widest)
            for spec in specs
            for layers in range(1, self._max_layers(spec) + 1)
        }
        return min(sorted(candidates), key=cost)


def _vectors(spec: CacheSpec) -> int:
    return spec.elements // spec.head_size


def _bytes(elements: int, vectors: int, dtype: KvDType) -> int:
    return elements + vectors * SCALE_BYTES if dtype == "fp8" else elements * ELEMENT_BYTES[dtype]


def _has_window(spec: CacheSpec) -> bool:
    return spec.window is not None


def _kind(spec: CacheSpec) -> CacheKind:
    if spec.window:
        return "chunked" if spec.window.chunked else "sliding"
    return "latent" if spec.latent_size else "full"


def _merged(groups: list[CacheGroup]) -> CacheGroup:
    return CacheGroup(
        kind="latent" if groups[0].kind == "latent" else "full",
        window=None,
        tables=1,
        layers=sum(group.layers for group in groups),
        sharing_layers=sum(group.sharing_layers for group in groups),
        bytes_per_token=sum(group.bytes_per_token for group in groups),
    )
