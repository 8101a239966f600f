"""Agents' records, gathered over all copies of an environment into one `Step` per behaviour."""

import copy
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from tiltyard.envs.gym.spaces import ActionCodec, Space, leaves, sensor_for
from tiltyard.specs import Actions, BehaviorKey, BehaviorSpec, Step

MASK = "action_mask"

_RESERVED = re.compile(r"run_logs|con|prn|aux|nul|com\d|lpt\d", re.IGNORECASE)
_Record = tuple[int, int, Any, float]  # agent, group, observation, reward


class GymBehavior:
    def __init__(self, name: str, observation_space: Space, action_space: Space) -> None:
        self.key = BehaviorKey(name)
        self.spaces = observation_space, action_space
        self.action_codec = ActionCodec(name, action_space)
        self.observes_mask = (
            isinstance(observation_space, spaces.Dict)
            and MASK in observation_space.spaces
            and bool(self.action_codec.spec.branches)
        )
        parts = list(leaves(observation_space, f"observation space of {name!r}"))
        if self.observes_mask:
            parts = [leaf for leaf in parts if leaf.path[0] != MASK] or parts
        self.sensors = [sensor_for(name, leaf) for leaf in parts if 0 not in leaf.space.shape]
        self.spec = BehaviorSpec(tuple(each.spec for each in self.sensors), self.action_codec.spec)
        self._endings: list[_Record] = []
        self._interrupted: list[bool] = []
        self._decisions: list[_Record] = []
        self._masks: dict[int, Any] = {}  # by row among the decisions
        self._asked: tuple[int, ...] = ()

    def ask(self, agent: int, observation: Any, reward: Any, mask: Any, group: int = 0) -> None:
        """The observation must stay as it is until `take_step`."""
        if self.observes_mask:
            mask = observation[MASK]
        if mask is not None:
            self._masks[len(self._decisions)] = mask
        self._decisions.append((agent, group, observation, _number(reward)))

    def end(
        self, agent: int, observation: Any, reward: Any, interrupted: bool, group: int = 0
    ) -> None:
        # Some environments write the next episode's first observation into the same array.
        self._endings.append((agent, group, copy.deepcopy(observation), _number(reward)))
        self._interrupted.append(interrupted)

    def take_step(self) -> Step | None:
        endings, records = len(self._endings), self._endings + self._decisions
        if not records:
            return None
        agents, groups, observations, rewards = zip(*records, strict=True)
        step = Step(
            self.spec,
            endings,
            np.array(agents, np.int32),
            tuple([sensor.read(observations) for sensor in self.sensors]),
            np.array(rewards, np.float32),
            np.array(self._interrupted, np.bool_),
            self.action_codec.allowed(len(self._decisions), self._masks),
            np.array(groups, np.int32),
            np.zeros(len(agents), np.float32),
        )
        self._asked = agents[endings:]
        self._endings, self._interrupted, self._decisions, self._masks = [], [], [], {}
        return step

    def answers(self, actions: Actions) -> Iterable[tuple[int, Any]]:
        """Each agent that the last step asked for, with its action as a member of the space."""
        return zip(self._asked, self.action_codec.translate(actions), strict=True)


class BehaviorRegistry:
    """The behaviours and the agent ids that the copies in one pool share."""

    def __init__(self) -> None:
        self.behaviors: dict[BehaviorKey, GymBehavior] = {}
        self._by_stem: dict[str, list[GymBehavior]] = {}
        self._ids = itertools.count()

    def new_id(self) -> int:
        return next(self._ids) % 2**31

    def behavior(self, stem: str, name: str, *pair: Space) -> GymBehavior:
        """The one with this stem and these two spaces. If it is new, it is called `name`."""
        related = self._by_stem.setdefault(stem, [])
        for behavior in related:
            if behavior.spaces == pair:
                return behavior
        behavior = GymBehavior(self._free_name(name), *pair)
        related.append(behavior)
        self.behaviors[behavior.key] = behavior
        return behavior

    def _free_name(self, wanted: str) -> str:
        """One that any file system takes as a folder's, and tells from the others."""
        name = re.sub(r"[^\w-]+", "-", wanted).strip("-")[:100] or "agent"
        name += "_" if _RESERVED.fullmatch(name) else ""
        taken = {key.name.casefold() for key in self.behaviors}
        numbered = (f"{name}_{number}" for number in itertools.count(2))
        return next(n for n in itertools.chain([name], numbered) if n.casefold() not in taken)


def mask_in(info: Any) -> Any:
    return info.get(MASK) if info and isinstance(info, Mapping) else None


def _number(reward: Any) -> float:
    """A reward that is computed from a Box action often comes as an array of one."""
    return float(reward.item() if isinstance(reward, np.ndarray) else reward)
