"""What the low-level environment returns: for each behaviour, arrays with a row for each agent."""

from dataclasses import dataclass
from typing import NamedTuple

from tiltyard.specs import Array, BehaviorKey
from tiltyard.steps import Step


@dataclass(slots=True)
class _Records:
    agent_ids: Array  # [N] int32
    observations: tuple[Array, ...]  # [N, *shape] for each sensor
    rewards: Array  # [N] float32, earned since the agent's previous record
    group_ids: Array  # [N] int32, 0 for no group
    group_rewards: Array  # [N] float32

    def __len__(self) -> int:
        return len(self.agent_ids)


@dataclass(slots=True)
class Decisions(_Records):
    """The agents that wait for an action."""

    allowed: Array  # [N, choices] bool: all branches side by side, True where it may be taken


@dataclass(slots=True)
class Endings(_Records):
    """The agents whose episodes have ended. They may be among the decisions too, in new ones."""

    truncated: Array  # [N] bool: cut short by a step limit


class BehaviorStep(NamedTuple):
    decisions: Decisions
    endings: Endings


def split(step: Step) -> BehaviorStep:
    return BehaviorStep(
        Decisions(*_rows(step, slice(step.endings, None)), step.allowed),
        Endings(*_rows(step, slice(step.endings)), step.interrupted),
    )


def _rows(step: Step, rows: slice) -> tuple[Array, tuple[Array, ...], Array, Array, Array]:
    return (
        step.agent_ids[rows],
        tuple([sensor[rows] for sensor in step.observations]),
        step.rewards[rows],
        step.group_ids[rows],
        step.group_rewards[rows],
    )


def name_of(key: BehaviorKey) -> str:
    return f"{key.name}?team={key.team}" if key.team else key.name
