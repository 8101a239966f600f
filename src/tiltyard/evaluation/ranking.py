"""Ranking the models that one run has saved."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from tiltyard.checkpoints import layout
from tiltyard.errors import CheckpointError, SettingsError
from tiltyard.evaluation.episodes import EvaluationResult
from tiltyard.evaluation.evaluator import measure
from tiltyard.evaluation.game import Game
from tiltyard.evaluation.match import MatchResult, play_both_sides
from tiltyard.evaluation.models import Candidate, candidates_of, find_models, models_of_run
from tiltyard.evaluation.runs import saved_settings

logger = logging.getLogger(__name__)


class Entry(NamedTuple):
    candidate: Candidate
    result: EvaluationResult | MatchResult

    @property
    def value(self) -> float:
        """What it is ranked by: its score in the match, or its return with the group's."""
        result = self.result
        return result.score if isinstance(result, MatchResult) else result.total_return.mean

    @property
    def interval(self) -> tuple[float, float] | None:
        result = self.result
        return result.interval if isinstance(result, MatchResult) else result.total_return.interval


class Ranking(NamedTuple):
    entries: list[Entry]  # the best first
    opponent: Path | None

    @property
    def rivals(self) -> list[Entry]:
        """Those that may be as good as the first: their intervals overlap."""
        first, *others = self.entries
        return [
            other
            for other in others
            if not (first.interval and other.interval) or other.interval[1] >= first.interval[0]
        ]


def rank_models(
    run: Path,
    flags: Mapping[str, Any],  # of the game and the engine, as `load_settings` takes them
    episodes: int,
    deterministic: bool = False,
    encoders: Sequence[str] = (),
    opponent: Path | None = None,
) -> dict[str, Ranking]:
    """By behaviour. The run's latest models play the other behaviours.

    With an `opponent`, each model plays a match. Under self-play the default is the run itself.
    """
    behaviors = models_of_run(run) if run.is_dir() else {}
    if not behaviors:
        raise CheckpointError(
            f"--all needs the folder of one run that has saved, such as results/RUN_ID, and {run} "
            "is none."
        )
    if opponent:
        find_models(opponent)  # or its absence would be reported for each model
    rankings = {}
    with Game(run, flags) as game:
        if not game.repeats:
            logger.info("This game is only reset for each model, so their episodes differ.")
        for name in behaviors:
            candidates = candidates_of(run, name)
            rival = opponent or (run if _has_self_play(run, name) else None)
            judge = partial(_judge, game, name, rival, episodes, deterministic, encoders)
            entries = []
            for number, candidate in enumerate(candidates, 1):
                logger.info("Judging %s (%d of %d).", candidate.file, number, len(candidates))
                try:
                    if result := judge(candidate.file):
                        entries.append(Entry(candidate, result))
                except CheckpointError as error:
                    logger.warning("%s It is left out.", error)
            if entries:
                entries.sort(key=lambda entry: -entry.value)
                rankings[unquote(name)] = Ranking(entries, rival)
    if not rankings:
        raise CheckpointError(f"No model of {run} could be judged. The warnings above tell why.")
    return rankings


def _judge(
    game: Game,
    behavior: str,
    opponent: Path | None,
    episodes: int,
    deterministic: bool,
    encoders: Sequence[str],
    model: Path,
) -> EvaluationResult | MatchResult | None:
    if opponent:
        return play_both_sides(game, model, opponent, episodes, deterministic, encoders)
    results = measure(game, model, episodes, deterministic, None, encoders)
    own = {layout.file_name(name): each for name, each in results.items() if each.model == model}
    return own.get(behavior) or next(iter(own.values()), None)


def _has_self_play(run: Path, behavior: str) -> bool:
    with suppress(SettingsError):
        return saved_settings(run).for_behavior(unquote(behavior)).self_play is not None
    return False
