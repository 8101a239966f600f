"""What both PettingZoo wrappers keep: the agents of the game's latest message, by name."""

from typing import Any

import numpy as np

from tiltyard.mlagents_envs.base_env import (
    ActionSpec,
    ActionTuple,
    BaseEnv,
    BehaviorSpec,
    DecisionStep,
    TerminalStep,
)
from tiltyard.mlagents_envs.envs.gym_library import gym

_SEPARATOR = "?agent_id="


class UnityPettingzooBaseEnv:
    """The interface is that of PettingZoo 1.15, with `dones`. `seed` is for the action spaces."""

    def __init__(
        self, env: BaseEnv, seed: int | None = None, metadata: dict[str, Any] | None = None
    ) -> None:
        self._env, self._seed, self.metadata = env, seed, metadata or {}
        self._is_closed = False
        self._spaces: dict[str, tuple[Any, Any]] = {}  # of observations and actions, by behaviour
        self._seen: set[str] = set()
        if not env.behavior_specs:
            env.step()
        self._read()

    @property
    def agents(self) -> list[str]:
        return sorted(self._live)

    @property
    def possible_agents(self) -> list[str]:
        """Those that have appeared since the last reset."""
        return sorted(self._seen)

    @property
    def side_channel(self) -> dict[str, Any]:
        """The environment's channels, by the names of their classes."""
        return {type(each).__name__: each for each in getattr(self._env, "_side_channels", ())}

    @property
    def observation_spaces(self) -> dict[str, Any]:
        return {agent: self.observation_space(agent) for agent in self.possible_agents}

    @property
    def action_spaces(self) -> dict[str, Any]:
        return {agent: self.action_space(agent) for agent in self.possible_agents}

    def observation_space(self, agent: str) -> Any:
        return self._spaces_of(agent)[0]

    def action_space(self, agent: str) -> Any:
        return self._spaces_of(agent)[1]

    def reset(self) -> Any:
        self._require_open()
        self._env.reset()
        self._seen.clear()
        self._read()
        self.dones = dict.fromkeys(self._turns, False)
        self.rewards = dict.fromkeys(self._turns, 0.0)
        self._cumulative_rewards = dict(self.rewards)

    def seed(self, seed: int | None = None) -> None:
        self._seed = seed
        self._spaces.clear()

    def render(self, mode: str = "human") -> None:
        """The game draws its own window."""

    def state(self) -> None:
        """Unity sends no state beyond the agents' observations."""

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._env.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise gym.error.Error("This environment is closed. Make a new one to go on.")

    def _require_agents(self) -> None:
        if not self._live:
            raise gym.error.Error("Every agent's episode has ended. Call reset() before step().")

    def _spaces_of(self, agent: str) -> tuple[Any, Any]:
        behavior = agent.partition(_SEPARATOR)[0]
        if behavior not in self._spaces:
            spec = self._env.behavior_specs[behavior]
            actions = _action_space(behavior, spec.action_spec)
            if self._seed is not None:
                for part in actions if isinstance(actions, gym.spaces.Tuple) else [actions]:
                    part.seed(self._seed)
            self._spaces[behavior] = _observation_space(spec), actions
        return self._spaces[behavior]

    def _set_action(self, agent: str, action: Any) -> None:
        if agent not in self.dones:
            raise KeyError(f"{agent} is not among the agents of this step: {self.agents}.")
        if agent not in self._deciding or action is None:
            return
        behavior, _, number = agent.rpartition(_SEPARATOR)
        spec = self._env.behavior_specs[behavior].action_spec
        row = _as_row(action, spec)
        if row is None:
            raise gym.error.Error(
                f"{agent} cannot do {action!r}. Give an action in {self.action_space(agent)}."
            )
        self._env.set_action_for_agent(behavior, int(number), row)

    def _advance(self) -> None:
        self._env.step()
        self._read()

    def _read(self) -> None:
        self._turns: list[str] = []
        self._turn = 0
        self._deciding: set[str] = set()
        self._observations: dict[str, Any] = {}
        self.rewards, self.dones = {}, {}
        self.infos: dict[str, dict[str, Any]] = {}
        for behavior in self._env.behavior_specs:
            decisions, endings = (
                {f"{behavior}{_SEPARATOR}{number}": step for number, step in steps.items()}
                for steps in self._env.get_steps(behavior)
            )
            self._turns += [*decisions, *endings]
            self._deciding.update(decisions)
            # An agent that is in both shows its new episode, with the info of the old one.
            for agent, step in (endings | decisions).items():
                self._observations[agent] = _observation(step)
                self.rewards[agent], self.dones[agent] = step.reward, agent not in decisions
            for agent, step in (decisions | endings).items():
                self.infos[agent] = _info(behavior, step)
        self._live = list(self._turns)
        self._cumulative_rewards = dict(self.rewards)
        self._seen.update(self._turns)


def _observation(step: DecisionStep | TerminalStep) -> Any:
    if isinstance(step, DecisionStep) and step.action_mask is not None:
        return {"observation": step.obs, "action_mask": step.action_mask}
    return step.obs[0] if len(step.obs) == 1 else step.obs


def _info(behavior: str, step: DecisionStep | TerminalStep) -> dict[str, Any]:
    info = {"behavior_name": behavior, "group_id": step.group_id, "group_reward": step.group_reward}
    return info | {"interrupted": step.interrupted} if isinstance(step, TerminalStep) else info


def _observation_space(spec: BehaviorSpec) -> Any:
    boxes = [gym.spaces.Box(-np.inf, np.inf, s.shape, np.float32) for s in spec.observation_specs]
    return boxes[0] if len(boxes) == 1 else gym.spaces.Tuple(boxes)


def _action_space(behavior: str, spec: ActionSpec) -> Any:
    if spec.is_discrete() and spec.discrete_size == 1:
        return gym.spaces.Discrete(spec.discrete_branches[0])
    parts = []
    if spec.continuous_size:
        parts.append(gym.spaces.Box(-1, 1, (spec.continuous_size,), np.float32))
    if spec.discrete_size:
        parts.append(gym.spaces.MultiDiscrete(spec.discrete_branches))
    if not parts:
        raise gym.error.Error(f"{behavior!r} has no actions. Add some in its Behavior Parameters.")
    return gym.spaces.Tuple(parts) if parts[1:] else parts[0]


def _as_row(action: Any, spec: ActionSpec) -> ActionTuple | None:
    """None if the action does not fit."""
    if spec.is_continuous() or spec.is_discrete():
        action = (action, ()) if spec.is_continuous() else ((), action)
    try:
        continuous, discrete = action
        row = ActionTuple(
            np.reshape(continuous, (1, spec.continuous_size)),
            np.reshape(discrete, (1, spec.discrete_size)),
        )
    except (TypeError, ValueError):
        return None
    return row if ((row.discrete >= 0) & (row.discrete < spec.discrete_branches)).all() else None
