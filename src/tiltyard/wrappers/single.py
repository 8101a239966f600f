"""One agent as a Gymnasium environment."""

from collections.abc import Sequence
from typing import Any

import gymnasium
from gymnasium.envs.registration import EnvSpec

from tiltyard.errors import GameError
from tiltyard.settings.game import EnvArgs, as_words
from tiltyard.specs import Array
from tiltyard.unity.channels import SideChannel
from tiltyard.wrappers.actions import StepError
from tiltyard.wrappers.choosing import first_decisions
from tiltyard.wrappers.environment import Environment, Game
from tiltyard.wrappers.options import read_options
from tiltyard.wrappers.records import BehaviorStep
from tiltyard.wrappers.seats import Seats
from tiltyard.wrappers.spaces import Controls, Observer


def gymnasium_env(
    env: Game = None,
    *,
    env_args: EnvArgs = (),
    side_channels: Sequence[SideChannel] = (),
    seed: int | None = None,
    behavior: str | None = None,
    flatten_branched: bool = False,
    **settings: Any,
) -> "AgentEnv":
    """Start a game that has one agent, or one agent of `behavior`.

    `flatten_branched` turns several discrete branches into one Discrete of all their combinations.
    The other arguments are those of `Environment`.
    """
    kind, _ = read_options(env, {"env_args": as_words(env_args)})
    if kind.scene is not None:
        env_args = ("agents=1", *(kind.env_args or ()))
    options = {"env_args": env_args, "side_channels": side_channels, "seed": seed, **settings}
    game = Environment(env, **options)
    try:
        wrapped = AgentEnv(game, behavior, flatten_branched)
    except BaseException:
        game.close()
        raise
    wrapped.spec = EnvSpec(
        "tiltyard/Game-v0",
        f"{__name__}:gymnasium_env",
        nondeterministic=kind.is_unity,  # it takes a seed only as it starts
        kwargs={"env": env, "behavior": behavior, "flatten_branched": flatten_branched, **options},
    )
    return wrapped


class AgentEnv(gymnasium.Env[Any, Any]):
    """A step lasts until the agent's next decision, or the end of its episode."""

    def __init__(self, game: Environment, behavior: str | None, flatten_branched: bool) -> None:
        self._game = game
        self._behavior, first = first_decisions(game, behavior)
        self._behavior_spec = spec = game.specs[self._behavior]
        self._observer = Observer(spec.observations)
        self._controls = Controls(self._behavior, spec.actions, flatten_branched)
        self.observation_space, self.action_space = self._observer.space, self._controls.space
        self._seats = Seats(spec)
        self._take(first)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        _, first = first_decisions(self._game, self._behavior, seed)
        self._seats = Seats(self._behavior_spec)
        self._take(first)
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        seats, controls = self._seats, self._controls
        if seats.endings:
            raise StepError("The episode has ended. Call reset() before step().")
        actions = controls.actions(controls.batch([action]), seats.allowed)
        seats.clear()
        self._take(self._game.step({self._behavior: actions}).get(self._behavior))
        while not (seats.deciding or seats.endings):
            self._take(self._game.step({}).get(self._behavior))
        return self._observation(), float(seats.rewards[0]), *seats.outcome_of(0), self._info()

    def action_masks(self) -> Array:
        """What may be chosen now, as sb3-contrib's MaskablePPO asks for it."""
        return self._controls.flat_mask(self._seats.allowed[0])

    def close(self) -> None:
        self._game.close()

    def _take(self, step: BehaviorStep | None) -> None:
        self._seats.take(step)
        if len(self._seats) > 1:
            raise GameError(
                f"The game has {len(self._seats)} agents of the behaviour {self._behavior!r}, but "
                "gymnasium_env is for one. Use gymnasium_vector_env or pettingzoo_env."
            )

    def _observation(self) -> Any:
        return self._observer.observation(self._seats.observations_of(0))

    def _info(self) -> dict[str, Any]:
        group_reward = float(self._seats.group_rewards[0])
        return {"group_reward": group_reward, **self._controls.mask_info(self._seats.allowed[0])}
