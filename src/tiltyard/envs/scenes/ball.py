"""`ball`: tilt a plate so that a ball stays on it, in a breeze."""

import numpy as np

from tiltyard.envs.scenes.options import SceneOptions
from tiltyard.envs.scenes.scene import Scene
from tiltyard.specs import ActionSpec, Array, BehaviorKey, BehaviorSpec, ObservationSpec
from tiltyard.steps import Actions

_SECONDS = 0.1  # between decisions
PLATE_EDGE = 2.0  # metres from the centre
_TILT_PER_STEP = 0.3  # radians
_MAX_TILT = 0.4
_ROLLING = 5 / 7  # a solid ball's share of the acceleration that sliding would give
_AIR_DRAG = 0.2  # per second, at unit mass and scale
_STEP_REWARD = 0.1
_FALL_REWARD = -1.0


class Ball(Scene):
    """Observes the tilt (2), the ball's position (3) and its velocity (3), with height last."""

    key = BehaviorKey("Ball")
    spec = BehaviorSpec((ObservationSpec("state", (8,)),), ActionSpec(continuous=2))
    step_limit = 200
    best_return = step_limit * _STEP_REWARD
    random_return = 0.7
    default_options = SceneOptions(agents=12)

    def _allocate(self, count: int) -> None:
        self.tilt, self.position, self._velocity, self._breeze = np.zeros((4, count, 2))
        self.radius, self._pull, self._drag = np.zeros((3, count, 1))

    def _begin(self, agents: Array) -> None:
        count, draw = len(agents), self._parameters.draw
        mass = draw("mass", count, default=1.0, within=(0.01, 100.0))
        scale = draw("scale", count, default=1.0, within=(0.01, 100.0))
        gravity = draw("gravity", count, default=9.81, within=(0.0, 1000.0))
        self.radius[agents, 0] = scale / 2
        self._pull[agents, 0] = _SECONDS * _ROLLING * gravity
        self._drag[agents, 0] = _SECONDS * _AIR_DRAG * scale**2 / mass

        tilt, position, velocity, breeze = self._random.uniform(-1, 1, (4, count, 2))
        self.tilt[agents] = 0.2 * tilt
        self.position[agents] = position
        self._velocity[agents] = 0.5 * velocity
        self._breeze[agents] = breeze

    def _advance(self, actions: Actions) -> tuple[Array, Array]:
        tilt = self.tilt + _TILT_PER_STEP * actions.continuous
        self.tilt = np.minimum(np.maximum(tilt, -_MAX_TILT), _MAX_TILT)  # np.clip is slow to call
        # The drag is implicit, so that the lightest ball is still stable.
        self._velocity += self._pull * np.sin(self.tilt) + self._drag * self._breeze
        self._velocity /= 1 + self._drag
        self.position += _SECONDS * self._velocity
        fallen = np.logical_or(*(np.abs(self.position) > PLATE_EDGE).T)
        return np.where(fallen, _FALL_REWARD, _STEP_REWARD), fallen

    def _observe(self) -> tuple[Array, ...]:
        slope = -np.tan(self.tilt)
        height = self.radius + np.vecdot(slope, self.position)[:, None]
        climb = np.vecdot(slope, self._velocity)[:, None]
        parts = (self.tilt, self.position, height, self._velocity, climb)
        return (np.concatenate(parts, axis=1, dtype=np.float32),)
