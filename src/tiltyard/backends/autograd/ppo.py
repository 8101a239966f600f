"""PPO's gradient by autograd."""

import torch

from tiltyard.backends.autograd.distribution import Distribution
from tiltyard.backends.autograd.tensors import (
    evaluate,
    inputs_of,
    tensor,
    with_memory,
    write_gradient,
)
from tiltyard.backends.models import PPOModel
from tiltyard.backends.seam import PPOBatch, PPOLosses, Sequences
from tiltyard.maths.losses import clipped_policy_loss, squared_error
from tiltyard.specs import Array


class TorchPPO:
    def __init__(self, model: PPOModel) -> None:
        self._model = model
        self._losses = torch.zeros(len(PPOLosses._fields), device=model.device)

    def values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        return evaluate(self._model.critic, sequences, self._model.device)

    def gradient(self, batch: PPOBatch, epsilon: float, beta: float) -> None:
        model, device = self._model, self._model.device
        inputs = inputs_of(batch.sequences, device)
        hidden, _ = model.actor.body(inputs)
        policy = Distribution(model.actor, model.actor.head(hidden), tensor(batch.allowed, device))
        policy_loss = clipped_policy_loss(
            policy.log_prob(tensor(batch.continuous, device), tensor(batch.discrete, device)),
            tensor(batch.log_prob, device),
            tensor(batch.advantage, device),
            epsilon,
        )
        if not model.shared_critic:
            hidden, _ = model.critic.body(with_memory(inputs, batch.critic_memory))
        value_loss = squared_error(model.critic.head(hidden), tensor(batch.returns, device))
        loss = policy_loss + 0.5 * value_loss - beta * policy.mean_entropy()
        write_gradient(loss, model.flat.parameters, model.flat)
        self._losses += torch.stack([policy_loss.detach().abs(), value_loss.detach()])

    def take_losses(self) -> PPOLosses:
        losses = PPOLosses(*self._losses.tolist())
        self._losses.zero_()
        return losses
