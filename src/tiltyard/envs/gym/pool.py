"""Copies of a Gymnasium or PettingZoo environment as a pool."""

import logging
import math
import time
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium
import numpy as np

from tiltyard.envs.gym.behaviors import BehaviorRegistry
from tiltyard.envs.gym.games import GymGame, ParallelGame, TurnGame, VectorGame
from tiltyard.envs.gym.making import fault, make_environment
from tiltyard.envs.gym.spaces import OPEN_RANGE
from tiltyard.envs.scenes.scene import EnvironmentParameters
from tiltyard.errors import GameError, TiltyardError
from tiltyard.settings.game import EnvSettings
from tiltyard.settings.parameters import ParameterValue, samplers_among
from tiltyard.specs import (
    Actions,
    Array,
    BehaviorKey,
    BehaviorSpec,
    EnvRestart,
    EnvStep,
)

logger = logging.getLogger(__name__)


class GameCopy(Protocol):
    """One copy. It gives its agents' records to their behaviours, and starts new episodes."""

    env: Any
    agents: int

    def reset(self, seed: int | None) -> None: ...

    def step(self, actions: Mapping[int, Any]) -> None:
        """`actions` are by agent id, and include those of the other copies."""


class GymPool:
    """An `EnvPool` whose copies step together, in `receive`.

    They make one message, under the first id, as a message costs more than a small game's step.
    """

    def __init__(
        self,
        env: EnvSettings,
        env_ids: Sequence[int],
        seed: int,
        parameters: Mapping[str, ParameterValue],
        render: bool = False,
    ) -> None:
        assert env.env_path is not None
        self._name = env.env_path
        self._seed = seed
        self._id = env_ids[0]
        self.registry = BehaviorRegistry()
        self._parameters = EnvironmentParameters()
        self._parameter_names: dict[str, None] = {}
        self.set_parameters(parameters)
        self._envs: list[Any] = []
        self._games: dict[int, GameCopy] = {}
        try:
            for env_id in env_ids:
                made = make_environment(self._name, env.env_args or (), render)
                if any(made is earlier for earlier in self._envs):
                    raise GameError(
                        f"{self._name} returned the same environment twice, but each copy needs "
                        "its own. Make a new one at each call."
                    )
                self._envs.append(made)
                self._games[env_id] = self._game_of(made)
        except BaseException:
            self.close()
            raise
        self._actions: dict[int, Any] | None = {}  # None while a reply is due
        self._has_started = self._restarts = False

    @property
    def specs(self) -> list[BehaviorSpec]:
        return [behavior.spec for behavior in self.registry.behaviors.values()]

    @property
    def agents(self) -> int:
        return sum(game.agents for game in self._games.values())

    @property
    def is_multi_agent(self) -> bool:
        """Whether agents share a world, which the members of a vector environment do not."""
        games = self._games.values()
        return any(game.agents > 1 and not isinstance(game, VectorGame) for game in games)

    def receive(self, timeout: float) -> list[EnvStep | EnvRestart]:
        if self._actions is None:
            time.sleep(timeout)
            return []
        started = time.perf_counter()
        actions, self._actions = self._actions, None
        messages: list[EnvStep | EnvRestart] = [EnvRestart(self._id)] if self._restarts else []
        plays_on = self._has_started and not self._restarts
        try:
            if plays_on:
                for game in self._games.values():
                    game.step(actions)
            else:
                self._start()
        except TiltyardError:
            raise
        except (Exception, SystemExit) as error:
            raise fault(self._name, "playing" if plays_on else "resetting", error) from error
        behaviors = self.registry.behaviors
        steps = {key: step for key, each in behaviors.items() if (step := each.take_step())}
        messages.append(EnvStep(self._id, steps, (), time.perf_counter() - started))
        return messages

    def reply(self, env_id: int, actions: Mapping[BehaviorKey, Actions]) -> None:
        self._actions = {}
        for key, rows in actions.items():
            self._actions.update(self.registry.behaviors[key].answers(rows))

    def set_parameters(self, parameters: Mapping[str, ParameterValue]) -> None:
        samplers = samplers_among(parameters, self._id)
        self._parameters.update(samplers)
        self._parameter_names |= dict.fromkeys(samplers)

    def reset(self) -> None:
        self._restarts = True

    def frame(self, env_id: int) -> Array:
        """A copy's picture, as uint8 [height, width, 3]. The pool must be made with `render`."""
        game = self._games[env_id]
        try:
            picture = game.env.render()
        except NotImplementedError:
            picture = None
        except Exception as error:
            raise fault(self._name, "drawing", error) from error
        if isinstance(game, VectorGame) and picture is not None:
            picture = picture[0]
        if not isinstance(picture, np.ndarray) or picture.shape[2:] not in ((3,), (4,)):
            raise GameError(
                f"{self._name} draws no pictures. It must take render_mode='rgb_array', and then "
                "return an array of height x width x 3 from render()."
            )
        return np.array(picture[..., :3], np.uint8, order="C")

    def close(self) -> None:
        self._actions = None
        while self._envs:
            try:
                getattr(self._envs.pop(), "close", lambda: None)()
            except Exception as error:
                logger.warning("%s", fault(self._name, "closing", error))

    def _game_of(self, env: Any) -> GameCopy:
        try:
            return kind_of(self._name, env)(env, self.registry, self._options)
        except TiltyardError:
            raise
        except Exception as error:
            raise fault(self._name, "giving its spaces", error) from error

    def _start(self) -> None:
        for env_id, game in self._games.items():
            # A vector environment gives its members successive seeds.
            seed = (self._seed + env_id) * (game.agents if isinstance(game, VectorGame) else 1)
            game.reset(None if self._has_started else seed)
        if not self._has_started and self._id == 0:
            self._warn_of_open_bounds()
        self._has_started, self._restarts = True, False

    def _options(self) -> dict[str, Any] | None:
        return {
            name: self._parameters.draw(name, 1, 0.0, (-math.inf, math.inf)).item()
            for name in self._parameter_names
        } or None

    def _warn_of_open_bounds(self) -> None:
        for key, behavior in self.registry.behaviors.items():
            if not behavior.action_codec.is_bounded:
                logger.warning(
                    "%r has actions without bounds. They are kept within a range %g wide, around "
                    "zero or from their one bound. For another range, give the Box finite bounds.",
                    key.name,
                    OPEN_RANGE,
                )


def kind_of(name: str, env: Any) -> type[GymGame | VectorGame | ParallelGame | TurnGame]:
    if isinstance(env, gymnasium.Env):
        return GymGame
    if isinstance(env, gymnasium.vector.VectorEnv):
        return VectorGame
    import pettingzoo

    if isinstance(env, pettingzoo.ParallelEnv):
        return ParallelGame
    if isinstance(env, pettingzoo.AECEnv):
        return TurnGame
    raise GameError(
        f"{name} returned a {type(env).__module__}.{type(env).__qualname__}. It must return a "
        "gymnasium.Env, a gymnasium.vector.VectorEnv, a pettingzoo.ParallelEnv or a "
        "pettingzoo.AECEnv."
    )
