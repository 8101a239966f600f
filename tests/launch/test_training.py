"""Whole runs in one process."""

import logging

import onnxruntime
import pytest
import torch
import yaml

from tests.support.builds import read_report
from tests.support.runs import SAC, Results, config
from tiltyard.errors import CheckpointError, SettingsError, TrainingError

MEMORY = {"network_settings": {"memory": {"sequence_length": 4, "memory_size": 8}}}


@pytest.fixture(autouse=True)
def _hear_everything(caplog):
    caplog.set_level(logging.INFO, "tiltyard")


def same_tensors(first, second):
    return all(torch.equal(first[name], second[name]) for name in first)


def test_a_run_leaves_the_folder_that_ml_agents_would(results, caplog):
    results.train(config({"checkpoint_interval": 400, "keep_checkpoints": 2}))

    step = results.checkpoint().step
    assert 1500 < step < 1700
    assert results.column("Step") == [500, 1000, 1500]
    assert "Ball. Step: 1000. Time Elapsed:" in caplog.text
    assert len(list((results.path / "Ball").glob("Ball-*.onnx"))) == 2
    assert results.log("training_status")["Ball"]["final_checkpoint"]["steps"] == step
    session = onnxruntime.InferenceSession(results.path / "Ball.onnx")
    assert session.get_inputs()[0].shape[1:] == [8]
    saved = yaml.safe_load((results.path / "configuration.yaml").read_text())
    assert saved["behaviors"]["Ball"]["max_steps"] == 1500
    nodes = results.log("timers")["children"]
    assert nodes["environment"]["count"] == nodes["acting"]["count"] > step / 12
    gradient_steps = nodes["update"]["children"]["gradient_step"]["count"]
    assert gradient_steps == results.checkpoint().state["optimizer"]["steps"] >= 4 * 3 * 8


@pytest.mark.parametrize("changes", [{}, SAC, MEMORY], ids=["ppo", "sac", "memory"])
def test_one_player_and_one_seed_give_the_same_weights(tmp_path, build, changes):
    def weights(folder, seed):
        results = Results(tmp_path / folder)
        results.train(config(changes), build, env_args=["--scene", "ball"], seed=seed)
        return results.checkpoint().state["weights"]

    first = weights("first", 1)

    assert same_tensors(first, weights("again", 1))
    assert not same_tensors(first, weights("other", 2))


@pytest.mark.parametrize("changes", [{}, SAC, MEMORY], ids=["ppo", "sac", "memory"])
def test_both_back_ends_take_the_same_course(tmp_path, changes):
    def weights(backend):
        results = Results(tmp_path / backend)
        results.train(config(changes, {"max_steps": 600}), backend=backend)
        return results.checkpoint().state["weights"]

    torch.testing.assert_close(weights("fused"), weights("torch"), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "changes", [[], [SAC], [MEMORY], [SAC, MEMORY]], ids=["ppo", "sac", "ppo-memory", "sac-memory"]
)
@pytest.mark.parametrize(
    ("options", "models"),
    [
        (["--scene", "ragged", "--fresh-ids"], ["Ragged"]),
        (["--scene", "late"], ["Echo", "Late"]),
        (["--scene", "teams"], ["Team"]),
        (["--scene", "images"], ["Images"]),
    ],
    ids=["ragged", "late", "teams", "images"],
)
def test_every_kind_of_game_trains_to_a_model(results, build, changes, options, models):
    small = {"max_steps": 400, "network_settings": {"vis_encode_type": "fully_connected"}}

    results.train(config(*changes, small), build, env_args=options)

    assert results.models() == models
    for name in models:
        assert results.checkpoint(name).state["optimizer"]["steps"] > 0


@pytest.mark.parametrize("changes", [{}, SAC], ids=["ppo", "sac"])
def test_a_resume_takes_up_all_that_was_saved(results, changes):
    results.train(config(changes))
    saved = results.checkpoint()

    results.train(config(changes), resume=True)  # past max_steps, so it only loads and saves

    loaded = results.checkpoint()
    assert (loaded.step, loaded.state["version"]) == (saved.step, saved.state["version"])
    for part in ("weights", "optimizer", "normalizer"):
        assert same_tensors(saved.state[part], loaded.state[part])
    results.train(config(changes), resume=True, max_steps=2600)
    assert results.column("Step") == [500, 1000, 1500, 2000, 2500]


def test_sac_resumes_with_its_entropy_coefficient_and_its_replay(results, caplog):
    source = config(SAC, {"hyperparameters": {"save_replay_buffer": True, "learning_rate": 0.02}})
    results.train(source)
    before = results.column("Policy/Continuous Entropy Coeff")[-1]

    results.train(source, resume=True, max_steps=2000)

    assert results.column("Policy/Continuous Entropy Coeff")[-1] < before < 0.6
    loaded = next(r for r in caplog.records if r.message.startswith("Loaded"))
    assert loaded.args[0] > 1500


def test_a_run_from_other_weights_explores_by_its_own_init_entcoef(results):
    results.train(config(SAC, {"hyperparameters": {"init_entcoef": 0.01}}), run_id="parent")

    results.train(config(SAC), initialize_from="parent")

    assert results.column("Policy/Continuous Entropy Coeff")[0] > 0.9


def test_another_run_can_start_from_the_weights(results):
    results.train(config(), run_id="parent")
    parent = Results(results.directory)
    parent.path = results.directory / "parent"

    results.train(config({"max_steps": 100}), initialize_from="parent")

    child = results.checkpoint()
    assert child.step < 256
    assert child.state["optimizer"]["steps"] == 0
    assert same_tensors(parent.checkpoint().state["weights"], child.state["weights"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"network_settings": {"hidden_units": 8}}, r"hidden_units was 16 and is now 8 \(actor"),
        ({"network_settings": {"normalize": False}}, "normalize was True and is now False"),
        ({"hyperparameters": {"shared_critic": True}}, "shared_critic"),
        (SAC, "trainer_type was ppo and is now sac"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_and_kept(results, change, words):
    results.train(config({"max_steps": 300}))
    saved = (results.path / "Ball" / "checkpoint.pt").read_bytes()

    with pytest.raises(CheckpointError, match=words):
        results.train(config(change), resume=True)

    assert (results.path / "Ball" / "checkpoint.pt").read_bytes() == saved


def test_lessons_reach_the_game_with_a_reset_and_survive_a_resume(results, build, tmp_path):
    criteria = {"behavior": "Echo", "measure": "progress", "threshold": 0.5, "require_reset": True}
    lessons = [
        {"name": "easy", "value": 1, "completion_criteria": criteria},
        {"name": "hard", "value": 2},
    ]
    source = config(environment_parameters={"level": {"curriculum": lessons}})

    def orders(report, **flags):
        results.train(source, build, env_args=["--report", str(tmp_path / report)], **flags)
        return read_report(tmp_path / report, "orders")

    first, second = orders("fresh")
    (resumed,) = orders("resumed", resume=True, max_steps=10 * 400)

    assert results.column("Environment/Lesson Number/level", "Echo") == [0] + [1] * 7
    assert second["reset"]
    assert first["parameters"] != second["parameters"] == resumed["parameters"]


def test_a_behaviour_missing_from_the_config_is_named(results):
    with pytest.raises(SettingsError, match="'Ball', but the config lists 'ball'"):
        results.train({"behaviors": {"ball": {}}})


def test_a_buffer_too_large_for_the_machine_is_refused_with_its_size(results):
    huge = {"max_steps": 10**12, "hyperparameters": {"buffer_size": 10**11}}

    with pytest.raises(TrainingError, match=r"needs [\d,.]+ GB .* Lower buffer_size"):
        results.train(config(SAC, huge), "scene:grid")


def test_a_crowd_of_agents_gets_a_warning_about_its_horizon(results, caplog):
    results.train(config(), env_args=["agents=200"])

    assert "'Ball' has 200 agents, so its trajectories are cut after about 2 steps" in caplog.text
