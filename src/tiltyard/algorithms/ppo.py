"""Proximal policy optimisation (Schulman et al. 2017), with the meanings of ML-Agents' keys."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tiltyard.algorithms.algorithm import Setup
from tiltyard.algorithms.minibatches import Minibatches, Part
from tiltyard.algorithms.on_policy import Descend, OnPolicy
from tiltyard.algorithms.sweep import values_by
from tiltyard.backends.fused.descent import Descent
from tiltyard.backends.models import PPOModel
from tiltyard.experience.buffer import Buffer
from tiltyard.metrics import tags
from tiltyard.settings.hyperparameters import PPOSettings
from tiltyard.specs import Array


class PPO(OnPolicy[PPOModel, Buffer]):
    def __init__(self, setup: Setup, hyper: PPOSettings) -> None:
        model = PPOModel(
            setup.spec,
            setup.settings.network_settings,
            len(setup.settings.reward_signals.in_use),
            hyper.shared_critic,
            setup.torch_generator(),
            setup.compute.device,
        )
        super().__init__(setup, model, Buffer)
        self._backend = setup.compute.ppo(model, hyper.batch_size // setup.peers.size)
        # Other learners, or a limit on the whole gradient, would tie the actor to the critic.
        is_tied = setup.peers.size > 1 or hyper.max_grad_norm is not None
        self._descent = None if is_tied else setup.compute.descent(self._backend, self.optimizer)

    def _prepare(self, epsilon: float, beta: float, rate: float) -> Descend:
        critic = values_by(self._backend, self.buffer, self._setup.normalizer)
        values = self._estimates(critic, [len(self._signals.names)])
        self._report_means(tags.value_estimate, values)
        advantages = self._advantages(values, self._importance())
        advantage, returns = self._normalized(advantages), advantages + values

        def many_at_once(descent: Descent, epoch: Minibatches) -> Iterator[Part]:
            size = self._sequences_per_batch
            span = max(descent.rows_at_once // size, 1) * size
            for first in range(0, len(epoch.starts), span):
                starts = epoch.starts[first : first + span]
                descent.run(self._batch(starts, advantage, returns), size, epsilon, beta, rate)
                yield from (Part(each, 1.0) for each in starts.reshape(-1, size))

        def differentiate(starts: Array) -> None:
            batch = self._batch(starts, advantage, returns)
            if self.model.shared_critic:
                batch = batch._replace(critic_memory=batch.sequences.memory)
            self._backend.gradient(batch, epsilon, beta)

        if self._descent:
            return partial(many_at_once, self._descent)
        return partial(self._step_by_step, differentiate, rate)

    def _take_losses(self) -> dict[str, float]:
        losses = (self._descent or self._backend).take_losses()
        return {tags.POLICY_LOSS: losses.policy, tags.VALUE_LOSS: losses.value}

    def _importance(self) -> Array:
        """PPO takes all its experience as the present policy's."""
        return np.ones(len(self.buffer), np.float32)
