"""Measuring the returns of saved models."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from tiltyard.envs.pool import EnvPool
from tiltyard.errors import SettingsError
from tiltyard.evaluation.episodes import EpisodeTally, EvaluationResult
from tiltyard.evaluation.game import Game
from tiltyard.evaluation.play import play
from tiltyard.evaluation.policy_map import PolicyMap
from tiltyard.evaluation.video import Picture, recording
from tiltyard.specs import Array


def evaluate(
    model: Path,
    flags: Mapping[str, Any],  # of the game and the engine, as `load_settings` takes them
    episodes: int,
    deterministic: bool = False,
    video: Path | None = None,
    encoders: Sequence[str] = (),
    *,
    pool: EnvPool | None = None,
) -> dict[str, EvaluationResult]:
    """Play `episodes` of each behaviour, and return the results by its name.

    An open `pool`, which must be owed no reply, plays in place of the game that `flags` name. It is
    reset first, keeps its environment parameters, and is left open and owed no reply.
    """
    with Game(model, flags, pool) as game:
        return measure(game, model, episodes, deterministic, video, encoders)


def measure(
    game: Game,
    model: Path,
    episodes: int,
    deterministic: bool,
    video: Path | None,
    encoders: Sequence[str],
) -> dict[str, EvaluationResult]:
    if video and game.env.is_unity:
        raise SettingsError(
            "--video records built-in scenes, Gymnasium and PettingZoo. To watch a Unity game, "
            "use --play."
        )
    acting, selecting = game.generators()
    policies = PolicyMap(model, deterministic, acting, encoders)
    tally = EpisodeTally(episodes, selecting)
    with ExitStack() as stack:
        add_frame = stack.enter_context(recording(video)) if video else None
        pool = stack.enter_context(game.start(render=video is not None))
        on_step = _frame_recorder(pool, add_frame) if add_frame else None
        play(pool, policies.policy_for, tally, on_step)
    policies.warn_of_unused()
    return tally.results(policies.files)


@runtime_checkable
class _Drawing(Protocol):
    def frame(self, env_id: int) -> Array: ...


def _frame_recorder(pool: object, add_frame: Callable[[Picture], None]) -> Callable[[int], None]:
    assert isinstance(pool, _Drawing)

    def record_the_first(env_id: int) -> None:
        if env_id == 0:
            add_frame(lambda: pool.frame(0))

    return record_the_first
