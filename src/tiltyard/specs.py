"""What a behaviour observes and does, and the arrays of it that pass to and from a game."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shapes = Sequence[tuple[int, ...]]  # of one agent's observations, sensor by sensor

LARGEST_NUMBER = 1e18  # the square of anything larger is as good as infinite in 32 bits

# Unity writes a stack's depth and the Space Size into a sensor's name.
_STACKED = re.compile(r"StackingSensor_size([1-9]\d{0,5})_")
_SPACE_SIZE = re.compile(r"(?<=VectorSensor)_size\d+\Z")


class BehaviorKey(NamedTuple):
    """One team's agents of a behaviour. Settings, statistics and files go by the name alone."""

    name: str
    team: int = 0


class ObservationKind(Enum):
    """The value is the rank of one observation."""

    VECTOR = 1  # [features]
    ENTITIES = 2  # [entities, features], from a buffer sensor, padded with rows of zeros
    IMAGE = 3  # [channels, height, width], whatever order the game sent


@dataclass(frozen=True)
class ObservationSpec:
    name: str
    shape: tuple[int, ...]
    is_goal: bool = False
    is_uint8: bool = False  # an image held as bytes; the network sees byte / 255
    is_transposed_in_unity: bool = False  # a buffer that the game's models read feature by feature

    @property
    def kind(self) -> ObservationKind:
        return ObservationKind(len(self.shape))

    @property
    def is_camera(self) -> bool:
        """Or a render texture. GridSensorComponent adds this suffix to its sensor's name."""
        return self.kind is ObservationKind.IMAGE and not self.name.endswith("-OneHot")

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint8 if self.is_uint8 else np.float32)

    @property
    def size(self) -> int:
        """A vector's values, an image's channels, or an entity's features."""
        return self.shape[1 if self.kind is ObservationKind.ENTITIES else 0]

    @property
    def frames(self) -> int:
        """How many observations Unity has stacked in it."""
        found = _STACKED.match(self.name)
        return int(found[1]) if found and self.size % int(found[1]) == 0 else 1

    @property
    def lasting_name(self) -> str:
        """The name, without the sizes in it."""
        return _SPACE_SIZE.sub("", _STACKED.sub("", self.name))

    @property
    def is_agents_own(self) -> bool:
        """Whether it holds what `CollectObservations` adds."""
        return bool(_SPACE_SIZE.search(self.name))

    def frames_beside(self, later: "ObservationSpec") -> int:
        """Its `frames`. Without a name, they are guessed from what the sensor has become."""
        if self.name:
            return self.frames
        is_one_frame = self.size % later.frames or self.size * later.frames == later.size
        return 1 if is_one_frame else later.frames

    def changes_to(self, other: "ObservationSpec", label: str) -> list[str]:
        """In the Inspector's words, where it has any."""
        changes = []
        is_same_sensor = self.kind is other.kind and (self.is_agents_own or not self.name)
        if self.shape != other.shape and is_same_sensor and other.is_agents_own:
            frames = self.frames_beside(other)
            changes += _went("Space Size", self.size // frames, other.size // other.frames)
            changes += _went("Stacked Vectors", frames, other.frames)
        elif self.shape != other.shape:
            changes += _went(f"the shape of {label}", list(self.shape), list(other.shape))
        if self.is_goal != other.is_goal:
            changes.append(f"{label} is {'now' if other.is_goal else 'no longer'} a goal")
        return changes


def _went(what: str, was: object, now: object) -> list[str]:
    return [] if was == now else [f"{what} went from {was} to {now}"]


@dataclass(frozen=True)
class ActionSpec:
    continuous: int = 0
    branches: tuple[int, ...] = ()

    @property
    def choices(self) -> int:
        """The width of an action mask: all branches, side by side."""
        return sum(self.branches)

    @property
    def components(self) -> int:
        """The width of a log-probability: continuous dimensions first, then branches."""
        return self.continuous + len(self.branches)

    @property
    def branch_edges(self) -> Array:
        """Branch b owns the mask columns from edges[b] up to edges[b + 1]."""
        return np.cumsum((0, *self.branches), dtype=np.int64)

    def changes_to(self, other: "ActionSpec") -> list[str]:
        return [
            *_went("Continuous Actions", self.continuous, other.continuous),
            *_went("the sizes of the Discrete Branches", list(self.branches), list(other.branches)),
        ]

    def argmax(self, scores: Array) -> Array:
        """Each branch's best choice, from [N, choices]. Of a mask, that is its first allowed."""
        chosen = np.empty((len(scores), len(self.branches)), np.int32)
        for branch, (start, stop) in enumerate(pairwise(self.branch_edges)):
            chosen[:, branch] = scores[:, start:stop].argmax(axis=1)
        return chosen

    def sample(self, logits: Array, allowed: Array, random: "np.random.Generator | None") -> Array:
        """A draw from each branch's softmax, or without `random` its likeliest choice."""
        noise = random.gumbel(size=logits.shape) if random else 0  # the Gumbel-max trick
        return self.argmax(np.where(allowed, logits + noise, -np.inf))


@dataclass(frozen=True)
class BehaviorSpec:
    observations: tuple[ObservationSpec, ...]  # position i is the exported model's `obs_i`
    actions: ActionSpec

    def __str__(self) -> str:
        sensors = ", ".join(
            f"{sensor.name!r} {list(sensor.shape)}" if sensor.name else str(list(sensor.shape))
            for sensor in self.observations
        )
        return (
            f"sensors {sensors or 'none'}; {self.actions.continuous} continuous actions; "
            f"discrete branches {list(self.actions.branches)}"
        )

    @property
    def has_images_or_goals(self) -> bool:
        return any(s.is_goal or s.kind is ObservationKind.IMAGE for s in self.observations)

    def sensor_label(self, index: int) -> str:
        """How messages name a sensor. Packages before 1.9 send no names."""
        name = self.observations[index].name
        return f"sensor {name!r}" if name else f"sensor {index}"

    def changes_to(self, other: "BehaviorSpec") -> list[str]:
        """The differences that a trained network cannot follow, in words. A new name is none."""
        changes = []
        if len(self.observations) != len(other.observations):
            changes.append(f"the sensors were {_sensors(self)} and are now {_sensors(other)}")
        else:
            for index, (old, new) in enumerate(
                zip(self.observations, other.observations, strict=True)
            ):
                changes += old.changes_to(new, other.sensor_label(index))
        return changes + self.actions.changes_to(other.actions)


def _sensors(spec: BehaviorSpec) -> str:
    return "[" + ", ".join(f"{o.name} {o.shape}".strip() for o in spec.observations) + "]"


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


class Sequences(NamedTuple):
    """A network's input: the steps of S sequences, end to end, or one step of each agent."""

    observations: list[Array]  # [N, *shape] for each sensor
    memory: Array | None = None  # [S, M] before each sequence
    lengths: Array | None = None  # [S]

    def part(self, rows: slice) -> "Sequences":
        """With a memory, it must be all the rows."""
        return self._replace(observations=[values[rows] for values in self.observations])
