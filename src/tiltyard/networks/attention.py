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


def _linear(inputs: int, generator: Generator) -> nn.Linear:
    return normal_linear(inputs, WIDTH, math.sqrt(0.125 / WIDTH), generator)


class EntityAttention(nn.Module):
    """Pools the entities of all buffer sensors into [N, WIDTH]. Padding is never embedded."""

    def __init__(self, features: Sequence[int], own_width: int, generator: Generator) -> None:
        """`own_width` is that of the agent's other, encoded observations, and may be 0."""
        super().__init__()
        self.own = _linear(own_width, generator) if own_width else None
        context = WIDTH if own_width else 0
        self.embeddings = nn.ModuleList(_linear(context + size, generator) for size in features)
        self.query = _linear(WIDTH, generator)
        self.key = _linear(WIDTH, generator)
        self.value = _linear(WIDTH, generator)
        self.output = _linear(WIDTH, generator)

    def forward(self, buffers: Sequence[Tensor], own: Tensor | None) -> Tensor:
        is_real = [buffer.square().sum(dim=2) >= PADDING_BELOW for buffer in buffers]
        context = None if self.own is None else functional.silu(self.own(own))
        count = torch.zeros(len(buffers[0]), dtype=torch.int64, device=buffers[0].device)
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

    def _pool(
        self,
        entities: Tensor,  # [E, WIDTH] the real entities of all rows
        row: Tensor,  # [E] whose each one is
        rank: Tensor,  # [E] its position among that row's
        count: Tensor,  # [N] real entities in each row
    ) -> Tensor:
        rows, slots = len(count), max(int(count.max()), 1)
        place = row * slots + rank

        def by_head(layer: nn.Linear) -> Tensor:
            grid = entities.new_zeros(rows * slots, WIDTH).index_copy_(0, place, layer(entities))
            return grid.view(rows, slots, HEADS, WIDTH // HEADS).transpose(1, 2)

        is_empty = torch.arange(slots, device=count.device) >= count[:, None]
        attended = functional.scaled_dot_product_attention(
            by_head(self.query),
            by_head(self.key),
            by_head(self.value),
            attn_mask=is_empty[:, None, None] * PADDING_SCORE,
            scale=1 / math.sqrt(WIDTH),  # upstream divides by the full width, not by a head's
        )
        attended = attended.transpose(1, 2).reshape(rows * slots, WIDTH).index_select(0, place)
        mixed = layer_norm(self.output(attended) + entities)
        total = mixed.new_zeros(rows, WIDTH).index_add_(0, row, mixed)
        return total / (count[:, None] + COUNT_EPSILON)
