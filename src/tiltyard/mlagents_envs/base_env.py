"""Steps, actions and specs, in the forms that `mlagents_envs` gives them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntFlag
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from tiltyard.specs import Array

AgentId = int
GroupId = int
BehaviorName = str  # with its team, as in "Striker?team=0"

_One = TypeVar("_One")


class DecisionStep(NamedTuple):
    obs: list[Array]
    reward: float
    agent_id: AgentId
    action_mask: list[Array] | None
    group_id: GroupId
    group_reward: float


class TerminalStep(NamedTuple):
    obs: list[Array]
    reward: float
    interrupted: bool
    agent_id: AgentId
    group_id: GroupId
    group_reward: float


class _Steps(Mapping[AgentId, _One]):
    """Arrays with a row for each agent, which also map an agent's id to its own step."""

    agent_id: Array

    @cached_property
    def agent_id_to_index(self) -> dict[AgentId, int]:
        return {agent: row for row, agent in enumerate(self.agent_id)}

    def __len__(self) -> int:
        return len(self.agent_id)

    def __iter__(self) -> Iterator[AgentId]:
        return iter(self.agent_id)

    def __contains__(self, agent_id: object) -> bool:
        return agent_id in self.agent_id_to_index

    def _row(self, agent_id: AgentId) -> int:
        if agent_id not in self:
            raise KeyError(f"These {type(self).__name__} have no agent {agent_id}.")
        return self.agent_id_to_index[agent_id]


@dataclass(eq=False, repr=False)
class DecisionSteps(_Steps[DecisionStep]):
    """The agents that wait for an action."""

    obs: list[Array]  # [N, *shape] float32 for each sensor
    reward: Array  # [N] float32, earned since the agent's previous step
    agent_id: Array  # [N] int32
    action_mask: list[Array] | None  # [N, choices] for each branch, True where it is forbidden
    group_id: Sequence[GroupId] | Array  # 0 for no group
    group_reward: Array  # [N] float32

    def __getitem__(self, agent_id: AgentId) -> DecisionStep:
        row, masks = self._row(agent_id), self.action_mask
        return DecisionStep(
            [sensor[row] for sensor in self.obs],
            self.reward[row],
            agent_id,
            None if masks is None else [branch[row] for branch in masks],
            self.group_id[row],
            self.group_reward[row],
        )

    @classmethod
    def empty(cls, spec: "BehaviorSpec") -> Self:
        floats, ids = np.zeros(0, np.float32), np.zeros(0, np.int32)
        return cls(_no_observations(spec), floats, ids, None, ids, floats)


@dataclass(eq=False, repr=False)
class TerminalSteps(_Steps[TerminalStep]):
    """The agents whose episodes have ended. They may be among the decisions too, in new ones."""

    obs: list[Array]
    reward: Array
    interrupted: Array  # [N] bool: cut short by a step limit
    agent_id: Array
    group_id: Sequence[GroupId] | Array
    group_reward: Array

    def __getitem__(self, agent_id: AgentId) -> TerminalStep:
        row = self._row(agent_id)
        return TerminalStep(
            [sensor[row] for sensor in self.obs],
            self.reward[row],
            self.interrupted[row],
            agent_id,
            self.group_id[row],
            self.group_reward[row],
        )

    @classmethod
    def empty(cls, spec: "BehaviorSpec") -> Self:
        floats, ids = np.zeros(0, np.float32), np.zeros(0, np.int32)
        return cls(_no_observations(spec), floats, np.zeros(0, bool), ids, ids, floats)


def _no_observations(spec: "BehaviorSpec") -> list[Array]:
    return [np.zeros((0, *sensor.shape), np.float32) for sensor in spec.observation_specs]


class ActionTuple:
    """Both kinds of action, each with a row for each agent. A kind left out has no columns."""

    discrete_dtype = np.int32

    def __init__(self, continuous: Array | None = None, discrete: Array | None = None) -> None:
        self.continuous: Any = None  # until either kind is added
        self.discrete: Any = None
        if continuous is not None:
            self.add_continuous(continuous)
        if discrete is not None:
            self.add_discrete(discrete)

    def add_continuous(self, continuous: Array) -> None:
        self.continuous = np.asarray(continuous, np.float32)
        if self.discrete is None:
            self.discrete = np.empty((len(continuous), 0), np.int32)

    def add_discrete(self, discrete: Array) -> None:
        self.discrete = np.asarray(discrete, np.int32)
        if self.continuous is None:
            self.continuous = np.empty((len(discrete), 0), np.float32)


class ActionSpec(NamedTuple):
    continuous_size: int
    discrete_branches: tuple[int, ...]

    def __str__(self) -> str:
        return "Continuous: {}, Discrete: {}".format(*self)

    @property
    def discrete_size(self) -> int:
        return len(self.discrete_branches)

    def is_continuous(self) -> bool:
        """With both kinds of action, this and `is_discrete` are false."""
        return bool(self.continuous_size and not self.discrete_size)

    def is_discrete(self) -> bool:
        return bool(self.discrete_size and not self.continuous_size)

    def empty_action(self, n_agents: int) -> ActionTuple:
        return ActionTuple(
            np.zeros((n_agents, self.continuous_size), np.float32),
            np.zeros((n_agents, self.discrete_size), np.int32),
        )

    def random_action(self, n_agents: int) -> ActionTuple:
        """It ignores masks. The order of draws keeps the actions that `np.random.seed` gave."""
        action = self.empty_action(n_agents)
        action.continuous[:] = np.random.uniform(-1, 1, action.continuous.shape)
        for column, choices in zip(action.discrete.T, self.discrete_branches, strict=True):
            column[:] = np.random.randint(choices, size=n_agents, dtype=np.int32)
        return action

    @classmethod
    def create_continuous(cls, continuous_size: int) -> Self:
        return cls(continuous_size, ())

    @classmethod
    def create_discrete(cls, discrete_branches: tuple[int, ...]) -> Self:
        return cls(0, discrete_branches)

    @classmethod
    def create_hybrid(cls, continuous_size: int, discrete_branches: tuple[int, ...]) -> Self:
        return cls(continuous_size, discrete_branches)


class DimensionProperty(IntFlag):
    UNSPECIFIED = 0
    NONE = 1
    TRANSLATIONAL_EQUIVARIANCE = 2  # an image's height and width
    VARIABLE_SIZE = 4  # a buffer's entities


class ObservationType(Enum):
    DEFAULT = 0
    GOAL_SIGNAL = 1


class ObservationSpec(NamedTuple):
    shape: tuple[int, ...]
    dimension_property: tuple[DimensionProperty, ...]
    observation_type: ObservationType
    name: str


class BehaviorSpec(NamedTuple):
    observation_specs: list[ObservationSpec]
    action_spec: ActionSpec


class BehaviorMapping(Mapping[BehaviorName, BehaviorSpec]):
    """A view, which grows as the game describes more behaviours."""

    def __init__(self, specs: Mapping[BehaviorName, BehaviorSpec]) -> None:
        self._specs = specs

    def __getitem__(self, name: BehaviorName) -> BehaviorSpec:
        return self._specs[name]

    def __iter__(self) -> Iterator[BehaviorName]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)


class BaseEnv(ABC):
    """What the wrappers ask of an environment. Scripts write their own, around or as a game."""

    @property
    @abstractmethod
    def behavior_specs(self) -> Mapping[BehaviorName, BehaviorSpec]:
        """The behaviours whose agents have stepped so far."""

    @abstractmethod
    def reset(self) -> None:
        """Start all episodes afresh."""

    @abstractmethod
    def get_steps(self, behavior_name: BehaviorName) -> tuple[DecisionSteps, TerminalSteps]:
        """What the latest `step` or `reset` brought. Either part may be empty."""

    @abstractmethod
    def set_actions(self, behavior_name: BehaviorName, action: ActionTuple) -> None:
        """For the next `step`. The rows follow the behaviour's `DecisionSteps`."""

    @abstractmethod
    def set_action_for_agent(
        self, behavior_name: BehaviorName, agent_id: AgentId, action: ActionTuple
    ) -> None:
        """For the next `step`. The action has one row."""

    @abstractmethod
    def step(self) -> None:
        """Run the game until an agent decides or ends. Agents without an action get zeros."""

    @abstractmethod
    def close(self) -> None:
        """End the game."""
