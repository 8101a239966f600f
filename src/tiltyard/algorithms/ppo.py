"""Proximal policy optimisation (Schulman et al. 2017), with the meanings of ML-Agents' keys.

In the paper's order: the model, the advantages, the loss, and the update that uses them.
`on_policy` runs the epochs, and `fused.ppo` does the same arithmetic faster on a CPU.
"""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from tiltyard.algorithms.algorithm import Setup, observe, squared_error, value_estimator
from tiltyard.algorithms.on_policy import OnPolicy, OnPolicyBatch, Scheduled
from tiltyard.algorithms.rewards.streams import RewardStreams
from tiltyard.experience.buffer import Buffer
from tiltyard.kernels.actions import HALF_LOG_TWO_PI, branch_log_probs
from tiltyard.kernels.jit import kernel
from tiltyard.metrics import tags
from tiltyard.networks.devices import evaluate, inputs_of, set_torch_threads, tensor, with_memory
from tiltyard.networks.layers import Inputs
from tiltyard.networks.model import Model
from tiltyard.networks.network import Actor, Distribution, Network, value_head, value_network
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import ActionSpec, Array, BehaviorSpec, Sequences


class PPOModel(Model):
    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        signals: int,
        shared_critic: bool,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        actor = Actor(spec, settings, generator, squashed=False)
        self.shared_critic = shared_critic
        if shared_critic:
            self.critic = Network(actor.body, value_head(actor.body.width, signals, generator))
        else:
            self.critic = value_network(spec.observations, settings, signals, generator)
        super().__init__(actor, {"critic": self.critic}, device)


@kernel
def v_trace(
    rewards: Array,  # [N, signals]
    values: Array,  # [N, signals]
    importance: Array,  # [N] min(1, the action's present probability / that when it was taken)
    successor: Array,  # [N] the row to bootstrap from, or -1 for none
    closes: Array,  # [N] bool: the last step of a trajectory
    discounts: Array,  # [N, signals]
    lambd: float,
) -> Array:
    """Each V-trace target (Espeholt et al. 2018, remarks 1 and 2) less its value: [N, signals].

    With an importance of 1 this is the generalised advantage (Schulman et al. 2016, eq. 16).
    """
    advantages = np.empty_like(values)
    for row in range(len(values) - 1, -1, -1):
        following = successor[row]
        for signal in range(values.shape[1]):
            future = 0.0
            if following >= 0:
                future = values[following, signal]
                if not closes[row]:
                    future += lambd * advantages[following, signal]
            target = rewards[row, signal] + discounts[row, signal] * future
            advantages[row, signal] = importance[row] * (target - values[row, signal])
    return advantages


def advantages_of(
    buffer: Buffer, signals: RewardStreams, values: Array, importance: Array, lambd: float
) -> Array:
    """[N, signals]: each row's lambda-return, less its value."""
    steps = buffer.steps()
    rewards, discounts = np.zeros_like(values), np.zeros_like(values)
    rewards[steps] = signals.rewards(buffer, steps)
    discounts[steps] = signals.discounts(buffer, steps)
    return v_trace(rewards, values, importance, buffer.successor, buffer.closes, discounts, lambd)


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


def actor_losses(
    actor: Actor, hidden: Tensor, batch: OnPolicyBatch, now: Scheduled
) -> tuple[Tensor, Tensor]:
    """The clipped loss, and the entropy bonus."""
    device = hidden.device
    policy = Distribution(actor, actor.head(hidden), tensor(batch.allowed, device))
    loss = clipped_policy_loss(
        policy.log_prob(tensor(batch.continuous, device), tensor(batch.discrete, device)),
        tensor(batch.log_prob, device),
        tensor(batch.advantage, device),
        now.epsilon,
    )
    return loss, now.beta * policy.mean_entropy()


def differentiate_actor(model: Model, batch: OnPolicyBatch, now: Scheduled, cores: int) -> Tensor:
    """For an actor that shares nothing with its critic. Return the clipped loss."""
    set_torch_threads(cores)
    hidden, _ = model.actor.body(inputs_of(batch.sequences, model.device))
    loss, bonus = actor_losses(model.actor, hidden, batch, now)
    model.flat.write_gradient(loss - bonus, list(model.actor.parameters()))
    return loss


class PPO(OnPolicy[PPOModel, Buffer]):
    """On the CPU the actor and the critic each take a thread, which beats sharing each product."""

    loss_tags = tags.POLICY_LOSS, tags.VALUE_LOSS
    _value_parts = 2  # into which `values` may split its rows

    def __init__(self, setup: Setup) -> None:
        settings = setup.settings
        model = PPOModel(
            setup.spec,
            settings.network_settings,
            len(settings.reward_signals.in_use),
            settings.hyperparameters.critics == 0,
            setup.torch_generator(),
            setup.device,
        )
        super().__init__(setup, model, Buffer)
        self._threads = setup.thread_pool
        self._row_work = len(model.flat.values) if setup.device.type == "cpu" else 0

    def _targets(self) -> tuple[Array, Array]:
        critic = value_estimator(self.values, self.buffer, self._setup.normalizer)
        values = self._estimates(critic, [len(self._signals.names)])
        self._report_means(tags.value_estimate, values)
        advantages = advantages_of(
            self.buffer, self._signals, values, self._importance(), self._hyper.lambd
        )
        return self._normalized(advantages), advantages + values

    def _importance(self) -> Array:
        """PPO takes all its experience as the present policy's."""
        return np.ones(len(self.buffer), np.float32)

    def _differentiate(self, starts: Array, now: Scheduled) -> None:
        batch = self._batch(starts)
        if self.model.shared_critic:
            batch = batch._replace(critic_memory=batch.sequences.memory)
        self.gradient(batch, now)

    def gradient(self, batch: OnPolicyBatch, now: Scheduled) -> None:
        """Of the clipped loss, less the entropy bonus, plus half the value loss (eq. 9)."""
        model, cores = self.model, self._threads.cores
        inputs, returns = (
            inputs_of(batch.sequences, model.device),
            tensor(batch.returns, model.device),
        )
        if model.shared_critic:
            set_torch_threads(cores)
            hidden, _ = model.actor.body(inputs)
            policy_loss, bonus = actor_losses(model.actor, hidden, batch, now)
            value_loss = squared_error(model.critic.head(hidden), returns)
            model.flat.write_gradient(policy_loss - bonus + 0.5 * value_loss, model.flat.parameters)
        else:
            tasks = [
                partial(differentiate_actor, model, batch, now, cores // 2),
                partial(
                    self._differentiate_critic, with_memory(inputs, batch.critic_memory), returns
                ),
            ]
            policy_loss, value_loss = self._threads.run(tasks, len(returns) * self._row_work)
        # ML-Agents reports the policy loss by its size.
        self.loss_sums += torch.stack([policy_loss.abs(), value_loss]).detach()

    def _differentiate_critic(self, inputs: Inputs, returns: Tensor) -> Tensor:
        set_torch_threads(self._threads.cores // 2)
        critic = self.model.critic
        loss = squared_error(critic(inputs)[0], returns)
        self.model.flat.write_gradient(0.5 * loss, list(critic.parameters()))
        return loss

    def head(self, sequences: Sequences) -> Array:
        """The actor's output."""
        return evaluate(self.model.actor, sequences, self.model.device)[0]

    def values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        """V [N, signals], and the critic's memory after each sequence."""
        rows = len(sequences.observations[0])
        if sequences.memory is not None:
            return self._values(sequences)
        parts = self._threads.over_rows(
            lambda some: self._values(sequences.part(some))[0],
            rows,
            rows // 2 * self._row_work,
            most_parts=self._value_parts,
        )
        return np.concatenate(parts), None

    def _values(self, sequences: Sequences) -> tuple[Array, Array | None]:
        set_torch_threads(self._threads.cores // 2)
        return evaluate(self.model.critic, sequences, self.model.device)


class APPO(PPO):
    """Asynchronous PPO, which learns from experience that older weights collected.

    V-trace (Espeholt et al. 2018) makes up for the distance from the weights that acted to
    the present ones. The clip range is then measured from the present ones (Hilton et al. 2022):
    measured from the older ones, much of it would be used up before the update began.
    """

    def _importance(self) -> Array:
        buffer, actor = self.buffer, self.model.actor
        importance = np.ones(len(buffer), np.float32)
        log_sigma = actor.log_sigma.detach().cpu().numpy()
        starts, at_once = buffer.sequence_starts(), self._sequences_at_once
        for first in range(0, len(starts), at_once):
            chosen = starts[first : first + at_once]
            rows, lengths = buffer.unroll(chosen)
            memory = None if lengths is None else buffer.rows["memory"][chosen]
            observations = observe(buffer.rows, rows, self._setup.normalizer)
            present = log_probs_of(
                self.head(Sequences(observations, memory, lengths)),
                log_sigma,
                actor.spec.actions,
                *(buffer.rows[field][rows] for field in ("allowed", "continuous", "discrete")),
            )
            log_ratio = (present - buffer.rows["log_prob"][rows]).sum(axis=1)
            importance[rows] = np.exp(np.minimum(log_ratio, 0))
            buffer.rows["log_prob"][rows] = present
        (mean,) = self._step_means(importance[:, None])
        self._setup.statistics.add(tags.IMPORTANCE, mean)
        return importance


def log_probs_of(
    head: Array,
    log_sigma: Array,
    actions: ActionSpec,
    allowed: Array,
    continuous: Array,
    discrete: Array,
) -> Array:
    """What `ActingPolicy.act` would record for these unsquashed actions: [N, components]."""
    standardized = (continuous - head[:, : actions.continuous]) * np.exp(-log_sigma)
    edges = actions.branch_edges
    chosen = np.take_along_axis(branch_log_probs(head, allowed, edges), discrete + edges[:-1], 1)
    return np.concatenate([-0.5 * standardized**2 - log_sigma - HALF_LOG_TWO_PI, chosen], axis=1)
