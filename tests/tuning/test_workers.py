"""Studies in several processes, which are stopped, killed and spread over Ray."""

import psutil
import pytest

from tests.support.builds import free_port, is_running, read_report, wait_until
from tests.support.cluster import RAY_PORT, machines
from tests.support.runs import ask_to_stop, config, descendants, spawned
from tiltyard.tuning.record import State

pytestmark = pytest.mark.slow


def with_players(build, results, *options):
    report = ["--report", results.directory / "players.jsonl"]
    return ["--env", build, "--env-args", "--scene", "ball", *report, *options]


@pytest.mark.parametrize("stop", [psutil.Process.kill, ask_to_stop], ids=["kill", "ctrl-c"])
def test_a_stopped_study_leaves_no_process_and_loses_only_its_open_trials(
    results, studies, build, stop
):
    flags = ["--trials", 5, "--jobs", 2, "--reruns", 0, "--base-port", free_port()]
    flags += with_players(build, results, "--step-ms", 5)

    with results.command(config(), *flags, command="tune") as tuner:
        results.wait_for("Trial 3 starts")
        children = descendants(tuner)
        # On Windows, a virtual environment's python.exe only starts the real one.
        stop(tuner if stop is ask_to_stop else spawned(tuner)[0].parent())
        status = tuner.wait(60)
        wait_until(lambda: not any(is_running(child.pid) for child in children))
    before = studies.record
    assert (status == 0) == (stop is ask_to_stop) == ("Add --resume" in results.output)
    assert 2 <= len(before.ended) < len(before.trials)
    assert studies.best.behaviors.keys() == {"Ball"}

    assert studies.tune(None, "--resume") == 0

    after = studies.record
    assert [trial.score is not None for trial in after.trials] == [True] * 5
    assert all(trial == after.trials[trial.number] for trial in before.ended)
    assert all(trial.values == after.trials[trial.number].values for trial in before.trials)
    starts = read_report(results.directory / "players.jsonl", "start")
    assert len({start["port"] for start in starts}) == 2  # one for each job
    assert studies.settings_of(0).torch_settings.threads  # a share of the cores


def test_a_trial_whose_process_dies_fails_alone(results, studies, build):
    flags = ["--trials", 3, "--reruns", 0, *with_players(build, results, "--step-ms", 5)]

    with results.command(config(), *flags, command="tune") as tuner:
        results.wait_for("Trial 1 starts")
        spawned(tuner)[0].kill()
        assert tuner.wait(120) == 0, results.output

    assert studies.states == [State.FINISHED, State.FAILED, State.FINISHED]
    assert "Its process ended" in studies.record.trials[1].failure


def test_a_study_ends_when_its_game_keeps_failing(results, studies, build, tmp_path):
    with results.command(config(), *with_players(build, results), command="tune") as tuner:
        wait_until(lambda: read_report(tmp_path / "players.jsonl", "welcome"), 120)
        next(tmp_path.glob("Game.*")).unlink()
        assert tuner.wait(120) == 1

    assert "3 runs in a row failed" in results.output
    assert studies.states == [State.FINISHED, *[State.OPEN] * 3]  # for a resume


def test_trials_and_their_opponent_travel_to_ray_and_back(results, studies):
    pytest.importorskip("ray")
    source = config({"self_play": {}, "max_steps": 2000})
    flags = ["--env", "scene:duel", "--trials", 3, "--reruns", 1, "--games", 20]

    with machines(1) as (head,):
        head.start_ray(head, cpus=2)
        flags += ["--ray-address", f"{head.address}:{RAY_PORT}"]
        with results.command(source, *flags, on=head, command="tune") as tuner:
            assert tuner.wait(400) == 0, results.output
            wait_until(lambda: not head.processes("spawn_main"))

    assert all(trial.fresh_score for trial in studies.record.trials), results.output
    assert (studies.path / "trials" / "2" / "Duel.onnx").is_file()
    assert results.output.index("Trial 2 starts") < results.output.index("Trial 1 ended")
    assert studies.best.distributed_settings.ray_address is None
