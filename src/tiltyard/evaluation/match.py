"""A match between two models: who plays which team, and who has won."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tiltyard.envs.pool import EnvPool
from tiltyard.errors import GameError
from tiltyard.evaluation.episodes import FirstToStart
from tiltyard.evaluation.estimates import score_interval
from tiltyard.evaluation.game import Game
from tiltyard.evaluation.play import play
from tiltyard.evaluation.policy import Policy
from tiltyard.evaluation.policy_map import PolicyMap
from tiltyard.specs import BehaviorKey, BehaviorSpec, EnvStep

logger = logging.getLogger(__name__)

_WIN, _DRAW, _LOSS = 1, 0, -1
_TEAMS = 2
_ENOUGH_TO_TELL = 10  # wins without a loss on either side, or the other way round


class Side(NamedTuple):
    """The games that the model played as one team."""

    team: int
    behaviors: tuple[str, ...]
    wins: int
    draws: int
    losses: int


class MatchResult(NamedTuple):
    """Seen from the model, and summed over both `sides`."""

    wins: int
    draws: int
    losses: int
    sides: tuple[Side, ...]

    @property
    def games(self) -> int:
        return self.wins + self.draws + self.losses

    @property
    def score(self) -> float:
        """The share of the points, where a draw is half a win. Equals get 0.5."""
        return (self.wins + self.draws / 2) / self.games

    @property
    def interval(self) -> tuple[float, float]:
        return score_interval(self.wins, self.draws, self.losses)


def play_match(
    model: Path,
    opponent: Path,
    flags: Mapping[str, Any],  # of the game and the engine, as `load_settings` takes them
    games: int,
    deterministic: bool = False,
    encoders: Sequence[str] = (),
    *,
    pool: EnvPool | None = None,
) -> MatchResult:
    """Play half of `games`, rounded up, as each team of a game that has two. Rank by `score`.

    Both paths are a run folder, a checkpoint or an ONNX file. Where the teams have different
    behaviours, each path needs a model for all of them, as a run has. The game gets the
    environment parameters of `model`'s run.

    As for the ELO, the sign of a game's last reward tells the result, and a group plays one game,
    which ends with its last member. A game that a step limit cuts short is a draw.

    An open `pool`, which must be owed no reply, plays in place of the game that `flags` name. It is
    reset for each half, keeps its environment parameters, and is left open and owed no reply.
    """
    with Game(model, flags, pool) as game:
        return play_both_sides(game, model, opponent, games, deterministic, encoders)


def play_both_sides(
    game: Game,
    model: Path,
    opponent: Path,
    games: int,
    deterministic: bool,
    encoders: Sequence[str],
) -> MatchResult:
    acting, selecting = game.generators()
    lineup = _Lineup(*(PolicyMap(p, deterministic, acting, encoders) for p in (model, opponent)))
    sides, results = [], Counter[int]()
    for place in range(_TEAMS):
        lineup.place = place
        tally = _GameTally(lineup, (games + 1) // _TEAMS, selecting)
        with game.start() as pool:
            play(pool, lineup.policy_for, tally)
        sides.append(tally.side())
        results += tally.results_of_both
    fewer, more = sorted((results[_WIN], results[_LOSS]))
    if not fewer and more >= _ENOUGH_TO_TELL:
        logger.warning(
            "No game of either team ended with a %s reward, so these results mislead. The last "
            "reward must be above 0 for the winner, and below 0 for the loser.",
            "negative" if results[_WIN] else "positive",
        )
    return MatchResult(
        sum(side.wins for side in sides),
        sum(side.draws for side in sides),
        sum(side.losses for side in sides),
        tuple(sorted(sides)),
    )


class _Lineup:
    """The model plays the team at `place`, in the order in which the game first showed them."""

    def __init__(self, model: PolicyMap, opponent: PolicyMap) -> None:
        self._model, self._opponent = model, opponent
        self.place = 0
        self.teams: dict[int, set[str]] = {}  # with their behaviours

    @property
    def team(self) -> int | None:
        """The model's, once it has appeared."""
        return list(self.teams)[self.place] if self.place < len(self.teams) else None

    def policy_for(self, key: BehaviorKey, spec: BehaviorSpec) -> Policy:
        self.teams.setdefault(key.team, set()).add(key.name)
        if len(self.teams) > _TEAMS:
            self.require_two_teams()
        # Both, so that one that cannot change sides is refused before the first half.
        own, other = self._model.policy_for(key, spec), self._opponent.policy_for(key, spec)
        return own if key.team == self.team else other

    def require_two_teams(self) -> None:
        if len(self.teams) != _TEAMS:
            raise GameError(
                "A match needs two teams, but the game's agents have the Team Id "
                f"{' or '.join(map(str, sorted(self.teams)))}. Give each side one Team Id in its "
                "Behavior Parameters, or judge each model by its return."
            )


@dataclass(slots=True, eq=False)
class _Game:
    """As one team's group sees it, or one agent that has no group."""

    team: int
    players: int = 0  # that are still in it
    result: int = _DRAW


class _GameTally:
    """A `Tally` of the games of the model's team."""

    def __init__(self, lineup: _Lineup, wanted: int, random: np.random.Generator) -> None:
        self._lineup = lineup
        self._counted = FirstToStart[_Game](wanted, random)
        # By environment. Groups go by team and id, since one may hold several behaviours.
        self._agents: dict[int, dict[tuple[BehaviorKey, int], _Game]] = defaultdict(dict)
        self._groups: dict[int, dict[tuple[int, int], _Game]] = defaultdict(dict)
        self.results_of_both: Counter[int] = Counter()

    @property
    def is_complete(self) -> bool:
        return self._counted.is_complete

    @property
    def finished(self) -> int:
        return len(self._counted.finished)

    def follow(self, messages: Sequence[EnvStep]) -> None:
        begun = []
        for message in messages:
            self._end_games(message)
            begun += self._begin_games(message)
        self._counted.admit([game for game in begun if game.team == self._lineup.team])

    def void(self, env_id: int) -> int:
        self._groups.pop(env_id, None)
        return self._counted.drop(self._agents.pop(env_id, {}).values())

    def shortfall(self) -> str:
        return f"games: {self._counted}"

    def side(self) -> Side:
        self._lineup.require_two_teams()
        team = self._counted.finished[0].team
        results = Counter(game.result for game in self._counted.finished)
        behaviors = tuple(sorted(self._lineup.teams[team]))
        return Side(team, behaviors, results[_WIN], results[_DRAW], results[_LOSS])

    def _end_games(self, message: EnvStep) -> None:
        last_rewards: dict[_Game, float] = defaultdict(float)
        for key, step in message.steps.items():
            for row, agent in enumerate(step.agent_ids[: step.endings].tolist()):
                if game := self._agents[message.env_id].pop((key, agent), None):
                    game.players -= 1
                    reward = float(step.rewards[row] + step.group_rewards[row])
                    last_rewards[game] += 0.0 if step.interrupted[row] else reward
        for game, reward in last_rewards.items():
            if not game.players:
                game.result = int(np.sign(reward))
                self.results_of_both[game.result] += 1
                self._counted.finish(game)

    def _begin_games(self, message: EnvStep) -> list[_Game]:
        agents, groups, begun = self._agents[message.env_id], self._groups[message.env_id], []
        for key, step in message.steps.items():
            deciding = (ids[step.endings :].tolist() for ids in (step.agent_ids, step.group_ids))
            for agent, group in zip(*deciding, strict=True):
                if (key, agent) not in agents:
                    game = groups.get((key.team, group)) if group else None
                    if not (game and game.players):
                        game = groups[key.team, group] = _Game(key.team)
                        begun.append(game)
                    game.players += 1
                    agents[key, agent] = game
        return begun
