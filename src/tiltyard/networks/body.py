"""Everything between the observations and a head: encoders, hidden layers and memory."""

from collections.abc import Sequence
from itertools import pairwise

from torch import Generator, Tensor, nn

from tiltyard.networks.encoder import Encoded, Encoder, hyper_goals, join
from tiltyard.networks.hypernetwork import HyperLayer
from tiltyard.networks.inputs import Inputs
from tiltyard.networks.layers import ACTIVATIONS, kaiming_linear
from tiltyard.networks.memory import LSTM
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import ObservationKind, ObservationSpec


def is_dense(observations: Sequence[ObservationSpec], settings: NetworkSettings) -> bool:
    """Whether a body is just its `layers` and any LSTM, over the joined sensors and extra input."""
    return (
        all(sensor.kind is ObservationKind.VECTOR for sensor in observations)
        and not hyper_goals(observations, settings)
        and settings.encoder is None
    )


class Body(Encoder):
    def __init__(
        self,
        observations: Sequence[ObservationSpec],
        settings: NetworkSettings,
        generator: Generator,
        extra: int = 0,
    ) -> None:
        """`extra` is the width of an input that joins after the encoders, such as an action."""
        super().__init__(observations, settings, generator)
        shapes = list(pairwise((self.encoded_width + extra, *settings.widths)))
        plain = shapes[:-1] if self.goal_sensors else shapes
        self.activation = ACTIVATIONS[settings.activation]
        self.layers = nn.ModuleList(kaiming_linear(*shape, generator) for shape in plain)
        self.hyper: HyperLayer | None = None
        if self.goal_sensors:
            self.hyper = HyperLayer(*shapes[-1], self.goal_width, generator)

        self.width = settings.widths[-1]
        self.lstm: LSTM | None = None
        if settings.memory is not None:
            self.lstm = LSTM(self.width, settings.memory.memory_size, generator)
            self.width = self.lstm.units

    def forward(self, inputs: Inputs, extra: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The output [N, width], and the memory [S, M] after each sequence's last row."""
        return self.finish(self.encode(inputs.observations), inputs, extra)

    def finish(
        self, encoded: Encoded, inputs: Inputs, extra: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        hidden = encoded.features if extra is None else join([encoded.features, extra])
        for layer in self.layers:
            hidden = self.activation(layer(hidden))
        if self.hyper is not None:
            hidden = self.activation(self.hyper(hidden, encoded.goals))
        if self.lstm is None:
            return hidden, None
        hidden, memory = self.lstm(hidden, inputs.memory, inputs.lengths)
        return hidden, memory
