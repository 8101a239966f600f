"""One behaviour's step count, recent returns and summaries."""

import logging
from collections import deque
from statistics import fmean

import numpy as np

from tiltyard.curriculum import Curriculum
from tiltyard.experience.rollout import CUT, TRAJECTORY, Rollout
from tiltyard.metrics import tags
from tiltyard.metrics.reporter import Reporter
from tiltyard.metrics.statistics import Statistics
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.specs import Aggregation, Array

logger = logging.getLogger(__name__)

_WINDOW = 100  # episodes
ENOUGH_TO_JUDGE = 20
_ENDED_FOR_EACH_OPEN = 10  # then the open episodes can move a mean but little


class RecentReturns:
    """Those of the latest episodes that began in `period` or later.

    After a start, the short episodes end first, and are mostly failures or mostly successes. So
    episodes are held back until the long ones have had the time to end too.
    """

    def __init__(self, period: int) -> None:
        self.period = period
        self.totals: deque[float] = deque(maxlen=_WINDOW)  # own and group rewards
        self.count = 0  # of all that have passed through `totals`
        self._own: deque[float] = deque(maxlen=_WINDOW)  # held back or not
        self._held: Array | None = np.zeros(0, TRAJECTORY)

    def add(self, episodes: Array, agents: int, longest_open: int) -> Array:
        """Return the episodes that count from now on, which may include earlier ones."""
        episodes = episodes[episodes["period"] >= self.period]
        self._own.extend(episodes["episode_reward"].tolist())
        if self._held is not None:
            self._held = episodes = np.concatenate([self._held, episodes])
            is_outlasted = episodes["episode_steps"].max(initial=0) <= longest_open
            if is_outlasted and len(episodes) < _ENDED_FOR_EACH_OPEN * agents:
                return episodes[:0]
            # The long ones came last, and must not be all that a window keeps.
            episodes, self._held = np.random.default_rng(0).permutation(episodes), None
        self.totals.extend((episodes["episode_reward"] + episodes["episode_group_reward"]).tolist())
        self.count += len(episodes)
        return episodes

    @property
    def is_holding_back(self) -> bool:
        return self._held is not None

    @property
    def mean_reward(self) -> float | None:
        return fmean(self._own) if self._own else None

    @property
    def score(self) -> float | None:
        """None while a few lucky episodes could pass for the best model."""
        return fmean(self.totals) if len(self.totals) >= ENOUGH_TO_JUDGE else None

    def has_reached(self, reward: float) -> bool:
        return len(self.totals) == _WINDOW and fmean(self.totals) >= reward


def next_multiple(step: int, interval: int) -> int:
    return (step // interval + 1) * interval


class EpisodeStats:
    def __init__(
        self,
        name: str,
        settings: BehaviorSettings,
        step: int,
        statistics: Statistics,
        reporter: Reporter,
        curriculum: Curriculum,
        is_pretrained: bool,
    ) -> None:
        self.step = step
        self.summaries = 0
        self.statistics = statistics
        self.next_summary = next_multiple(step, settings.summary_freq)
        self._name = name
        self._settings = settings
        self._reporter = reporter
        self._curriculum = curriculum
        self._renamed: set[str] = set()
        # Its first summary would otherwise show only the episodes that fail early.
        self._summaries_wait = is_pretrained
        self.returns = RecentReturns(period=0)
        self.agents = self.longest_open_episode = 0  # over all collectors

    def count(self, rollout: Rollout, training: bool) -> None:
        """A summary follows the very trajectory that reaches its step, as in ML-Agents."""
        trajectories = rollout.trajectories
        end = self.step + rollout.steps
        while self.next_summary <= end:
            reached = self.step + np.cumsum(trajectories["steps"])
            last = int(np.searchsorted(reached, self.next_summary))
            self._tally(trajectories[: last + 1])
            trajectories, self.step = trajectories[last + 1 :], int(reached[last])
            self._summarize(training)
        self._tally(trajectories)
        self.step = end
        self._reporter.show_progress(self._name, end, self.returns.mean_reward)

    def add_from_game(self, tag: str, value: float, aggregation: Aggregation) -> None:
        if tags.is_ours(tag):
            if tag not in self._renamed:
                logger.warning(
                    "The game's statistic %r has one of our names, so it is shown as %r.",
                    tag,
                    f"Game/{tag}",
                )
                self._renamed.add(tag)
            tag = f"Game/{tag}"
        self.statistics.add(tag, value, aggregation)

    def count_lengths(self, trajectories: Array) -> None:
        lengths = trajectories["episode_steps"][trajectories["ending"] != CUT]
        self.statistics.add(tags.EPISODE_LENGTH, lengths - 1)  # as ML-Agents counts

    def _tally(self, trajectories: Array) -> None:
        episodes = trajectories[trajectories["ending"] != CUT]
        if not len(episodes):
            return
        counted = self.returns.add(episodes, self.agents, self.longest_open_episode)
        self._curriculum.record_returns(
            self._name, counted["episode_reward"], counted["episode_group_reward"]
        )
        if self._summaries_wait:
            episodes, self._summaries_wait = counted, self.returns.is_holding_back
        rewards, add = episodes["episode_reward"], self.statistics.add
        add(tags.CUMULATIVE_REWARD, rewards, Aggregation.HISTOGRAM)
        self.count_lengths(episodes)
        if self._settings.trainer.groups:
            returns = episodes["episode_group_reward"][~episodes["leaves_group"]]
            add(tags.GROUP_CUMULATIVE_REWARD, returns, Aggregation.HISTOGRAM)
        if extrinsic := self._settings.reward_signals.extrinsic:
            total = rewards + episodes["episode_group_reward"]
            add(tags.signal_reward("extrinsic"), total * extrinsic.strength)

    def _summarize(self, training: bool) -> None:
        for parameter, lesson in self._curriculum.lessons.items():
            self.statistics.add(tags.lesson_number(parameter), lesson, Aggregation.MOST_RECENT)
        self._reporter.show_progress(self._name, self.step, self.returns.mean_reward)
        holds_back = self._summaries_wait and self.returns.mean_reward is not None
        self._reporter.summarize(
            self._name, self.next_summary, self.statistics, training, holds_back
        )
        self.summaries += 1
        self.next_summary = next_multiple(self.step, self._settings.summary_freq)
