"""Each algorithm's networks, in flat memory that both back ends work in."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.network import Actor
from tiltyard.specs import Array


class Trainable:
    """Modules whose parameters lie in `flat`, with the moments of one Adam."""

    def __init__(self, trained: nn.Module, flat: FlatParameters, device: torch.device) -> None:
        self.device = device
        self.flat = flat
        self.adam_mean = torch.zeros_like(flat.values)
        self.adam_square = torch.zeros_like(flat.values)
        self.adam_steps = torch.zeros((), device=device)
        self._trained = trained

    def flats(self) -> list[Tensor]:
        """All the memory that learners keep equal."""
        flats = [self.flat.values, self.adam_mean, self.adam_square, self.adam_steps]
        return [*flats, *self._untrained().values()]

    def weights(self) -> dict[str, Tensor]:
        """Views of all that a new run may start from, by name."""
        return self._by_name(self.flat.values) | self._untrained()

    def optimizer_state(self) -> dict[str, Tensor]:
        """Views of what a resume needs as well."""
        return {
            "steps": self.adam_steps,
            **_prefixed("mean", self._by_name(self.adam_mean)),
            **_prefixed("square", self._by_name(self.adam_square)),
        }

    def _untrained(self) -> dict[str, Tensor]:
        return dict(self._trained.named_buffers())

    def _by_name(self, flat: Tensor) -> dict[str, Tensor]:
        return {
            name: flat[span_of(parameter)].view(parameter.shape)
            for name, parameter in self._trained.named_parameters()
        }


class Model(Trainable):
    """The actor's parameters come first in `flat`, so collectors get one slice of it."""

    def __init__(self, actor: Actor, others: Mapping[str, nn.Module], device: torch.device) -> None:
        trained = nn.ModuleDict({"actor": actor, **others}).to(device)
        super().__init__(trained, FlatParameters([trained]), device)
        self.actor = actor
        self._actor_values = self.flat.values[span_of(actor)]
        self.parts: dict[str, Trainable] = {}  # saved and shared with it, but trained apart
        # Waits for other threads, which may still be changing parameters.
        self.before_reading: Callable[[], None] = lambda: None
        self.held_actor: Tensor | None = None  # a copy to act with, if they change the actor's too

    def actor_weights(self) -> Array:
        values = self._actor_values if self.held_actor is None else self.held_actor
        return values.cpu().numpy().copy()

    def actor_weights_from(self, saved: Mapping[str, Tensor], prefix: str = "") -> Array:
        """The same for an actor's saved parameters."""
        flat = self.actor_weights()
        for name, parameter in self.actor.named_parameters():
            flat[span_of(parameter)] = saved[prefix + name].cpu().numpy().ravel()
        return flat

    def flats(self) -> list[Tensor]:
        self.before_reading()
        return [*super().flats(), *(flat for part in self.parts.values() for flat in part.flats())]

    def weights(self) -> dict[str, Tensor]:
        self.before_reading()
        weights = super().weights()
        for name, part in self.parts.items():
            weights |= _prefixed(name, part.weights())
        return weights

    def optimizer_state(self) -> dict[str, Tensor]:
        self.before_reading()
        state = super().optimizer_state()
        for name, part in self.parts.items():
            state |= _prefixed(name, part.optimizer_state())
        return state


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def span_of(owner: nn.Module | Tensor) -> slice:
    """Where a parameter, or a module's adjoining parameters, lie in their flat memory."""
    parts = [owner] if isinstance(owner, Tensor) else list(owner.parameters())
    start = int(parts[0].storage_offset())
    return slice(start, start + sum(part.numel() for part in parts))
