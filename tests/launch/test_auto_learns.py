"""dsac and auto learn, and with every source of reward."""

import gymnasium
import numpy as np
import pytest
import yaml

from tests.launch.test_features_learn import recording  # noqa: F401
from tiltyard.envs.scenes import bundled_config
from tiltyard.evaluation.evaluator import evaluate

slow = pytest.mark.slow
FIXED = {"trainer_type": "dsac", "hyperparameters": {"steps_per_update": 4}}


def mean_return(results, env, **flags):
    (result,) = evaluate(results.path, {"env_path": env, "seed": 0, **flags}, 24).values()
    return result.own_return.mean


def test_dsac_balances_the_ball_in_a_tenth_of_ppos_steps(results):
    results.train({"default_settings": FIXED | {"max_steps": 8000}})

    assert mean_return(results, "scene:ball") > 17


def pendulum(reward=1.0, observation=1.0, offset=0.0):
    env = gymnasium.wrappers.TransformReward(gymnasium.make("Pendulum-v1"), lambda r: reward * r)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (3,))
    return gymnasium.wrappers.TransformObservation(env, lambda o: observation * o + offset, space)


@slow
@pytest.mark.parametrize(
    "change",
    [
        ["reward=1000"],
        ["reward=0.001"],
        ["observation=0.001"],
        ["observation=1000", "offset=50000"],
    ],
)
def test_dsac_learns_alike_whatever_the_scale_of_rewards_and_observations(results, change):
    env = f"python:{__name__}:pendulum"
    results.train(
        {"default_settings": FIXED | {"max_steps": 10000}}, env, env_args=change, num_envs=12
    )

    seen = [word for word in change if "reward" not in word]
    assert mean_return(results, env, env_args=seen, num_envs=12) > -250


@slow
def test_auto_solves_the_maze_with_curiosity_on_most_seeds(results):
    source, rewards = yaml.safe_load(bundled_config("maze").read_text()), []

    for seed in (1, 2, 3):
        results.train(source, "scene:maze", trainer_type="auto", seed=seed, force=True)
        rewards.append(results.column("Environment/Cumulative Reward", "Maze")[-1])

    assert sorted(rewards)[1] > 0.8


@slow
@pytest.mark.parametrize("way", ["cloning", "gail"])
def test_dsac_learns_from_a_recording_alone(results, recording, way):  # noqa: F811
    source = {"demo_path": recording}
    keys = {"reward_signals": {"gail": source}}
    if way == "cloning":
        keys = {"reward_signals": {"extrinsic": {"strength": 0}}, "behavioral_cloning": source}

    results.train({"default_settings": FIXED | keys | {"max_steps": 20000}})

    assert mean_return(results, "scene:ball") > 17
