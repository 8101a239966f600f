"""MA-POCA (Cohen et al. 2022): PPO's actor, judged against what its groupmates did.

In the paper's order: the critic with its counterfactual baseline, the targets, and the losses.
`fused.poca` does the same arithmetic faster on a CPU.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor, nn
from torch.nn import functional

from tiltyard.algorithms.algorithm import Setup, observe, squared_error
from tiltyard.algorithms.on_policy import OnPolicy, Scheduled
from tiltyard.algorithms.ppo import advantages_of, differentiate_actor
from tiltyard.experience.groups import GroupBuffer
from tiltyard.experience.rollout import NO_MATE
from tiltyard.kernels.actions import flat_actions
from tiltyard.metrics import tags
from tiltyard.networks.attention import attention_linear, pool_set
from tiltyard.networks.body import Encoder
from tiltyard.networks.devices import inputs_of, set_torch_threads, tensor
from tiltyard.networks.layers import ACTIVATIONS, kaiming_linear
from tiltyard.networks.memory import LSTM
from tiltyard.networks.model import Model
from tiltyard.networks.network import Actor, value_head
from tiltyard.settings.network import GoalConditioning, NetworkSettings
from tiltyard.specs import Array, BehaviorSpec, Sequences


class GroupInputs(NamedTuple):
    """N agents' rows, in S sequences, and the K rows that are their mates."""

    observations: Sequence[Tensor]  # [N + K, *shape] for each sensor
    mate_actions: Tensor  # [K, continuous + choices]
    mates: Tensor  # [N, most mates] among the K, then negative
    memory: Tensor | None  # [S, 2 M] the value's, then the baseline's
    lengths: Array | None


class GroupCritic(nn.Module):
    largest_group: Tensor

    def __init__(
        self, spec: BehaviorSpec, settings: NetworkSettings, signals: int, generator: Generator
    ) -> None:
        super().__init__()
        plain = settings.replace(goal_conditioning_type=GoalConditioning.NONE)
        self.encoder = Encoder(spec.observations, plain, generator)
        width, encoded = settings.widths[0], self.encoder.encoded_width
        actions = spec.actions.continuous + spec.actions.choices
        self.state_embedding = attention_linear(encoded, generator, width)
        self.action_embedding = attention_linear(encoded + actions, generator, width)
        self.query, self.key, self.value, self.output = (
            attention_linear(width, generator, width) for _ in range(4)
        )
        self.activation = ACTIVATIONS[settings.activation]()
        self.layers = nn.ModuleList(
            kaiming_linear(inputs, outputs, generator, gain=math.sqrt(0.125 / outputs))
            for inputs, outputs in pairwise((width, *settings.widths))
        )
        width = settings.widths[-1]
        self.lstm: LSTM | None = None
        if settings.memory is not None:
            self.lstm = LSTM(width, settings.memory.memory_size, generator)
            width = self.lstm.units
        self.head = value_head(width + 1, signals, generator)
        self.register_buffer("largest_group", torch.ones(()))

    def forward(self, inputs: GroupInputs) -> tuple[Tensor, Tensor | None]:
        """[2, N, signals]: the values, then the baselines, which know what the mates did."""
        rows = len(inputs.mates)
        features = self.encoder.encode(inputs.observations).features
        states = self.state_embedding(features)
        with_actions = self.action_embedding(
            torch.cat([features[rows:], inputs.mate_actions], dim=1)
        )
        embedded = functional.silu(torch.cat([states, with_actions]))

        own = torch.arange(rows, device=features.device)[:, None]
        is_mate = inputs.mates >= 0
        members = torch.cat(
            [
                torch.cat([own, (inputs.mates + first) * is_mate], dim=1)
                for first in (rows, len(states))
            ]
        )
        is_real = functional.pad(is_mate, (1, 0), value=True).repeat(2, 1)
        sets = embedded.index_select(0, members.flatten()).view(*members.shape, -1)
        hidden = pool_set(sets, is_real, (self.query, self.key, self.value, self.output))
        for layer in self.layers:
            hidden = self.activation(layer(hidden))

        memory = None
        if self.lstm is not None:
            before = None if inputs.memory is None else torch.cat(inputs.memory.chunk(2, dim=1))
            lengths = None if inputs.lengths is None else np.tile(inputs.lengths, 2)
            hidden, after = self.lstm(hidden, before, lengths)
            memory = torch.cat(after.chunk(2), dim=1)
        fullness = 2 * is_real.sum(dim=1, keepdim=True) / self.largest_group - 1
        return self.head(torch.cat([hidden, fullness], dim=1)).view(2, rows, -1), memory


class POCAModel(Model):
    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        signals: int,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        actor = Actor(spec, settings, generator, squashed=False)
        self.critic = GroupCritic(spec, settings, signals, generator)
        super().__init__(actor, {"critic": self.critic}, device)


def clipped_squared_error(
    prediction: Tensor, old: Tensor, target: Tensor, epsilon: float
) -> Tensor:
    """No gradient once the prediction has come more than epsilon nearer than it was."""
    held = old + (prediction - old).clamp(-epsilon, epsilon)
    return torch.maximum((prediction - target).square(), (held - target).square()).mean()


class POCA(OnPolicy[POCAModel, GroupBuffer]):
    loss_tags = tags.POLICY_LOSS, tags.VALUE_LOSS, tags.BASELINE_LOSS

    def __init__(self, setup: Setup) -> None:
        model = POCAModel(
            setup.spec,
            setup.settings.network_settings,
            len(setup.settings.reward_signals.in_use),
            setup.torch_generator(),
            setup.device,
        )
        super().__init__(setup, model, GroupBuffer)
        self._baselines: Array = np.empty(0, np.float32)  # [N, signals] before the update

    def _targets(self) -> tuple[Array, Array]:
        self._note_largest_group()
        estimates = self._estimates(self._values_and_baselines, [2, len(self._signals.names)])
        values, self._baselines = estimates[:, 0].copy(), estimates[:, 1]
        self._report_means(tags.value_estimate, values)
        self._report_means(tags.baseline_estimate, self._baselines)
        ones, lambd = np.ones(len(values), np.float32), self._hyper.lambd
        returns = values + advantages_of(self.buffer, self._signals, values, ones, lambd)
        return self._normalized(returns - self._baselines), returns

    def _differentiate(self, starts: Array, now: Scheduled) -> None:
        model, threads, batch = self.model, self._setup.thread_pool, self._batch(starts)
        rows, lengths = self.buffer.unroll(starts)
        inputs = self._group_inputs(rows, batch.critic_memory, lengths)
        tasks = [
            partial(self._differentiate_critic, inputs, rows, now.epsilon),
            partial(differentiate_actor, model, batch, now, threads.cores // 2),
        ]
        work = len(rows) * len(model.flat.values) if model.device.type == "cpu" else 0
        critic_losses, policy_loss = threads.run(tasks, work)
        self.loss_sums += torch.cat([policy_loss.abs()[None], critic_losses]).detach()

    def _differentiate_critic(self, inputs: GroupInputs, rows: Array, epsilon: float) -> Tensor:
        set_torch_threads(self._setup.thread_pool.cores // 2)
        model = self.model
        (values, baselines), _ = model.critic(inputs)
        target, old = (
            tensor(each[rows], model.device) for each in (self._returns, self._baselines)
        )
        # ML-Agents clips the baseline alone, and its configs are tuned for that.
        value_loss = squared_error(values, target)
        baseline_loss = clipped_squared_error(baselines, old, target, epsilon)
        loss = 0.5 * value_loss + 0.25 * baseline_loss
        model.flat.write_gradient(loss, list(model.critic.parameters()))
        return torch.stack([value_loss, baseline_loss])

    def _values_and_baselines(
        self, rows: Array, memory: Array | None, lengths: Array | None
    ) -> tuple[Array, Array | None]:
        """[N, 2, signals], and the memory after each sequence."""
        set_torch_threads(self._setup.thread_pool.cores // 2)
        with torch.inference_mode():
            estimates, after = self.model.critic(self._group_inputs(rows, memory, lengths))
        return estimates.transpose(
            0, 1
        ).cpu().numpy(), None if after is None else after.cpu().numpy()

    def _group_inputs(
        self, rows: Array, memory: Array | None, lengths: Array | None
    ) -> GroupInputs:
        own = observe(self.buffer.rows, rows, self._setup.normalizer)
        theirs, actions, places = self._mates_of(rows)
        observations = [np.concatenate(pair) for pair in zip(own, theirs, strict=True)]
        device = self.model.device
        inputs = inputs_of(Sequences(observations, memory, lengths), device)
        mates = tensor(actions, device), tensor(places, device)
        return GroupInputs(inputs.observations, *mates, inputs.memory, lengths)

    def _mates_of(self, rows: Array) -> tuple[list[Array], Array, Array]:
        """The observations and actions of these rows' mates, and each row's places among them."""
        context, places = self.buffer.context, self.buffer.mates[rows]
        is_mate = places != NO_MATE
        seen, places[is_mate] = np.unique(places[is_mate], return_inverse=True)
        actions = flat_actions(
            context["continuous"][seen], context["discrete"][seen], self._setup.spec.actions
        )
        places = np.ascontiguousarray(places[:, is_mate.any(axis=0)])
        return observe(context, seen, self._setup.normalizer), actions, places

    def _note_largest_group(self) -> None:
        peers, mates = self._setup.peers, self.buffer.mates[: len(self.buffer)]
        sizes = np.zeros(peers.size, np.int64)
        sizes[peers.rank] = 1 + np.count_nonzero(mates != NO_MATE, axis=1).max(initial=0)
        self.model.critic.largest_group.clamp_(min=int(peers.all_reduce_sum(sizes).max()))
