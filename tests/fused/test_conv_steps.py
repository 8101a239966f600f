from functools import partial

import numpy as np
import pytest
import torch

from tests.support.learning import fused, give, gradient_steps, reported
from tiltyard.algorithms.on_policy import OnPolicy
from tiltyard.experience.rollout import TERMINAL, TRAJECTORY, Rollout, row_type
from tiltyard.kernels.threads import ThreadPool
from tiltyard.networks.flat import FEW_ROWS
from tiltyard.settings.behavior import BehaviorSettings
from tiltyard.specs import ActionSpec, BehaviorSpec, ObservationSpec


def updated(goals, cores=2, reward=1.0, one_by_one=False):
    """`goals` counts the distinct ones. With none, there is no hypernetwork."""
    camera = ObservationSpec("camera", (2, 20, 25), is_uint8=True)
    spec = BehaviorSpec(
        (camera, ObservationSpec("goal", (2,), is_goal=goals > 0)), ActionSpec(1, (3,))
    )
    settings = BehaviorSettings(
        hyperparameters={"batch_size": 20, "buffer_size": 60, "learning_rate": 0.001},
        network_settings={"hidden_units": 9},
    )
    ppo, random = fused(settings, spec, 0, ThreadPool(cores)), np.random.default_rng(0)
    ppo.rows_at_once, ppo.rows_left = 50, 120
    if one_by_one:
        ppo._train = partial(OnPolicy._train, ppo)
    for update in (1, 2):
        rows = np.zeros(66, row_type(spec, settings.network_settings))
        rows["obs_0"] = random.integers(256, size=rows["obs_0"].shape)
        rows["obs_1"] = random.choice(random.normal(size=(goals or 66, 2)), 66)
        rows["continuous"] = random.normal(size=rows["continuous"].shape)
        rows["reward"] = reward * random.normal(size=rows["reward"].shape)
        rows["discrete"] = random.integers(3, size=rows["discrete"].shape)
        rows["allowed"], rows["log_prob"] = True, -1
        trajectories = np.zeros(2, TRAJECTORY)
        trajectories["steps"], trajectories["ending"] = (31, 33), TERMINAL
        give(ppo, Rollout(rows, trajectories))
        assert gradient_steps(ppo, 64 * update) == 9
    return ppo, reported(ppo._setup)


@pytest.mark.parametrize(("goals", "cores"), [(0, 2), (2, 1), (3, 2), (FEW_ROWS + 1, 4)])
def test_the_chains_of_both_networks_make_the_steps_that_are_made_one_by_one(goals, cores):
    apart, its_report = updated(goals, cores)
    one_by_one, report = updated(goals, one_by_one=True)

    torch.testing.assert_close(apart.model.flats(), one_by_one.model.flats(), atol=2e-5, rtol=0)
    assert its_report == pytest.approx(report, rel=1e-3, abs=1e-5)


def test_the_result_is_the_same_when_the_critic_gets_no_thread(monkeypatch):
    helped, its_report = updated(goals=2)
    monkeypatch.setattr(ThreadPool, "start", lambda *_: None)
    alone, report = updated(goals=2)

    assert report == its_report
    torch.testing.assert_close(alone.model.flats(), helped.model.flats(), atol=0, rtol=0)


@pytest.mark.parametrize("goals", [2, 60])
def test_a_gradient_that_is_not_finite_moves_no_part_of_the_critic(goals):
    ppo, _ = updated(goals, reward=1e30)

    assert ppo.optimizer.take_skipped() == 18
    moments = ppo.model.optimizer_state().items()
    assert not any(moment.any() for name, moment in moments if ".critic." in name)
    assert all(flat.isfinite().all() for flat in ppo.model.flats())
