"""Playing Gymnasium's environments and vector environments."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array, iterate

from tiltyard.envs.foreign.behaviors import MASK, Cast, mask_in

Options = Callable[[], dict[str, Any] | None]  # for the next reset

_MASK_METHOD = "action_masks"  # sb3-contrib's convention


class GymGame:
    def __init__(self, env: gymnasium.Env[Any, Any], cast: Cast, options: Options) -> None:
        self.env = env
        self.agents = 1
        name = _name_of(env)
        self._behavior = cast.behavior(name, name, env.observation_space, env.action_space)
        self._id = cast.new_id()
        self._options = options
        self._masks: Callable[[], Any] | None = None
        if env.has_wrapper_attr(_MASK_METHOD) and callable(env.get_wrapper_attr(_MASK_METHOD)):
            self._masks = env.get_wrapper_attr(_MASK_METHOD)

    def reset(self, seed: int | None) -> None:
        observation, info = self.env.reset(seed=seed, options=self._options())
        mask = self._masks() if self._masks else mask_in(info)
        self._behavior.ask(self._id, observation, 0.0, mask)

    def step(self, actions: Mapping[int, Any]) -> None:
        observation, reward, terminated, truncated, info = self.env.step(actions[self._id])
        if terminated or truncated:
            self._behavior.end(self._id, observation, reward, interrupted=not terminated)
            self.reset(None)
        else:
            mask = self._masks() if self._masks else mask_in(info)
            self._behavior.ask(self._id, observation, reward, mask)


class VectorGame:
    """Each sub-environment is an agent, under any of the three ways to reset them."""

    def __init__(self, env: VectorEnv[Any, Any, Any], cast: Cast, options: Options) -> None:
        self.env = env
        self.agents = env.num_envs
        name = _name_of(getattr(env.unwrapped, "envs", [env])[0])
        self._behavior = cast.behavior(
            name, name, env.single_observation_space, env.single_action_space
        )
        self._ids = [cast.new_id() for _ in range(env.num_envs)]
        self._options = options
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._actions: list[Any] = [None] * env.num_envs
        self._call: Any = getattr(env.unwrapped, "call", None)
        self._has_masks = self._call and all(self._call("has_wrapper_attr", _MASK_METHOD))

    def reset(self, seed: int | None) -> None:
        observations, info = self.env.reset(seed=seed, options=self._options())
        self._ask(observations, np.zeros(self.agents), info, np.ones(self.agents, np.bool_))

    def step(self, actions: Mapping[int, Any]) -> None:
        env, space = self.env, self.env.single_action_space
        # One that only resets in this step was not asked, and ignores its action.
        self._actions = list(map(actions.get, self._ids, self._actions))
        empty: Any = create_empty_array(space, self.agents)
        batch = concatenate(space, self._actions, empty)
        observations, rewards, terminated, truncated, info = env.step(batch)
        ended = np.logical_or(terminated, truncated)
        if ended.any():
            is_reset = self._mode is AutoresetMode.SAME_STEP
            last = info["final_obs"] if is_reset else self._each(observations)
            for index in np.flatnonzero(ended):
                agent, interrupted = self._ids[index], not terminated[index]
                self._behavior.end(agent, last[index], rewards[index], interrupted)
        rewards = np.where(ended, 0, rewards)
        if self._mode is AutoresetMode.SAME_STEP:
            self._ask(observations, rewards, info, np.ones_like(ended))
            return
        self._ask(observations, rewards, info, ~ended)
        if self._mode is AutoresetMode.DISABLED and ended.any():
            observations, info = env.reset(options={**(self._options() or {}), "reset_mask": ended})
            self._ask(observations, rewards, info, ended)

    def _each(self, observations: Any) -> list[Any]:
        return list(iterate(self.env.observation_space, observations))

    def _ask(self, observations: Any, rewards: Any, info: Any, asking: Any) -> None:
        each = self._each(observations)
        masks = self._call(_MASK_METHOD) if self._has_masks else None
        for index in np.flatnonzero(asking).tolist():
            mask = masks[index] if masks else _entry(info, MASK, index)
            self._behavior.ask(self._ids[index], each[index], rewards[index], mask)


def _entry(info: Mapping[str, Any], key: str, index: int) -> Any:
    """One sub-environment's value in a batched info, where `_key` says who gave one."""
    if key not in info or (f"_{key}" in info and not info[f"_{key}"][index]):
        return None
    if isinstance(values := info[key], Mapping):
        return {inner: _entry(values, inner, index) for inner in values}
    return values[index]


def _name_of(env: Any) -> str:
    spec = env.unwrapped.spec
    return str(spec.id if spec else type(env.unwrapped).__name__)
