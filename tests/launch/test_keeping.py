"""Mistaken or unusual commands leave an earlier run as it was."""

import logging
import shutil

import numpy as np
import pytest

import tiltyard
from tests.support.runs import SAC, config
from tiltyard.checkpoints import layout
from tiltyard.checkpoints.replay import read_replay, write_replay
from tiltyard.cli.main import main
from tiltyard.errors import CheckpointError
from tiltyard.experience.rollout import TRAJECTORY, Rollout
from tiltyard.settings.behavior import merge

SHORT = {"max_steps": 600}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_force_does_not_delete_the_replaced_run_that_it_is_to_start_from(results):
    results.train(config(SHORT))
    results.train(config(SHORT), force=True, seed=2)
    before = contents(results.path)

    with pytest.raises(CheckpointError, match="would delete it"):
        results.train(config(SHORT), force=True, initialize_from="run/run_logs/replaced_run")

    assert contents(results.path) == before


def test_a_refused_resume_leaves_the_record_of_the_settings(results):
    results.train(config(SHORT))
    before = (results.path / "configuration.yaml").read_text()

    with pytest.raises(CheckpointError, match="hidden_units"):
        results.train(config({"network_settings": {"hidden_units": 8}}), resume=True)

    assert (results.path / "configuration.yaml").read_text() == before


def test_inference_with_force_leaves_the_curves(results):
    results.train(config(SHORT))
    before = contents(results.path / "Ball")

    place = {"results_dir": results.directory, "run_id": "run", "env": "scene:ball"}
    with tiltyard.Trainer(config(SHORT), **place, inference=True, force=True) as trainer:
        assert trainer.learn(600).summaries

    assert before.items() <= contents(results.path / "Ball").items()


def test_no_model_of_the_users_is_replaced_unasked(results):
    results.train(config({"max_steps": 10}))  # too short for a best model
    (results.path / "Ball-best.onnx").write_bytes(b"mine")

    results.train(config(), resume=True)

    kept = results.path / "Ball-best-earlier.onnx"
    export = ["export", str(results.path / "Ball" / "checkpoint.pt"), "-o", str(kept)]
    assert main(export) == 1
    assert kept.read_bytes() == b"mine"
    assert main([*export, "--force"]) == 0
    assert kept.read_bytes() == (results.path / "Ball.onnx").read_bytes()


def test_a_folder_under_a_name_that_we_would_escape_is_resumed(results, build):
    name = "Long" * 25
    flags = {"env_args": ["--scene", "echo", "--behavior", name]}
    results.train(config(SHORT), build, **flags)
    (ours,) = (path.parent for path in results.path.glob("*/checkpoint.pt"))
    assert ours.name != name
    shutil.move(ours, results.path / name)
    step = results.checkpoint(name).step

    results.train(config({"max_steps": 10}), build, resume=True, **flags)

    assert results.checkpoint(ours.name).step >= step


def test_a_replay_from_before_trajectories_knew_of_groups_loads_whole(results, caplog):
    caplog.set_level(logging.INFO, "tiltyard")
    source = config(SAC, SHORT, {"hyperparameters": {"save_replay_buffer": True}})
    results.train(source)
    step, path = results.checkpoint().step, results.path / "Ball" / layout.REPLAY
    fields = [(name, TRAJECTORY[name]) for name in TRAJECTORY.names if name != "leaves_group"]
    first_form = np.dtype(fields, align=True)
    rollouts = [
        Rollout(each.rows, each.trajectories[list(first_form.names)].astype(first_form))
        for each in read_replay(path)
    ]
    write_replay(path, rollouts)

    curious = merge(source, config({"reward_signals": {"extrinsic": {}, "curiosity": {}}}, SAC))
    results.train(curious, resume=True, max_steps=step + 100)

    assert f"Loaded {step} steps" in caplog.text
    assert results.checkpoint().state["optimizer"]["rewards.curiosity.steps"] > 0
