"""Whole studies, from the command line."""

import re
import sys

import pytest
from PIL import Image

from tests.support.builds import free_port, read_report, running_player
from tests.support.runs import SAC, config
from tests.tuning.studies import RATE
from tiltyard.tuning.folder import StudyFolder
from tiltyard.tuning.record import State

BALL = ["--env", "scene:ball", "--seed", 1]
ONCE = ["--reruns", 0]
SHORT = {"max_steps": 600}
AUTO = {"default_settings": {"trainer_type": "auto", "max_steps": 1500}}


def test_a_study_mends_a_poor_config_and_proves_it_on_fresh_seeds(warm_studies, capsys):
    studies = warm_studies
    poor = config({"stop_at_reward": 0.1}, tune={RATE: [1e-7, 0.01]})

    assert studies.tune(poor, *BALL, "--max-steps", 3000, "--reruns", 1, "--set", f"{RATE}=0") == 0

    own, *others = studies.record.trials
    assert (own.values, len(others)) == ({RATE: 0}, 2)
    assert studies.record.best.fresh_score.value > 2 * own.fresh_score.value
    best = studies.best.behaviors["Ball"]
    assert (best.hyperparameters.learning_rate, best.stop_at_reward) == (0.01, 0.1)
    assert (best.summary_freq, studies.best.env_settings.seed) == (500, -1)
    seeds = [studies.settings_of(run).env_settings.seed for run in (0, 1, "0-0", "1-0")]
    assert seeds == [1, 1, 2, 2]
    assert [row[RATE] for row in studies.table[:1]] == ["0.01"]
    assert Image.open(studies.path / "importance.png").width > 1000
    assert re.search(r"Trial 0 \(yours\)(.*\n){3} +learning_rate +0.01 ", capsys.readouterr().out)


def test_a_resume_adds_trials_and_prunes_the_poor_ones(warm_studies, capsys):
    studies, source = warm_studies, config(tune={RATE: {"min": 1e-4, "max": 1e-3}})
    studies.tune(source, *BALL, *ONCE, "--trials", 3, "--max-steps", 1000)
    record = studies.record
    for trial in record.trials:  # so that any later trial is a poor one
        trial.curve = {tenth: score._replace(value=99) for tenth, score in trial.curve.items()}
    StudyFolder(studies.path).write(record)

    assert studies.tune(source, *BALL) == 1
    assert studies.tune(source, *BALL, "--resume", "--max-steps", 2000) == 1
    assert studies.tune(None, "--resume", "--trials", 4) == 0
    assert studies.tune(None, "--resume", "--trials", 5, "--no-pruning") == 0

    assert re.search("--resume to continue.*began with other", capsys.readouterr().err, re.DOTALL)
    assert studies.record.trials[:3] == record.trials
    assert studies.states[3:] == [State.PRUNED, State.FINISHED]
    steps = [max(studies.path.glob(f"trials/{n}/Ball/Ball-*.pt")).stem[5:] for n in (3, 4)]
    assert int(steps[0]) < 600 < 1000 < int(steps[1])


def test_a_failing_trial_is_recorded_and_passed_over(warm_studies):
    section = {"init_path": [None, "missing.pt"], "hyperparameters.batch_size": [32, 64]}

    assert warm_studies.tune(config(SHORT, tune=section), *BALL, *ONCE) == 0

    failed = [row for row in warm_studies.table if row["State"] == "failed"]
    assert [row["init_path"] for row in failed] == ["missing.pt"] * 2
    assert "missing.pt" in failed[0]["Failure"]
    assert warm_studies.states.count(State.FINISHED) == 2


def test_a_game_that_does_not_start_ends_the_study_at_once(warm_studies, capsys):
    assert warm_studies.tune(config(SHORT), "--env", "no/such/Game") == 1

    assert "Your own config could not be trained" in capsys.readouterr().err
    assert warm_studies.tune(config(SHORT), *BALL, *ONCE, "--trials", 1) == 0  # with no --force


@pytest.mark.slow
def test_under_self_play_trials_play_a_common_opponent(warm_studies, capsys):
    source = config({"self_play": {}, "max_steps": 6000}, tune={RATE: [0, 0.01]})
    flags = ["--env", "scene:duel", "--seed", 1, "--set", f"{RATE}=0", "--games", 200]

    assert warm_studies.tune(source, *flags, *ONCE) == 0

    own, learner = warm_studies.record.trials
    assert 0.35 < own.score.value < 0.65 < learner.score.value  # the first plays itself
    assert list(learner.curve) == [5]
    assert "points against trial 0." in capsys.readouterr().out


def in_the_editor(studies, source, *flags, scene="late"):
    """Return the events of the Editor, in which Play is pressed once."""
    port, report = free_port(), studies.directory / "editor.jsonl"
    with running_player(port, "--scene", scene, "--wait-for-trainer", "--report", report) as editor:
        assert studies.tune(source, "--editor-port", port, *flags) == 0
        assert editor.wait(30) == 0
    assert [line["outcome"] for line in read_report(report, "end")] == ["stopped"]
    assert len(read_report(report, "welcome")) == 1
    return read_report(report, "orders")


def test_trials_take_turns_in_the_editor_and_each_begins_the_curriculum_anew(warm_studies):
    criteria = {"behavior": "Late", "measure": "progress", "threshold": 0.5}
    lessons = [
        {"name": "easy", "value": 1, "completion_criteria": criteria},
        {"name": "hard", "value": 2},
    ]
    source = config({"max_steps": 300}, environment_parameters={"size": {"curriculum": lessons}})
    flags = ["--trials", 2, "--jobs", 2, "--behavior", "Late", *ONCE]

    orders = in_the_editor(warm_studies, source, *flags)

    sent = [(each["parameters"]["size"], each["reset"]) for each in orders if each["parameters"]]
    assert sent == [(1, True), (2, False)] * 2
    assert [trial.score.lessons for trial in warm_studies.record.trials] == [1, 1]
    assert all(each.name.startswith("behaviors.Late.") for each in warm_studies.record.space)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--resume"], "no study to resume"),
        (["--num-runs", 2], "--reruns sets"),
        (["--behavior", "Bal"], "has only 'Ball'"),
        (["--opponent", "none.onnx"], "none.onnx does not exist"),
    ],
)
def test_a_wrong_line_is_refused_before_any_trial(studies, capsys, flags, words):
    assert studies.tune(None, *BALL, *flags) == 1

    assert words in capsys.readouterr().err
    assert studies.states == []


def test_without_optuna_one_line_says_what_to_install(studies, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)

    assert studies.tune(None, *BALL) == 1
    assert capsys.readouterr().err.endswith("Install it: pip install optuna\n")


@pytest.mark.slow
def test_auto_tunes_the_trainer_that_it_chose_even_in_the_editor(warm_studies):
    in_the_editor(warm_studies, AUTO, "--trials", 2, *ONCE, scene="ball")

    assert warm_studies.states == [State.FINISHED] * 2
    assert warm_studies.best.behaviors["Ball"].trainer_type == "dsac"
    assert "hyperparameters.n_step" in warm_studies.record.trials[1].values


@pytest.mark.slow
def test_matches_are_played_in_the_editor_too(warm_studies, capsys):
    source = config({"self_play": {}, "max_steps": 2000})

    in_the_editor(warm_studies, source, "--trials", 2, "--reruns", 1, "--games", 20, scene="duel")

    assert all(trial.fresh_score for trial in warm_studies.record.trials)
    assert re.search(r"against trial \d on fresh seeds", capsys.readouterr().out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "game"),
    [
        (SAC, "scene:ball"),
        ({"trainer_type": "appo"}, "scene:ball"),
        ({"trainer_type": "poca"}, "scene:team"),
        ({}, "gym:CartPole-v1"),
    ],
    ids=["sac", "appo", "poca", "gym"],
)
def test_other_trainers_and_games_are_tuned(warm_studies, keys, game):
    source = config(keys, {"max_steps": 4000})

    assert warm_studies.tune(source, "--env", game, "--trials", 2, *ONCE) == 0

    assert warm_studies.states == [State.FINISHED] * 2
    assert list(warm_studies.path.rglob("*.npz")) == []
