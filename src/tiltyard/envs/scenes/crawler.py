"""`crawler`: find a gait for ten legs that carries a body along a course of uneven firmness."""

import numpy as np

from tiltyard.envs.scenes.options import SceneOptions
from tiltyard.envs.scenes.scene import Scene
from tiltyard.specs import ActionSpec, Array, BehaviorKey, BehaviorSpec, ObservationSpec
from tiltyard.steps import Actions

# Time is counted in decisions, and length in legs.
_LEGS = 10
_SIDES = np.repeat([-1.0, 1.0], _LEGS // 2)  # a stroke on the right turns the body to the left
_SERVO_TIMES = np.repeat([0.5, 0.08], _LEGS)  # a foot lifts much faster than a leg swings
_BODY_TIME = 1.0
_STEERING = 0.2
_GROUND_AHEAD = np.linspace(0, 8, 32)  # where the second sensor feels the ground
_STEP_REWARD = 0.1


class Crawler(Scene):
    """Actions are the servos' targets: each leg's swing (forwards), then its press (downwards).

    A leg drives the body while it is pressed down and swings backwards, and holds it back if it
    is still down when it swings forwards again.
    """

    key = BehaviorKey("Crawler")
    spec = BehaviorSpec(
        (ObservationSpec("body", (126,)), ObservationSpec("ground", _GROUND_AHEAD.shape)),
        ActionSpec(continuous=2 * _LEGS),
    )
    step_limit = 100
    best_return = step_limit * _STEP_REWARD
    random_return = 0.0
    default_options = SceneOptions(agents=10, substeps=2)

    def _allocate(self, count: int) -> None:
        self._joints, self._joint_speeds, self._targets = np.zeros((3, count, 2 * _LEGS))
        self._strokes = np.zeros((count, _LEGS))
        self._place, self._speed, self._target_speed = np.zeros((3, count))
        self._heading, self._turn_rate = np.zeros((2, count))

    def _begin(self, agents: Array) -> None:
        count, uniform = len(agents), self._random.uniform
        self._target_speed[agents] = self._parameters.draw(
            "target_speed", count, default=0.2, within=(0.01, 10.0)
        )
        self._joints[agents] = self._targets[agents] = uniform(-1, 1, (count, 2 * _LEGS))
        self._place[agents] = uniform(0, 100, count)
        self._heading[agents] = uniform(-0.5, 0.5, count)
        for motion in (self._joint_speeds, self._strokes, self._speed, self._turn_rate):
            motion[agents] = 0

    def _advance(self, actions: Actions) -> tuple[Array, Array]:
        self._targets[:] = actions.continuous
        joints, place, heading = self._joints.copy(), self._place.copy(), self._heading.copy()
        self._strokes[:] = 0
        for _ in range(self._options.substeps):
            self._integrate(1 / self._options.substeps)
        self._joint_speeds = self._joints - joints
        self._turn_rate = self._heading - heading
        pace = (self._place - place) / self._target_speed
        return _STEP_REWARD * pace.clip(-1, 1), np.zeros(self._agents, bool)

    def _integrate(self, duration: float) -> None:
        # Both lags decay exponentially, which is stable however long the substep is.
        movement = (self._targets - self._joints) * -np.expm1(-duration / _SERVO_TIMES)
        self._joints += movement
        strokes = -movement[:, :_LEGS] * self._grip() * _firmness(self._place)[:, None]
        self._strokes += strokes
        drive = strokes.sum(axis=1) / (_LEGS * duration)
        self._speed += (drive - self._speed) * -np.expm1(-duration / _BODY_TIME)
        self._heading += strokes @ _SIDES * (_STEERING / _LEGS)
        self._place += duration * self._speed * np.cos(self._heading)

    def _grip(self) -> Array:
        return (0.5 + 2 * self._joints[:, _LEGS:]).clip(0, 1)

    def _observe(self) -> tuple[Array, ...]:
        cos, sin = np.cos(self._heading), np.sin(self._heading)
        body = (cos, sin, self._speed * cos, self._speed * sin, self._turn_rate, self._target_speed)
        parts = (
            self._joints,
            self._joint_speeds,
            self._targets,
            np.sin(self._joints),
            np.cos(self._joints),
            self._grip(),
            self._strokes,
            np.transpose(body),
        )
        state = np.empty((self._agents, *self.spec.observations[0].shape), np.float32)
        ground = _firmness(self._place[:, None] + _GROUND_AHEAD)
        return np.concatenate(parts, axis=1, out=state), ground.astype(np.float32)


def _firmness(place: Array) -> Array:
    firmness: Array = 0.85 + 0.15 * np.sin(place)
    return firmness
