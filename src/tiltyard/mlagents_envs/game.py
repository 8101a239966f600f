"""An `Environment` that does nothing unasked, as scripts for `mlagents_envs` expect."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiltyard.envs.pool import EnvPool
from tiltyard.specs import Actions, BehaviorKey, Step
from tiltyard.unity.messages import GameVersions
from tiltyard.unity.pool import UnityPool
from tiltyard.wrappers.environment import Environment


class ManualGame(Environment):
    """It connects before its first episode, and a game that is lost is not started again."""

    has_begun = False

    @property
    def is_lost(self) -> bool:
        return self._pool is None and (self.has_begun or self._settings.is_unity)

    def connect(self, log: Path | None) -> GameVersions | None:
        """Start the game and wait for it. Only Unity has versions, and writes a log."""
        if not self._settings.is_unity:
            return None  # a scene opens with the first reset, to take the parameters set by then
        arguments = self._settings.env_args or ()
        if log and "-logfile" not in map(str.lower, arguments):
            arguments = ("-logFile", str(log.absolute()), *arguments)
            self._settings = self._settings.model_copy(update={"env_args": arguments})
        try:
            self._open()
            assert isinstance(self._pool, UnityPool)
            return self._pool.await_connection()
        except BaseException:
            self.close()
            raise

    def restart(self) -> Mapping[BehaviorKey, Step]:
        if self.has_begun or not isinstance(self._pool, UnityPool):
            steps = self._restart(None)
        else:
            self._pool.release()
            self._await_message()
            steps = self._show()
        self.has_begun = True
        return steps

    def advance(self, actions: Mapping[str, Actions]) -> Mapping[BehaviorKey, Step]:
        """The shapes must be right, and no behaviour with decisions may be left out."""
        return self._advance(actions)

    def _make_pool(self, log_dir: Path) -> EnvPool:
        if not self._settings.is_unity:
            return super()._make_pool(log_dir)
        channels = self._channels
        return UnityPool(
            self._settings,
            self._engine,
            [0],
            self._seed,
            log_dir,
            {},
            side_channels=lambda _: channels,
            is_manual=True,
        )

    def _checked(self, actions: Mapping[str, Any]) -> dict[str, Actions]:
        # Some games give a meaning to values outside their branches.
        return dict(actions) if self._settings.is_unity else super()._checked(actions)
