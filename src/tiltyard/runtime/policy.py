"""Acting: from observations to actions, with weights that a learner published."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from tiltyard.experience.rollout import grown
from tiltyard.fused.stack import FusedActor, Layout
from tiltyard.kernels.actions import (
    branch_log_probs,
    sample_continuous,
    sample_discrete,
)
from tiltyard.kernels.normalizer import Normalizer
from tiltyard.settings.network import NetworkSettings
from tiltyard.specs import Array, BehaviorSpec, Sequences


@dataclass(frozen=True)
class PolicyPlan:
    """All that it takes to build a policy in any process."""

    spec: BehaviorSpec
    network: NetworkSettings
    squashed: bool
    size: int  # of the actor's flat weights
    log_sigma: slice  # where that parameter lies in them
    layout: Layout | None  # of a dense actor on the fused back end
    device: str
    is_fused: bool


class Weights(NamedTuple):
    version: int
    actor: Array | None  # None when the receiver has this version already
    normalizer: dict[int, Array]


class Noise(NamedTuple):
    """What a decision's draws are made from."""

    normal: Array  # [N, A]
    uniform: Array  # [N, branches]


class PolicyOutput(NamedTuple):
    continuous: Array  # [N, A] as training sees them
    sent: Array  # [N, A] as the game gets them
    discrete: Array  # [N, branches]
    log_prob: Array  # [N, components]
    entropy: Array  # [N]
    memory: Array | None  # [N, M] after this decision


class _Actor(Protocol):
    def load(self, weights: Array) -> None: ...

    def __call__(self, sequences: Sequences) -> tuple[Array, Array | None]: ...


class ActingPolicy:
    def __init__(self, plan: PolicyPlan, random: np.random.Generator) -> None:
        self.version = -1
        self._actor: _Actor
        if plan.layout:
            self._actor = FusedActor(plan.layout, plan.size)
        elif plan.is_fused:
            from tiltyard.fused.conv_net import ConvNetActor

            self._actor = ConvNetActor(plan.spec, plan.network, plan.squashed)
        else:
            from tiltyard.networks.devices import TorchActor

            self._actor = TorchActor(plan.spec, plan.network, plan.squashed, plan.device)
        self._log_sigma_span = plan.log_sigma
        self._log_sigma: Array = np.empty(0, np.float32)
        self._normalizer = Normalizer(plan.spec.observations, plan.network.normalize)
        self._actions = plan.spec.actions
        self._edges = plan.spec.actions.branch_edges
        self._deterministic = plan.network.deterministic
        self._random = random

    def load(self, weights: Weights) -> None:
        self.version = weights.version
        self._normalizer.load(weights.normalizer)
        if weights.actor is not None:
            self._actor.load(weights.actor)
            self._log_sigma = weights.actor[self._log_sigma_span].copy()

    def draw_noise(self, rows: int) -> Noise:
        normal = self._random.standard_normal((rows, self._actions.continuous), np.float32)
        return Noise(normal, self._random.random((rows, len(self._actions.branches))))

    def act(
        self,
        observations: Sequence[Array],
        allowed: Array,
        memory: Array | None,
        noise: Noise | None = None,
    ) -> PolicyOutput:
        noise = noise or self.draw_noise(len(allowed))
        head, memory = self._actor(Sequences(self._normalizer.apply(observations), memory))
        rows, actions = len(head), self._actions
        continuous = np.empty((rows, actions.continuous), np.float32)
        sent = np.empty_like(continuous)
        discrete = np.empty((rows, len(actions.branches)), np.int32)
        log_prob = np.empty((rows, actions.components), np.float32)
        entropy = np.zeros(rows, np.float32)
        if actions.continuous:
            normal = np.zeros_like(sent) if self._deterministic else noise.normal
            sample_continuous(head, self._log_sigma, normal, continuous, sent, log_prob, entropy)
        if actions.branches:
            sample_discrete(
                branch_log_probs(head, allowed, self._edges),
                self._edges,
                noise.uniform,
                self._deterministic,
                discrete,
                log_prob,
                entropy,
            )
        return PolicyOutput(continuous, sent, discrete, log_prob, entropy, memory)


class HeldNoise:
    """Each agent keeps its noise for a while, which takes it further than noise that cancels out.

    Most holds are short and a few are long, by a zeta distribution (Dabney et al. 2021).
    """

    def __init__(self, policy: ActingPolicy, longest: int, random: np.random.Generator) -> None:
        self._policy, self._longest, self._random = policy, longest, random
        self._noise = policy.draw_noise(0)  # by slot
        self._remaining: Array = np.zeros(0, np.int64)

    def of(self, slots: Array) -> Noise:
        if (size := slots.max() + 1) > len(self._remaining):
            self._noise = Noise(*(grown(each, 2 * size) for each in self._noise))
            self._remaining = grown(self._remaining, 2 * size)
        due = slots[self._remaining[slots] == 0]
        self._remaining[due] = np.minimum(self._random.zipf(2, len(due)), self._longest)
        self._noise.normal[due], self._noise.uniform[due] = self._policy.draw_noise(len(due))
        self._remaining[slots] -= 1
        return Noise(self._noise.normal[slots], self._noise.uniform[slots])
