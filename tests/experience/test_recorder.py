import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.experience import Script, marks_of
from tiltyard.experience.rollout import CUT, INTERRUPTED, TERMINAL


def test_a_step_gets_the_reward_of_the_agents_next_record():
    rollout = Script().play([10, 20, 30], "terminal")

    assert rollout.rows["reward"].tolist() == [2, 3, 0]
    assert rollout.episodes[["ending", "episode_steps", "episode_reward"]].tolist() == [
        (TERMINAL, 2, 5)
    ]


def test_the_record_that_closes_a_full_trajectory_begins_the_next():
    rollout = Script(horizon=2).play([1, 2, 3, 4, 5, 6], "interrupted")

    assert marks_of(rollout) == [[1, 2, 3], [3, 4, 5], [5, 6]]
    assert rollout.trajectories["ending"].tolist() == [CUT, CUT, INTERRUPTED]
    assert rollout.trajectories["continues"].tolist() == [False, True, True]
    assert rollout.episodes["episode_reward"] == pytest.approx([2.0])


def test_one_id_may_end_and_begin_in_one_message():
    script = Script()
    script.send({7: 1})
    script.send({7: 3}, end={7: 2})
    script.send(end={7: 4})

    assert marks_of(script.recorder.take()) == [[1, 2], [3, 4]]


def test_an_ending_without_a_decision_is_ignored():
    script = Script()
    script.send(end={1: 1})
    script.send({2: 2}, end={1: 1})

    assert script.recorder.take() is None
    assert script.recorder.agents == 1


def test_a_restart_drops_only_that_environments_trajectories():
    script = Script()
    for env, mark in [(0, 1), (1, 11), (0, 2), (1, 12)]:
        script.send({0: mark}, env=env)

    script.recorder.forget(0)
    script.send({0: 3}, env=0)
    script.send(end={0: 4}, env=0)
    script.send(end={0: 13}, env=1)

    assert marks_of(script.recorder.take()) == [[3, 4], [11, 12, 13]]


def test_an_unusable_record_drops_only_its_agents_open_trajectory():
    script = Script()
    script.send({0: 1, 1: 11})
    script.send({0: 2, 1: 12})

    assert script.send({0: 3, 1: 13}, bad=[3]) == 2
    script.send({0: 4, 1: 14})
    script.send(end={0: 5, 1: 15})

    assert marks_of(script.recorder.take()) == [[4, 5], [11, 12, 13, 14, 15]]


def test_past_the_open_limit_the_oldest_trajectory_is_cut():
    script = Script(open_limit=4)
    script.send({0: 1})
    script.send({0: 2, 1: 11})
    script.send({0: 3, 1: 12})
    assert script.recorder.take() is None

    script.send({0: 4, 1: 13})

    assert marks_of(script.recorder.take()) == [[1, 2, 3, 4]]


@given(horizon=st.integers(1, 9), limit=st.integers(1, 40), seed=st.integers(0, 999))
def test_every_transition_of_ragged_agents_arrives_once(horizon, limit, seed):
    rng, script, marks = np.random.default_rng(seed), Script(horizon, limit), itertools.count(1)
    last, expected = {}, []
    for turn in range(81):
        leaving = list(last) if turn == 80 else [a for a in last if rng.random() < 0.1]
        end = {agent: next(marks) for agent in leaving}
        expected += [(last.pop(agent), mark) for agent, mark in end.items()]
        decide = {a: next(marks) for a in rng.permutation(9)[: rng.integers(1, 9)] if turn < 80}
        expected += [(last[agent], mark) for agent, mark in decide.items() if agent in last]
        last |= decide
        script.send(decide, end)
        assert script.recorder.open_steps <= limit

    trajectories = marks_of(script.recorder.take())

    assert sorted(p for t in trajectories for p in itertools.pairwise(t)) == sorted(expected)
    assert max(map(len, trajectories)) <= horizon + 1
    assert (script.recorder.agents, script.recorder.open_steps) == (0, 0)


def test_ever_new_ids_take_no_more_memory():
    script = Script()

    def spawn(generations):
        for generation in generations:
            ids = range(20 * generation, 20 * generation + 20)
            script.send(dict.fromkeys(ids, 1))
            script.send(end=dict.fromkeys(ids, 2))
            script.recorder.take()

    spawn(range(50))
    tracemalloc.start()
    spawn(range(50, 1050))
    grown, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert grown < 100_000  # 20,000 agents came and went
