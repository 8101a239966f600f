"""One behaviour's step count, episode statistics and summaries."""

from collections.abc import Callable, Mapping

import numpy as np

from tiltyard.experience.rollout import CUT, Rollout
from tiltyard.metrics import tags
from tiltyard.metrics.reporter import Reporter
from tiltyard.metrics.statistics import Statistics
from tiltyard.runtime.form import Form
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.settings.hyperparameters import TrainerType
from tiltyard.specs import Array
from tiltyard.steps import Aggregation


def next_multiple(step: int, interval: int) -> int:
    return (step // interval + 1) * interval


class Scorekeeper:
    def __init__(
        self,
        name: str,
        settings: BehaviorSettings,
        step: int,
        statistics: Statistics,
        reporter: Reporter,
        lessons: Callable[[], Mapping[str, int]],
    ) -> None:
        self.step = step
        self.summaries = 0
        self.statistics = statistics
        self.next_summary = next_multiple(step, settings.summary_freq)
        self._name = name
        self._settings = settings
        self._reporter = reporter
        self._lessons = lessons
        self.form = Form()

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
        self._reporter.show_progress(self._name, end, self.form.mean_reward)

    def count_lengths(self, trajectories: Array) -> None:
        lengths = trajectories["episode_steps"][trajectories["ending"] != CUT]
        self.statistics.add(tags.EPISODE_LENGTH, lengths - 1)  # as ML-Agents counts

    def _tally(self, trajectories: Array) -> None:
        ends = trajectories["ending"] != CUT
        if not ends.any():
            return
        rewards, add = trajectories["episode_reward"][ends], self.statistics.add
        self.form.add(trajectories[ends])
        add(tags.CUMULATIVE_REWARD, rewards, Aggregation.HISTOGRAM)
        self.count_lengths(trajectories)
        if self._settings.trainer_type is TrainerType.POCA:
            stayed = ends & ~trajectories["leaves_group"]
            returns = trajectories["episode_group_reward"][stayed]
            add(tags.GROUP_CUMULATIVE_REWARD, returns, Aggregation.HISTOGRAM)
        if extrinsic := self._settings.reward_signals.extrinsic:
            total = rewards + trajectories["episode_group_reward"][ends]
            add(tags.signal_reward("extrinsic"), total * extrinsic.strength)

    def _summarize(self, training: bool) -> None:
        for parameter, lesson in self._lessons().items():
            self.statistics.add(tags.lesson_number(parameter), lesson, Aggregation.MOST_RECENT)
        self._reporter.show_progress(self._name, self.step, self.form.mean_reward)
        self._reporter.summarize(self._name, self.next_summary, self.statistics, training)
        self.summaries += 1
        self.next_summary = next_multiple(self.step, self._settings.summary_freq)
