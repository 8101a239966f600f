"""Soft actor-critic with normalised, distributional critics, made to learn from few steps.

Each critic gives a distribution of returns over fixed atoms (Bellemare et al. 2017) for a state
and an action, in which a discrete choice is a one-hot code. The actor follows the critics' slope
along its continuous actions, and has them value each choice of each branch in turn. Layer norms
and scaled rewards keep many updates for each step stable.

The model, the target, then the losses. `fused.dsac` does the same arithmetic faster on a CPU.
"""

import copy
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from tiltyard.algorithms.algorithm import Minibatches, Part, Setup, observe, whole_gradients
from tiltyard.algorithms.off_policy import OffPolicy
from tiltyard.algorithms.registry import DSACSettings
from tiltyard.algorithms.rewards.scaling import ReturnScale
from tiltyard.experience.buffer import NO_ROW
from tiltyard.experience.rollout import Rollout
from tiltyard.kernels.actions import FORBIDDEN_LOGIT, HALF_LOG_TWO_PI, flat_actions
from tiltyard.kernels.jit import kernel
from tiltyard.metrics import tags
from tiltyard.networks.body import Body, Encoded
from tiltyard.networks.devices import set_torch_threads, tensor
from tiltyard.networks.flat import FlatParameters
from tiltyard.networks.layers import Inputs, normal_linear
from tiltyard.networks.model import Model, span_of
from tiltyard.networks.network import Actor, Distribution, Network
from tiltyard.settings.network import Activation, NetworkSettings
from tiltyard.specs import Array, BehaviorSpec, ObservationKind, ObservationSpec

ATOMS, LARGEST_RETURN = 51, 5.0
SUPPORT = np.linspace(-LARGEST_RETURN, LARGEST_RETURN, ATOMS, dtype=np.float32)
# A choice that has become unlikely gets no policy gradient. This much cross-entropy revives it.
REVIVAL = 0.2
TEMPERATURE_PACE = 10.0  # the temperatures' logarithms move this much faster than weights
_FIRST_TEMPERATURE, _TEMPERATURES = 0.01, (1e-5, 1.0)
# Target entropies, at first and in the end: as of a Gaussian, and as a share of a branch's most.
_DEVIATIONS, _ENTROPY_SHARES = (0.2, 0.1), (0.5, 0.1)
_LONE_BRANCH_SHARES = (0.85, 0.1)  # no other action explores for it
_HALF_EXPLORED = 5000  # gradient steps, after which those are half-way
# The average spans this share of the gradient steps so far, until its rate has fallen to that.
_AVERAGED_SHARE, _AVERAGING = 0.05, 0.005
_WEIGHT_DECAY = 0.2
_ENCODER_RATE = 0.2  # of the learning rate: with no norm, larger steps would kill their units
_PIXELS_PER_SHIFT, _LARGEST_SHIFT = 32, 4
_NORMALIZER_PRIOR = 1e-4  # of a sample: a whole one would swamp tiny or far-off observations
_CHOICES_PER_UPDATE, _FEWEST_ACTOR_ROWS = 384, 16
_OLD_LESSON_ROWS = 4096
_BATCHES_AT_ONCE = 8


class DSACModel(Model):
    """`actor` is the one that learns, and the critics read and train its encoders of sensors.

    What is saved as the actor is its running average, which is steadier. That one also acts until
    training begins. From then on `actor` does, whose every change explores.
    """

    def __init__(
        self,
        spec: BehaviorSpec,
        settings: NetworkSettings,
        hyper: DSACSettings,
        signals: int,
        generator: torch.Generator,
        device: torch.device,
    ) -> None:
        actions = spec.actions
        actor = Actor(spec, settings, generator, squashed=True)
        inputs = actor.body.encoded_width + actions.continuous + actions.choices
        sizes = NetworkSettings(
            hidden_units=hyper.critic_hidden_units,
            num_layers=hyper.critic_num_layers,
            activation=Activation.RELU,
            layer_norm=True,
        )
        self.critics = [
            Network(
                Body([ObservationSpec("", (inputs,))], sizes, generator),
                normal_linear(hyper.critic_hidden_units, signals * ATOMS, 0.01, generator),
            )
            for _ in range(2)
        ]
        self.targets = [copy.deepcopy(q).to(device).requires_grad_(False) for q in self.critics]
        self.target_flat = FlatParameters(self.targets)
        self.average = copy.deepcopy(actor).to(device).requires_grad_(False)
        self.average_flat = FlatParameters([self.average])
        # One for all continuous actions together, then one for each branch.
        first = math.log(_FIRST_TEMPERATURE) / TEMPERATURE_PACE
        entropy = nn.ParameterDict(
            {"temperatures": nn.Parameter(torch.full((1 + len(actions.branches),), first))}
        )
        others = {"q1": self.critics[0], "q2": self.critics[1], "entropy": entropy}
        super().__init__(actor, others, device)
        self.log_temperatures: Tensor = entropy["temperatures"]  # over TEMPERATURE_PACE
        self.actor_span = span_of(actor)
        self.critic_span = span_of(nn.ModuleList(self.critics))
        self._actor_values = self.average_flat.values

    def begin_training(self) -> None:
        self._actor_values = self.flat.values[self.actor_span]
        if not self.adam_steps:  # weights from another run may have come for the average alone
            self._actor_values.copy_(self.average_flat.values)

    def flats(self) -> list[Tensor]:
        return [*super().flats(), self.target_flat.values, self.average_flat.values]

    def weights(self) -> dict[str, Tensor]:
        weights = {
            f"online.{name}" if name.startswith("actor.") else name: values
            for name, values in super().weights().items()
        }
        copies = {"actor": self.average, "target1": self.targets[0], "target2": self.targets[1]}
        return weights | dict(nn.ModuleDict(copies).state_dict())


class DSACBatch(NamedTuple):
    observations: list[Array]
    allowed: Array  # [N, choices]
    actions: Array  # [N, A + choices] the continuous ones, then a one-hot code for each branch
    noise: Array  # [N, A + choices] for a fresh action: standard normal, then Gumbel
    target_entropy: Array  # [N, 1 + branches]
    rewards: Array  # [N, signals] scaled, and summed over up to n_step steps
    discounts: Array  # [N, signals] of what follows those steps; zero after a true ending
    next_observations: list[Array]
    next_allowed: Array
    next_noise: Array

    def rows(self, span: slice) -> "DSACBatch":
        parts: list[Any] = [
            [each[span] for each in field] if isinstance(field, list) else field[span]
            for field in self
        ]
        return DSACBatch(*parts)


def projected(probabilities: Tensor, returns: Tensor) -> Tensor:
    """Share the probability of each return [..., ATOMS] between the two atoms beside it."""
    places = (returns.clamp(-LARGEST_RETURN, LARGEST_RETURN) / LARGEST_RETURN + 1) * (ATOMS - 1) / 2
    lower = places.floor().clamp(max=ATOMS - 2)
    upper_share = probabilities * (places - lower)
    shares = torch.zeros_like(probabilities).scatter_add(
        -1, lower.long(), probabilities - upper_share
    )
    return shares.scatter_add(-1, lower.long() + 1, upper_share)


class DSAC(OffPolicy[DSACModel]):
    loss_tags = tags.POLICY_LOSS, tags.Q1_LOSS, tags.Q2_LOSS
    favours_recent = True  # the oldest steps have been drawn most often already

    def __init__(self, setup: Setup) -> None:
        settings, hyper = setup.settings, setup.settings.hyperparameters
        assert isinstance(hyper, DSACSettings)
        signals = len(settings.reward_signals.in_use)
        model = DSACModel(
            setup.spec,
            settings.network_settings,
            hyper,
            signals,
            setup.torch_generator(),
            setup.device,
        )
        super().__init__(setup, model)
        for moments in setup.normalizer.moments.values():
            moments.load(moments.state * _NORMALIZER_PRIOR)
        self._actions = setup.spec.actions
        # The lower critic's share of a target. An actor exploits errors most in continuous actions.
        self.pessimism = 1.0 if self._actions.continuous else 0.5
        # An action times a row of `_kept`, plus that of `_codes`, has one choice in place.
        owners = np.repeat(np.arange(len(self._actions.branches)), self._actions.branches)
        columns = np.concatenate([np.full(self._actions.continuous, -1), owners])
        self._kept = (owners[:, None] != columns).astype(np.float32)
        self._codes = np.eye(len(owners), len(columns), self._actions.continuous, np.float32)
        self._return_scale = ReturnScale(self.buffer, self._signals)
        self.scales: Array = np.ones(signals, np.float32)
        self.value_sums = torch.zeros(signals, device=setup.device)  # of scaled targets
        self._support = tensor(SUPPORT, setup.device)
        self._lesson_start = 0  # the serial number of its first row
        body = model.actor.body
        encoders = nn.ModuleList([body.images, body.own, *filter(None, [body.attention])])
        encoder_size = sum(parameter.numel() for parameter in encoders.parameters())
        self._encoder_values = model.flat.values[:encoder_size]  # they come first
        self._critic_parameters = [
            *encoders.parameters(),
            *nn.ModuleList(model.critics).parameters(),
        ]
        self._actor_parameters = list(set(model.flat.parameters) - set(self._critic_parameters))

    @torch.no_grad()
    def _target(self, batch: DSACBatch) -> Tensor:
        """[N, signals, ATOMS]: the n-step return. The policy's entropy stays out of it."""
        encoded = self._encode(batch.next_observations)
        _, action, _ = self._sample(encoded, batch.next_allowed, batch.next_noise)
        one, other = (self._q(q, encoded.features, action).softmax(2) for q in self.model.targets)
        is_lower = (one @ self._support <= other @ self._support)[..., None]
        share = torch.where(is_lower, self.pessimism, 1 - self.pessimism)
        rewards, discounts = (
            tensor(each, self.model.device)[..., None] for each in (batch.rewards, batch.discounts)
        )
        return projected(other.lerp(one, share), rewards + discounts * self._support)

    def gradient(self, batch: DSACBatch) -> None:
        set_torch_threads(self._setup.thread_pool.cores)
        model, target = self.model, self._target(batch)
        encoded, taken = self._encode(batch.observations), tensor(batch.actions, model.device)
        q_losses = [
            -(target * self._q(critic, encoded.features, taken).log_softmax(2)).sum(2).mean()
            for critic in model.critics
        ]
        some = slice(self._actor_rows(len(target)))
        fixed = Encoded(
            encoded.features[some].detach(),
            None if encoded.goals is None else encoded.goals[some].detach(),
        )
        policy_loss, temperature_loss = self._policy_losses(fixed, batch.rows(some))
        model.flat.write_gradient(policy_loss + temperature_loss, self._actor_parameters)
        model.flat.write_gradient(q_losses[0] + q_losses[1], self._critic_parameters)
        self.loss_sums += torch.stack([policy_loss, *q_losses]).detach()
        self.value_sums += (target @ self._support).mean(0)

    def _policy_losses(self, encoded: Encoded, batch: DSACBatch) -> tuple[Tensor, Tensor]:
        """The policy's, and that which leads each temperature to its target entropy."""
        model = self.model
        temperatures = (TEMPERATURE_PACE * model.log_temperatures.detach()).exp()
        policy, action, log_prob = self._sample(encoded, batch.allowed, batch.noise)
        entropy = -torch.stack([log_prob, *policy.negative_branch_entropies()], 1)
        loss = -entropy @ temperatures
        if self._actions.continuous:
            loss = loss - sum(self._value(q, encoded.features, action) for q in model.critics) / 2
        if policy.branches:
            values = self._choice_values(encoded.features, action)
            loss = loss - (torch.cat(policy.branches, 1).exp() * values).sum(1)
            values = torch.where(tensor(batch.allowed, model.device), values, FORBIDDEN_LOGIT)
            branches = values.split_with_sizes(self._actions.branches, 1)
            for log_probs, own, heat in zip(
                policy.branches, branches, temperatures[1:], strict=True
            ):
                loss = loss - REVIVAL * heat * ((own / heat).softmax(1) * log_probs).sum(1)
        excess = (entropy.detach() - tensor(batch.target_entropy, model.device)).mean(0)
        return loss.mean(), excess @ model.log_temperatures

    @torch.no_grad()
    def _choice_values(self, features: Tensor, action: Tensor) -> Tensor:
        """[N, choices]: with that choice in its branch, and the rest of the action as it is.

        The two critics each value every second row.
        """
        kept, codes = (tensor(each, action.device) for each in (self._kept, self._codes))
        actions = action[:, None] * kept + codes
        features = features[:, None].expand(-1, len(codes), -1)
        values = torch.empty(actions.shape[:2], device=action.device)
        for first, critic in enumerate(self.model.critics[: len(action)]):
            inputs = (each[first::2].flatten(0, 1) for each in (features, actions))
            values[first::2] = self._value(critic, *inputs).view(-1, len(codes))
        return values

    def _actor_rows(self, rows: int) -> int:
        """The actor learns from part of a minibatch, since the critics need the time more."""
        affordable = max(_CHOICES_PER_UPDATE // max(self._actions.choices, 1), _FEWEST_ACTOR_ROWS)
        return min(-(-rows // 2), affordable)

    def _value(self, critic: Network, features: Tensor, action: Tensor) -> Tensor:
        """[N]: the signals' mean returns together, on the scale of one."""
        weights = tensor(self.scales / self.scales.sum(), action.device)
        return self._q(critic, features, action).softmax(2) @ self._support @ weights

    def _encode(self, observations: list[Array]) -> Encoded:
        return self.model.actor.body.encode(
            [tensor(each, self.model.device) for each in observations]
        )

    def _sample(
        self, encoded: Encoded, allowed: Array, noise: Array
    ) -> tuple[Distribution, Tensor, Tensor]:
        """The policy, an action as critics take it, and its continuous part's log-probability."""
        actor, device = self.model.actor, self.model.device
        head = actor.head(actor.body.finish(encoded, Inputs(()))[0])
        policy = Distribution(actor, head, tensor(allowed, device))
        normal, *gumbels = tensor(noise, device).split_with_sizes(
            [self._actions.continuous, *self._actions.branches], 1
        )
        continuous, log_prob = policy.squashed_sample(normal)
        codes = [
            functional.one_hot((log_probs + gumbel).argmax(1), gumbel.shape[1])
            for log_probs, gumbel in zip(policy.branches, gumbels, strict=True)
        ]
        return policy, torch.cat([continuous, *codes], 1), log_prob

    def _q(self, critic: Network, features: Tensor, action: Tensor) -> Tensor:
        """[N, signals, ATOMS] logits."""
        logits: Tensor = critic(Inputs([torch.cat([features, action], 1)]))[0]
        return logits.view(len(logits), -1, ATOMS)

    def polyak_update(self, tau: float, averaging: float) -> None:
        """Move the targets towards the critics, and the average towards the actor."""
        model = self.model
        model.target_flat.values.lerp_(model.flat.values[model.critic_span], tau)
        model.average_flat.values.lerp_(model.flat.values[model.actor_span], averaging)

    def _train(self, drawn: Minibatches, rate: float) -> Iterator[Part]:
        model, peers = self.model, self._setup.peers
        model.begin_training()
        made = int(model.adam_steps)
        self.scales = self._return_scale.scales(peers)
        batches = self._batches(drawn, made)
        for part in whole_gradients(
            drawn, self.buffer, model, peers, lambda _: self.gradient(next(batches))
        ):
            self._step(rate)
            made += 1
            self.polyak_update(
                self._hyper.tau, min(max(1 / (_AVERAGED_SHARE * made), _AVERAGING), 1)
            )
            yield part
        # Behind a norm, weights that only grow would learn ever more slowly.
        decayed = model.flat.values[len(self._encoder_values) : model.critic_span.stop]
        decayed *= (1 - rate * _WEIGHT_DECAY) ** len(drawn.counts)
        bounds = (math.log(bound) / TEMPERATURE_PACE for bound in _TEMPERATURES)
        model.log_temperatures.data.clamp_(*bounds)

    def _step(self, rate: float) -> None:
        before = self._encoder_values.clone() if len(self._encoder_values) else None
        self.optimizer.step(rate)
        if before is not None:
            self._encoder_values.lerp_(before, 1 - _ENCODER_RATE)

    def _batches(self, drawn: Minibatches, made: int) -> Iterator[DSACBatch]:
        """Several are gathered at once, since numpy's calls cost more than their work."""
        edges = np.cumsum([0, *drawn.counts[drawn.counts > 0]]).tolist()
        for first in range(0, len(edges) - 1, _BATCHES_AT_ONCE):
            some = edges[first : first + _BATCHES_AT_ONCE + 1]
            together = self._batch(drawn.starts[some[0] : some[-1]], made)
            for start, stop in pairwise(some):
                yield together.rows(slice(start - some[0], stop - some[0]))

    def _batch(self, starts: Array, made: int) -> DSACBatch:
        buffer, signals, hyper = self.buffer, self._signals, self._hyper
        assert isinstance(hyper, DSACSettings)
        steps, counts = buffer.steps_from(starts, hyper.n_step)
        is_real = np.arange(hyper.n_step) < counts[:, None]
        rewards = np.zeros((*steps.shape, len(self.scales)), np.float32)
        rewards[is_real] = signals.rewards(buffer, steps[is_real]) / self.scales
        powers = signals.gammas ** np.arange(hyper.n_step, dtype=np.float32)[:, None]
        following = buffer.successor[steps[:, -1]]
        following = np.where(following == NO_ROW, starts, following)  # its discount is 0
        allowed, next_allowed = (buffer.rows["allowed"][rows] for rows in (starts, following))
        # An interrupted episode's last row has no mask.
        next_allowed |= ~next_allowed.any(axis=1, keepdims=True)
        return DSACBatch(
            self._observe(starts),
            allowed,
            flat_actions(
                buffer.rows["continuous"][starts], buffer.rows["discrete"][starts], self._actions
            ),
            self._noise(len(starts)),
            self._target_entropy(allowed, made),
            rewards=(rewards * powers).sum(axis=1),
            discounts=powers[counts - 1] * signals.discounts(buffer, steps[:, -1]),
            next_observations=self._observe(following),
            next_allowed=next_allowed,
            next_noise=self._noise(len(starts)),
        )

    def _noise(self, rows: int) -> Array:
        random = self._setup.own_random
        normal = random.standard_normal((rows, self._actions.continuous), np.float32)
        return np.hstack(
            [normal, random.gumbel(size=(rows, self._actions.choices))], dtype=np.float32
        )

    def _observe(self, rows: Array) -> list[Array]:
        """Each image is shifted by a few pixels at random (Kostrikov et al. 2021)."""
        observations = observe(self.buffer.rows, rows, self._setup.normalizer)
        for index, sensor in enumerate(self._setup.spec.observations):
            # In a small image, such as a grid sensor's, a pixel is a whole cell and must stay.
            most = min(min(sensor.shape[-2:]) // _PIXELS_PER_SHIFT, _LARGEST_SHIFT)
            if sensor.kind is ObservationKind.IMAGE and most:
                shifts = self._setup.own_random.integers(-most, most + 1, (len(rows), 2))
                observations[index] = shifted(observations[index], shifts)
        return observations

    def _target_entropy(self, allowed: Array, made: int) -> Array:
        """It falls as learning goes on, from wide exploration to fine control."""
        early = 1 / (1 + made / _HALF_EXPLORED)
        shares = _LONE_BRANCH_SHARES if self._actions.components == 1 else _ENTROPY_SHARES
        deviation, share = (last + (first - last) * early for first, last in (_DEVIATIONS, shares))
        entropy = np.empty((len(allowed), 1 + len(self._actions.branches)), np.float32)
        entropy[:, 0] = self._actions.continuous * (0.5 + HALF_LOG_TWO_PI + math.log(deviation))
        if self._actions.branches:
            counts = np.add.reduceat(
                allowed, self._actions.branch_edges[:-1], axis=1, dtype=np.int32
            )
            entropy[:, 1:] = share * np.log(np.maximum(counts, 1))
        return entropy

    def start_lesson(self) -> None:
        self._lesson_start = self.buffer.serials.stop
        self._return_scale.start_lesson()

    def _store(self, rollout: Rollout) -> None:
        self.buffer.add(rollout)
        self._return_scale.add(rollout.trajectories)
        # The last rows of the old lesson make way only as rows of the new one come.
        new = self.buffer.serials.stop - self._lesson_start
        self.buffer.forget_before(self._lesson_start - max(_OLD_LESSON_ROWS - new, 0))

    def _report(self, figures: dict[str, float]) -> None:
        values = self.value_sums.cpu().numpy() * self.scales / max(self._parts, 1)
        self.value_sums.zero_()
        figures |= zip(map(tags.sac_value, self._signals.names), values.tolist(), strict=True)
        continuous, *branches = (TEMPERATURE_PACE * self.model.log_temperatures).exp().tolist()
        if self._actions.continuous:
            figures[tags.CONTINUOUS_ENTROPY_COEFF] = continuous
        if branches:
            figures[tags.DISCRETE_ENTROPY_COEFF] = sum(branches) / len(branches)
        super()._report(figures)


@kernel
def shifted(images: Array, shifts: Array) -> Array:
    """[N, C, H, W], each moved by its [down, across]. The pixels at the edges are repeated."""
    moved = np.empty_like(images)
    height, width = images.shape[2:]
    for image in range(len(images)):
        down, across = shifts[image, 0], shifts[image, 1]
        low, high = max(across, 0), width + min(across, 0)
        for channel in range(images.shape[1]):
            for y in range(height):
                line = moved[image, channel, y]
                source = images[image, channel, min(max(y - down, 0), height - 1)]
                inner, kept = line[low:high], source[low - across : high - across]
                for x in range(len(inner)):
                    inner[x] = kept[x]
                line[:low], line[high:] = source[0], source[-1]
    return moved
