"""MA-POCA's critic (Cohen et al. 2022): a group's value and a member's baseline."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from tiltyard.networks.attention import attention_linear, pool_set
from tiltyard.networks.encoder import Encoder
from tiltyard.networks.layers import ACTIVATIONS, kaiming_linear
from tiltyard.networks.memory import LSTM
from tiltyard.networks.network import value_head
from tiltyard.settings.network import GoalConditioning, NetworkSettings
from tiltyard.specs import Array, BehaviorSpec


class GroupInputs(NamedTuple):
    """N agents' rows, in S sequences, and the K rows that are their mates."""

    observations: Sequence[Tensor]  # [N + K, *shape] for each sensor
    mate_actions: Tensor  # [K, continuous + choices]
    mates: Tensor  # [N, most mates] among the K, then negative
    memory: Tensor | None  # [S, 2 M] the value's, then the baseline's
    lengths: Array | None


class GroupCritic(nn.Module):
    largest_group: Tensor

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, signals: int, generator: Generator
    ) -> None:
        super().__init__()
        plain = settings.replace(goal_conditioning_type=GoalConditioning.NONE)
        self.encoder = Encoder(spec.observations, plain, generator)
        width, encoded = settings.widths[0], self.encoder.encoded_width
        actions = spec.actions.continuous + spec.actions.choices
        self.state_embedding = attention_linear(encoded, generator, width)
        self.action_embedding = attention_linear(encoded + actions, generator, width)
        self.query, self.key, self.value, self.output = (
            attention_linear(width, generator, width) for _ in range(4)
        )
        self.activation = ACTIVATIONS[settings.activation]
        self.layers = nn.ModuleList(
            kaiming_linear(inputs, outputs, generator, gain=math.sqrt(0.125 / outputs))
            for inputs, outputs in pairwise((width, *settings.widths))
        )
        width = settings.widths[-1]
        self.lstm: LSTM | None = None
        if settings.memory is not None:
            self.lstm = LSTM(width, settings.memory.memory_size, generator)
            width = self.lstm.units
        self.head = value_head(width + 1, signals, generator)
        self.register_buffer("largest_group", torch.ones(()))

    def forward(self, inputs: GroupInputs) -> tuple[Tensor, Tensor | None]:
        """[2, N, signals]: the values, then the baselines, which know what the mates did."""
        rows = len(inputs.mates)
        features = self.encoder.encode(inputs.observations).features
        seeing = self.state_embedding(features)
        doing = self.action_embedding(torch.cat([features[rows:], inputs.mate_actions], dim=1))
        embedded = functional.silu(torch.cat([seeing, doing]))

        own = torch.arange(rows, device=features.device)[:, None]
        is_mate = inputs.mates >= 0
        members = torch.cat(
            [
                torch.cat([own, (inputs.mates + first) * is_mate], dim=1)
                for first in (rows, len(seeing))
            ]
        )
        is_real = functional.pad(is_mate, (1, 0), value=True).repeat(2, 1)
        sets = embedded.index_select(0, members.flatten()).view(*members.shape, -1)
        hidden = pool_set(sets, is_real, (self.query, self.key, self.value, self.output))
        for layer in self.layers:
            hidden = self.activation(layer(hidden))

        memory = None
        if self.lstm is not None:
            before = None if inputs.memory is None else torch.cat(inputs.memory.chunk(2, dim=1))
            lengths = None if inputs.lengths is None else np.tile(inputs.lengths, 2)
            hidden, after = self.lstm(hidden, before, lengths)
            memory = torch.cat(after.chunk(2), dim=1)
        fullness = 2 * is_real.sum(dim=1, keepdim=True) / self.largest_group - 1
        return self.head(torch.cat([hidden, fullness], dim=1)).view(2, rows, -1), memory
