"""Residual self-attention over the entities of buffer sensors."""

import math
from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from tiltyard.networks.layers import layer_norm, normal_linear

WIDTH = 128
HEADS = 4
PADDING_BELOW = 0.01  # an entity whose squared features sum to less than this is padding
PADDING_SCORE = -1e6
COUNT_EPSILON = 1e-7


def attention_linear(inputs: int, generator: Generator, width: int = WIDTH) -> nn.Linear:
    return normal_linear(inputs, width, math.sqrt(0.125 / width), generator)


class EntityAttention(nn.Module):
    """Pools the entities of all buffer sensors into [N, WIDTH]. The CPU skips the padding."""

    def __init__(self, features: Sequence[int], own_width: int, generator: Generator) -> None:
        """`own_width` is that of the agent's other, encoded observations, and may be 0."""
        super().__init__()
        self.own = attention_linear(own_width, generator) if own_width else None
        context = WIDTH if own_width else 0
        self.embeddings = nn.ModuleList(
            attention_linear(context + size, generator) for size in features
        )
        self.query = attention_linear(WIDTH, generator)
        self.key = attention_linear(WIDTH, generator)
        self.value = attention_linear(WIDTH, generator)
        self.output = attention_linear(WIDTH, generator)

    def forward(self, buffers: Sequence[Tensor], own: Tensor | None) -> Tensor:
        is_real = [buffer.square().sum(dim=2) >= PADDING_BELOW for buffer in buffers]
        context = None if self.own is None else functional.silu(self.own(own))
        if not buffers[0].is_cpu:  # counting the real entities would make a GPU wait
            return self.with_padding(buffers, torch.cat(is_real, dim=1), context)
        count = torch.zeros(len(buffers[0]), dtype=torch.int64)
        embedded, rows, ranks = [], [], []
        for embedding, buffer, real in zip(self.embeddings, buffers, is_real, strict=True):
            row = real.nonzero()[:, 0]
            entities = buffer[real]
            if context is not None:
                entities = torch.cat([context.index_select(0, row), entities], dim=1)
            embedded.append(functional.silu(embedding(entities)))
            rows.append(row)
            ranks.append((real.cumsum(dim=1) + count[:, None])[real] - 1)
            count = count + real.sum(dim=1)
        return self._pool(layer_norm(torch.cat(embedded)), torch.cat(rows), torch.cat(ranks), count)

    def with_padding(
        self, buffers: Sequence[Tensor], is_real: Tensor, context: Tensor | None
    ) -> Tensor:
        """The same result from shapes that do not depend on the data."""
        embedded = []
        for embedding, buffer in zip(self.embeddings, buffers, strict=True):
            if context is not None:
                buffer = torch.cat([context[:, None].expand(-1, buffer.shape[1], -1), buffer], 2)
            embedded.append(functional.silu(embedding(buffer)))
        layers = (self.query, self.key, self.value, self.output)
        return pool_set(torch.cat(embedded, dim=1), is_real, layers)

    def _pool(
        self,
        entities: Tensor,  # [E, WIDTH] the real entities of all rows
        row: Tensor,  # [E] whose each one is
        rank: Tensor,  # [E] its position among that row's
        count: Tensor,  # [N] real entities in each row
    ) -> Tensor:
        rows, slots = len(count), max(int(count.max()), 1)
        place = row * slots + rank

        def on_grid(layer: nn.Linear) -> Tensor:
            grid = entities.new_zeros(rows * slots, WIDTH).index_copy_(0, place, layer(entities))
            return grid.view(rows, slots, WIDTH)

        grids = [on_grid(layer) for layer in (self.query, self.key, self.value)]
        attended = _attend(grids, torch.arange(slots) >= count[:, None])
        attended = attended.flatten(0, 1).index_select(0, place)
        mixed = layer_norm(self.output(attended) + entities)
        total = mixed.new_zeros(rows, WIDTH).index_add_(0, row, mixed)
        return total / (count[:, None] + COUNT_EPSILON)


def pool_set(
    embedded: Tensor,  # [N, slots, width]
    is_real: Tensor,  # [N, slots]
    layers: Sequence[nn.Linear],  # query, key, value, output
) -> Tensor:
    """Residual self-attention, then the mean over the real slots."""
    entities = layer_norm(embedded)
    grids = [layer(entities) for layer in layers[:3]]
    mixed = layer_norm(layers[3](_attend(grids, ~is_real)) + entities)
    total = (mixed * is_real[:, :, None]).sum(dim=1)
    return total / (is_real.sum(dim=1, keepdim=True) + COUNT_EPSILON)


def _attend(grids: Sequence[Tensor], is_empty: Tensor) -> Tensor:
    """From queries, keys and values [N, slots, width] to one more such grid."""
    query, key, value = (grid.view(*is_empty.shape, HEADS, -1).transpose(1, 2) for grid in grids)
    attended = functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=is_empty[:, None, None] * PADDING_SCORE,
        scale=1
        / math.sqrt(grids[0].shape[2]),  # upstream divides by the full width, not by a head's
    )
    return attended.transpose(1, 2).flatten(2)
