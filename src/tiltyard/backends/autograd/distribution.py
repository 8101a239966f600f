"""The action distribution that an actor's head describes."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from tiltyard.maths.actions import FORBIDDEN_LOGIT, HALF_LOG_TWO_PI, LOG_SIGMA_MAX, LOG_SIGMA_MIN
from tiltyard.networks.network import Actor


class Distribution:
    def __init__(self, actor: Actor, head: Tensor, allowed: Tensor) -> None:
        actions = actor.spec.actions
        self._mean = head[:, : actions.continuous]
        if actor.squashed:
            spread = head[:, actions.continuous : 2 * actions.continuous]
            self._log_sigma = spread.clamp(LOG_SIGMA_MIN, LOG_SIGMA_MAX)
        else:
            self._log_sigma = actor.log_sigma.expand_as(self._mean)
        self.branches: list[Tensor] = []  # each branch's log-probabilities
        if actions.branches:
            logits = torch.where(allowed, head[:, -actions.choices :], FORBIDDEN_LOGIT)
            self.branches = [part.log_softmax(1) for part in logits.split(actions.branches, 1)]  # type: ignore[no-untyped-call]

    def log_prob(self, continuous: Tensor, discrete: Tensor) -> Tensor:
        """Of unsquashed actions: [N, components]."""
        parts = [
            branch.gather(1, discrete[:, index, None].long())
            for index, branch in enumerate(self.branches)
        ]
        if continuous.shape[1]:
            parts.insert(0, self._gaussian((continuous - self._mean) * (-self._log_sigma).exp()))
        return torch.cat(parts, 1)

    def mean_entropy(self) -> Tensor:
        """As in ML-Agents: continuous dimensions are averaged, and branches are summed."""
        parts = [-branch.mean() for branch in self.negative_branch_entropies()]
        if self._mean.shape[1]:
            parts.append(self._log_sigma.mean() + (0.5 + HALF_LOG_TWO_PI))
        return torch.stack(parts).sum()

    def negative_branch_entropies(self) -> list[Tensor]:
        return [(branch.exp() * branch).sum(1) for branch in self.branches]

    def sample(self, noise: Tensor) -> Tensor:
        """A differentiable action [N, A], before any squashing."""
        return self._mean + self._log_sigma.exp() * noise

    def squashed_sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """A differentiable action [N, A], and its log-probability [N]."""
        value = self.sample(noise)
        log_slope = 2 * (math.log(2) - value - functional.softplus(-2 * value))  # log(1 - tanh**2)
        return value.tanh(), (self._gaussian(noise) - log_slope).sum(1)

    def _gaussian(self, standardized: Tensor) -> Tensor:
        return -0.5 * standardized.square() - self._log_sigma - HALF_LOG_TWO_PI
