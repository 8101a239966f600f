"""Following agents through their episodes, choosing those that count, and scoring them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from tiltyard.evaluation.estimates import Estimate, estimate
from tiltyard.specs import BehaviorKey, EnvStep, Step

T = TypeVar("T")


class FirstToStart(Generic[T]):
    """The first N episodes to *start* count, and all of them are played out.

    Taking the first N to end would favour short ones. Whether an episode counts is settled before
    anything is known of it, so the rule holds when agents spawn, die and change their ids.
    """

    def __init__(self, wanted: int, random: np.random.Generator) -> None:
        self.finished: list[T] = []
        self._running: set[T] = set()
        self._wanted = wanted
        self._random = random

    @property
    def is_complete(self) -> bool:
        return len(self.finished) == self._wanted

    def admit(self, new: Sequence[T]) -> None:
        """The last places go by lot, lest they all go to the first team."""
        if places := self._wanted - len(self.finished) - len(self._running):
            self._running.update(new[i] for i in self._random.permutation(len(new))[:places])

    def finish(self, ended: T) -> None:
        if ended in self._running:
            self._running.remove(ended)
            self.finished.append(ended)

    def drop(self, lost: Iterable[T]) -> int:
        """Returns how many of them counted."""
        counted = self._running.intersection(lost)
        self._running -= counted
        return len(counted)

    def __str__(self) -> str:
        return f"{len(self.finished)} of {self._wanted} ended, {len(self._running)} under way"


@dataclass(slots=True, eq=False)
class Episode:
    group: tuple[int, int, int] | None  # environment, exchange and id, of mates that began together
    length: int = 0  # in decisions
    reward: float = 0.0
    group_reward: float = 0.0


class EvaluationResult(NamedTuple):
    model: Path
    episodes: int
    own_return: Estimate
    group_return: Estimate | None
    total_return: Estimate  # of both together
    mean_length: float
    opponents: tuple[Path, ...]  # the models that played other teams


class EpisodeTally:
    """A `Tally` of so many episodes for each behaviour."""

    def __init__(self, wanted: int, random: np.random.Generator) -> None:
        self._counted: dict[str, FirstToStart[Episode]] = defaultdict(
            lambda: FirstToStart(wanted, random)
        )
        # By environment, and then by agent.
        self._open: dict[int, dict[tuple[BehaviorKey, int], Episode]] = defaultdict(dict)
        self._players: set[BehaviorKey] = set()
        self._exchanges = 0

    @property
    def is_complete(self) -> bool:
        return bool(self._counted) and all(each.is_complete for each in self._counted.values())

    @property
    def finished(self) -> int:
        return sum(len(each.finished) for each in self._counted.values())

    def follow(self, messages: Sequence[EnvStep]) -> None:
        self._exchanges += 1
        begun: dict[str, list[Episode]] = defaultdict(list)
        for message in messages:
            for key, step in message.steps.items():
                self._players.add(key)
                begun[key.name] += self._follow(message.env_id, key, step)
        for name, episodes in begun.items():
            self._counted[name].admit(episodes)

    def void(self, env_id: int) -> int:
        lost = self._open.pop(env_id, {}).values()
        return sum(each.drop(lost) for each in self._counted.values())

    def shortfall(self) -> str:
        short = [f"{name}: {each}" for name, each in self._counted.items() if not each.is_complete]
        return "; ".join(short) or "no agent has asked for a decision"

    def results(self, models: Mapping[str, Path]) -> dict[str, EvaluationResult]:
        """`models` are those that played, by behaviour."""
        return {
            name: score(models[name], each.finished, self._opponents(name, models))
            for name, each in sorted(self._counted.items())
            if each.finished
        }

    def _follow(self, env_id: int, key: BehaviorKey, step: Step) -> Iterator[Episode]:
        """Yields the episodes that begin."""
        episodes = self._open[env_id]
        columns = step.agent_ids, step.rewards, step.group_rewards, step.group_ids
        records = zip(*(column.tolist() for column in columns), strict=True)
        for row, (agent, reward, group_reward, group_id) in enumerate(records):
            episode = episodes.get((key, agent))
            if episode:  # as in training, a reward before the first decision is nobody's
                episode.reward += reward
                episode.group_reward += group_reward
            if row >= step.endings:
                if not episode:
                    group = (env_id, self._exchanges, group_id) if group_id else None
                    episode = episodes[key, agent] = Episode(group)
                    yield episode
                episode.length += 1
            elif episode:
                self._counted[key.name].finish(episodes.pop((key, agent)))

    def _opponents(self, behavior: str, models: Mapping[str, Path]) -> tuple[Path, ...]:
        teams = {key.team for key in self._players if key.name == behavior}
        return tuple(sorted({models[key.name] for key in self._players if teams - {key.team}}))


def score(
    model: Path, episodes: Sequence[Episode], opponents: tuple[Path, ...]
) -> EvaluationResult:
    # Groupmates share their luck, so they are one sample between them.
    numbers: dict[object, int] = {}
    samples = np.array([numbers.setdefault(e.group or e, len(numbers)) for e in episodes])
    own, of_group, lengths = np.array([(e.reward, e.group_reward, e.length) for e in episodes]).T
    return EvaluationResult(
        model,
        len(episodes),
        estimate(own, samples),
        estimate(of_group, samples) if of_group.any() else None,
        estimate(own + of_group, samples),
        float(lengths.mean()),
        opponents,
    )
