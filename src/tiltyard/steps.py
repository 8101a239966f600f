"""What passes between an environment and a collector: arrays, never an object per agent."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from tiltyard.specs import Array, BehaviorKey, BehaviorSpec


@dataclass(slots=True)
class Step:
    """The records of one behaviour and team in one message; there is at least one.

    The first `endings` rows end an episode and get no action. The rest ask for a decision.
    One id may stand in both parts. The arrays may be read-only, and are never reused.
    """

    spec: BehaviorSpec
    endings: int
    agent_ids: Array  # [N] int32, unique only within one environment
    observations: tuple[Array, ...]  # [N, *shape] for each sensor, C-contiguous, in its dtype
    rewards: Array  # [N] float32, earned by the agent's previous action
    interrupted: Array  # [endings] bool: cut short by a step limit, so worth bootstrapping
    allowed: Array  # [N - endings, choices] bool, True where the action may be taken
    group_ids: Array  # [N] int32, 0 for no group
    group_rewards: Array  # [N] float32

    @property
    def decisions(self) -> int:
        return len(self.agent_ids) - self.endings


class Actions(NamedTuple):
    """One row for each decision of a `Step`, in its order."""

    continuous: Array  # [decisions, continuous] float32 within [-1, 1]
    discrete: Array  # [decisions, branches] int32


class Aggregation(IntEnum):
    """How a statistic's values become one number per summary. The values are Unity's."""

    AVERAGE = 0
    MOST_RECENT = 1
    SUM = 2
    HISTOGRAM = 3


class GameStatistic(NamedTuple):
    tag: str
    value: float
    aggregation: Aggregation


@dataclass(slots=True)
class EnvStep:
    """One message from an environment, which waits until it gets exactly one reply."""

    env_id: int
    steps: Mapping[BehaviorKey, Step]
    statistics: Sequence[GameStatistic] = ()
    seconds: float = 0.0  # that the game worked for, since its last reply


@dataclass(slots=True)
class EnvRestart:
    """An environment's episodes are void: it was reset, stopped or lost. This needs no reply."""

    env_id: int
    editor_stopped: bool = False
