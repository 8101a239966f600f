"""The return late in training."""

import numpy as np

from tiltyard.experience.rollout import TRAJECTORY
from tiltyard.runtime.episode_stats import RecentReturns
from tiltyard.tuning.trial import LateReturn


def end(late, returns, step, count, own, of_group=0):
    episodes = np.zeros(count, TRAJECTORY)
    episodes["episode_reward"], episodes["episode_group_reward"] = own, of_group
    episodes["episode_steps"], episodes["period"] = 5, returns.period
    returns.add(episodes, agents=1, longest_open=0)
    late.follow(returns, step)


def test_the_last_fifth_counts_with_its_group_rewards():
    late, returns = LateReturn(max_steps=1000), RecentReturns(0)

    end(late, returns, 700, 50, own=-100)
    end(late, returns, 850, 90, own=1, of_group=1)
    end(late, returns, 1000, 30, own=2, of_group=4)

    assert late.mean == (90 * 2 + 30 * 6) / 120


def test_long_episodes_reach_further_back():
    late, returns = LateReturn(max_steps=1000), RecentReturns(0)

    end(late, returns, 100, 50, own=1)
    end(late, returns, 1000, 2, own=6)

    assert late.mean == (8 * 1 + 2 * 6) / 10


def test_an_earlier_lesson_does_not_count():
    late = LateReturn(max_steps=1000)

    end(late, RecentReturns(0), 900, 50, own=100)
    end(late, RecentReturns(1), 1000, 2, own=3)

    assert late.mean == 3
