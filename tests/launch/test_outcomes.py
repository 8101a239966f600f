"""The best model, stopping at a reward, several seeds, and users' own writers."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest
import yaml

import tiltyard
from tests.support import levels
from tests.support.meddling import meddle
from tests.support.runs import config
from tiltyard.checkpoints.loading import read_newest
from tiltyard.checkpoints.run_folder import CheckpointStore, RunFolder, Score
from tiltyard.errors import CheckpointError, SettingsError
from tiltyard.launch.run import run_training
from tiltyard.launch.signals import StopRequest
from tiltyard.runtime.best_model import BestModel
from tiltyard.settings.load import settings_of_resumed_run
from tiltyard.settings.run import CheckpointSettings

WRITERS = """
class Lines:
    def __init__(self, folder):
        self.file = (folder / "lines.txt").open("w")

    def write(self, summary):
        print(summary.behavior, summary.step, file=self.file)

    def close(self):
        self.file.close()


class Broken:
    def __init__(self, folder):
        pass

    def write(self, summary):
        raise ConnectionError("the service is down")
"""


LEVELS = "python:tests.support.levels:Levels"


def paying(*pays, threshold=0.0):
    criteria = {"behavior": "Levels", "threshold": threshold, "min_lesson_length": 100}
    lessons = [{"name": str(pay), "value": pay, "completion_criteria": criteria} for pay in pays]
    del lessons[-1]["completion_criteria"]
    return {"environment_parameters": {"pay": {"curriculum": lessons}}}


def best_reward(results, behavior):
    return results.log("training_status")[behavior].get("best_reward")


def test_the_best_model_outlasts_a_worse_one_and_a_resume(results):
    results.train(config({"hyperparameters": {"learning_rate": 0.005}, "max_steps": 6000}))
    best, step = (results.path / "Ball-best.onnx").read_bytes(), results.checkpoint().step

    place = {"results_dir": results.directory, "run_id": "run", "seed": 2}
    with tiltyard.Trainer(**place, resume=True, max_steps=step + 2000) as trainer:
        trainer.set_weights({"Ball": {"actor.head.bias": [9, 9]}})  # it tips the ball off at once
        assert trainer.learn().mean_rewards["Ball"] < best_reward(results, "Ball") / 2

    assert (results.path / "Ball-best.onnx").read_bytes() == best
    assert (results.path / "Ball.onnx").read_bytes() != best


def test_the_best_model_is_judged_again_when_the_rewards_have_changed(results, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "tiltyard")
    source = config({"hyperparameters": {"learning_rate": 0.005}, "max_steps": 8000})
    results.train(source, max_steps=1500)
    old, reward = (results.path / "Ball-best.onnx").read_bytes(), best_reward(results, "Ball")
    meddle(monkeypatch, lambda step, _: replace(step, rewards=step.rewards / 1000))

    results.train(source, resume=True)

    assert 0 < best_reward(results, "Ball") < reward / 10
    assert (results.path / "Ball-best.onnx").read_bytes() != old
    assert (results.path / "Ball-best-earlier.onnx").read_bytes() == old
    step = results.log("training_status")["Ball"]["best_step"]
    assert f"New best model of 'Ball', from step {step}," in caplog.text


def test_a_few_episodes_after_a_resume_do_not_beat_the_mean_of_many(results):
    results.train(config({"max_steps": 4000}))
    folder = RunFolder(CheckpointSettings(results_dir=results.directory, run_id="run"))
    folder.status.read()
    store = CheckpointStore(folder, "Ball", keep=0)
    record = store.best()
    best = BestModel(store, SimpleNamespace(version=1, name="Ball"), is_rated=False)

    best.consider(Score(record.reward + 1, 4100, episodes=20), results.checkpoint)
    best.save(lambda _: b"lucky")
    assert (store.best(), record.episodes) == (record, 100)

    best.consider(better := Score(record.reward + 1, 4900, episodes=100), results.checkpoint)
    best.save(lambda _: b"better")
    assert store.best() == better


def test_a_stop_right_after_a_resume_keeps_the_reward_of_the_checkpoint(results):
    results.train(config())
    before = results.log("training_status")["Ball"]["final_checkpoint"]["reward"]

    with tiltyard.Trainer(results_dir=results.directory, run_id="run", resume=True) as trainer:
        trainer.learn(0)

    assert results.log("training_status")["Ball"]["final_checkpoint"]["reward"] == before > 0


def test_weights_that_never_learned_are_no_best_model(results):
    results.train(config({"hyperparameters": {"buffer_size": 5000}}))

    assert not (results.path / "Ball-best.onnx").exists()


def test_episodes_of_an_earlier_lesson_decide_nothing_in_the_next(results):
    source = config({"max_steps": 12000}, **paying(10, 1, 0, threshold=5))

    results.train(source, LEVELS, num_envs=120, num_collectors=1, stop_at_reward=5)

    assert results.checkpoint("Levels").lessons == {"pay": 1}
    assert best_reward(results, "Levels") == 1


def test_a_run_is_not_solved_by_episodes_of_an_earlier_lesson(results):
    source = config({"max_steps": 12000}, **paying(10, 1, threshold=5))

    results.train(source, LEVELS, num_envs=120, num_collectors=1, stop_at_reward=5)

    assert results.checkpoint("Levels").step > 12000


def test_the_first_summaries_after_a_resume_wait_for_the_long_episodes(results, caplog):
    flags = {"num_envs": 20, "num_collectors": 1, "env_args": ["length=100", "short=4"]}
    results.train(config({"max_steps": 100}), LEVELS, **flags)

    caplog.set_level(logging.INFO, "tiltyard")
    results.train(config({"max_steps": 4000}), LEVELS, resume=True, **flags)

    assert results.column("Environment/Cumulative Reward", "Levels")[0] > 0.3
    before_a_reward = caplog.text.partition("Mean Reward")[0]
    assert "The reward is shown once the longer episodes have ended too." in before_a_reward
    assert "No episode was completed" not in before_a_reward


@pytest.mark.parametrize(("env", "members"), [("Levels", 1), ("several", 3)])
@pytest.mark.parametrize("seed", [10, -1])
def test_no_two_environments_of_several_runs_share_a_seed(results, env, members, seed):
    levels.SEEDS.clear()
    flags = {"num_envs": 4, "num_collectors": 1, "num_runs": 2, "seed": seed}

    results.train(config({"max_steps": 10}), f"python:tests.support.levels:{env}", **flags)

    first = levels.SEEDS[0]
    assert sorted(levels.SEEDS) == list(range(first, first + 8 * members))


def test_training_stops_at_a_reward_but_only_in_the_last_lesson(results):
    criteria = {"behavior": "Ball", "measure": "progress", "threshold": 0.1}
    lessons = [
        {"name": "first", "value": 500, "completion_criteria": criteria},
        {"name": "last", "value": 500},
    ]
    parameters = {"gravity": {"curriculum": lessons}}
    source = config({"max_steps": 30000}, environment_parameters=parameters)

    results.train(source, stop_at_reward=-5)

    assert 3000 < results.checkpoint().step < 6000


def test_several_seeds_get_a_folder_each_and_a_used_one_is_refused_first(results):
    results.train(config({"max_steps": 100}), run_id="run-1")
    with pytest.raises(CheckpointError, match="run-1 holds an earlier run"):
        results.train(config(), num_runs=2)
    assert not (results.directory / "run-0").exists()

    results.train(config({"max_steps": 100}), num_runs=2, force=True)
    results.train(config({"max_steps": 300}), num_runs=3, resume=True)

    folders = [results.directory / f"run-{number}" for number in range(3)]
    saved = [yaml.safe_load((folder / "configuration.yaml").read_text()) for folder in folders]
    assert [each["env_settings"]["seed"] for each in saved] == [1, 2, 3]
    assert all(read_newest(folder / "Ball").step > 300 for folder in folders)


def test_seeds_that_were_stopped_in_the_first_run_resume_as_they_were_asked_for(
    results, monkeypatch, caplog
):
    results.train(config({"max_steps": 100}), run_id="source")
    results.train(config({"max_steps": 600}), num_runs=2)
    with monkeypatch.context() as patch:
        patch.setattr(StopRequest, "__call__", lambda _: "Initializing" in caplog.text)
        caplog.set_level(logging.INFO, "tiltyard")
        results.train(config({"max_steps": 100}), num_runs=2, force=True, initialize_from="source")
    assert not read_newest(results.directory / "run-1" / "Ball")
    caplog.clear()

    typed = {"results_dir": str(results.directory), "run_id": "run", "num_runs": 2, "resume": True}
    run_training(settings_of_resumed_run(typed))

    assert caplog.text.count("Initializing from") == 1
    assert read_newest(results.directory / "run-1" / "Ball").step < 600


def test_writers_come_by_import_path_or_entry_point_and_may_fail(
    results, tmp_path, monkeypatch, caplog
):
    (tmp_path / "my_writers.py").write_text(WRITERS)
    package = tmp_path / "my_writers-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: my-writers\nVersion: 1\n")
    (package / "entry_points.txt").write_text(
        "[tiltyard.stats_writers]\nlines = my_writers:Lines\n"
    )
    monkeypatch.syspath_prepend(tmp_path)

    results.train(config({"max_steps": 1000}, stats_writers=["my_writers:Broken", "lines"]))

    assert (results.path / "lines.txt").read_text().splitlines() == ["Ball 500", "Ball 1000"]
    assert caplog.text.count("the service is down") == 1


@pytest.mark.parametrize("name", ["absent", "absent:Writer", "json:absent", "a b:c"])
def test_a_writer_that_is_not_there_is_refused_before_anything_starts(results, name):
    with pytest.raises(SettingsError, match="stats_writers"):
        results.train(config(stats_writers=[name]))

    assert not results.path.exists()
