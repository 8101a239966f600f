"""Proximal policy optimisation (Schulman et al. 2017), with the meanings of ML-Agents' keys."""

from collections.abc import Callable

import numpy as np

from tiltyard.algorithms.algorithm import Setup
from tiltyard.algorithms.on_policy import OnPolicy
from tiltyard.algorithms.sweep import values_by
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

    def _prepare(self, epsilon: float, beta: float) -> Callable[[Array], None]:
        critic = values_by(self._backend, self.buffer, self._setup.normalizer)
        values = self._estimates(critic, [len(self._signals.names)])
        self._report_means(tags.value_estimate, values)
        advantages = self._advantages(values, self._importance())
        advantage, returns = self._normalized(advantages), advantages + values

        def differentiate(starts: Array) -> None:
            batch = self._batch(starts, advantage, returns)
            if self.model.shared_critic:
                batch = batch._replace(critic_memory=batch.sequences.memory)
            self._backend.gradient(batch, epsilon, beta)

        return differentiate

    def _take_losses(self) -> dict[str, float]:
        losses = self._backend.take_losses()
        return {tags.POLICY_LOSS: losses.policy, tags.VALUE_LOSS: losses.value}

    def _importance(self) -> Array:
        """PPO takes all its experience as the present policy's."""
        return np.ones(len(self.buffer), np.float32)
