"""A user's own module for one sensor: `network_settings.encoder`."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import torch
from torch import Generator, Tensor, nn

from tiltyard.errors import SettingsError, TiltyardError
from tiltyard.plugins import load_plugin
from tiltyard.settings.network import ENCODER_GROUP
from tiltyard.specs import ObservationSpec


class OwnEncoder(nn.Module):
    """All of the module's float state becomes parameters, since only those reach collectors."""

    def __init__(self, module: nn.Module, sensor: ObservationSpec, label: str) -> None:
        super().__init__()
        self.module = module
        self.shape = sensor.shape
        self.label = label  # how messages name it
        for layer in module.modules():
            for name, buffer in list(layer.named_buffers(recurse=False)):
                if buffer.is_floating_point():
                    setattr(layer, name, nn.Parameter(buffer, requires_grad=False))
        self.width = self._measure_width()  # which also fills lazy layers

    def forward(self, values: Tensor) -> Tensor:
        # Always a copy: other networks read the same batch, and the module may work in place.
        floats = values.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        features: Tensor = self.module(floats.div_(255) if values.dtype == torch.uint8 else floats)
        return features

    def train(self, mode: bool = True) -> Self:
        """The module keeps the mode that it was made in, so that it always means the same."""
        return self

    def _measure_width(self) -> int:
        for name, parameter in self.module.named_parameters():
            if parameter.dtype != torch.float32 or not parameter.is_cpu:
                raise SettingsError(
                    f"{self.label} holds {name} as {parameter.dtype} on {parameter.device}. Make "
                    "it float32 on the CPU: the trainer moves it to its device."
                )
        widths: list[int] = []
        for rows in (2, 1):
            batch = (rows, *self.shape)
            with explaining(self.label, f"on a batch shaped {list(batch)}"), torch.no_grad():
                output: object = self(torch.zeros(batch))
            if not isinstance(output, Tensor):
                got = f"a {type(output).__name__}"
            elif output.dtype != torch.float32:
                got = str(output.dtype)
            elif output.ndim != 2 or len(output) != rows or not output.numel():
                got = f"the shape {list(output.shape)}"
            elif widths and output.shape[1] != widths[0]:
                got = f"{output.shape[1]} features, and not {widths[0]} as before,"
            else:
                widths.append(output.shape[1])
                continue
            raise SettingsError(
                f"{self.label} returned {got} for a batch shaped {list(batch)}. It must return "
                f"one float32 tensor shaped [{rows}, features]."
            )
        return widths[0]


def own_encoder(
    name: str | None, sensor: ObservationSpec, width: int, generator: Generator
) -> OwnEncoder | None:
    """None where the built-in encoder is to be used."""
    if name is None:
        return None
    label = f"The encoder {name} of the sensor {sensor.name!r}"
    # Users' layers draw from the global generator, so it is borrowed and put back.
    with torch.random.fork_rng(devices=[]):
        with explaining(label, "to load"):
            make = load_plugin(name, ENCODER_GROUP, "encoder")
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=generator)))
        arguments = (sensor.name, tuple(sensor.shape), width)
        with explaining(label, f"when called with the name, shape and width {arguments}"):
            module = make(*arguments)
        if module is None:
            return None
        if not isinstance(module, nn.Module):
            raise SettingsError(
                f"{label} is a {type(module).__name__}. Return a torch.nn.Module, or None for "
                "the built-in encoder."
            )
        with explaining(label, "to be copied"):
            module = copy.deepcopy(module)  # `make` may hand the same layers to every network
        _require_steady_layers(module, label)
        return OwnEncoder(module, sensor, label)


@contextmanager
def explaining(label: str, when: str) -> Iterator[None]:
    try:
        yield
    except TiltyardError:
        raise
    except Exception as error:
        raise SettingsError(
            f"{label} failed {when} ({type(error).__name__}: {error}). Mend its code; --debug "
            "shows where it happened."
        ) from error


def _require_steady_layers(module: nn.Module, label: str) -> None:
    """Acting and learning must compute the same function, or PPO's ratios mean nothing."""
    for name, layer in module.named_modules():
        place = f"{label} has a {type(layer).__name__} (layer {name or 0})"
        if layer.training and isinstance(layer, nn.modules.batchnorm._BatchNorm):
            raise SettingsError(
                f"{place}, which would make an agent's action depend on the rest of its batch. "
                "Use LayerNorm or GroupNorm, or call .eval() on it to fix its statistics."
            )
        if layer.training and isinstance(layer, nn.modules.dropout._DropoutNd) and layer.p:
            raise SettingsError(
                f"{place}, which would make learning see another policy than the one that "
                "acted. Remove it, set its rate to 0, or call .eval() on it."
            )
