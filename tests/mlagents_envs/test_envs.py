import runpy

import numpy as np
import pytest

from tests.support.scripted import picture
from tiltyard.mlagents_envs.environment import UnityEnvironment
from tiltyard.mlagents_envs.envs import gym_library
from tiltyard.mlagents_envs.envs.gym_library import gym
from tiltyard.mlagents_envs.envs.unity_aec_env import UnityAECEnv
from tiltyard.mlagents_envs.envs.unity_gym_env import (
    ActionFlattener,
    UnityGymException,
    UnityToGymWrapper,
)
from tiltyard.mlagents_envs.envs.unity_parallel_env import UnityParallelEnv
from tiltyard.mlagents_envs.side_channel.stats_side_channel import StatsSideChannel


def test_gym_plays_one_episode_with_four_values_to_a_step(games):
    game = games.open("--scene solo-camera")
    env = UnityToGymWrapper(game, uint8_visual=True, allow_multiple_obs=True)
    image, vector = env.reset()
    assert np.array_equal(image, picture(0))
    assert (image, vector) in env.observation_space

    steps = [env.step(action) for action in (1, 2, 0, 1, 2)]

    assert [step[1:3] for step in steps] == [
        (1, False),
        (2, False),
        (0, False),
        (1, False),
        (2, True),
    ]
    assert steps[-1][3]["step"].interrupted.tolist() == [True]
    assert np.array_equal(env.render(), picture(5))
    with pytest.raises(UnityGymException, match="Call reset"):
        env.step(1)


def test_gym_gives_one_vector_and_takes_one_agent():
    env = UnityToGymWrapper(UnityEnvironment("scene:ball", additional_args=["agents=1"]))
    env.reset()
    assert env.step(env.action_space.sample())[0].shape == env.observation_space.shape == (8,)

    with pytest.raises(UnityGymException, match="one agent"):
        UnityToGymWrapper(UnityEnvironment("scene:ball"))


def test_the_last_of_the_flattened_branches_changes_fastest():
    flattener = ActionFlattener((3, 2))

    assert flattener.action_space.n == 6
    assert [flattener.lookup_action(number) for number in (1, 2, 5)] == [[0, 1], [1, 0], [2, 1]]


def test_parallel_agents_get_their_whole_actions_and_leave_when_done(games):
    stats = StatsSideChannel()
    env = UnityParallelEnv(games.open("--scene solo", side_channels=[stats]))
    agent = "Solo?team=0?agent_id=0"
    assert env.reset()[agent]["action_mask"][0].tolist() == [True, False, False]
    assert env.side_channel == {"StatsSideChannel": stats}
    with pytest.raises(gym.error.Error, match="cannot do"):
        env.step({agent: ([0], [3, 0])})

    for choice in (1, 2, 0, 1):
        assert env.agents == [agent]
        observations, rewards, dones, infos = env.step({agent: ([0.5], [choice, 1])})

    assert (observations[agent].tolist(), rewards, dones) == ([0, 4], {agent: 2.5}, {agent: True})
    assert not infos[agent]["interrupted"]
    assert (env.agents, env.possible_agents) == ([], [agent])


def test_the_game_moves_once_every_agent_has_had_its_turn(games):
    env = UnityAECEnv(games.open())
    env.reset()
    rewards = []

    for turn, _ in enumerate(env.agent_iter(6)):
        rewards.append(env.last()[1])
        env.step([turn / 8])

    assert rewards == [0, 0, 0, 0, 0.125, 0.25]


def test_a_folder_named_gym_is_not_taken_for_the_library(tmp_path, monkeypatch):
    (tmp_path / "gym").mkdir()
    monkeypatch.syspath_prepend(tmp_path)

    assert runpy.run_path(gym_library.__file__)["gym"] is gym
