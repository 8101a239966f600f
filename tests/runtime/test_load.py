import pytest

from tiltyard.metrics.progress import Load
from tiltyard.runtime.load import Situation, advise
from tiltyard.settings.game import EnvSettings


@pytest.mark.parametrize(
    ("load", "players", "idle_share", "words"),
    [
        (Load(0.9, 0.05, 0.05), 0, 0.8, "Make a build"),
        (Load(0.9, 0.05, 0.05), 2, 0.8, "Try --num-envs 4."),
        (Load(0.9, 0.05, 0.05), 8, 0.0, "the game itself is the limit"),
        (Load(0.2, 0.85, 0.1), 16, 0.5, "Try --num-collectors 2."),
        (Load(0.35, 0.1, 0.55), 4, 0.5, "`threaded: true`"),
        (Load(0.04, 0.01, 0.95), 4, 0.5, "--torch-device cuda"),
    ],
)
def test_the_advice_names_the_flag_that_would_help(load, players, idle_share, words):
    env = EnvSettings(env_path="Game", num_envs=players) if players else EnvSettings()
    situation = Situation(env, 1, False, could_use_gpu=True, cores=8, idle_share=idle_share)

    assert words in advise(load, situation)


def test_on_a_cluster_the_advice_spreads_the_learning_or_asks_for_nodes():
    env = EnvSettings(env_path="Game", num_envs=32)
    busy = Situation(env, 4, True, could_use_gpu=False, cores=32, idle_share=0, nodes=4)

    assert "--num-learners 4" in advise(Load(0.1, 0.1, 0.9), busy)
    assert "Add nodes" in advise(Load(0.9, 0.1, 0.1), busy)
