"""Building a Decoder from safetensors files, or from random numbers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepscope.errors import InputError
from stepscope.models.checkpoint import Checkpoint
from stepscope.models.decoder import Decoder, Layer
from stepscope.models.hub import Progress
from stepscope_kernels.inputs import Linear, Norm

RANDOM_WEIGHT_STD = 0.02
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

Fill = Callable[[str, Tensor], None]
"""Writes the checkpoint's tensor of that name into place."""


def load_decoder(
    checkpoint: Checkpoint,
    files: list[Path],
    device: torch.device,
    dtype: torch.dtype,
    progress: Progress,
) -> Decoder:
    with _open_tensors(files) as unread:

        def fill(name: str, out: Tensor) -> None:
            if name not in unread:
                raise InputError(f"{checkpoint.model} lacks the tensor {name}. Fetch it again.")
            tensor = unread.pop(name).get_tensor(name)
            if tensor.shape != out.shape or tensor.element_size() < 2:
                raise InputError(
                    f"{checkpoint.model} has {name} as {tensor.dtype} {list(tensor.shape)}, but "
                    f"its config calls for unquantised {list(out.shape)}. Use one that matches."
                )
            out.copy_(tensor)

        tied = checkpoint.shape.tied_embeddings and _head_is_embedding(unread)
        decoder = _Builder(checkpoint, fill, device, dtype, progress).decoder(tied)

    for name in unread:
        # Old checkpoints store the rotary frequencies, which follow from the config.
        # Medusa-2's hold their heads too, which the drafter reads.
        unused = name.endswith("rotary_emb.inv_freq") or name.startswith("medusa_head.")
        if name != HEAD and not unused:
            raise InputError(
                f"{checkpoint.model} has a tensor {name}, which Stepscope does not implement. "
                "Use a checkpoint without it."
            )
    return decoder


def random_decoder(
    checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, progress: Progress
) -> Decoder:
    """The same weights every time on one kind of device, so that outputs can be compared."""
    generator = torch.Generator(device).manual_seed(0)

    def fill(name: str, out: Tensor) -> None:
        out.normal_(float(name.endswith("norm.weight")), RANDOM_WEIGHT_STD, generator=generator)

    builder = _Builder(checkpoint, fill, device, dtype, progress)
    return builder.decoder(checkpoint.shape.tied_embeddings)


@contextmanager
def _open_tensors(files: list[Path]) -> Iterator[dict[str, Any]]:
    """The open file that holds each tensor."""
    with ExitStack() as stack:
        holders: dict[str, Any] = {}
        for file in files:
            try:
                holder = stack.enter_context(safe_open(file, "pt"))
            except SafetensorError as error:
                raise InputError(f"{file} is damaged ({error}). Fetch it again.") from None
            holders |= dict.fromkeys(holder.keys(), holder)
        yield holders


def _head_is_embedding(holders: dict[str, Any]) -> bool:
    """A checkpoint may call its tables tied and store two; like transformers, trust the tensors."""
    if HEAD not in holders or EMBEDDING not in holders:
        return True
    return torch.equal(*(holders[name].get_tensor(name) for name in (HEAD, EMBEDDING)))


class _Builder:
    """Allocates each tensor where it will stay, with the products that share an input stacked."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        fill: Fill,
        device: torch.device,
        dtype: torch.dtype,
        progress: Progress,
    ) -> None:
        self._checkpoint, self._shape = checkpoint, checkpoint.shape
        self._fill, self._progress = fill, progress
        self._device, self._dtype = device, dtype
        self._bytes = 0

    def decoder(self, tied: bool) -> Decoder:
        vocab_size, hidden = self._shape.vocab_size, self._shape.hidden_size
        embedding = self._stacked({EMBEDDING: vocab_size}, hidden)
        layers = tuple(self._layer(*each) for each in enumerate(self._checkpoint.windows))
        norm = self._norm("model.norm", hidden)
        head = embedding if tied else self._stacked({HEAD: vocab_size}, hidden)
        return Decoder(self._shape, embedding, layers, norm, head, self._bytes)

    def _layer(self, index: int, window: int | None) -> Layer:
        shape, layer = self._shape, f"model.layers.{index}"
        self._progress(index / shape.layers)
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        hidden, wide = shape.hidden_size, shape.mlp_size
        queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        head_norms = None
        if shape.head_norms:
            head_norms = (
                self._norm(f"{attention}.q_norm", shape.head_size),
                self._norm(f"{attention}.k_norm", shape.head_size),
            )
        return Layer(
            attention_norm=self._norm(f"{layer}.input_layernorm", hidden),
            qkv=self._linear(attention, hidden, shape.qkv_bias, q=queries, k=keys, v=keys),
            head_norms=head_norms,
            window=window,
            output=self._linear(attention, queries, shape.output_bias, o=hidden),
            mlp_norm=self._norm(f"{layer}.post_attention_layernorm", hidden),
            gate_up=self._linear(mlp, hidden, shape.mlp_bias, gate=wide, up=wide),
            down=self._linear(mlp, wide, shape.mlp_bias, down=hidden),
        )

    def _norm(self, name: str, size: int) -> Norm:
        return Norm(self._stacked({f"{name}.weight": size}), self._checkpoint.config.rms_norm_eps)

    def _linear(self, module: str, inputs: int, bias: bool, **outputs: int) -> Linear:
        def parts(kind: str) -> dict[str, int]:
            return {f"{module}.{name}_proj.{kind}": size for name, size in outputs.items()}

        weight = self._stacked(parts("weight"), inputs)
        return Linear(weight, self._stacked(parts("bias")) if bias else None)

    def _stacked(self, rows: dict[str, int], *columns: int) -> Tensor:
        stack = torch.empty(sum(rows.values()), *columns, device=self._device, dtype=self._dtype)
        for name, part in zip(rows, stack.split(list(rows.values())), strict=True):
            self._fill(name, part)
        self._bytes += stack.nbytes
        return stack
