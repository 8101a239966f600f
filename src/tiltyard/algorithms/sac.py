"""Soft actor-critic (Haarnoja et al. 2018), with the meanings of ML-Agents' keys.

The model, the targets, then the losses. `off_policy` decides when to update, and `fused.sac` does
the same arithmetic faster on a CPU.
"""

import copy
import math
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tiltyard.algorithms.algorithm import (
    Minibatches,
    Part,
    Setup,
    compute_values,
    observe,
    squared_error,
    value_estimator,
    whole_gradients,
)
from tiltyard.algorithms.off_policy import OffPolicy
from tiltyard.algorithms.registry import SACSettings
from tiltyard.experience.buffer import NO_ROW
from tiltyard.experience.rollout import Rollout
from tiltyard.metrics import tags
from tiltyard.networks.body import Encoded
from tiltyard.networks.devices import evaluate, inputs_of, set_torch_threads, tensor, with_memory
from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.layers import Inputs
from tiltyard.networks.model import Model, span_of
from tiltyard.networks.network import Actor, Distribution, Network, value_network
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import Array, BehaviorSpec, Sequences

_COEFFICIENTS = "entropy.log_coefficients"
_MEAN_VALUE = "V"  # over all signals; it is reported for each


class SACModel(Model):
    """The early form of SAC, as in ML-Agents: V has a target network, and Q has none."""

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        signals: int,
        init_entcoef: float,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        actions = spec.actions
        actor = Actor(spec, settings, generator, squashed=True)
        outputs = signals * max(actions.choices, 1)
        self.q1, self.q2 = (
            value_network(spec.observations, settings, outputs, generator, actions.continuous)
            for _ in range(2)
        )
        self.critic = value_network(spec.observations, settings, signals, generator)
        self.target = copy.deepcopy(self.critic).to(device).requires_grad_(False)
        self.target_flat = FlatParameters([self.target])
        self.signals = signals

        # Entropy is tuned for all continuous actions together, then for each branch.
        branches = len(actions.branches)
        self.target_entropy: Array = np.array(
            [-actions.continuous, *(0.2 * math.log(size) for size in actions.branches)], np.float32
        )
        self.entropy_shares: Array = np.array([1.0] + [1 / max(branches, 1)] * branches, np.float32)
        entropy = nn.ParameterDict(
            {"log_coefficients": nn.Parameter(torch.full((1 + branches,), math.log(init_entcoef)))}
        )
        others = {"q1": self.q1, "q2": self.q2, "critic": self.critic, "entropy": entropy}
        super().__init__(actor, others, device)
        self.log_coefficients: Tensor = entropy["log_coefficients"]

    def flats(self) -> list[Tensor]:
        return [*super().flats(), self.target_flat.values]

    def weights(self) -> dict[str, Tensor]:
        target = {f"target.{name}": part.data for name, part in self.target.named_parameters()}
        weights = {**super().weights(), **target}
        del weights[_COEFFICIENTS]  # a new run explores afresh, from its own init_entcoef
        return weights

    def optimizer_state(self) -> dict[str, Tensor]:
        return {**super().optimizer_state(), _COEFFICIENTS: self.log_coefficients.data}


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


class SACBatch(NamedTuple):
    sequences: Sequences  # with the actor's memory
    critic_memory: Array | None
    allowed: Array
    continuous: Array
    discrete: Array
    following: Sequences  # holds each row's next observation
    following_rows: Array | None  # [N] where in `following`; None if row for row
    rewards: Array  # [N, signals]
    discounts: Array  # [N, signals] zero after a true ending
    noise: Array  # [N, A] standard normal, for a fresh action


class SAC(OffPolicy[SACModel]):
    loss_tags = tags.POLICY_LOSS, tags.VALUE_LOSS, tags.Q1_LOSS, tags.Q2_LOSS, _MEAN_VALUE

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        assert isinstance(settings.hyperparameters, SACSettings)
        model = SACModel(
            setup.spec,
            settings.network_settings,
            len(settings.reward_signals.in_use),
            settings.hyperparameters.init_entcoef,
            setup.torch_generator(),
            setup.device,
        )
        super().__init__(setup, model)
        self._actions = model.actor.spec.actions
        self._actor_parameters = [*model.actor.parameters(), model.log_coefficients]
        self._critic_parameters = [
            parameter
            for network in (model.q1, model.q2, model.critic)
            for parameter in network.parameters()
        ]
        self._first_choices = tensor(self._actions.branch_edges[:-1], model.device)
        self._target_entropy = tensor(model.target_entropy, model.device)
        self._shares = tensor(model.entropy_shares, model.device)

    def _train(self, drawn: Minibatches, rate: float) -> Iterator[Part]:
        peers = self._setup.peers
        for part in whole_gradients(drawn, self.buffer, self.model, peers, self._differentiate):
            self.optimizer.step(rate)
            self.polyak_update(self._hyper.tau)
            yield part

    def _differentiate(self, starts: Array) -> None:
        self.gradient(self._batch(starts))

    def gradient(self, batch: SACBatch) -> None:
        """Of the losses of Q (eq. 7), the policy (eq. 12), the coefficients and V (eq. 5)."""
        set_torch_threads(self._setup.thread_pool.cores)
        model, device = self.model, self.model.device
        inputs = inputs_of(batch.sequences, device)
        forgetful = inputs._replace(memory=None)  # as in ML-Agents, Q starts each sequence blank
        encoded1, encoded2 = (q.body.encode(inputs.observations) for q in (model.q1, model.q2))
        taken = tensor(batch.continuous, device)
        q1 = self._q(model.q1, encoded1, forgetful, taken)
        q2 = self._q(model.q2, encoded2, forgetful, taken)
        q_target = self._q_target(batch)
        q1_loss, q2_loss = (
            0.5 * squared_error(self._chosen(q, tensor(batch.discrete, device)), q_target)
            for q in (q1, q2)
        )

        policy = Distribution(model.actor, model.actor(inputs)[0], tensor(batch.allowed, device))
        action, log_prob = policy.squashed_sample(tensor(batch.noise, device))
        negative_entropy = torch.stack([log_prob, *policy.negative_branch_entropies()], 1)
        coefficients = model.log_coefficients.detach().exp()
        if self._actions.continuous:
            q1 = self._q(model.q1, encoded1, forgetful, action)
            with torch.no_grad():
                q2 = self._q(model.q2, encoded2, forgetful, action)
        if policy.branches:
            probabilities = torch.cat(policy.branches, 1).exp()
        else:
            probabilities = torch.ones_like(q1[:, 0])
        # Each kind of action adds Q to the loss once.
        kinds = bool(self._actions.continuous) + bool(self._actions.branches)
        gain = kinds * (probabilities * q1.mean(1)).sum(1)
        policy_loss = (negative_entropy @ coefficients - gain).mean()
        entropy_loss = coefficient_loss(
            model.log_coefficients, negative_entropy, self._target_entropy, self._shares
        )

        with torch.no_grad():
            cost = negative_entropy @ (coefficients * self._shares)
            value_target = soft_state_value(q1, q2, probabilities, len(policy.branches), cost)
        value, _ = model.critic(with_memory(inputs, batch.critic_memory))
        value_loss = 0.5 * squared_error(value, value_target)

        model.flat.write_gradient(policy_loss + entropy_loss, self._actor_parameters)
        model.flat.write_gradient(q1_loss + q2_loss + value_loss, self._critic_parameters)
        losses = [policy_loss, value_loss, q1_loss, q2_loss, value.mean()]
        self.loss_sums += torch.stack(losses).detach()

    def _q(self, network: Network, encoded: Encoded, inputs: Inputs, action: Tensor) -> Tensor:
        """[N, signals, choices]"""
        hidden, _ = network.body.finish(encoded, inputs, action)
        q: Tensor = network.head(hidden)
        return q.view(len(q), self.model.signals, -1)

    def _chosen(self, q: Tensor, discrete: Tensor) -> Tensor:
        if not self._actions.branches:
            return q.squeeze(2)
        columns = (discrete + self._first_choices).unsqueeze(1).expand(-1, q.shape[1], -1)
        return q.gather(2, columns).mean(2)

    def _q_target(self, batch: SACBatch) -> Tensor:
        device = self.model.device
        following: Tensor = self.model.target(inputs_of(batch.following, device))[0]
        if batch.following_rows is not None:
            following = following[tensor(batch.following_rows, device)]
        return tensor(batch.rewards, device) + tensor(batch.discounts, device) * following

    def polyak_update(self, tau: float) -> None:
        """Move the target network towards V."""
        model = self.model
        model.target_flat.values.lerp_(model.flat.values[span_of(model.critic)], tau)

    def values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        """V [N, signals], and the critic's memory after each sequence."""
        return evaluate(self.model.critic, sequences, self.model.device)

    def _store(self, rollout: Rollout) -> None:
        starts = self.buffer.add(rollout)
        if self._setup.settings.network_settings.memory:
            # Run for the memories that it stores.
            critic = value_estimator(self.values, self.buffer, self._setup.normalizer)
            deque(compute_values(self.buffer, starts, critic, 64), maxlen=0)

    def _batch(self, starts: Array) -> SACBatch:
        buffer, random = self.buffer, self._setup.own_random
        places, lengths = buffer.unroll(starts)
        successors = buffer.successor[places]
        successors = np.where(successors == NO_ROW, places, successors)  # its discount is 0
        memory = critic_memory = following_rows = following_lengths = None
        if lengths is not None:
            # The target reads each sequence from its start, and one row further.
            memory, critic_memory = buffer.rows["memory"][starts], buffer.critic_memory[starts]
            successors = np.insert(successors, np.cumsum(lengths) - lengths, starts)
            following_lengths = lengths + 1
            following_rows = np.arange(len(places)) + np.repeat(np.arange(len(starts)), lengths) + 1
        continuous, count = buffer.rows["continuous"][places], len(places)
        seen = observe(buffer.rows, np.concatenate([places, successors]), self._setup.normalizer)
        return SACBatch(
            Sequences([values[:count] for values in seen], memory, lengths),
            critic_memory,
            buffer.rows["allowed"][places],
            continuous,
            buffer.rows["discrete"][places],
            following=Sequences(
                [values[count:] for values in seen], critic_memory, following_lengths
            ),
            following_rows=following_rows,
            rewards=self._signals.rewards(buffer, places),
            discounts=self._signals.discounts(buffer, places),
            noise=random.standard_normal(continuous.shape, np.float32),
        )

    def _report(self, figures: dict[str, float]) -> None:
        values = self._mean_values(figures.pop(_MEAN_VALUE))
        figures |= zip(map(tags.sac_value, self._signals.names), values, strict=True)
        continuous, *branches = map(math.exp, self.model.log_coefficients.tolist())
        if self._actions.continuous:
            figures[tags.CONTINUOUS_ENTROPY_COEFF] = continuous
        if branches:
            figures[tags.DISCRETE_ENTROPY_COEFF] = sum(branches) / len(branches)
        super()._report(figures)

    def _mean_values(self, overall: float) -> Array:
        """For each signal."""
        buffer = self.buffer
        if len(self._signals.names) == 1 or not len(buffer):  # another learner may hold it all
            return np.full(len(self._signals.names), overall)
        # Not the learner's own draws, which must not depend on when a report is made.
        starts = buffer.sample_starts(16, np.random.default_rng(self._gradient_steps))
        rows, lengths = buffer.unroll(starts)
        memory = None if lengths is None else buffer.critic_memory[starts]
        critic = value_estimator(self.values, buffer, self._setup.normalizer)
        means: Array = critic(rows, memory, lengths)[0].mean(axis=0)
        return means
