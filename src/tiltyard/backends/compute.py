"""From a choice of devices to the back ends that run on them."""

from dataclasses import dataclass

from tiltyard.backends.autograd.adam import TorchAdam
from tiltyard.backends.autograd.ppo import TorchPPO
from tiltyard.backends.autograd.sac import TorchSAC
from tiltyard.backends.devices import learner_device
from tiltyard.backends.fused.adam import FusedAdam
from tiltyard.backends.fused.descent import Descent
from tiltyard.backends.fused.ppo import FusedPPO
from tiltyard.backends.fused.sac import FusedSAC
from tiltyard.backends.lanes import Lanes
from tiltyard.backends.models import Model, PPOModel, SACModel, Trainable, layout_of, span_of
from tiltyard.backends.policy import PolicyPlan
from tiltyard.backends.seam import Optimizer, PPOBackend, SACBackend


@dataclass(frozen=True)
class Placement:
    """Where one behaviour's networks run. It holds for the whole run, and for every learner."""

    is_dense: bool  # and not barred from the fused back end
    learning: str = "cpu"
    acting: str = "cpu"
    is_seeing: bool = False  # with images or goals that the fused back end takes, and not barred
    needs_autograd: bool = False  # for its trainer's gradient, though its actor may be fused

    @property
    def learns_fused(self) -> bool:
        is_written_out = (self.is_dense or self.is_seeing) and not self.needs_autograd
        return is_written_out and self.learning == "cpu"

    @property
    def acts_fused(self) -> bool:
        return (self.is_dense or self.is_seeing) and self.acting == "cpu"

    def __str__(self) -> str:
        learning, acting = ("fused" if f else "torch" for f in (self.learns_fused, self.acts_fused))
        return f"learns on {self.learning} ({learning}) and acts on {self.acting} ({acting})"


class Compute:
    """One learner's arithmetic."""

    def __init__(self, placement: Placement, lanes: Lanes, local_rank: int = 0) -> None:
        self.placement = placement
        self.fused = placement.learns_fused
        self.device = learner_device(placement.learning, local_rank)
        self.lanes = lanes

    def ppo(self, model: PPOModel, batch_size: int) -> PPOBackend:
        return (
            FusedPPO(model, batch_size, self.lanes) if self.fused else TorchPPO(model, self.lanes)
        )

    def descent(self, backend: PPOBackend, optimizer: Optimizer) -> Descent | None:
        """The same steps as these two would make, many at once, where that can be done."""
        if isinstance(backend, FusedPPO) and backend.suits_descent:
            assert isinstance(optimizer, FusedAdam)
            return Descent(backend.model, optimizer, self.lanes)
        return None

    def sac(self, model: SACModel) -> SACBackend:
        return FusedSAC(model, self.lanes) if self.fused else TorchSAC(model, self.lanes)

    def optimizer(self, model: Trainable, max_norm: float | None) -> Optimizer:
        if self.device.type == "cpu":
            return FusedAdam(model, max_norm, self.lanes)
        return TorchAdam(model, max_norm)

    def policy_plan(self, model: Model) -> PolicyPlan:
        actor, placement = model.actor, self.placement
        is_dense = placement.acts_fused and placement.is_dense
        return PolicyPlan(
            actor.spec,
            actor.settings,
            actor.squashed,
            size=span_of(actor).stop,
            log_sigma=span_of(actor.log_sigma),
            layout=layout_of(actor, actor.settings) if is_dense else None,
            device=placement.acting,
            is_seeing=placement.acts_fused and not is_dense,
        )
