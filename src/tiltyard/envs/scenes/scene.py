"""What all built-in scenes share: episodes, ids and records that follow Unity's rules."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from tiltyard.envs.scenes.options import SceneOptions, read_options
from tiltyard.envs.scenes.sampling import EnvironmentParameters
from tiltyard.errors import SettingsError
from tiltyard.settings.parameters import Sampler
from tiltyard.specs import Array, BehaviorKey, BehaviorSpec
from tiltyard.steps import Actions, Step


class Scene(ABC):
    """Agents that all decide at every step. Each `arena_size` rows in turn play together."""

    key: ClassVar[BehaviorKey]
    spec: ClassVar[BehaviorSpec]
    best_return: ClassVar[float]
    random_return: ClassVar[float]  # the mean under uniformly random actions
    step_limit: ClassVar[int]
    default_options: ClassVar[SceneOptions]
    arena_size: ClassVar[int] = 1

    def __init__(self, seed: int, options: Sequence[str]) -> None:
        self._options = read_options(options, self.default_options)
        self._random = np.random.default_rng(seed % 2**32)
        self._parameters = EnvironmentParameters()
        self._agents = self._options.agents
        if self._agents % self.arena_size:
            raise SettingsError(
                f"--env-args has agents={self._agents}, but {self.arena_size} agents play in each "
                f"arena of this scene; give a multiple of {self.arena_size}."
            )
        self._ids = np.arange(self._agents, dtype=np.int32)
        self._next_id = 0 if self._options.fresh_ids else self._agents
        self._ages = np.zeros(self._agents, np.int64)
        self._allocate(self._agents)

    def set_parameters(self, parameters: Mapping[str, Sampler]) -> None:
        """Each agent meets the new values when its next episode starts."""
        self._parameters.update(parameters)

    def reset(self) -> Step:
        """Start every episode afresh, with no ending for those under way."""
        self._start_episodes(np.arange(self._agents))
        return self._records(self._ids.copy(), self._observe(), np.zeros(self._agents))

    def step(self, actions: Actions) -> Step:
        rewards, finished = self._advance(actions)
        self._ages += 1
        observations = self._observe()
        over = (finished | (self._ages >= self.step_limit)).nonzero()[0]
        if not len(over):
            return self._records(self._ids.copy(), observations, rewards)

        ended_ids = self._ids[over]
        self._start_episodes(over)
        observations = tuple(
            np.concatenate((last[over], current))
            for last, current in zip(observations, self._observe(), strict=True)
        )
        rewards = np.concatenate((rewards[over], rewards))
        rewards[len(over) + over] = 0  # no action comes before an episode's first decision
        ids = np.concatenate((ended_ids, self._ids))
        return self._records(ids, observations, rewards, interrupted=~finished[over])

    def by_team(self, step: Step) -> dict[BehaviorKey, Step]:
        """The records of `reset` or `step`, as Unity would send them."""
        return {self.key: step}

    def joined(self, actions: Mapping[BehaviorKey, Actions]) -> Actions:
        """A copy of the answers to `by_team`, in the order that `step` takes."""
        continuous, discrete = actions[self.key]
        return Actions(continuous.copy(), discrete.copy())

    def _start_episodes(self, agents: Array) -> None:
        self._ages[agents] = 0
        if self._options.fresh_ids:
            self._renumber(agents)
        self._begin(agents)

    def _renumber(self, agents: Array) -> None:
        self._ids[agents] = self._next_id + np.arange(len(agents))
        self._next_id += len(agents)

    def _records(
        self,
        ids: Array,
        observations: tuple[Array, ...],
        rewards: Array,
        interrupted: Array | None = None,
    ) -> Step:
        return Step(
            spec=self.spec,
            endings=len(ids) - self._agents,
            agent_ids=ids,
            observations=observations,
            rewards=rewards.astype(np.float32),
            interrupted=np.zeros(0, bool) if interrupted is None else interrupted,
            allowed=self._allowed(),
            group_ids=np.zeros(len(ids), np.int32),
            group_rewards=np.zeros(len(ids), np.float32),
        )

    def _allowed(self) -> Array:
        return np.ones((self._agents, self.spec.actions.choices), bool)

    @abstractmethod
    def _allocate(self, count: int) -> None:
        """Make the state's arrays, with a row for each of `count` agents."""

    @abstractmethod
    def _begin(self, agents: Array) -> None:
        """Put these rows at the start of an episode."""

    @abstractmethod
    def _advance(self, actions: Actions) -> tuple[Array, Array]:
        """Act, and return each agent's reward and whether its episode has truly ended."""

    @abstractmethod
    def _observe(self) -> tuple[Array, ...]:
        """A new array for each sensor, in its dtype, with a row for every agent."""
