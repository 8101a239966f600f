"""Groups, self-play and learned rewards in whole runs."""

import logging

import numpy as np
import pytest
import torch

import tiltyard
from tests.support.demos import Episode, everything, write_demo
from tests.support.platforms import needs_gloo
from tests.support.runs import SAC, config
from tiltyard.envs.scenes import make_scene
from tiltyard.unity.demo import DemonstrationError

POCA = {"trainer_type": "poca"}
MEMORY = {"network_settings": {"memory": {"sequence_length": 4, "memory_size": 8}}}
SELF_PLAY = {"self_play": {"save_steps": 300, "team_change": 700, "swap_steps": 200, "window": 9}}
SMALL = {"network_settings": {"hidden_units": 8, "normalize": True}}


def test_an_action_outside_its_branch_is_refused_only_where_actions_are_used(results, tmp_path):
    spec = make_scene("maze", 0).spec
    seen = [np.ones(sensor.shape, sensor.dtype) for sensor in spec.observations]
    path = str(write_demo(tmp_path / "a.demo", spec, [Episode([seen] * 4, discrete=[0, 99, 0])]))
    gail = {**SMALL, "demo_path": path}

    for imitation in (
        {"behavioral_cloning": {"demo_path": path}, "reward_signals": {"gail": gail}},
        {"reward_signals": {"gail": {**gail, "use_actions": True}}},
    ):
        with pytest.raises(DemonstrationError, match="the action 99 in branch 0"):
            results.train(config(imitation), "scene:maze", force=True)
    results.train(config({"reward_signals": {"gail": gail}}), "scene:maze", force=True)

    assert results.column("Losses/GAIL Loss", "Maze")


def test_the_pool_of_opponents_and_their_ratings_survive_a_resume(results):
    results.train(config(SELF_PLAY), "scene:duel")
    before = results.checkpoint("Duel")

    results.train(config(SELF_PLAY), "scene:duel", resume=True, max_steps=before.step)

    after = results.checkpoint("Duel")
    old, new = before.state["league"], after.state["league"]
    assert len(old["snapshots"]) >= 4
    assert len({snapshot["elo"] for snapshot in old["snapshots"]}) > 1
    for was, now in zip(old["snapshots"], new["snapshots"], strict=False):
        torch.testing.assert_close(now["actor"], was["actor"])
        assert now["elo"] == pytest.approx(was["elo"], abs=3)
    assert after.elo == results.log("training_status")["Duel"]["elo"] != 1200
    assert results.column("Self-play/ELO", "Duel")


def test_only_the_learning_teams_steps_count(results):
    def messages(*changes):
        results.train(config(*changes, {"max_steps": 6000}), "scene:duel", force=True)
        return results.log("timers")["children"]["environment"]["count"]

    assert messages(SELF_PLAY) > 1.8 * messages()


@pytest.mark.parametrize(
    ("measure", "threshold", "changes", "scene"),
    [("elo", 1100, SELF_PLAY, "Duel"), ("group_reward", -5, POCA, "Team")],
)
def test_a_lesson_can_wait_for_a_rating_or_a_group_reward(
    results, measure, threshold, changes, scene
):
    lessons = [
        {
            "name": str(bar),
            "value": 0,
            "completion_criteria": {"behavior": scene, "measure": measure, "threshold": bar},
        }
        for bar in (threshold, 5000, 0)
    ]
    source = config(changes, environment_parameters={"level": {"curriculum": lessons}})

    results.train(source, f"scene:{scene.lower()}")

    assert results.checkpoint(scene).lessons == {"level": 1}


@pytest.mark.parametrize("trainer", [{}, POCA, SAC], ids=["ppo", "poca", "sac"])
def test_reward_models_go_on_from_where_they_were_saved(results, tmp_path, trainer):
    source = config(trainer, everything(tmp_path, "team"), {"max_steps": 400})
    results.train(source, "scene:team")
    before = results.checkpoint("Team")

    results.train(source, "scene:team", resume=True, max_steps=before.step)

    after = results.checkpoint("Team").state
    assert (
        after["optimizer"]["rewards.gail.steps"]
        >= before.state["optimizer"]["rewards.gail.steps"]
        > 0
    )
    for name, saved in before.state["weights"].items():
        if name.startswith("rewards.rnd.target."):
            assert torch.equal(after["weights"][name], saved)


@needs_gloo
def test_all_features_work_together_with_memory_collectors_and_learners(results, tmp_path, caplog):
    caplog.set_level(logging.INFO, "tiltyard")
    features = everything(tmp_path, "team")
    source = config(POCA, MEMORY, SELF_PLAY, features, {"max_steps": 600})

    results.train(source, "scene:team", num_envs=2, num_collectors=2, num_learners=2)

    assert "hold the same weights" in caplog.text
    state = results.checkpoint("Team").state
    assert state["weights"]["critic.largest_group"] == 3
    assert all(state["optimizer"][f"{part}.steps"] > 0 for part in ("cloning", "rewards.rnd"))


def test_a_missing_recording_matters_only_to_a_behaviour_that_the_game_has(results):
    imitator = {"behavioral_cloning": {"demo_path": "absent.demo"}}
    source = config({"max_steps": 100}, behaviors={"Duel": imitator})
    place = {"results_dir": results.directory, "force": True}

    assert tiltyard.train(source, env="scene:ball", **place).steps["Ball"] > 100
    with pytest.raises(tiltyard.TiltyardError, match=r"no demonstration at absent\.demo"):
        tiltyard.train(source, env="scene:duel", **place)
