"""What on-policy trainers share: epochs of gradient steps over a buffer that is then emptied."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from tiltyard.algorithms.algorithm import (
    FINAL_LEARNING_RATE,
    Estimator,
    Minibatches,
    Part,
    Setup,
    compute_values,
    global_means,
    observe,
    scheduled,
    shuffled,
    whole_gradients,
)
from tiltyard.algorithms.cloning import cloning_for
from tiltyard.algorithms.registry import OnPolicySettings
from tiltyard.algorithms.rewards.streams import RewardStreams
from tiltyard.experience.buffer import Buffer
from tiltyard.experience.rollout import Rollout, row_type
from tiltyard.metrics import tags
from tiltyard.networks.model import Model
from tiltyard.specs import Array, Sequences

FINAL_EPSILON = 0.1
FINAL_BETA = 1e-5
M = TypeVar("M", bound=Model)
B = TypeVar("B", bound=Buffer)


class Scheduled(NamedTuple):
    """The hyperparameters that follow a schedule, as they stand in one update."""

    epsilon: float
    beta: float
    learning_rate: float


class OnPolicyBatch(NamedTuple):
    sequences: Sequences  # with the actor's memory
    critic_memory: Array | None  # the actor's again, for a shared critic
    allowed: Array  # [N, choices]
    continuous: Array  # [N, A]
    discrete: Array  # [N, branches]
    log_prob: Array  # [N, components] when the action was chosen
    advantage: Array  # [N]
    returns: Array  # [N, signals]


class OnPolicy(ABC, Generic[M, B]):
    loss_tags: ClassVar[Sequence[str]]

    def __init__(self, setup: Setup, model: M, buffer_class: type[B]) -> None:
        settings = setup.settings
        self._setup = setup
        self.model = model
        self.optimizer = setup.optimizer(model, self._hyper.max_grad_norm)
        self._signals = RewardStreams(setup, model)
        self._cloning = cloning_for(setup, model)
        self.buffer = buffer_class(
            row_type(setup.spec, settings.network_settings),
            setup.buffer_rows,
            settings.sequence_length,
            self._signals.outlive_episodes,
        )
        self.loss_sums = torch.zeros(len(self.loss_tags), device=setup.device)
        self._advantage: Array = np.empty(0, np.float32)  # [N] for the update under way
        self._returns: Array = np.empty(0, np.float32)  # [N, signals]
        self._counted = 0

    def count(self, rollout: Rollout) -> None:
        self._counted += rollout.padded_steps(self._setup.settings.sequence_length)
        self._signals.count(rollout)

    def absorb(self, rollout: Rollout) -> None:
        self.buffer.make_room(len(rollout.rows))
        self.buffer.add(rollout)

    def drop_on_policy_data(self) -> None:
        self.buffer.clear()
        self._counted = 0

    def start_lesson(self) -> None:
        """The next update uses up what is left of the old one."""

    def steps_until_update(self, step: int) -> int:
        # A buffer_size below batch_size would give an update with no minibatch in it.
        wanted = max(self._hyper.buffer_size + 1, self._hyper.batch_size)
        return wanted - self._counted

    def update(self, step: int) -> Iterator[None]:
        hyper, progress = self._hyper, self._setup.progress(step)
        now = Scheduled(
            scheduled(hyper.epsilon_schedule, hyper.epsilon, FINAL_EPSILON, progress),
            scheduled(hyper.beta_schedule, hyper.beta, FINAL_BETA, progress),
            scheduled(
                hyper.learning_rate_schedule, hyper.learning_rate, FINAL_LEARNING_RATE, progress
            ),
        )
        self._advantage, self._returns = self._targets()
        yield

        buffer, setup, parts = self.buffer, self._setup, 0
        epochs = (
            shuffled(buffer, self._sequences_per_batch, setup.peers, setup.random)
            for _ in range(hyper.num_epoch)
        )
        for part in self._train(epochs, now):
            self._signals.learn(buffer, part)
            parts += part.share > 0
            yield
        if self._cloning:
            self._cloning.teach(step)

        self.drop_on_policy_data()
        self._report_losses(parts)
        for tag, figure in zip((tags.EPSILON, tags.BETA, tags.LEARNING_RATE), now, strict=True):
            setup.statistics.add(tag, figure)
        self._signals.report()

    @abstractmethod
    def _targets(self) -> tuple[Array, Array]:
        """Each row's advantage [N] and returns [N, signals], which hold for a whole update."""

    @abstractmethod
    def _differentiate(self, starts: Array, now: Scheduled) -> None:
        """Write the gradient of these sequences into the model, and add to `loss_sums`."""

    def _train(self, epochs: Iterator[Minibatches], now: Scheduled) -> Iterator[Part]:
        """Yield each minibatch once its gradient step is made."""
        peers, differentiate = self._setup.peers, partial(self._differentiate, now=now)
        for epoch in epochs:
            for part in whole_gradients(epoch, self.buffer, self.model, peers, differentiate):
                self.optimizer.step(now.learning_rate)
                yield part

    def _report_losses(self, parts: int) -> None:
        """`parts` counts the minibatches in which this learner had rows."""
        means = global_means(self.loss_sums.tolist(), parts, self._setup.peers)
        self.loss_sums.zero_()
        for tag, mean in zip(self.loss_tags, means, strict=True):
            self._setup.statistics.add(tag, mean)

    @property
    def _hyper(self) -> OnPolicySettings:
        hyper = self._setup.settings.hyperparameters
        assert isinstance(hyper, OnPolicySettings)
        return hyper

    @property
    def _sequences_per_batch(self) -> int:
        return self._hyper.batch_size // self._setup.settings.sequence_length

    @property
    def _sequences_at_once(self) -> int:
        """In a pass that needs no gradient."""
        size = self.buffer.rows.itemsize * self._setup.settings.sequence_length
        return max(self._sequences_per_batch, 256, min(2**22 // size, 1024))

    def _estimates(self, estimate: Estimator, shape: Sequence[int]) -> Array:
        # The critic has not changed since the last update, so one late pass does for all rows.
        buffer = self.buffer
        has_memory = self._setup.settings.network_settings.memory
        starts = buffer.chain_starts() if has_memory else np.arange(len(buffer))
        estimates = np.zeros((len(buffer), *shape), np.float32)
        for rows, found in compute_values(buffer, starts, estimate, self._sequences_at_once):
            estimates[rows] = found
        return estimates

    def _normalized(self, advantages: Array) -> Array:
        """[N]: the mean over the signals, centred and scaled over the whole buffer."""
        advantage = advantages.mean(axis=1, keepdims=True, dtype=np.float64)
        advantage -= self._step_means(advantage)
        advantage /= np.sqrt(self._step_means(advantage**2)) + 1e-10
        normalized: Array = advantage[:, 0].astype(np.float32)
        return normalized

    def _report_means(self, tag_of: Callable[[str], str], estimates: Array) -> None:
        for name, mean in zip(self._signals.names, self._step_means(estimates), strict=True):
            self._setup.statistics.add(tag_of(name), mean)

    def _step_means(self, columns: Array) -> Array:
        """Over all learners' steps."""
        steps = self.buffer.steps()
        sums = columns[steps].sum(axis=0, dtype=np.float64)
        return global_means(sums, len(steps), self._setup.peers)

    def _batch(self, starts: Array, observes: bool = True) -> OnPolicyBatch:
        buffer = self.buffer
        rows, lengths = buffer.unroll(starts)
        observations = observe(buffer.rows, rows, self._setup.normalizer) if observes else []
        memory = critic_memory = None
        if lengths is not None:
            memory, critic_memory = buffer.rows["memory"][starts], buffer.critic_memory[starts]
        return OnPolicyBatch(
            Sequences(observations, memory, lengths),
            critic_memory,
            buffer.rows["allowed"][rows],
            buffer.rows["continuous"][rows],
            buffer.rows["discrete"][rows],
            buffer.rows["log_prob"][rows],
            self._advantage[rows],
            self._returns[rows],
        )
