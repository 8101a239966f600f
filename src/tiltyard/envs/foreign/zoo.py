"""Playing PettingZoo's parallel and turn-based environments."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tiltyard.envs.foreign.behaviors import Behavior, Cast, mask_in
from tiltyard.envs.foreign.gym import Options
from tiltyard.errors import GameError


@dataclass(slots=True)
class _Agent:
    id: int
    behavior: Behavior
    observation: Any = None  # the latest
    reward: float = 0.0  # since its last decision


class _ZooGame:
    """Agents share a behaviour if they have equal spaces, and names that differ in a last number.

    Those of one copy form a group.
    """

    def __init__(self, env: Any, cast: Cast, options: Options) -> None:
        self.env = env
        self._cast = cast
        self._options = options
        self._group = cast.new_id() + 1
        possible = getattr(env, "possible_agents", ())  # absent where agents are made up in play
        first: dict[str, tuple[Any, Any]] = {}
        self._split_stems = {
            _stem(name)
            for name in possible
            if first.setdefault(_stem(name), self._spaces(name)) != self._spaces(name)
        }
        self._known = {name: self._admit(name) for name in possible}
        self._playing: dict[Any, _Agent] = {}  # those that have decided in this episode
        self.agents = max(len(self._known), 1)

    def _spaces(self, name: Any) -> tuple[Any, Any]:
        return self.env.observation_space(name), self.env.action_space(name)

    def _admit(self, name: Any) -> _Agent:
        stem = _stem(name)
        title = str(name) if stem in self._split_stems else stem
        return _Agent(self._cast.new_id(), self._cast.behavior(stem, title, *self._spaces(name)))

    def _ask(self, name: Any, observation: Any, reward: Any, info: Any) -> None:
        agent = self._playing.get(name)
        if agent is None:
            agent = self._playing[name] = self._known.get(name) or self._admit(name)
        agent.observation, agent.reward = observation, 0.0
        agent.behavior.ask(agent.id, observation, reward, mask_in(info), self._group)

    def _end(self, name: Any, observation: Any, reward: Any, interrupted: bool) -> None:
        if agent := self._playing.pop(name, None):
            last = agent.observation if observation is None else observation
            agent.behavior.end(agent.id, last, reward, interrupted, self._group)


class ParallelGame(_ZooGame):
    def reset(self, seed: int | None) -> None:
        self._playing.clear()
        observations, infos = self.env.reset(seed=seed, options=self._options())
        if not self.env.agents:
            raise _nobody_plays(self.env)
        self._ask_all(self.env.agents, observations, infos)

    def step(self, actions: Mapping[int, Any]) -> None:
        chosen = {name: actions[a.id] for name, a in self._playing.items() if a.id in actions}
        observations, rewards, terminated, truncated, infos = self.env.step(chosen)
        living = dict.fromkeys(
            name for name in self.env.agents if not (terminated.get(name) or truncated.get(name))
        )
        for name, agent in list(self._playing.items()):
            agent.reward += rewards.get(name, 0.0)
            if name not in living:
                interrupted = bool(truncated.get(name)) and not terminated.get(name)
                self._end(name, observations.get(name), agent.reward, interrupted)
        if living:
            self._ask_all(living, observations, infos)
        else:
            self.reset(None)

    def _ask_all(self, names: Any, observations: Any, infos: Any) -> None:
        for name in names:
            if name in observations:
                reward = self._playing[name].reward if name in self._playing else 0.0
                self._ask(name, observations[name], reward, infos.get(name))


class TurnGame(_ZooGame):
    """An AEC environment: one agent decides in each step."""

    def reset(self, seed: int | None) -> None:
        self._playing.clear()
        self.env.reset(seed=seed, options=self._options())
        if not self._ask_next():
            raise _nobody_plays(self.env)

    def step(self, actions: Mapping[int, Any]) -> None:
        self.env.step(actions[self._playing[self.env.agent_selection].id])
        if not self._ask_next():
            for name in list(self._playing):  # removed without a last turn
                self._end(name, None, 0.0, interrupted=False)
            self.reset(None)

    def _ask_next(self) -> bool:
        """See off the agents that have ended. Return whether any is left."""
        env = self.env
        while env.agents:
            name = env.agent_selection
            observation, reward, terminated, truncated, info = env.last()
            if not (terminated or truncated):
                self._ask(name, observation, reward, info)
                return True
            self._end(name, observation, reward, interrupted=not terminated)
            env.step(None)
            if name in env.agents and env.agent_selection == name:
                raise GameError(
                    f"{env} keeps its agent {name!r} after it has ended. For such an agent, "
                    "step() must call _was_dead_step()."
                )
        return False


def _stem(name: Any) -> str:
    return re.sub(r"[\W_]*\d+$", "", str(name)) or "agent"


def _nobody_plays(env: Any) -> GameError:
    return GameError(f"{env} has no living agents after a reset. Its reset() must set `agents`.")
