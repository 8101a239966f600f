"""One agent with Gym's old interface: `reset` gives an observation, and `step` four values."""

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tiltyard.mlagents_envs.base_env import ActionTuple, BaseEnv, DecisionSteps, TerminalSteps
from tiltyard.mlagents_envs.envs.gym_library import gym
from tiltyard.specs import Array

logger = logging.getLogger(__name__)

GymStepResult = tuple[Any, float, bool, dict[str, Any]]


class UnityGymException(gym.error.Error):  # type: ignore[misc]
    """The game does not fit Gym's interface, or `step` came after an episode's end."""


class ActionFlattener:
    """Numbers the combinations of several branches. The last branch changes fastest."""

    def __init__(self, branched_action_space: Sequence[int]) -> None:
        self.action_lookup = dict(enumerate(map(list, np.ndindex(*branched_action_space))))
        self.action_space = gym.spaces.Discrete(math.prod(branched_action_space))

    def lookup_action(self, action: int) -> list[int]:
        return self.action_lookup[int(action)]


class UnityToGymWrapper(gym.Env):  # type: ignore[misc]
    """The observations are the images, and then all vectors as one. Buffer sensors are left out.

    Only the first of those is given, unless `allow_multiple_obs` asks for a list of them all.
    """

    metadata = {"render.modes": ["rgb_array"]}  # noqa: RUF012
    reward_range = (-math.inf, math.inf)

    def __init__(
        self,
        unity_env: BaseEnv,
        uint8_visual: bool = False,
        flatten_branched: bool = False,
        allow_multiple_obs: bool = False,
        action_space_seed: int | None = None,
    ) -> None:
        self._env = unity_env
        self.uint8_visual, self._gives_all = uint8_visual, allow_multiple_obs
        self.visual_obs: Array | None = None
        self.game_over = False
        if not unity_env.behavior_specs:
            unity_env.step()
        if len(unity_env.behavior_specs) != 1:
            raise UnityGymException(
                f"Gym takes one behaviour, but the game has {list(unity_env.behavior_specs)}. "
                "Use the UnityEnvironment itself, or tiltyard.pettingzoo_env."
            )
        ((self.name, self.group_spec),) = unity_env.behavior_specs.items()
        self._observation_space = self._make_observation_space()
        self._flattener: ActionFlattener | None = None
        self._action_space = self._make_action_space(flatten_branched)
        if action_space_seed is not None:
            self._action_space.seed(action_space_seed)
        unity_env.reset()
        self._steps()

    @property
    def observation_space(self) -> Any:
        return self._observation_space

    @property
    def action_space(self) -> Any:
        return self._action_space

    def reset(self) -> Any:
        self._env.reset()
        self.game_over = False
        return self._observe(self._steps()[0])

    def step(self, action: Any) -> GymStepResult:
        if self.game_over:
            raise UnityGymException("The episode has ended. Call reset() before the next step().")
        row = np.reshape(
            self._flattener.lookup_action(action) if self._flattener else action,
            (1, self.action_size),
        )
        is_discrete = self.group_spec.action_spec.is_discrete()
        self._env.set_actions(
            self.name, ActionTuple(discrete=row) if is_discrete else ActionTuple(row)
        )
        self._env.step()
        decisions, endings = self._steps()
        self.game_over = len(endings) > 0
        steps = endings or decisions
        return self._observe(steps), steps.reward[0], self.game_over, {"step": steps}

    def render(self, mode: str = "rgb_array") -> Array | None:
        """The first camera's latest image."""
        return self.visual_obs

    def seed(self, seed: Any = None) -> None:
        logger.warning("Unity takes a seed only as it starts. Give it to UnityEnvironment.")

    def close(self) -> None:
        self._env.close()

    def _make_observation_space(self) -> Any:
        shapes = [sensor.shape for sensor in self.group_spec.observation_specs]
        white, pixel = (255, np.uint8) if self.uint8_visual else (1, np.float32)
        boxes = [gym.spaces.Box(0, white, shape, pixel) for shape in shapes if len(shape) == 3]
        if size := sum(shape[0] for shape in shapes if len(shape) == 1):
            boxes.append(gym.spaces.Box(-np.inf, np.inf, (size,), np.float32))
        if not boxes:
            raise UnityGymException(f"{self.name!r} has no vector or image. Give it a sensor.")
        if self._gives_all:
            return gym.spaces.Tuple(boxes)
        if boxes[1:]:
            logger.warning("Only the first image is observed. For all, set allow_multiple_obs.")
        return boxes[0]

    def _make_action_space(self, flatten_branched: bool) -> Any:
        spec = self.group_spec.action_spec
        self.action_size = spec.continuous_size + spec.discrete_size
        if spec.is_continuous():
            return gym.spaces.Box(-1, 1, (spec.continuous_size,), np.float32)
        if not spec.is_discrete():
            raise UnityGymException(
                f"This wrapper takes one kind of action, but {self.name!r} has ({spec}). "
                "Use tiltyard.gymnasium_env."
            )
        if spec.discrete_size == 1:
            return gym.spaces.Discrete(spec.discrete_branches[0])
        if not flatten_branched:
            return gym.spaces.MultiDiscrete(spec.discrete_branches)
        self._flattener = ActionFlattener(spec.discrete_branches)
        return self._flattener.action_space

    def _steps(self) -> tuple[DecisionSteps, TerminalSteps]:
        steps = self._env.get_steps(self.name)
        if (agents := max(len(steps[0]), len(steps[1]))) > 1:
            raise UnityGymException(
                f"Gym takes one agent, but the game has {agents}. Leave one in the scene, or use "
                "tiltyard.gymnasium_vector_env."
            )
        return steps

    def _observe(self, steps: DecisionSteps | TerminalSteps) -> Any:
        parts = [sensor[0] for sensor in steps.obs if sensor.ndim == 4]
        if self.uint8_visual:
            parts = [(image * 255).astype(np.uint8) for image in parts]
        self.visual_obs = parts[0] if parts else None
        if vectors := [sensor[0] for sensor in steps.obs if sensor.ndim == 2 and sensor.size]:
            parts.append(np.concatenate(vectors))
        return parts if self._gives_all else parts[0]
