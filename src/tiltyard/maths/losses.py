"""The losses of PPO, POCA and SAC, as pure functions of tensors."""

import torch
from torch import Tensor


def clipped_policy_loss(
    log_prob: Tensor,  # [N, components]
    acting_log_prob: Tensor,  # [N, components] recorded when the action was chosen
    advantage: Tensor,  # [N]
    epsilon: float,
) -> Tensor:
    """PPO's surrogate (Schulman et al. 2017, eq. 7), negated for descent."""
    # ML-Agents clips each action component by itself, and its epsilons are tuned for that.
    ratio = (log_prob - acting_log_prob).exp()
    gain = advantage.unsqueeze(1)
    return -torch.minimum(ratio * gain, ratio.clamp(1 - epsilon, 1 + epsilon) * gain).mean()


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    return (prediction - target).square().mean()


def soft_state_value(
    q1: Tensor,  # [N, signals, choices] at a fresh sample of the continuous action
    q2: Tensor,
    probabilities: Tensor,  # [N, choices], or ones [N, 1] without branches
    branches: int,
    entropy_cost: Tensor,  # [N] coefficients times log-probabilities
) -> Tensor:
    """What V should be (Haarnoja et al. 2018, eq. 3), with branches averaged: [N, signals]."""
    first, second = ((q * probabilities.unsqueeze(1)).sum(2) for q in (q1, q2))
    return torch.minimum(first, second) / max(branches, 1) - entropy_cost.unsqueeze(1)


def coefficient_loss(
    log_coefficients: Tensor,  # [kinds] one for all continuous actions, then one per branch
    log_probs: Tensor,  # [N, kinds] expected log-probabilities, that is negative entropies
    target_entropy: Tensor,  # [kinds]
    shares: Tensor,  # [kinds] 1 for the continuous actions; the branches share another 1
) -> Tensor:
    """Raises a coefficient while the entropy is below its target."""
    shortfall = log_probs.detach().mean(0) + target_entropy
    return -(log_coefficients * shortfall * shares).sum()


def clipped_squared_error(
    prediction: Tensor, old: Tensor, target: Tensor, epsilon: float
) -> Tensor:
    """No gradient once the prediction has come more than epsilon nearer than it was."""
    held = old + (prediction - old).clamp(-epsilon, epsilon)
    return torch.maximum((prediction - target).square(), (held - target).square()).mean()
