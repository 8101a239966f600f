"""The command in a process of its own: collectors, signals, kills and the Editor."""

import random
import signal
import sys
import time
from pathlib import Path

import pytest

from tests.support.builds import free_port, is_running, running_player, wait_until
from tests.support.platforms import needs_posix, not_under_wine
from tests.support.runs import ENDLESS, SAC, ask_to_stop, config, descendants, spawned

SUMMARY = "Ball. Step:"
BALL = ["--env-args", "--scene", "ball"]


def mapped_segments(processes):
    if sys.platform != "linux":
        return set()
    paths = {area.path for process in processes for area in process.memory_maps()}
    return {Path(path.removesuffix(" (deleted)")) for path in paths if "/dev/shm/" in path}


@pytest.mark.parametrize("threaded", [False, True])
@pytest.mark.parametrize("changes", [{}, SAC], ids=["ppo", "sac"])
def test_two_collectors_train_one_policy(results, threaded, changes):
    source = config(changes, {"max_steps": 30000, "summary_freq": 5000, "threaded": threaded})

    results.train(source, num_envs=2, num_collectors=2)

    state = results.checkpoint().state
    assert state["optimizer"]["steps"] > (1400 if changes else 2000)
    # Each step was learnt from once, but for a last report that came after max_steps.
    assert 30000 < state["normalizer"][0][0] - 1 <= results.checkpoint().step
    assert results.log("timers")["children"]["acting"]["is_parallel"]


def test_threaded_players_are_about_one_update_behind(results):
    slow_updates = {"hyperparameters": {"buffer_size": 4096, "num_epoch": 20}, "time_horizon": 2}

    def age(threaded):
        length = {"max_steps": 40000, "summary_freq": 20000, "threaded": threaded}
        results.train(config(slow_updates, length), force=True)
        return results.column("Policy/Lag")[-1]

    assert age(threaded=False) < 0.1 < age(threaded=True) < 1.1


@pytest.mark.parametrize(("name", "collectors"), [("SIGINT", 1), ("SIGTERM", 2)])
def test_a_signal_saves_exports_and_ends_every_process(results, build, name, collectors):
    flags = ["--env", build, "--num-envs", 2, "--num-collectors", collectors, *BALL]
    with results.command(config(ENDLESS), *flags) as trainer:
        results.wait_for(SUMMARY, 2)
        others = descendants(trainer)

        ask_to_stop(trainer, getattr(signal, name))

        assert trainer.wait(30) == 0
        wait_until(lambda: not any(is_running(other.pid) for other in others))
    assert results.models() == ["Ball"]
    assert results.checkpoint().step >= 1000
    assert "Traceback" not in results.output


def test_a_signal_cuts_a_long_update_short(results):
    endless_update = {"hyperparameters": {"buffer_size": 600, "num_epoch": 10**7}}
    with results.command(config(ENDLESS, endless_update), "--env", "scene:ball") as trainer:
        results.wait_for(SUMMARY)
        time.sleep(0.5)

        ask_to_stop(trainer)

        assert trainer.wait(60) == 0
    assert results.models() == ["Ball"]
    assert results.checkpoint().state["version"] == 1


def test_nothing_outlives_a_killed_trainer(results, build):
    flags = ["--env", build, "--num-envs", 2, "--num-collectors", 2, *BALL]
    with results.command(config(ENDLESS), *flags) as trainer:
        results.wait_for("Connected to Unity", 2)
        results.wait_for(SUMMARY, 2)
        others = descendants(trainer)
        segments = mapped_segments(others)

        trainer.kill()

        wait_until(lambda: not any(is_running(other.pid) for other in others), 10)
    assert len(others) >= 4
    assert segments or sys.platform != "linux"
    assert not any(segment.exists() for segment in segments)


@needs_posix("rewrites the script of a running player")
def test_a_dead_collector_is_replaced_even_if_its_first_player_fails(results, build):
    flags = ["--env", build, "--restarts-rate-limit-period-s", 2, *BALL]
    with results.command(config(ENDLESS, {"threaded": True}), *flags) as trainer:
        results.wait_for(SUMMARY)
        (collector,) = spawned(trainer)
        script = Path(build).read_text()
        Path(build).write_text("#!/bin/sh\nexit 9\n")

        collector.kill()

        results.wait_for("Collector 0 died")
        results.wait_for("Restarting it")
        Path(build).write_text(script)
        results.wait_for(SUMMARY, results.output.count(SUMMARY) + 3)


def test_a_collector_that_dies_while_starting_is_not_started_again(results):
    source = config(ENDLESS, {"threaded": True})
    with results.command(source, "--editor-port", free_port()) as trainer:
        results.wait_for("Listening on port")
        (collector,) = spawned(trainer)

        collector.kill()

        assert trainer.wait(60) == 1
    assert "while starting" in results.output


@pytest.mark.parametrize("kills", [3, pytest.param(20, marks=pytest.mark.slow)])
def test_every_kill_is_followed_by_a_resume_that_works(results, kills):
    criteria = {"behavior": "Ball", "threshold": -100}
    lessons = [
        {"name": "a", "value": 1, "completion_criteria": criteria},
        {"name": "b", "value": 2},
    ]
    # It saves so often that it spends most of its time saving.
    source = config(
        ENDLESS,
        {"checkpoint_interval": 100, "network_settings": {"hidden_units": 256}},
        environment_parameters={"mass": {"curriculum": lessons}},
    )
    moments, step = random.Random(0), 0
    for life in range(kills):
        with results.command(source, "--env", "scene:ball", *["--resume"][:life]) as trainer:
            results.wait_for(SUMMARY, 2)
            time.sleep(moments.uniform(0, 0.5))
            trainer.kill()
        if life:
            assert f"Resuming training from step {step}." in results.output
            assert "is in lesson 'a'" not in results.output
        assert "WARNING" not in results.output
        assert results.checkpoint().step > step
        step = results.checkpoint().step

    steps = results.column("Step")
    assert steps == sorted(set(steps))


def test_the_editor_may_stop_and_play_until_its_agents_change(results):
    port, steps = free_port(), []
    with results.command(config(ENDLESS), "--editor-port", port) as trainer:
        results.wait_for("pressing the Play button")
        for plays in (1, 2):
            with running_player(port, "--scene", "ball", "--quit-after", 60):
                results.wait_for("Copied", plays)
            steps.append(results.checkpoint().step)

        with running_player(port, "--scene", "echo", "--behavior", "Ball"):
            assert trainer.wait(60) == 1

    assert 500 < steps[0] < steps[1] - 500
    assert "The agents of 'Ball' have changed during the run: " in results.output
    assert "Traceback" not in results.output


def test_inference_warns_without_weights_and_saves_nothing(results):
    huge = {"max_steps": 10**12, "hyperparameters": {"buffer_size": 10**12}}
    with results.command(config(SAC, huge), "--env", "scene:ball", "--inference") as trainer:
        results.wait_for("Not Training.", 2)
        ask_to_stop(trainer)
        assert trainer.wait(30) == 0

    assert "'Ball' has no weights to load" in results.output
    lines = results.output.splitlines()
    first = next(number for number, line in enumerate(lines) if "Not Training." in line)
    assert "Not Training." in lines[first + 1]  # launchers count them in a row
    assert "[INFO] Learning was interrupted. Please wait while the graph is generated." in lines
    assert results.checkpoint() is None


@not_under_wine("a collector is too slow there to get ahead of the learner")
@pytest.mark.parametrize("lag", [1, 3])
def test_appo_runs_up_to_its_lag_ahead_and_still_updates_on_one_buffer(results, lag):
    hyper = {"buffer_size": 2048, "num_epoch": 150, "max_policy_lag": lag}
    keys = {"trainer_type": "appo", "time_horizon": 2, "max_steps": 30000, "summary_freq": 15000}

    results.train(config(keys, {"hyperparameters": hyper}))

    assert lag / 3 < results.column("Policy/Lag")[-1] < lag + 0.1
    assert results.checkpoint().state["version"] == 30000 // 2048
