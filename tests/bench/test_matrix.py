from pathlib import Path

import pytest
import yaml

from tiltyard.bench import matrix
from tiltyard.bench.matrix import Plan, cells_of
from tiltyard.bench.peer import peer_config, why_peer_cannot
from tiltyard.settings.load import load_settings

ML_AGENTS_KEYS = """
    base_port batch_size behavioral_cloning behaviors beta beta_schedule buffer_size
    capture_frame_rate checkpoint_interval checkpoint_settings curiosity curriculum
    default_settings deterministic device encoding_size engine_settings env_args env_path
    env_settings environment_parameters epsilon epsilon_schedule even_checkpoints extrinsic gamma
    goal_conditioning_type height hidden_units hyperparameters init_path keep_checkpoints lambd
    learning_rate learning_rate_schedule max_steps memory network_settings no_graphics
    no_graphics_monitor normalize num_areas num_envs num_epoch num_layers quality_level
    results_dir reward_signals run_id seed self_play shared_critic strength summary_freq
    target_frame_rate threaded time_horizon time_scale timeout_wait torch_settings trainer_type
    vis_encode_type width
"""


def keys_in(data):
    return set(data).union(*map(keys_in, data.values())) if isinstance(data, dict) else set()


def config(**sections):
    Path("game.yaml").write_text(yaml.safe_dump(sections))
    return "game.yaml"


def places(cells, *names):
    return [tuple(cell.axes[name] for name in names) for cell in cells]


def only_behavior(cell):
    (behavior,) = cell.settings.behaviors_by_place.values()
    return behavior


def test_the_default_matrix_is_six_scenes_with_ppo():
    scenes = ["ball", "grid", "push", "crawler", "hallway", "visual-hallway"]

    found = places(cells_of(Plan()), "game", "trainer", "link")

    assert found == [(scene, "ppo", "direct") for scene in scenes]


def test_every_combination_is_a_cell_and_the_peer_has_only_those_that_it_can_tell_apart():
    axes = {"backend": ["fused", "torch"], "num_envs": [1, 3]}

    cells = cells_of(Plan(scenes=["ball"], links=["direct", "protocol"], axes=axes, has_peer=True))

    ours = [("fused", 1), ("fused", 3), ("torch", 1), ("torch", 3)]
    assert places(cells, "program", "link", "backend", "num_envs") == [
        *(("tiltyard", link, *each) for link in ("direct", "protocol") for each in ours),
        ("mlagents-learn", "protocol", "", 1),
        ("mlagents-learn", "protocol", "", 3),
    ]


def test_an_axis_beats_the_config_and_the_rest_of_the_config_stays():
    path = config(default_settings={}, torch_settings={"cpu": True, "threads": 3})
    axes = {"device": ["cuda:1"], "num_learners": [2], "num_collectors": [4]}

    (cell,) = cells_of(Plan(path, scenes=["push"], axes=axes))

    settings = cell.settings
    assert (settings.torch_settings.named_device, settings.torch_settings.threads) == ("cuda:1", 3)
    assert settings.distributed_settings.num_learners == 2
    assert settings.env_settings.num_collectors == 4
    assert not settings.env_settings.fixed_ports


def test_sac_takes_the_bundled_config_or_as_many_gradient_steps_as_ppo():
    ball, hallway = map(only_behavior, cells_of(Plan(scenes=["ball", "hallway"], trainers=["sac"])))

    assert ball.hyperparameters.steps_per_update == 10
    assert hallway.hyperparameters.steps_per_update == 128 / 3
    assert hallway.network_settings.memory


def test_appo_keeps_every_hyperparameter_of_ppo():
    ppo, appo = map(only_behavior, cells_of(Plan(scenes=["ball"], trainers=["ppo", "appo"])))

    assert appo.trainer_type == "appo"
    assert ppo.hyperparameters.model_dump().items() <= appo.hyperparameters.model_dump().items()


@pytest.mark.parametrize(
    ("buffer", "steps", "length"), [(2048, None, 20_000), (40_000, None, 170_000), (40_000, 9, 9)]
)
def test_a_run_is_long_enough_for_four_updates_unless_steps_are_given(buffer, steps, length):
    path = config(default_settings={"hyperparameters": {"buffer_size": buffer}})

    (cell,) = cells_of(Plan(path, scenes=["ball"], steps=steps))

    assert only_behavior(cell).max_steps == length


@pytest.mark.parametrize(("cores", "tried"), [(1, [1, 2, 3, 4]), (64, [1, 2, 3, 4, 8, 16])])
def test_an_own_game_is_tried_with_several_numbers_of_players(build, monkeypatch, cores, tried):
    monkeypatch.setattr(matrix, "usable_cores", lambda: cores)
    path = config(default_settings={}, env_settings={"env_path": build, "num_envs": 3})

    assert [cell.flags for cell in cells_of(Plan(path))] == [{"num_envs": n} for n in tried]


def test_the_peer_gets_the_same_config_without_the_keys_that_it_would_refuse(build):
    behavior = {"reward_signals": {"curiosity": {}}, "hyperparameters": {"beta": 0.5}}
    path = config(
        default_settings={"time_horizon": 9},
        behaviors={"A": behavior},
        environment_parameters={"mass": 2},
    )
    (cell,) = cells_of(Plan(path, {"env_path": build}, axes={"num_envs": [2]}, steps=50))

    written = peer_config(cell.settings)

    loaded = load_settings(written, {})
    assert loaded.behaviors_by_place == cell.settings.behaviors_by_place
    assert (loaded.env_settings.env_path, loaded.env_settings.num_envs) == (build, 2)
    assert loaded.environment_parameters == cell.settings.environment_parameters
    # A new key of ours fails here, until `peer.py` knows that mlagents-learn refuses it.
    assert keys_in(written) - {"A", "mass"} <= set(ML_AGENTS_KEYS.split())
    assert why_peer_cannot(cell.settings, is_behind_protocol=True) is None


@pytest.mark.parametrize(
    ("behavior", "named"),
    [
        ({"trainer_type": "appo"}, "APPO"),
        ({"hyperparameters": {"max_grad_norm": 0.5}}, "max_grad_norm: 0.5"),
        ({"network_settings": {"hidden_units": [8, 4]}}, "hidden_units: [8, 4]"),
        ({"reward_signals": {"rnd": {"network_settings": {"activation": "relu"}}}}, "relu"),
    ],
)
def test_the_peer_is_not_given_a_config_that_would_mean_less_to_it(behavior, named):
    settings = load_settings({"default_settings": behavior}, {})

    assert named in why_peer_cannot(settings, is_behind_protocol=True)
