"""Whole runs with no config."""

import json

import pytest

from tests.support.cluster import RAY_PORT, machines
from tests.support.gym_envs import HERE
from tests.support.runs import Results, config
from tiltyard.cli.main import main
from tiltyard.envs.configs import settings_for
from tiltyard.errors import GameError
from tiltyard.launch.run import run_training

SPREAD = "pettingzoo:mpe2.simple_spread_v4"


def train(directory, env, **flags):
    place = {"results_dir": str(directory), "run_id": "run"}
    run_training(settings_for(None, {"env_path": env, "seed": 1, **place, **flags}))
    return Results(directory)


def mean_return(results, env, capsys, *flags):
    capsys.readouterr()
    main(["eval", str(results.path), "--env", env, "--episodes", "100", "--json", *flags])
    (verdict,) = json.loads(capsys.readouterr().out).values()
    return verdict["mean_return"]


@pytest.mark.parametrize(
    ("overrides", "copies"),
    [
        ({"env_path": "gym:CartPole-v1"}, 8),
        ({"env_path": "gym:CartPole-v1", "num_envs": 1}, 1),
        ({"env_path": HERE + "counters"}, 4),
        ({"env_path": HERE + "Relay"}, 3),
    ],
)
def test_there_are_copies_enough_for_eight_agents_unless_a_flag_says_otherwise(overrides, copies):
    assert settings_for(None, overrides).env_settings.num_envs == copies


def test_only_agents_that_share_a_world_get_the_shorter_sight():
    relay, vector = (settings_for(HERE + name, {}) for name in ("Relay", "counters"))

    assert relay.default_settings.reward_signals.extrinsic.gamma == 0.95
    assert vector.default_settings.reward_signals.extrinsic.gamma == 0.99


def test_the_name_may_stand_in_the_place_of_the_config():
    assert settings_for("gym:CartPole-v1", {}) == settings_for(
        None, {"env_path": "gym:CartPole-v1"}
    )


POLE = {"env_path": "gym:CartPole-v1"}
WIDE = {"network_settings": {"hidden_units": 32}}


@pytest.mark.parametrize(
    ("written", "flags"),
    [
        ({"default_settings": WIDE}, POLE),
        ({"behaviors": {"CartPole-v1": WIDE}, "env_settings": POLE}, {}),
        (None, POLE | {"set": WIDE}),
    ],
)
def test_a_config_adds_to_the_defaults(written, flags):
    tuned = settings_for(None, POLE).default_settings

    settings = settings_for(written, flags)

    network = tuned.network_settings.replace(hidden_units=32)
    assert settings.for_behavior("CartPole-v1") == tuned.replace(network_settings=network)
    assert settings.env_settings.num_envs == 8


@pytest.mark.parametrize("defaults", [{}, {"default_settings": {}}])
def test_another_trainer_does_not_get_the_tuning_of_ppo(defaults):
    settings = settings_for({"behaviors": {"A": {"trainer_type": "sac"}}, **defaults}, POLE)

    by_flag = settings_for(None, POLE | {"trainer_type": "sac"}).default_settings
    assert settings.behaviors["A"].hyperparameters == by_flag.hyperparameters
    assert by_flag.hyperparameters.buffer_size > 2048


def test_a_saved_config_gains_nothing_from_the_defaults():
    changes = {"reward_signals.extrinsic": None, "reward_signals.rnd": {}}
    saved = settings_for(None, POLE | {"set": changes}).as_saved()

    assert list(settings_for(saved, {}).default_settings.reward_signals.in_use) == ["rnd"]


@pytest.mark.parametrize("side", [4, 20])
def test_every_kind_of_space_trains_with_pictures_of_any_size(side, tmp_path):
    flags = {"env_args": [f"side={side}"], "max_steps": 2300, "num_collectors": 1}

    results = train(tmp_path, HERE + "Everything", **flags)

    assert results.checkpoint("Everything").step >= 2300


def test_poca_trains_the_agents_of_a_copy_as_a_group(tmp_path):
    results = Results(tmp_path)

    results.train(config({"trainer_type": "poca"}), HERE + "Relay", num_envs=4)

    assert results.column("Losses/Baseline Loss", "runner")


def test_check_refuses_a_malformed_name_but_imports_nothing(tmp_path, capsys):
    (path := tmp_path / "config.yaml").write_text("default_settings: {}")

    assert main(["check", str(path), "--env", "python:not_here:make"]) == 0
    assert not capsys.readouterr().err
    assert main(["check", str(path), "--env", "python:not_here"]) == 1


def test_collector_processes_find_a_module_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "my_local_game.py").write_text("from tests.support.gym_envs import Counter as make")
    monkeypatch.chdir(tmp_path)
    results = Results(tmp_path)

    results.train(config(), "python:my_local_game:make", num_envs=3, num_collectors=2)

    assert set(results.column("Environment/Cumulative Reward", "Counter")) == {1 + 2}


def test_an_exception_in_the_game_ends_the_run_with_its_work_saved(tmp_path):
    results = Results(tmp_path)

    with pytest.raises(GameError, match="the wheels came off"):
        results.train(config(), HERE + "Counter", env_args=["length=999", "fails_at=400"])

    assert results.checkpoint("Counter").step > 300


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize(
    ("env", "steps", "goal"),
    [("gym:CartPole-v1", 150_000, 475), ("gym:Pendulum-v1", 300_000, -250)],
)
def test_classic_control_is_solved(env, steps, goal, seed, tmp_path, capsys):
    results = train(tmp_path, env, max_steps=steps, seed=seed)

    assert mean_return(results, env, capsys) >= goal
    assert mean_return(results, env, capsys, "--deterministic") >= goal


@pytest.mark.slow
def test_particles_learn_to_spread_out(tmp_path):
    results = train(tmp_path, SPREAD, max_steps=150_000)

    rewards = results.column("Environment/Cumulative Reward", "agent")
    assert rewards[0] < -24
    assert sum(rewards[-3:]) / 3 > -21.5


@pytest.mark.slow
def test_collectors_on_a_ray_cluster_play_too(tmp_path):
    pytest.importorskip("ray")
    results = Results(tmp_path)
    flags = ["--env", HERE + "Counter", "--num-envs", 3, "--num-collectors", 2]

    with machines(1) as (head,):
        head.start_ray(head, cpus=3)
        flags += ["--ray-address", f"{head.address}:{RAY_PORT}", "--env-args", "length=3"]
        with results.command(config(), *flags, on=head) as trainer:
            assert trainer.wait(300) == 0, results.output

    assert set(results.column("Environment/Cumulative Reward", "Counter")) == {1 + 2 + 3}
