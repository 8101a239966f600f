import itertools
from pathlib import Path

import numpy as np
import pytest

from tests.evaluation.models import SMALL, constant_actor, random_actor, save
from tiltyard.errors import GameError
from tiltyard.evaluation.episodes import Episode, EpisodeTally, score
from tiltyard.evaluation.play import StallLimits, play
from tiltyard.evaluation.policy import load_policy
from tiltyard.evaluation.policy_map import PolicyMap
from tiltyard.settings.network import MemorySettings
from tiltyard.specs import (
    ActionSpec,
    BehaviorKey,
    BehaviorSpec,
    EnvRestart,
    EnvStep,
    ObservationSpec,
    Step,
)

SPEC = BehaviorSpec((ObservationSpec("age", (1,)),), ActionSpec(continuous=1))
KEY = BehaviorKey("Life")


class Lives:
    """One environment. `births(tick, alive)` gives the lifetimes of new agents, each with a new id.

    A decision earns `pay(action)`.
    """

    def __init__(self, births, pay=lambda action: 1.0, restart_at=None):
        self._births, self._pay, self._restart_at = births, pay, restart_at
        self._agents, self._earned = {}, {}
        self._ticks, self._ids = itertools.count(), itertools.count()

    def receive(self, timeout):
        tick, messages = next(self._ticks), []
        if tick == self._restart_at:
            self._agents, self._ids, messages = {}, itertools.count(), [EnvRestart(0)]
        ended = [id_ for id_, (age, life) in self._agents.items() if age == life]
        self._agents = {id_: each for id_, each in self._agents.items() if id_ not in ended}
        for life in self._births(tick, len(self._agents)):
            self._agents[next(self._ids)] = (0, life)
        ids = [*ended, *self._agents]
        ages = [0] * len(ended) + [age for age, _ in self._agents.values()]
        step = Step(
            SPEC,
            len(ended),
            np.int32(ids),
            (np.float32(ages)[:, None],),
            np.float32([self._earned.get(id_, 1000) for id_ in ids]),  # before any action
            np.zeros(len(ended), bool),
            np.ones((len(self._agents), 0), bool),
            np.zeros(len(ids), np.int32),
            np.zeros(len(ids), np.float32),
        )
        return [*messages, EnvStep(0, {KEY: step} if ids else {})]

    def reply(self, env_id, actions):
        for row, (id_, (age, life)) in enumerate(self._agents.items()):
            self._agents[id_] = (age + 1, life)
            self._earned[id_] = self._pay(actions[KEY].continuous[row, 0])


@pytest.fixture
def model(tmp_path):
    return save(tmp_path / "Life.onnx", constant_actor(SPEC, [0]))


def measure(model, game, episodes, **limits):
    random = np.random.default_rng(0)
    policies, tally = PolicyMap(model, True, random), EpisodeTally(episodes, random)
    play(game, policies.policy_for, tally, limits=StallLimits(**limits))
    return tally.results(policies.files)["Life"]


@pytest.mark.parametrize(
    "newborn",
    [
        lambda tick, alive: 300 - alive,  # all replaced at once
        lambda tick, alive: 1000 * (tick == 0),  # more agents than episodes
        lambda tick, alive: 25 * (tick % 3 == 0),  # spawned in waves
    ],
)
def test_short_episodes_count_no_more_than_long_ones(model, newborn):
    random = np.random.default_rng(1)
    game = Lives(lambda tick, alive: random.choice([1, 61], newborn(tick, alive)))

    result = measure(model, game, 400)

    # The first 400 to end would nearly all be short, with a return of 1.
    assert result.episodes == 400
    assert result.own_return.mean == result.mean_length == pytest.approx(31, abs=5)
    assert result.own_return.margin == pytest.approx(1.97 * 30 / 20, rel=0.02)
    assert result.group_return is None


def test_the_last_places_do_not_go_to_the_first_rows(model):
    game = Lives(lambda tick, alive: [1] * 100 + [3] * 100 if tick == 0 else [])
    assert measure(model, game, 100).mean_length == pytest.approx(2, abs=0.3)


def test_each_episode_has_its_own_memory_from_zero(tmp_path):
    settings = SMALL.replace(memory=MemorySettings(memory_size=4))
    model = save(tmp_path / "Life.onnx", random_actor(SPEC, settings))
    policy, memory, expected = load_policy(model, deterministic=True), None, 0
    for age in range(6):
        actions, memory = policy.act([[[age]]], memory=memory)
        expected += actions.continuous.item()

    result = measure(model, Lives(lambda tick, alive: [6] * (tick % 2 == 0), pay=float), 10)

    assert result.own_return == pytest.approx((expected, 0), abs=1e-5)


def test_episodes_lost_in_a_restart_are_replaced(model, caplog):
    result = measure(model, Lives(lambda tick, alive: [5] * (3 - alive), restart_at=7), 6)

    assert (result.episodes, result.own_return.mean) == (6, 5)
    assert "in the middle of 3 episodes" in caplog.text


def test_endless_episodes_bring_a_warning_and_then_an_error(model, caplog):
    game = Lives(lambda tick, alive: [-1] * (2 - alive))
    with pytest.raises(GameError, match=r"in 30 steps \(Life: 0 of 5 ended, 2 under way\)"):
        measure(model, game, 5, seconds=0, steps=30)
    assert "Still waiting" in caplog.text


def test_one_endless_episode_does_not_lose_the_others(model, caplog):
    game = Lives(lambda tick, alive: [-1, 20, 40, 60] * (tick == 0))

    result = measure(model, game, 4, steps=30)

    assert (result.episodes, result.own_return.mean) == (3, 40)
    assert "left out of the means" in caplog.text


def test_a_reward_that_is_not_a_number_counts_as_nothing(model, caplog):
    pay = itertools.cycle([1, np.nan])
    game = Lives(lambda tick, alive: [4] * (1 - alive), pay=lambda action: next(pay))

    assert measure(model, game, 3).own_return.mean == 2
    assert caplog.text.count("NaN") == 1


def test_groupmates_are_one_sample_between_them():
    def episodes(mates):
        return [
            Episode((0, 0, group), group_reward=reward)
            for group, reward in enumerate([1, 2, 3])
            for _ in range(mates)
        ]

    for mates in (1, 4):  # Student's t for 2 degrees of freedom is 4.303
        estimate = score(Path(), episodes(mates), ()).group_return
        assert estimate == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)
    assert score(Path(), episodes(4)[:4], ()).group_return == (1, None)
