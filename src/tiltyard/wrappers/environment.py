"""One game, stepped by the caller."""

import secrets
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any, Self

from tiltyard.envs.opening import open_pool
from tiltyard.envs.pool import EnvPool, idle_actions
from tiltyard.errors import GameError
from tiltyard.settings.game import EnvArgs, as_words
from tiltyard.settings.parameters import Sampler
from tiltyard.specs import BehaviorKey, BehaviorSpec
from tiltyard.steps import Actions, EnvStep
from tiltyard.unity.channels import SideChannel
from tiltyard.unity.standard_channels import EnvironmentParametersChannel
from tiltyard.unity.switchboard import Switchboard
from tiltyard.wrappers.actions import StepError, checked_actions
from tiltyard.wrappers.options import read_options
from tiltyard.wrappers.records import BehaviorStep, name_of, split

Game = str | PathLike[str] | None  # as for --env; None is the Editor

_POLL_SECONDS = 0.5  # Windows notices Ctrl-C only between waits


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
        Switchboard(side_channels)  # a wrong list is refused now, not when the game connects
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

    def reset(self, *, seed: int | None = None) -> dict[str, BehaviorStep]:
        """Start all episodes afresh. Unity takes a seed only as it starts, and ignores others."""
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

    def step(self, actions: Mapping[str, Any]) -> dict[str, BehaviorStep]:
        """Act, and run until the game next has a decision or an ending.

        Each behaviour's actions have a row for each of its decisions. They are one array, or with
        both kinds of action the pair (continuous, discrete). A behaviour that is left out idles.
        """
        if not self._is_under_way:
            raise StepError("No episode is under way. Call reset() before step().")
        self._reply(self._checked(actions))
        if not self._receive():
            raise GameError(
                "The game stopped, and its episodes are lost. Call reset() to go on with a new "
                "player, or once you have pressed Play again."
            )
        return self._show()

    def close(self) -> None:
        """End the game. Another `reset` would start it again."""
        self._pool = self._waiting = None
        self._is_under_way = False
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> None:
        is_unity, channels = self._settings.is_unity, self._channels
        log_dir = self._log_dir
        if log_dir is None and is_unity:
            folder = tempfile.TemporaryDirectory(prefix="tiltyard-", ignore_cleanup_errors=True)
            log_dir = self._resources.enter_context(folder)
        self._take_parameters()
        self._pool = open_pool(
            self._settings,
            self._engine,
            [0],
            self._seed,
            Path(log_dir or ""),
            self._parameters,
            side_channels=(lambda _: channels) if is_unity else None,
        )
        self._resources.callback(self._pool.close)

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

    def _show(self) -> dict[str, BehaviorStep]:
        assert self._waiting is not None
        steps = {}
        for key, step in sorted(self._waiting.steps.items()):  # a game lists them in any order
            name = name_of(key)
            self._specs[name], steps[name] = step.spec, split(step)
        self._is_under_way = True
        return steps
