import numpy as np
import pytest
from gymnasium.wrappers.vector import DictInfoToList, RecordEpisodeStatistics

from tiltyard.errors import GameError
from tiltyard.wrappers.vector import gymnasium_vector_env


@pytest.mark.parametrize("player", ["", "--fresh-ids"])
def test_an_ending_gives_the_final_observation_beside_the_next_episodes_first(games, player):
    env = games.open(gymnasium_vector_env, player)
    env.reset()

    for _ in range(10):
        observations, rewards, terminated, truncated, info = env.step([[0.25], [0.5], [1]])

    assert env.spec.nondeterministic
    assert rewards.tolist() == [0.25, 0.5, 1]
    assert (terminated.any(), truncated.all()) == (False, True)
    assert observations[:, 1].tolist() == [0, 0, 0]
    assert [final[1] for final in info["final_obs"]] == [5, 5, 5]


def test_agents_that_decide_at_their_own_times_get_their_own_actions(games):
    env = games.open(gymnasium_vector_env, "--scene ragged", max_agents=5)
    _, info = env.reset()
    continuous = np.arange(5, dtype=np.float32)[:, None] / 8
    owed, lengths, endings = np.zeros(5), np.zeros(5, int), set()

    for _ in range(40):
        discrete = np.stack([info["action_mask"][:, :3].argmax(axis=1), np.ones(5, int)], axis=1)
        owed += info["is_deciding"] * (continuous[:, 0] + discrete.sum(axis=1))
        lengths += info["is_deciding"]
        observations, rewards, terminated, truncated, info = env.step((continuous, discrete))
        owed -= rewards
        assert observations in env.observation_space
        assert not owed[info["is_deciding"] | terminated | truncated].any()
        for seat in np.flatnonzero(terminated | truncated):
            endings.add((info["final_obs"][seat][0], lengths[seat], truncated[seat]))
            lengths[seat] = 0

    assert endings == {(0, 3, True), (1, 4, False), (2, 5, True), (3, 6, False), (4, 7, True)}


def test_more_agents_than_there_is_room_for_is_an_error_with_a_cure(games):
    env = games.open(gymnasium_vector_env, "--scene ragged")

    with pytest.raises(GameError, match="max_agents"):
        [env.step(env.action_space.sample()) for _ in range(10)]


@pytest.mark.parametrize("scene", ["ball", "grid"])
def test_gymnasiums_vector_wrappers_accept_a_scene(scene):
    game = gymnasium_vector_env(f"scene:{scene}", env_args=["agents=4"])
    env = DictInfoToList(RecordEpisodeStatistics(game))
    env.action_space.seed(0)
    env.reset(seed=0)
    total, ended = np.zeros(4), np.zeros(4, bool)

    while not ended.any():
        observations, rewards, terminated, truncated, infos = env.step(env.action_space.sample())
        total, ended = total + rewards, terminated | truncated
        assert observations in env.observation_space

    info = infos[ended.argmax()]
    assert info["final_obs"] in env.single_observation_space
    assert info.get("episode", info["final_info"].get("episode"))["r"] == total[ended.argmax()]
