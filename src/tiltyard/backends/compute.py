"""Choosing the back end and the device of one behaviour. The choice holds for the whole run."""

from dataclasses import dataclass

import torch

from tiltyard.backends.autograd.adam import TorchAdam
from tiltyard.backends.autograd.ppo import TorchPPO
from tiltyard.backends.autograd.sac import TorchSAC
from tiltyard.backends.fused.adam import FusedAdam
from tiltyard.backends.fused.ppo import FusedPPO
from tiltyard.backends.fused.sac import FusedSAC
from tiltyard.backends.lanes import Lanes
from tiltyard.backends.models import Model, PPOModel, SACModel, layout_of, span_of
from tiltyard.backends.policy import PolicyPlan
from tiltyard.backends.seam import Optimizer, PPOBackend, SACBackend
from tiltyard.errors import SettingsError
from tiltyard.networks.body import is_dense
from tiltyard.settings.network import NetworkSettings
from tiltyard.settings.run import Backend, TorchSettings
from tiltyard.specs import BehaviorSpec


@dataclass(frozen=True)
class Compute:
    fused: bool
    device: torch.device
    lanes: Lanes

    def __str__(self) -> str:
        return f"the {'fused' if self.fused else 'torch'} back end on {self.device}"

    def ppo(self, model: PPOModel, batch_size: int) -> PPOBackend:
        return (
            FusedPPO(model, batch_size, self.lanes) if self.fused else TorchPPO(model, self.lanes)
        )

    def sac(self, model: SACModel) -> SACBackend:
        return FusedSAC(model, self.lanes) if self.fused else TorchSAC(model, self.lanes)

    def optimizer(self, model: Model, max_norm: float | None) -> Optimizer:
        if self.device.type == "cpu":
            return FusedAdam(model, max_norm, self.lanes)
        return TorchAdam(model, max_norm)

    def policy_plan(self, model: Model) -> PolicyPlan:
        actor = model.actor
        return PolicyPlan(
            actor.spec,
            actor.settings,
            actor.squashed,
            size=span_of(actor).stop,
            log_sigma=span_of(actor.log_sigma),
            layout=layout_of(actor, actor.settings) if self.fused else None,
        )


def choose_compute(
    behavior: str,
    spec: BehaviorSpec,
    network: NetworkSettings,
    settings: TorchSettings,
    lanes: Lanes,
) -> Compute:
    dense = is_dense(spec.observations, network)
    device = checked_device(settings)
    if settings.backend is Backend.FUSED and not dense:
        raise SettingsError(
            f"The fused back end runs dense networks only, but {behavior!r} has images, buffer "
            "sensors or goal signals. Use --backend auto."
        )
    fused = dense and settings.backend is not Backend.TORCH and (not device or device.type == "cpu")
    if device is None:
        device = torch.device("cuda" if not fused and torch.cuda.is_available() else "cpu")
    return Compute(fused, device, lanes)


def checked_device(settings: TorchSettings) -> torch.device | None:
    """The device that the user named, once it is known to work."""
    if settings.device is None:
        return None
    try:
        device = torch.device(settings.device.lower())
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0].rstrip(".")
        raise SettingsError(
            f"The device {settings.device!r} cannot be used: {reason}. "
            "Install a PyTorch build for it, or pass --torch-device cpu."
        ) from error
    if settings.backend is Backend.FUSED and device.type != "cpu":
        raise SettingsError(
            f"The fused back end runs on the CPU only, but the device is {settings.device!r}. "
            "Use --backend auto, or --torch-device cpu."
        )
    return device
