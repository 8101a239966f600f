"""From our specs and steps to those of `mlagents_envs`."""

from itertools import pairwise

import numpy as np

from tiltyard import specs
from tiltyard.mlagents_envs.base_env import (
    ActionSpec,
    BehaviorSpec,
    DecisionSteps,
    DimensionProperty,
    ObservationSpec,
    ObservationType,
    TerminalSteps,
)
from tiltyard.specs import Array, BehaviorKey, ObservationKind, Step
from tiltyard.unity.messages import GameVersions

_PLAIN, _SPATIAL = DimensionProperty.NONE, DimensionProperty.TRANSLATIONAL_EQUIVARIANCE
_PROPERTIES = {
    ObservationKind.VECTOR: (_PLAIN,),
    ObservationKind.ENTITIES: (DimensionProperty.VARIABLE_SIZE, _PLAIN),
    ObservationKind.IMAGE: (_PLAIN, _SPATIAL, _SPATIAL),
}


def full_name(key: BehaviorKey) -> str:
    return f"{key.name}?team={key.team}"


class SensorConverter:
    """Gives floats in the shape that the game declares, where we put an image's channels first."""

    def __init__(self, sensor: specs.ObservationSpec, versions: GameVersions | None) -> None:
        shape, properties = sensor.shape, _PROPERTIES[sensor.kind]
        self._is_image, self._is_uint8 = sensor.kind is ObservationKind.IMAGE, sensor.is_uint8
        self._is_channels_last = False
        if self._is_image and versions:
            if versions.declares_channels_last:
                shape, properties = (*shape[1:], shape[0]), properties[::-1]
            # Raw floats keep the game's order even where it belies the shape: a script's saved
            # networks have learned that order.
            is_sent_last = versions.writes_channels_last and not sensor.is_uint8
            self._is_channels_last = versions.declares_channels_last or is_sent_last
        kind = ObservationType.GOAL_SIGNAL if sensor.is_goal else ObservationType.DEFAULT
        self.spec = ObservationSpec(shape, properties, kind, sensor.name)

    def convert(self, rows: Array) -> Array:
        """Always a copy, since scripts write into their observations."""
        if not self._is_image:
            return _finite(rows, f"observations of sensor {self.spec.name!r}").copy()
        if self._is_channels_last:
            rows = rows.transpose(0, 2, 3, 1)
        images = rows.astype(np.float32, order="C")
        if self._is_uint8:
            images /= 255
        return images.reshape(len(rows), *self.spec.shape)


class BehaviorConverter:
    def __init__(
        self, key: BehaviorKey, spec: specs.BehaviorSpec, versions: GameVersions | None
    ) -> None:
        self.key = key
        self._sensors = [SensorConverter(sensor, versions) for sensor in spec.observations]
        self._branches = [slice(*edges) for edges in pairwise(spec.actions.branch_edges.tolist())]
        self.spec = BehaviorSpec(
            [sensor.spec for sensor in self._sensors],
            ActionSpec(spec.actions.continuous, spec.actions.branches),
        )

    def convert(self, step: Step | None) -> tuple[DecisionSteps, TerminalSteps]:
        """`step` is None if the behaviour had no part in the game's message."""
        if step is None:
            nobody = DecisionSteps.empty(self.spec), TerminalSteps.empty(self.spec)
            for steps in nobody:
                steps.group_id = []
            return nobody
        obs = list(map(SensorConverter.convert, self._sensors, step.observations))
        rewards = _finite(step.rewards, "rewards").copy()
        group_rewards = _finite(step.group_rewards, "group rewards").copy()
        ids, groups = step.agent_ids.copy(), step.group_ids.tolist()
        masks = None
        if self._branches and step.decisions:
            masks = [~step.allowed[:, branch] for branch in self._branches]
        ended, going = slice(step.endings), slice(step.endings, None)
        decisions = DecisionSteps(
            [sensor[going] for sensor in obs],
            rewards[going],
            ids[going],
            masks,
            groups[going],
            group_rewards[going],
        )
        return decisions, TerminalSteps(
            [sensor[ended] for sensor in obs],
            rewards[ended],
            step.interrupted,
            ids[ended],
            groups[ended],
            group_rewards[ended],
        )


def _finite(values: Array, what: str) -> Array:
    if np.count_nonzero(np.isfinite(values)) < values.size:  # quicker than all() on small arrays
        wrong = "NaN" if np.isnan(values).any() else "infinite"
        raise RuntimeError(
            f"The game sent {wrong} values in the {what}. Look for a division by zero in the agent."
        )
    return values
