"""One game, stepped by the caller: the records that it returns, and the actions that it takes."""

import secrets
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tiltyard.envs.pool import EnvPool, idle_actions, open_pool
from tiltyard.errors import GameError, SettingsError, TiltyardError
from tiltyard.settings.arguments import naming_arguments
from tiltyard.settings.game import EngineSettings, EnvArgs, EnvSettings, as_words
from tiltyard.settings.load import load_settings
from tiltyard.settings.parameters import Sampler
from tiltyard.settings.validation import require_known
from tiltyard.specs import Actions, ActionSpec, Array, BehaviorKey, BehaviorSpec, EnvStep, Step
from tiltyard.unity.side_channels import (
    EnvironmentParametersChannel,
    SideChannel,
    SideChannelManager,
)

_NOT_OPTIONS = ("env_path", "num_envs", "num_collectors", "no_graphics_monitor")
_KEYS = [
    key
    for key in (*EnvSettings.model_fields, *EngineSettings.model_fields)
    if key not in _NOT_OPTIONS
]
_POLL_SECONDS = 0.5  # Windows notices Ctrl-C only between waits

Game = str | PathLike[str] | None  # as for --env; None is the Editor


@dataclass(slots=True)
class _Records:
    agent_ids: Array  # [N] int32
    observations: tuple[Array, ...]  # [N, *shape] for each sensor
    rewards: Array  # [N] float32, earned since the agent's previous record
    group_ids: Array  # [N] int32, 0 for no group
    group_rewards: Array  # [N] float32

    def __len__(self) -> int:
        return len(self.agent_ids)


@dataclass(slots=True)
class Decisions(_Records):
    """The agents that wait for an action."""

    allowed: Array  # [N, choices] bool: all branches side by side, True where it may be taken


@dataclass(slots=True)
class Endings(_Records):
    """The agents whose episodes have ended. They may be among the decisions too, in new ones."""

    truncated: Array  # [N] bool: cut short by a step limit


class BehaviorStep(NamedTuple):
    decisions: Decisions
    endings: Endings


class StepError(TiltyardError, ValueError):
    """`step` was given wrong actions, or was called at the wrong time. The game has not moved."""


class Environment:
    """A build, the Editor or a built-in scene. The first `reset` starts it.

    `settings` are keys of `env_settings` and `engine_settings`, such as `no_graphics=True`.
    Without `log_dir`, the player's logs last until `close`.
    """

    def __init__(
        self,
        env: Game = None,
        *,
        env_args: EnvArgs = (),
        side_channels: Sequence[SideChannel] = (),
        seed: int | None = None,
        log_dir: str | PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        seed = None if seed is None else int(seed)  # it may be numpy's
        options = {"env_args": as_words(env_args), "seed": seed, **settings}
        self._settings, self._engine = read_options(env, options)
        self._seed = self._settings.seed if self._settings.seed >= 0 else secrets.randbelow(2**31)
        SideChannelManager(side_channels)  # a wrong list is refused now, not when the game connects
        self._channels = list(side_channels)
        self._log_dir = log_dir
        self._specs: dict[str, BehaviorSpec] = {}
        self._parameters: dict[str, Sampler] = {}
        self._pool: EnvPool | None = None
        self._waiting: EnvStep | None = None  # the message that the game wants a reply to
        self._is_under_way = False  # the caller has seen that message
        self._resources = ExitStack()
        weakref.finalize(self, self._resources.close)

    @property
    def specs(self) -> dict[str, BehaviorSpec]:
        """The behaviours so far. Unity describes each with its first agent's first step."""
        return dict(self._specs)

    @naming_arguments
    def reset(self, *, seed: int | None = None) -> dict[str, BehaviorStep]:
        """Start all episodes afresh. Unity takes a seed only as it starts, and ignores others."""
        return _by_name(self._restart(seed))

    @naming_arguments
    def step(self, actions: Mapping[str, Any]) -> dict[str, BehaviorStep]:
        """Act, and run until the game next has a decision or an ending.

        Each behaviour's actions have a row for each of its decisions. They are one array, or with
        both kinds of action the pair (continuous, discrete). A behaviour that is left out idles.
        """
        return _by_name(self._advance(actions))

    def close(self) -> None:
        """End the game. Another `reset` would start it again."""
        self._pool = self._waiting = None
        self._is_under_way = False
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _restart(self, seed: int | None) -> Mapping[BehaviorKey, Step]:
        if seed is not None and not (self._pool and self._settings.is_unity):
            self.close()
            self._seed = int(seed) % 2**31
        self._is_under_way = False
        if self._pool is None:
            self._open()
        else:
            self._await_message()  # a new player may be on its way, or a step was interrupted
            self._pool.reset()
            self._reply({})
        self._await_message()
        return self._show()

    def _advance(self, actions: Mapping[str, Any]) -> Mapping[BehaviorKey, Step]:
        if not self._is_under_way:
            raise StepError("No episode is under way. Call reset() before step().")
        self._reply(self._checked(actions))
        if not self._receive():
            raise GameError(
                "The game stopped, and its episodes are lost. Call reset() to go on with a new "
                "player, or once you have pressed Play again."
            )
        return self._show()

    def _open(self) -> None:
        log_dir = self._log_dir
        if log_dir is None and self._settings.is_unity:
            folder = tempfile.TemporaryDirectory(prefix="tiltyard-", ignore_cleanup_errors=True)
            log_dir = self._resources.enter_context(folder)
        self._take_parameters()
        self._pool = self._make_pool(Path(log_dir or ""))
        self._resources.callback(self._pool.close)

    def _make_pool(self, log_dir: Path) -> EnvPool:
        channels = self._channels
        return open_pool(
            self._settings,
            self._engine,
            [0],
            self._seed,
            log_dir,
            self._parameters,
            side_channels=(lambda _: channels) if self._settings.is_unity else None,
        )

    def _take_parameters(self) -> dict[str, Sampler]:
        """Other games than Unity's have no side channels, but they do take parameters."""
        changes: dict[str, Sampler] = {}
        if not self._settings.is_unity:
            for channel in self._channels:
                if isinstance(channel, EnvironmentParametersChannel):
                    changes |= channel._take_samplers()
                channel.message_queue.clear()
            self._parameters |= changes
        return changes

    def _checked(self, actions: Mapping[str, Any]) -> dict[str, Actions]:
        assert self._waiting is not None
        if not isinstance(actions, Mapping):
            raise StepError(f"Give the actions in a dict, by behaviour: {list(self._specs)}.")
        rows = {name_of(key): step.decisions for key, step in self._waiting.steps.items()}
        checked = {}
        for name, given in actions.items():
            if name not in self._specs:
                raise StepError(f"The game has no behaviour {name!r}. It has {list(self._specs)}.")
            each = checked_actions(name, self._specs[name].actions, rows.get(name, 0), given)
            if not self._settings.is_unity:  # a Unity game decides for itself whether to clip
                each = Actions(each.continuous.clip(-1, 1), each.discrete)
            checked[name] = each
        return checked

    def _reply(self, actions: Mapping[str, Actions]) -> None:
        pool, message = self._pool, self._waiting
        assert pool and message  # noqa: PT018
        if self._channels and (changes := self._take_parameters()):
            pool.set_parameters(changes)
        reply: dict[BehaviorKey, Actions] = {
            key: actions.get(name_of(key)) or idle_actions(step)
            for key, step in message.steps.items()
            if step.decisions
        }
        self._waiting, self._is_under_way = None, False
        try:
            pool.reply(message.env_id, reply)
        except GameError:
            self.close()
            raise

    def _receive(self) -> bool:
        """Wait for news. Says whether it is a step of the same episodes."""
        assert self._pool is not None
        try:
            while not (messages := self._pool.receive(_POLL_SECONDS)):
                pass
        except GameError:
            self.close()
            raise
        if isinstance(messages[-1], EnvStep):  # nothing can follow one that awaits its reply
            self._waiting = messages[-1]
        return isinstance(messages[0], EnvStep)

    def _await_message(self) -> None:
        while self._waiting is None:
            self._receive()

    def _show(self) -> Mapping[BehaviorKey, Step]:
        assert self._waiting is not None
        steps = self._waiting.steps
        for key in sorted(steps):  # a game lists them in any order
            self._specs[name_of(key)] = steps[key].spec
        self._is_under_way = True
        return steps


def _by_name(steps: Mapping[BehaviorKey, Step]) -> dict[str, BehaviorStep]:
    return {name_of(key): split(steps[key]) for key in sorted(steps)}


@naming_arguments
def read_options(env: object, options: Mapping[str, Any]) -> tuple[EnvSettings, EngineSettings]:
    """The keys are those of `env_settings` and `engine_settings`. None is the default."""
    for key in options:
        listed = f"Its settings are {', '.join(_KEYS)}."
        require_known(key, _KEYS, "An environment has no setting", listed, cutoff=0.8)
    given = {key: value for key, value in {**options, "env_path": env}.items() if value is not None}
    # The caller hears of each crash, and so sets the pace of restarts.
    settings = load_settings({}, {"restarts_rate_limit_n": -1, **given})
    if settings.env_settings.environments > 1:
        raise SettingsError(
            "An environment has one player. Give either a build or attach=1, and make an "
            "environment for each further player."
        )
    return settings.env_settings, settings.engine_settings


def split(step: Step) -> BehaviorStep:
    return BehaviorStep(
        Decisions(*_rows(step, slice(step.endings, None)), step.allowed),
        Endings(*_rows(step, slice(step.endings)), step.interrupted),
    )


def _rows(step: Step, rows: slice) -> tuple[Array, tuple[Array, ...], Array, Array, Array]:
    return (
        step.agent_ids[rows],
        tuple([sensor[rows] for sensor in step.observations]),
        step.rewards[rows],
        step.group_ids[rows],
        step.group_rewards[rows],
    )


def name_of(key: BehaviorKey) -> str:
    return f"{key.name}?team={key.team}" if key.team else key.name


def checked_actions(behavior: str, spec: ActionSpec, rows: int, given: Any) -> Actions:
    """`given` is one array, or for a behaviour with both kinds, (continuous, discrete)."""
    if hasattr(given, "continuous"):
        continuous, discrete = given.continuous, given.discrete
    elif spec.continuous and spec.branches:
        continuous, discrete = both_kinds(behavior, given)
    else:
        continuous = discrete = given

    continuous = _table(behavior, "continuous", continuous, (rows, spec.continuous))
    if spec.continuous and not np.isfinite(continuous).all():
        wrong = continuous[~np.isfinite(continuous)][0]
        raise StepError(f"A continuous action for {behavior!r} is {wrong}. Give finite numbers.")
    discrete = _table(behavior, "discrete", discrete, (rows, len(spec.branches)))
    if spec.branches:
        is_choice = (discrete >= 0) & (discrete < spec.branches) & (discrete == discrete.round())
        if not is_choice.all():
            row, branch = np.argwhere(~is_choice)[0]
            raise StepError(
                f"The action for branch {branch} of {behavior!r} is {discrete[row, branch]:g}. "
                f"Give a whole number from 0 to {spec.branches[branch] - 1}."
            )
    return Actions(continuous, discrete.astype(np.int32))


def both_kinds(behavior: str, given: Any) -> tuple[Any, Any]:
    if not isinstance(given, tuple | list) or len(given) != 2:
        raise StepError(
            f"{behavior!r} has both kinds of action, so give a pair: (continuous, discrete)."
        )
    return given[0], given[1]


def _table(behavior: str, kind: str, given: Any, shape: tuple[int, int]) -> Array:
    rows, columns = shape
    if not columns:
        return np.empty(shape, np.float32)
    try:
        # Indices stay exact in doubles, even those of flattened branches.
        table = np.asarray(given, np.float32 if kind == "continuous" else np.float64)
    except (TypeError, ValueError) as problem:
        raise StepError(f"The {kind} actions for {behavior!r} are no array: {problem}") from None
    if table.shape == shape:
        return table
    if table.shape == (rows,) and (columns == 1 or not rows):
        return table.reshape(shape)
    raise StepError(
        f"The {kind} actions for {behavior!r} have the shape {table.shape}. Give {shape}: "
        f"a row of {columns} for each agent."
    )
