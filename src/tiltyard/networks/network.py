"""Actors and critics: a body under one linear head."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor, nn

from tiltyard.networks.body import Body
from tiltyard.networks.inputs import Inputs
from tiltyard.networks.layers import kaiming_linear, uniform_linear, xavier_bound
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import BehaviorSpec, ObservationSpec

_CONTINUOUS_GAIN = 0.2
_DISCRETE_GAIN = 0.1


class Network(nn.Module):
    def __init__(self, body: Body, head: nn.Linear) -> None:
        super().__init__()
        self.body = body
        self.head = head

    def forward(self, inputs: Inputs, extra: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The head's output for each row, and the memory after each sequence's last row."""
        hidden, memory = self.body(inputs, extra)
        return self.head(hidden), memory


class Actor(Network):
    """The head's columns are the means, then unclamped log sigmas if `squashed`, then all logits.

    A squashed actor is SAC's. The others keep a `log_sigma` that is the same in every state.
    """

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, generator: Generator, squashed: bool
    ) -> None:
        body = Body(spec.observations, settings, generator)
        gaussian = spec.actions.continuous * (2 if squashed else 1)
        head = kaiming_linear(body.width, gaussian + spec.actions.choices, generator)
        head.weight.data[:gaussian] *= _CONTINUOUS_GAIN
        head.weight.data[gaussian:] *= _DISCRETE_GAIN
        super().__init__(body, head)
        self.spec = spec
        self.settings = settings
        self.squashed = squashed
        self.log_sigma = nn.Parameter(torch.zeros(0 if squashed else spec.actions.continuous))


def value_head(width: int, outputs: int, generator: Generator) -> nn.Linear:
    return uniform_linear(width, outputs, xavier_bound(width, outputs), generator)


def value_network(
    observations: Sequence[ObservationSpec],
    settings: NetworkSettings,
    outputs: int,
    generator: Generator,
    extra: int = 0,
) -> Network:
    body = Body(observations, settings, generator, extra)
    return Network(body, value_head(body.width, outputs, generator))
