"""Trials of a user's encoder, for faults that training would hide."""

from collections.abc import Sequence

import torch
from torch import Generator, Tensor

from tiltyard.errors import SettingsError
from tiltyard.networks.own_encoder import OwnEncoder, explaining, own_encoder
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import ObservationSpec

_ROWS = 4
_ROUNDING = 1e-3  # of the largest feature: kernels sum in another order for another batch size


def checked_encoder(
    sensor: ObservationSpec, settings: NetworkSettings, needs_slope: bool
) -> OwnEncoder | None:
    """`needs_slope` is for a loss that holds the gradient with respect to the observation."""
    generator = Generator().manual_seed(0)
    encoder, twin = (
        own_encoder(settings.encoder, sensor, settings.widths[0], generator) for _ in range(2)
    )
    if encoder is None:
        return None
    batch = torch.rand((_ROWS, *sensor.shape), generator=generator)
    with torch.random.fork_rng(devices=[]):
        with explaining(encoder.label, "on random observations"), torch.no_grad():
            fault = _unsteadiness(encoder, batch) or _hidden_state(encoder, twin, batch)
        with explaining(encoder.label, "in a backward pass"), torch.enable_grad():
            fault = fault or _gradient_fault(encoder, batch, needs_slope)
    if fault:
        raise SettingsError(f"{encoder.label} {fault}")
    return encoder


def _unsteadiness(encoder: OwnEncoder, batch: Tensor) -> str | None:
    before = {name: values.clone() for name, values in _state(encoder).items()}
    random_state = torch.get_rng_state()
    features = encoder(batch)
    if not features.isfinite().all():
        return "returned NaN or infinity for observations between 0 and 1. Mend its code."
    for name, values in _state(encoder).items():
        if name not in before or not torch.equal(values, before[name]):
            return (
                f"changes {name} as it runs, so each process would have another. Remove that "
                "layer, or call .eval() on it. For running means, use normalize: true."
            )
    if not (torch.equal(random_state, torch.get_rng_state()) and _agree(features, encoder(batch))):
        return (
            "is random, or remembers earlier calls, so learning would see another policy than "
            "the one that acted. Remove its dropout, noise or state; `memory` adds an LSTM."
        )
    if not _agree(features, torch.cat([encoder(row[None]) for row in batch])):
        return (
            "mixes the rows of a batch, so an agent's action would depend on other agents. "
            "Reduce over any axis but the first, and give attention batch_first=True."
        )
    return None


def _hidden_state(encoder: OwnEncoder, twin: OwnEncoder | None, batch: Tensor) -> str | None:
    """A collector makes its own module, and is then sent the parameters."""
    if twin is not None and _shapes(twin) == _shapes(encoder):
        for theirs, ours in zip(twin.parameters(), encoder.parameters(), strict=True):
            theirs.copy_(ours)
        if _agree(encoder(batch), twin(batch)):
            return None
    return (
        "differs each time it is made, in something other than its parameters and float "
        "buffers, so it could be neither shared nor saved. Keep layers in an nn.ModuleList and "
        "not in a list, and random floats in register_buffer."
    )


def _gradient_fault(encoder: OwnEncoder, batch: Tensor, needs_slope: bool) -> str | None:
    trained = [parameter for parameter in encoder.parameters() if parameter.requires_grad]
    if trained and not _gradients(encoder(batch), trained):
        return (
            "passes no gradient to any of its parameters, so it would never learn. Remove its "
            "detach or no_grad, or say that it is frozen with requires_grad_(False)."
        )
    if needs_slope:
        slopes = _gradients(encoder(batch.requires_grad_()), [batch])
        if not slopes:
            return (
                "passes no gradient to its input, which GAIL's penalty needs of the first "
                "sensor. Remove its detach or no_grad, or give gail the built-in encoder."
            )
        _gradients(slopes[0].square(), [batch, *trained])
    return None


def _gradients(output: Tensor, inputs: Sequence[Tensor]) -> list[Tensor]:
    if not output.requires_grad:
        return []
    found = torch.autograd.grad(output.sum(), inputs, allow_unused=True, create_graph=True)
    return [gradient for gradient in found if gradient is not None]


def _state(encoder: OwnEncoder) -> dict[str, Tensor]:
    return dict(encoder.module.named_parameters()) | dict(encoder.module.named_buffers())


def _shapes(encoder: OwnEncoder) -> list[torch.Size]:
    return [parameter.shape for parameter in encoder.parameters()]


def _agree(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and bool(
        (one - other).abs().max() <= _ROUNDING * one.abs().max()
    )
