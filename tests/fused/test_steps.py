from itertools import product

import numpy as np
import pytest
import torch

from tests.support.experience import random_mates
from tests.support.learning import build, give, gradient_steps, reported
from tiltyard.algorithms.on_policy import OnPolicy
from tiltyard.algorithms.sac import SAC
from tiltyard.experience.rollout import TERMINAL, TRAJECTORY, Rollout, row_type
from tiltyard.fused import apart
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec

HYPER = {
    "ppo": {"batch_size": 20, "buffer_size": 100, "learning_rate": 0.01},
    "poca": {"batch_size": 20, "buffer_size": 100, "learning_rate": 0.01},
    "sac": {"batch_size": 20, "buffer_size": 500, "learning_rate": 0.01, "steps_per_update": 7},
}
MEMORY = {"sequence_length": 4, "memory_size": 8}
ACTIONS = [ActionSpec(2), ActionSpec(0, (2, 3)), ActionSpec(1, (4,))]


@pytest.fixture(autouse=True)
def every_core_takes_a_shard(monkeypatch):
    monkeypatch.setattr(apart, "_LEAST_SHARD_WORK", 1)
    monkeypatch.setattr(apart, "_LEAST_SHARD_ROWS", 1)


def updated(trainer, actions, reward=1.0, one_by_one=False, updates=2, **keys):
    spec = BehaviorSpec((ObservationSpec("a", (3,)), ObservationSpec("b", (2,))), actions)
    algorithm, setup = build(trainer, HYPER[trainer], spec=spec, **keys)
    algorithm.rows_at_once, algorithm.rows_left = 90, 10_000 if trainer == "poca" else 250
    if one_by_one:
        reference = SAC if trainer == "sac" else OnPolicy
        algorithm._train = lambda *given: reference._train(algorithm, *given)
    random = np.random.default_rng(0)
    for update in range(1, updates + 1):
        rows = np.zeros(133, row_type(spec, setup.settings.network_settings))
        for field in ("obs_0", "obs_1", "continuous", "reward"):
            rows[field] = random.normal(size=rows[field].shape)
        rows["reward"] *= reward
        rows["discrete"] = random.integers(2, size=rows["discrete"].shape)
        rows["allowed"], rows["log_prob"] = True, -1
        trajectories = np.zeros(3, TRAJECTORY)
        trajectories["steps"], trajectories["ending"] = (41, 43, 46), TERMINAL
        mates = random_mates(rows, update, random) if trainer == "poca" else None
        give(algorithm, Rollout(rows, trajectories, mates))
        assert gradient_steps(algorithm, 130 * update) >= 18
    return algorithm, setup


@pytest.mark.parametrize(
    ("trainer", "memory"), [*product(["ppo", "sac"], [None, MEMORY]), ("poca", None)]
)
@pytest.mark.parametrize(("actions", "cores"), list(zip(ACTIONS, (1, 2, 3), strict=True)))
def test_many_steps_at_once_are_the_steps_made_one_by_one(trainer, memory, actions, cores):
    at_once, its_setup = updated(trainer, actions, memory=memory, cores=cores)
    one_by_one, setup = updated(trainer, actions, memory=memory, one_by_one=True)

    torch.testing.assert_close(at_once.model.flats(), one_by_one.model.flats(), atol=2e-4, rtol=0)
    assert reported(its_setup) == pytest.approx(reported(setup), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("trainer", HYPER)
def test_the_result_is_the_same_when_no_other_thread_comes_to_help(trainer, monkeypatch):
    helped, its_setup = updated(trainer, ACTIONS[2], cores=3)
    monkeypatch.setattr(type(its_setup.thread_pool), "start", lambda *_: None)
    alone, setup = updated(trainer, ACTIONS[2], cores=3)

    assert reported(setup) == reported(its_setup)
    torch.testing.assert_close(alone.model.flats(), helped.model.flats(), atol=0, rtol=0)


@pytest.mark.parametrize("trainer", ["ppo", "poca"])
@pytest.mark.parametrize("read", ["weights", "optimizer_state"])
def test_what_is_saved_has_the_steps_that_the_critic_had_left(trainer, read, monkeypatch):
    whole, setup = updated(trainer, ACTIONS[0], cores=2)
    reported(setup)
    monkeypatch.setattr(type(setup.thread_pool), "start", lambda *_: None)
    behind, _ = updated(trainer, ACTIONS[0], cores=2)

    assert np.array_equal(behind.model.actor_weights(), whole.model.actor_weights())
    assert not behind.model.flat.values.equal(whole.model.flat.values)
    saved, wanted = (getattr(each.model, read)() for each in (behind, whole))
    torch.testing.assert_close(saved, wanted, atol=0, rtol=0)


@pytest.mark.parametrize("memory", [None, MEMORY])
def test_sac_plays_with_the_actor_from_before_its_last_steps_whenever_they_end(memory, monkeypatch):
    whole, setup = updated("sac", ACTIONS[0], cores=1, memory=memory)
    helped, _ = updated("sac", ACTIONS[0], cores=2, memory=memory)
    monkeypatch.setattr(type(setup.thread_pool), "start", lambda *_: None)
    behind, _ = updated("sac", ACTIONS[0], cores=2, memory=memory)
    playing = behind.model.actor_weights()

    assert np.array_equal(playing, behind.model.flat.values[: len(playing)])
    assert int(whole.model.adam_steps) - int(behind.model.adam_steps) == 250 // 20
    for each in (behind, helped, whole):
        torch.testing.assert_close(each.model.flats(), whole.model.flats(), atol=0, rtol=0)
        assert np.array_equal(each.model.actor_weights(), playing)
    behind.drop_on_policy_data()
    assert np.array_equal(behind.model.actor_weights(), whole.model.flat.values[: len(playing)])


@pytest.mark.parametrize("trainer", HYPER)
def test_a_gradient_that_is_not_finite_moves_nothing(trainer):
    algorithm, setup = updated(trainer, ActionSpec(2), reward=1e30, updates=1, cores=2)

    reported(setup)
    assert algorithm.optimizer.take_skipped() == 18
    assert all(flat.isfinite().all() for flat in algorithm.model.flats())
